"""Cuts, joins and overwrites B [..., N, K] along one axis: a quantised one only by columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from npumat._dtypes import Array, DType
from npumat._kernels.elementwise import convert
from npumat._lowering.operand_types import Matrix, rearrange
from npumat._quant.formats import OFFSET_FORMATS
from npumat._quant.packing import each_group
from npumat.backend import QuantizedRows

#: The axes that are the caller's columns and rows.
COLUMNS, ROWS = -2, -1


def _index(axis: int, along: Any) -> tuple[Any, ...]:
    return (..., along, slice(None)) if axis == COLUMNS else (..., along)


def arrays_of(x: Matrix) -> list[Array]:
    """Those that have an entry for each column."""
    if not isinstance(x, QuantizedRows):
        return [x]
    return [y for y in (x.data, x.scales, x.zero_points) if y is not None]


def cut(x: Matrix, axis: int, start: int, stop: int) -> Matrix:
    index = _index(axis, slice(start, stop))
    return x.select(index) if isinstance(x, QuantizedRows) else x[index]


def zeros(like: Matrix, axis: int, length: int) -> Matrix:
    def resized(x: Array) -> Array:
        shape = list(x.shape)
        shape[axis] = length
        return np.zeros(shape, x.dtype)

    return rearrange(like, resized)


def overwrite(x: Matrix, axis: int, start: int, values: Matrix) -> None:
    """Write `values`, which are of x's type, from `start` along the axis."""
    index = _index(axis, slice(start, start + values.shape[axis]))
    for target, source in zip(arrays_of(x), arrays_of(values), strict=True):
        if target.size:
            convert(source, source.dtype, target[index])


def scale_type(x: Matrix) -> DType | None:
    return x.scales.dtype if isinstance(x, QuantizedRows) else None


def with_float32_scales(x: Matrix) -> Matrix:
    assert isinstance(x, QuantizedRows)
    if x.format in OFFSET_FORMATS:
        return each_group(x, lambda y: y.astype(np.float32, copy=False))
    return x._replace(scales=x.scales.astype(np.float32, copy=False))


def with_one_scale_type(pieces: Sequence[Matrix]) -> Sequence[Matrix]:
    """`quantize` picks the scales' type by their values. float32 holds those of any type."""
    mixed = len({scale_type(piece) for piece in pieces}) > 1
    return [with_float32_scales(piece) for piece in pieces] if mixed else pieces


def join(pieces: Sequence[Matrix], axis: int, room: int = 0) -> Matrix:
    """A new array of the pieces, followed by zeros if that leaves any of `room`."""
    pieces = with_one_scale_type(pieces)
    joined = zeros(pieces[0], axis, max(room, sum(piece.shape[axis] for piece in pieces)))
    start = 0
    for piece in pieces:
        overwrite(joined, axis, start, piece)
        start += piece.shape[axis]
    return joined


def runs(indices: Array) -> Iterator[tuple[int, int]]:
    """The start and the stop of each stretch of `indices` that counts up by one."""
    breaks = (np.flatnonzero(np.diff(indices) != 1) + 1).tolist()
    return zip([0, *breaks], [*breaks, len(indices)], strict=True) if len(indices) else iter(())
