"""Adds the primitive products of two operands' pieces up to the product of the operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from npumat._dtypes import Array, DType
from npumat._kernels.elementwise import convert, scale_sums
from npumat._lowering.forms import Matrix, shape_of
from npumat._lowering.pieces import Piece

_FLOAT32 = np.dtype(np.float32)
_LONGEST_OFFSET_RUN = (2**31 - 1) // 255**2


class Factor(NamedTuple):
    """A piece of B whose matrix has gone to a device."""

    multiply: Callable[[Matrix, Array], None]
    start: int
    scales: Array | None
    offsets: Array | None
    #: Gives the sums along K of its matrix, which only an A with offsets needs.
    totals: Callable[[], Array]


def add_up(
    a: Sequence[Piece], b: Sequence[Factor], first: Array, k: int, *, precise: bool
) -> Array:
    """The unrounded sums. `first` [M,N] takes the first primitive product, and may be the result.

    With `precise`, scales are applied in float64.
    """
    by_start: dict[int, list[Piece]] = {}
    for piece in a:
        by_start.setdefault(piece.start, []).append(piece)
    total, c = None, first
    for factor in b:
        for piece in by_start[factor.start]:
            if total is not None and c is first:
                c = np.empty_like(first)
            factor.multiply(piece.matrix, c)
            part = _scaled(_shifted(c, piece, factor, k), piece.scales, factor.scales, precise)
            total = part if total is None else _added(total, part)
    assert total is not None
    return total


def _shifted(c: Array, a: Piece, b: Factor, k: int) -> Array:
    """(A - p)(B - q) from c = AB. Integers may wrap on the way; the end result fits."""
    if a.offsets is None and b.offsets is None:
        return c
    if c.dtype.kind == "i" and k > _LONGEST_OFFSET_RUN:
        c = c.astype(np.int64)
    with np.errstate(all="ignore"):
        if b.offsets is not None:
            assert isinstance(a.matrix, np.ndarray)
            c -= np.multiply.outer(a.matrix.sum(axis=1, dtype=c.dtype), b.offsets)
        if a.offsets is not None:
            columns = b.totals().astype(c.dtype)
            if b.offsets is not None:
                columns -= shape_of(a.matrix)[1] * b.offsets.astype(c.dtype)
            c -= np.multiply.outer(a.offsets, columns)
    return c


def _scaled(c: Array, rows: Array | None, columns: Array | None, precise: bool) -> Array:
    if rows is None and columns is None:
        return c
    types: list[DType] = [x.dtype for x in (c, rows, columns) if x is not None]
    if precise or any(dtype.itemsize == 8 for dtype in types):
        with np.errstate(all="ignore"):
            wide = c.astype(np.float64)
            wide *= 1 if rows is None else rows[:, None]
            wide *= 1 if columns is None else columns
        return wide
    out = c if c.dtype == _FLOAT32 else np.empty(c.shape, _FLOAT32)
    scale_sums(c, rows, columns, None, out)
    return out


def _added(total: Array, part: Array) -> Array:
    wide = np.dtype(np.int64) if total.dtype.kind == "i" else np.result_type(total, part)
    total = convert(total, wide)
    with np.errstate(all="ignore"):
        total += part
    return total
