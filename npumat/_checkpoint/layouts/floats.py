"""Builds a weight from each layout of small floats: FP8, MX and NVFP4."""

from __future__ import annotations

import numpy as np

from npumat._checkpoint.config import Settings
from npumat._checkpoint.layouts.parts import Parts, check_matrix, group_size
from npumat._checkpoint.messages import brief
from npumat._checkpoint.tensors import Tensor
from npumat._dtypes import Array
from npumat._quant import MXArray
from npumat._quant.formats import BLOCK, element_values, group_count, scale_values
from npumat._quant.int32_packing import as_stored_scales, check_shape, transposed
from npumat._quant.packing import row_blocks
from npumat.backend import QuantizedRows

_NVFP4_BLOCK = 16


def blocks(parts: Parts, settings: Settings) -> MXArray:
    """In Hugging Face's gpt-oss, which has `_blocks`, the unquantised experts are [E, K, N]."""
    weight = MXArray.from_blocks(parts.codes.array(), parts.scale.bits())
    return weight.T if weight.ndim == 3 and parts.codes.name.endswith("_blocks") else weight


def mxfp4(parts: Parts, settings: Settings) -> MXArray:
    return _in_blocks("mxfp4_e2m1", 4, BLOCK, _bytes(parts.codes), parts.scale.bits(), settings)


def mxfp8(parts: Parts, settings: Settings) -> MXArray:
    format = "mxfp8_e5m2" if parts.codes.type == "F8_E5M2" else "mxfp8_e4m3"
    return _in_blocks(format, 8, BLOCK, _bytes(parts.codes), parts.scale.bits(), settings)


def nvfp4(parts: Parts, settings: Settings) -> MXArray:
    return _in_blocks("nvfp4", 4, _NVFP4_BLOCK, _bytes(parts.codes), _e4m3(parts.scale), settings)


def compressed_nvfp4(parts: Parts, settings: Settings) -> MXArray:
    """The global scale divides."""
    scales = _e4m3(parts.scale) / _global_scale(parts, "weight_global_scale")
    return _in_blocks("nvfp4", 4, _NVFP4_BLOCK, _bytes(parts.codes), scales, settings)


def modelopt_nvfp4(parts: Parts, settings: Settings) -> MXArray:
    """The global scale multiplies. Experts that were [E, K, N] stay so, and are packed along K."""
    if settings.maybe_swizzled:
        raise ValueError(
            "its file has quantization_config in its metadata, as ModelOpt's exports for ComfyUI "
            "do, and nothing tells whether their scales are swizzled"
        )
    scales = _e4m3(parts.scale) * _global_scale(parts, "weight_scale_2")
    data = _bytes(parts.codes)
    if data.ndim == scales.ndim == 3 and data.shape[1] == scales.shape[1] * _NVFP4_BLOCK // 2:
        data, scales = transposed(data), transposed(scales)
        return _in_blocks("nvfp4", 4, _NVFP4_BLOCK, data, scales, settings).T
    return _in_blocks("nvfp4", 4, _NVFP4_BLOCK, data, scales, settings)


def fp8(parts: Parts, settings: Settings) -> Array:
    """FP8 with a scale for each block is none of our formats, so it comes back as float32."""
    check_matrix(parts.codes)
    codes, scale = parts.codes.array(), parts.scale.array()
    if scale.dtype == np.uint8:
        scale = np.asarray(scale_values().take(scale))
    scale, (height, width) = _grid(scale, codes.shape, settings)
    *leading, n, k = codes.shape
    rows, columns = np.arange(n) // min(height, n), np.arange(k) // min(width, k)
    apply = np.divide if settings.divides else np.multiply
    values = np.empty(codes.shape, np.float32)
    for expert in np.ndindex(*leading):
        for block in row_blocks((n, k)):
            factors = scale[expert][rows[block]].astype(np.float32)[:, columns]
            apply(codes[expert][block].astype(np.float32), factors, out=values[expert][block])
    values.flags.writeable = False
    return values


