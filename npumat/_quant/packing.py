"""Codes to bytes and back, a block of rows at a time, so that scratch memory stays small."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from npumat._dtypes import Array
from npumat._quant.formats import FORMATS, is_packed, row_bytes
from npumat.backend import QuantizedRows

_BLOCK_ELEMENTS = 2**17


def row_blocks(shape: tuple[int, ...], limit: int = _BLOCK_ELEMENTS) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into runs of whole rows, of `limit` elements or one row."""
    if not math.prod(shape):
        return
    if len(shape) == 1 or math.prod(shape) <= limit:
        yield (...,)
        return
    axis = 0
    while axis < len(shape) - 2 and math.prod(shape[axis + 1 :]) > limit:
        axis += 1
    step = max(1, limit // math.prod(shape[axis + 1 :]))
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def empty_data(format: str, shape: tuple[int, ...]) -> Array:
    """Room for the codes of an array of this shape."""
    return np.empty((*shape[:-1], row_bytes(format, shape[-1])), np.uint8)


def pack_codes(codes: Array, format: str) -> Array:
    """Integers [..., K], known to be in range, as a new `QuantizedRows.data`."""
    data = empty_data(format, codes.shape)
    for block in row_blocks(codes.shape):
        pack_into(data[block], codes[block], format)
    return data


def pack_into(data: Array, codes: Array, format: str) -> None:
    bits = codes.astype(np.uint8, order="C", copy=False)
    if not is_packed(format):
        data[...] = bits
        return
    np.bitwise_and(bits[..., 0::2], 15, out=data)
    data[..., : bits.shape[-1] // 2] |= bits[..., 1::2] << 4


def unpack_codes(rows: QuantizedRows) -> Array:
    """One code a byte, [..., R, K]: int8 if signed, else uint8. It may view `rows.data`."""
    return unpack(rows.data, rows.format, rows.length)


def unpack(data: Array, format: str, length: int) -> Array:
    """The inverse of `pack_codes`."""
    signed = FORMATS[format].codes is not None
    dtype = np.int8 if signed else np.uint8
    if not is_packed(format):
        return data.view(dtype)
    codes: Array = np.empty((*data.shape[:-1], length), dtype)
    for block in row_blocks(codes.shape):
        spread = spread_nibbles(data[block]).view(dtype)[..., :length]
        codes[block] = (spread << 4) >> 4 if signed else spread
    return codes


def spread_nibbles(data: Array) -> Array:
    """uint8 [..., n] as its nibbles [..., 2n], the low one first."""
    wide = data.astype("<u2", order="C")
    wide |= wide << 4
    wide &= 0x0F0F
    return wide.view(np.uint8)


def per_element(values: Array, rows: QuantizedRows) -> Array:
    """One value for each group, [..., R, groups], made to broadcast against [..., R, K]."""
    if rows.group_index is not None:
        return values.take(rows.group_index, axis=-1)
    if values.shape[-1] == 1:
        return values
    return np.repeat(values, rows.group_size, axis=-1)[..., : rows.length]


def each_group(rows: QuantizedRows, change: Callable[[Array], Array]) -> QuantizedRows:
    """Apply a change to the scales, and to the zero points or offsets."""
    zero_points = None if rows.zero_points is None else change(rows.zero_points)
    return rows._replace(scales=change(rows.scales), zero_points=zero_points)
