"""Builds one weight from the tensors of a peer's layout. Each takes the parts, then the config."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npumat._checkpoint.config import Config
from npumat._checkpoint.tensors import Tensor
from npumat._dtypes import Array
from npumat._quant import AffineArray, MXArray
from npumat._quant.checks import owned
from npumat._quant.compressed_tensors import read_groups
from npumat._quant.formats import BLOCK, group_count, is_packed
from npumat._quant.int32_packing import as_stored_scales, check_shape
from npumat._quant.packing import row_blocks
from npumat.backend import QuantizedRows

Parts = dict[str, Tensor]
MX_TYPES = {"F8_E4M3": "mxfp8_e4m3", "F8_E5M2": "mxfp8_e5m2", "U8": "mxfp4_e2m1"}


def awq(parts: Parts, config: Config) -> AffineArray:
    weight = AffineArray.from_awq(*_arrays(parts, "qweight", "qzeros", "scales"))
    _group_size(config, weight.shape[-1], weight.scales.shape[-1])
    return weight


def gptq(parts: Parts, config: Config) -> AffineArray:
    qweight, qzeros, scales, g_idx = _arrays(parts, "qweight", "qzeros", "scales", "g_idx")
    if min(qweight.ndim, qzeros.ndim, scales.ndim) < 2 or not scales.size:
        raise ValueError("qweight, qzeros and scales must be matrices, and not empty")
    [bits] = config.bits or [32 * qzeros.shape[-1] // scales.shape[-1]]
    size = _group_size(config, qweight.shape[-2] * 32 // max(bits, 1), scales.shape[-2])
    return AffineArray.from_gptq(
        qweight, qzeros, scales, g_idx, version=config.gptq_version, bits=bits, group_size=size
    )


def packed_integers(parts: Parts, config: Config) -> AffineArray:
    packed, scale, shape, zero_point, g_idx = _arrays(
        parts, "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"
    )
    if not packed.ndim or shape.ndim != 1 or not shape.size or shape.dtype.kind not in "iu":
        raise ValueError("weight_packed must be a matrix, and weight_shape its [N, K]")
    length, choices = int(shape[-1]), config.bits or (4, 8)
    fitting = [bits for bits in choices if group_count(length * bits, 32) == packed.shape[-1]]
    size = _group_size(config, length, scale.shape[-1]) if scale.ndim > 1 else None
    return AffineArray.from_compressed_tensors(
        packed, scale, shape, zero_point, g_idx, bits=(fitting or choices)[0], group_size=size
    )


def plain_integers(parts: Parts, config: Config) -> AffineArray:
    codes, scale, zero_point, g_idx = _arrays(
        parts, "weight", "weight_scale", "weight_zero_point", "weight_g_idx"
    )
    if codes.ndim < 2 or not codes.size:
        raise ValueError(f"weight must be a matrix, and not empty, but has shape {codes.shape}")
    size = _group_size(config, codes.shape[-1], scale.shape[-1]) if scale.ndim > 1 else None
    data = owned(codes).view(np.uint8)
    return AffineArray._from_layout(
        read_groups("int8", data, codes.shape[-1], scale, zero_point, g_idx, size)
    )


def blocks(parts: Parts, config: Config) -> MXArray:
    return MXArray.from_blocks(parts["blocks"].array(), parts["scales"].bits())


def swapped_blocks(parts: Parts, config: Config) -> MXArray:
    """In Hugging Face's gpt-oss, the unquantised experts are [E, K, N]."""
    weight = blocks(parts, config)
    return weight.T if weight.ndim == 3 else weight


def microscaled(parts: Parts, config: Config) -> MXArray:
    codes = parts.get("weight_packed") or parts["weight"]
    format, data, scales = MX_TYPES[codes.type], codes.bits(), parts["weight_scale"].bits()
    if not data.ndim:
        raise ValueError(f"{codes.name} must be a matrix, not a scalar")
    length = data.shape[-1] * (2 if is_packed(format) else 1)
    expected = (*data.shape[:-1], group_count(length, BLOCK))
    check_shape(scales, "weight_scale", expected, "a byte for each 32 of K")
    return MXArray._wrap(QuantizedRows(format, data, scales, None, length, BLOCK), -1, BLOCK)


def scaled_fp8(parts: Parts, config: Config) -> Array:
    """FP8 with float scales is none of our formats, so it comes back as float32."""
    codes = parts["weight"].array()
    tensor = parts.get("weight_scale") or parts["weight_scale_inv"]
    scale = tensor.array()
    scale = scale if tensor.type == "F8_E8M0" else as_stored_scales(scale, tensor.name)
    if codes.ndim != 2 or not codes.size or not scale.size:
        raise ValueError(f"weight must be a matrix with scales, but has shape {codes.shape}")
    n, k = codes.shape
    if scale.size == 1 or scale.shape in ((n,), (n, 1)):
        height, width = n // scale.size, k
        scale = scale.reshape(-1, 1)
    else:
        height, width = config.block or (1, _group_size(config, k, scale.shape[-1]) or k)
        expected = (group_count(n, height), group_count(k, width))
        check_shape(scale, tensor.name, expected, f"blocks of {height} by {width}")
    values = np.empty((n, k), np.float32)
    rows, columns = np.arange(n) // min(height, n), np.arange(k) // min(width, k)
    with np.errstate(all="ignore"):
        for block in row_blocks((n, k)):
            factors = scale[rows[block]].astype(np.float32)[:, columns]
            values[block] = codes[block].astype(np.float32) * factors
    values.flags.writeable = False
    return values


def _arrays(parts: Parts, *roles: str) -> list[Any]:
    return [parts[role].array() if role in parts else None for role in roles]


def _group_size(config: Config, length: int, groups: int) -> int | None:
    """The size, among those in the config, that cuts `length` into this many groups."""
    sizes = {min(size or length, length) for size in config.group_sizes}
    fitting = [size for size in sizes if size > 0 and math.ceil(length / size) == groups]
    if sizes and not fitting:
        raise ValueError(
            f"its scales have {groups} groups for K = {length}, "
            f"but the config's group_size is {' or '.join(map(str, sorted(sizes)))}"
        )
    return fitting[0] if len(fitting) == 1 else None