def _grid(
    scale: Array, shape: tuple[int, ...], settings: Settings
) -> tuple[Array, tuple[int, int]]:
    """The scales as [..., rows, columns], and the height and width that each one covers.

    A stack of experts is [E, N, K] in some models and [E, K, N] in others. Its scales are laid out
    as its codes are, so it keeps the orientation that it has.
    """
    *leading, n, k = shape
    if scale.size == 1:
        return np.broadcast_to(scale.reshape(()), (*leading, 1, 1)), (n, k)
    if scale.ndim == 4 and not leading and scale.shape[1::2] == (1, 1):  # ModelOpt's blocks
        scale = scale[:, 0, :, 0]
    choices = [*settings.blocks, (n, k), (1, k), *([(n, 1)] if leading else [])]
    if scale.ndim == len(shape) and not settings.blocks and any(settings.group_sizes):
        choices += [(1, size) for size in settings.group_sizes if size]
    if leading and "fbgemm" in settings.schemes:  # which stores some scales of columns as [E, N, 1]
        choices = [(n, 1)]
    fitting = {}
    for height, width in choices:
        grid = (group_count(n, height), group_count(k, width))
        if scale.shape in [(*leading, *end) for end in _spellings(grid)]:
            fitting[min(height, n), min(width, k)] = grid
    if len(fitting) != 1:
        stated = f"blocks of {brief(settings.blocks[0])}" if settings.blocks else "no block size"
        fault = "fit in more than one way" if fitting else "do not fit"
        raise ValueError(
            f"scales of shape {scale.shape} {fault}: its codes are {shape}, "
            f"and the config has {stated}"
        )
    [(block, grid)] = fitting.items()
    return scale.reshape(*leading, *grid), block


def _spellings(grid: tuple[int, int]) -> list[tuple[int, ...]]:
    """The shapes that writers give a grid of scales: they may leave out axes of length 1."""
    if grid == (1, 1):
        return [grid, (1,), ()]
    return [grid, (max(grid),)] if 1 in grid else [grid]


def _bytes(codes: Tensor) -> Array:
    """The bytes of each row, whatever type they are stored as."""
    if not codes.shape or 0 in codes.shape or (codes.type == "F4" and codes.shape[-1] % 2):
        raise ValueError(f"its codes must be rows of whole bytes, but have shape {codes.shape}")
    return codes.raw().reshape(*codes.shape[:-1], -1)


def _e4m3(scale: Tensor) -> Array:
    return np.asarray(element_values("mxfp8_e4m3").take(scale.bits()))


def _global_scale(parts: Parts, role: str) -> Array:
    """One number, or one for each expert, shaped to multiply the scales of the blocks."""
    scale = as_stored_scales(parts.array(role), role).astype(np.float32)
    shape = parts.scale.shape
    if scale.size != 1 and (len(shape) != 3 or not scale.shape[:1] == (scale.size,) == shape[:1]):
        raise ValueError(f"{role} must be one number for each matrix, not of shape {scale.shape}")
    if not np.all((scale > 0) & (scale < np.inf)):
        raise ValueError(f"{role} must be positive and finite")
    return scale.reshape(() if scale.size == 1 else (-1, 1, 1))


def _in_blocks(
    format: str, bits: int, size: int, data: Array, scales: Array, settings: Settings
) -> MXArray:
    if settings.bits and bits not in settings.bits:
        raise ValueError(
            f"it is stored as {format}, but the config's bits is {brief(settings.bits[0])}"
        )
    length = data.shape[-1] * 8 // bits
    groups = group_count(length, size)
    check_shape(scales, "its scales", (*data.shape[:-1], groups), f"one for each {size} of K")
    if any(settings.group_sizes):
        group_size(settings, length, groups)
    return MXArray.from_rows(QuantizedRows(format, data, scales, None, length, size))
