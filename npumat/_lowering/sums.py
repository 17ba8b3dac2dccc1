"""The host's arithmetic on primitive products: zero points, scales, and adding them up."""

from __future__ import annotations

import numpy as np

from npumat._dtypes import Array
from npumat._kernels.elementwise import convert, scale_sums
from npumat._lowering.parts import OperandPart

_FLOAT32 = np.dtype(np.float32)
_LONGEST_OFFSET_RUN = (2**31 - 1) // 255**2


def shifted(c: Array, a: OperandPart, b: OperandPart, b_totals: Array | None) -> Array:
    """(A - p)(B - q) from c = AB, in integers. They may wrap on the way; the end result fits.

    `b_totals`, the sums of B along K, are needed only if A has offsets.
    """
    k = a.matrix.shape[-1]
    if k > _LONGEST_OFFSET_RUN:
        c = c.astype(np.int64)
    if b.offsets is not None:
        c -= a.matrix.sum(axis=-1, dtype=c.dtype)[..., None] * b.offsets[..., None, :]
    if a.offsets is not None and b_totals is not None:
        columns = b_totals.astype(c.dtype)
        if b.offsets is not None:
            columns -= k * b.offsets.astype(c.dtype)
        c -= a.offsets[..., None] * columns[..., None, :]
    return c


def scaled(
    c: Array, rows: Array | None, columns: Array | None, precise: bool, bias: Array | None = None
) -> Array:
    """`c`, which is scratch, times the scales of its rows and columns, plus a float32 bias [N].

    That is float32, unless `precise` or unless float32 could overflow between the two scales.
    """
    if rows is None and columns is None and bias is None:
        return c
    if not precise and c.itemsize == 4:
        out = c if c.dtype is _FLOAT32 else np.empty(c.shape, _FLOAT32)
        if scale_sums(c, rows, columns, bias, out):
            return out
    with np.errstate(all="ignore"):
        wide = c.astype(np.float64)
        wide *= 1 if rows is None else rows[..., None]
        wide *= 1 if columns is None else columns[..., None, :]
        if bias is not None:
            wide += bias
    return wide


def added(total: Array, part: Array) -> Array:
    wide = np.dtype(np.int64) if total.dtype.kind == "i" else np.result_type(total, part)
    total = convert(total, wide)
    with np.errstate(all="ignore"):
        total += part
    return total
