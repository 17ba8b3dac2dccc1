"""Microscaling formats, OCP's and NVFP4: blocks of small floats that share a scale."""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat._arrays import as_array
from npumat._dtypes import Array, name_of
from npumat._quant.base import QuantizedArray
from npumat._quant.checks import as_integers, as_scales, check_axis, is_untyped, owned, per_group
from npumat._quant.formats import BLOCK, ELEMENTS, FORMATS, MX_FORMATS, check_choice
from npumat._quant.packing import pack_codes
from npumat.backend import QuantizedRows


class MXArray(QuantizedArray):
    """Codes with one E8M0 scale for each 32 along `axis`, the axis that a product sums over.

    `codes` holds one element a byte, as bits or in the element's ml_dtypes type. `scales` has the
    same shape but for ceil(K / 32) on `axis`; byte b is worth 2^(b - 127), and 255 is NaN. "nvfp4"
    has a float32 scale for each 16 instead: the block's, times the tensor's. The arguments are
    copied.
    """

    __module__ = "npumat"
    __slots__ = ()
    _formats = tuple(ELEMENTS)

    def __init__(self, codes: Any, scales: Any, *, format: str, axis: int) -> None:
        check_choice(format, ELEMENTS, "format")
        element, block = ELEMENTS[format], FORMATS[format].block or BLOCK
        codes = _as_bits(codes, "codes", element.dtype, element.bits, format)
        position = check_mx_axis(axis, codes.ndim, "codes")
        scales = _as_scale_bytes(scales) if format in MX_FORMATS else _as_float_scales(scales)
        scales = per_group(scales, "scales", codes.shape, position, block)
        data = pack_codes(np.moveaxis(codes, position, -1), format)
        rows = QuantizedRows(format, data, owned(scales), None, codes.shape[position], block)
        self._set(rows, position, block, False)

    @classmethod
    def from_blocks(cls, blocks: Any, scales: Any) -> MXArray:
        """gpt-oss's MXFP4 weights, as an array (..., N, K).

        `blocks` is uint8 [..., N, K/32, 16], the even element in the low nibble, and `scales`
        uint8 [..., N, K/32].
        """
        if is_untyped(blocks):
            blocks = as_integers(blocks, "blocks", (0, 255), "a byte").astype(np.uint8)
        blocks, scales = as_array(blocks, "blocks"), _as_scale_bytes(scales)
        if blocks.dtype != np.uint8:
            raise TypeError(f"blocks must be uint8, not {blocks.dtype}")
        if blocks.ndim < 2 or blocks.shape[-1] != BLOCK // 2:
            raise ValueError(f"blocks must have shape [..., K/32, 16], not {blocks.shape}")
        if scales.shape != blocks.shape[:-1]:
            raise ValueError(
                f"scales must have shape {blocks.shape[:-1]}, a byte a block, not {scales.shape}"
            )
        length = blocks.shape[-2] * BLOCK
        data = owned(blocks).reshape(*blocks.shape[:-2], length // 2)
        return cls._wrap(
            QuantizedRows("mxfp4_e2m1", data, owned(scales), None, length, BLOCK), -1, BLOCK
        )


def check_mx_axis(axis: Any, ndim: int, name: str) -> int:
    if axis is None:
        raise ValueError("axis cannot be None for an MX format, whose blocks run along an axis")
    return check_axis(axis, ndim, name)


def _as_scale_bytes(scales: Any) -> Array:
    return _as_bits(scales, "scales", "float8_e8m0fnu", 8, "E8M0")


def _as_float_scales(scales: Any) -> Array:
    if as_array(scales, "scales").dtype == np.uint8:  # bits, most likely
        raise TypeError("scales must be floats for nvfp4; view E4M3 bits as float8_e4m3fn")
    return as_scales(scales, "scales").astype(np.float32, copy=False)


def _as_bits(x: Any, name: str, dtype: str, bits: int, purpose: str) -> Array:
    array = as_array(x, name)
    if name_of(array.dtype) == dtype:
        array = array.view(np.uint8)
    elif array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be {purpose} bits, as uint8 or {dtype}, not {array.dtype}")
    least = -128 if dtype == "int8" else 0
    return as_integers(array, name, (least, 2**bits - 1), purpose).astype(np.uint8, copy=False)
