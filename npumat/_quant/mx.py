"""OCP microscaling formats: blocks of 32 small numbers that share a power of two."""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat._arrays import as_array
from npumat._dtypes import Array, name_of
from npumat._quant.base import QuantizedArray
from npumat._quant.checks import as_integers, check_axis, is_untyped, owned, per_group
from npumat._quant.formats import BLOCK, MX_FORMATS, check_choice
from npumat._quant.packing import pack_codes
from npumat.backend import QuantizedRows


class MXArray(QuantizedArray):
    """Codes with one E8M0 scale for each 32 along `axis`, the axis that a product sums over.

    `codes` holds one element a byte, as bits or in the element's ml_dtypes type. `scales` has the
    same shape but for ceil(K / 32) on `axis`; byte b is worth 2^(b - 127), and 255 is NaN. The
    arguments are copied.
    """

    __module__ = "npumat"
    __slots__ = ()
    _family = "mx"

    def __init__(self, codes: Any, scales: Any, *, format: str, axis: int) -> None:
        check_choice(format, MX_FORMATS, "format")
        element = MX_FORMATS[format]
        codes = _as_bits(codes, "codes", element.dtype, element.bits, format)
        position = check_mx_axis(axis, codes.ndim, "codes")
        scales = per_group(_as_scale_bytes(scales), "scales", codes.shape, position, BLOCK)
        data = pack_codes(np.moveaxis(codes, position, -1), format)
        rows = QuantizedRows(format, data, owned(scales), None, codes.shape[position], BLOCK)
        self._set(rows, position, BLOCK, False)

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


def _as_bits(x: Any, name: str, dtype: str, bits: int, purpose: str) -> Array:
    array = as_array(x, name)
    if name_of(array.dtype) == dtype:
        array = array.view(np.uint8)
    elif array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be {purpose} bits, as uint8 or {dtype}, not {array.dtype}")
    least = -128 if dtype == "int8" else 0
    return as_integers(array, name, (least, 2**bits - 1), purpose).astype(np.uint8, copy=False)
