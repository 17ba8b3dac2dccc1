"""The host's arithmetic on primitive products: zero points, scales, and adding them up."""

from __future__ import annotations

import numpy as np
from numpy import empty

from npumat._dtypes import Array, DType
from npumat._kernels.activation import activate
from npumat._kernels.elementwise import convert, scale_sums
from npumat._lowering.epilogue import NO_EPILOGUE, Epilogue

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_LONGEST_OFFSET_RUN = (2**31 - 1) // 255**2


def shifted(c: Array, a: Array, p: Array | None, q: Array | None, b_totals: Array | None) -> Array:
    """(A - p)(B - q) from c = AB, in integers. They may wrap on the way; the end result fits.

    `b_totals`, the sums of B along K, are needed only with `p`.
    """
    k = a.shape[-1]
    if k > _LONGEST_OFFSET_RUN:
        c = c.astype(np.int64)
    if q is not None:
        c -= a.sum(axis=-1, dtype=c.dtype)[..., None] * q[..., None, :]
    if p is not None and b_totals is not None:
        columns = b_totals.astype(c.dtype)
        if q is not None:
            columns -= k * q.astype(c.dtype)
        c -= p[..., None] * columns[..., None, :]
    return c


def scaled(
    c: Array,
    rows: Array | None,
    columns: Array | None,
    fused: Epilogue | None,
    dtype: DType,
    out: Array | None = None,
) -> Array:
    """`c`, which is scratch, times the scales of its rows and columns, and through `fused`.

    `fused` has at most a float32 bias [N] and an activation. The result is of float type `dtype`,
    and in `out` if it is of that type too. It is float64 if float32 could overflow between the two
    scales, and `c` itself if there is nothing to apply.
    """
    if rows is None and columns is None and fused is None:
        return c
    bias, _, _, activation = fused or NO_EPILOGUE
    if (size := c.itemsize) <= 4 and dtype is not _FLOAT64:
        c = c if size == 4 else convert(c, _FLOAT32)
        if out is None or out.dtype is not dtype:
            out = c if c.dtype is dtype else empty(c.shape, dtype)
        if scale_sums(c, rows, columns, bias, out, activation):
            return out
    with np.errstate(all="ignore"):
        wide = c.astype(np.float64)
        wide *= 1 if rows is None else rows[..., None]
        wide *= 1 if columns is None else columns[..., None, :]
        if bias is not None:
            wide += bias
    if activation:
        activate(wide, activation)
    return wide


def added(total: Array, part: Array) -> Array:
    wide = np.dtype(np.int64) if total.dtype.kind == "i" else np.result_type(total, part)
    total = convert(total, wide)
    with np.errstate(all="ignore"):
        total += part
    return total
