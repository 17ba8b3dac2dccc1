"""Adds the primitive products of two operands' pieces up to the product of the operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from npumat._dtypes import Array
from npumat._kernels.elementwise import convert, scale_sums
from npumat._lowering.operand_types import Matrix
from npumat._lowering.parts import OperandPart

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


def add_up(a: Sequence[OperandPart], b: Sequence[Factor], first: Array, *, precise: bool) -> Array:
    """The unrounded sums. `first` [M,N] takes the first primitive product, and may be the result.

    With `precise`, scales are applied in float64.
    """
    by_start: dict[int, list[OperandPart]] = {}
    for piece in a:
        by_start.setdefault(piece.start, []).append(piece)
    total, c = None, first
    for factor in b:
        for piece in by_start[factor.start]:
            if total is not None and c is first:
                c = np.empty_like(first)
            factor.multiply(piece.matrix, c)
            part = scaled(_shifted(c, piece, factor), piece.scales, factor.scales, precise)
            total = part if total is None else _added(total, part)
    assert total is not None
    return total


def _shifted(c: Array, a: OperandPart, b: Factor) -> Array:
    """(A - p)(B - q) from c = AB, in integers. They may wrap on the way; the end result fits."""
    if a.offsets is None and b.offsets is None:
        return c
    assert isinstance(a.matrix, np.ndarray)
    k = a.matrix.shape[1]
    if k > _LONGEST_OFFSET_RUN:
        c = c.astype(np.int64)
    if b.offsets is not None:
        c -= np.multiply.outer(a.matrix.sum(axis=1, dtype=c.dtype), b.offsets)
    if a.offsets is not None:
        columns = b.totals().astype(c.dtype)
        if b.offsets is not None:
            columns -= k * b.offsets.astype(c.dtype)
        c -= np.multiply.outer(a.offsets, columns)
    return c


def scaled(c: Array, rows: Array | None, columns: Array | None, precise: bool) -> Array:
    """`c`, which is scratch, times the scales of its rows and of its columns."""
    if rows is None and columns is None:
        return c
    if precise or 8 in [x.itemsize for x in (c, rows, columns) if x is not None]:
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
