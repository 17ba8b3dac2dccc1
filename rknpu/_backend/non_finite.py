"""Keeps the promise about NaN and inf. What the NPU does with them is not published."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from npumat._dtypes import Array
from rknpu._backend.schedule import Rows


def count_non_finite(b: Array) -> Array:
    """For each column."""
    counts: Array = (~np.isfinite(b)).sum(axis=0, dtype=np.int32)
    return counts


def restore(
    products: Sequence[Rows],
    a: Array,
    counts: Mapping[int, Array],
    out: Array,
    multiply: Callable[[Array], object],
) -> None:
    """Put NaN in `out` where the NPU made a finite sum of a row or a column that has NaN or inf.

    `counts` has `count_non_finite` of some matrices of B. The other rows of `a` go through
    `multiply` again, which writes to `out`, so that they cannot have been spoiled.
    """
    stack, sums = (x[None] if x.ndim == 2 else x for x in (a, out))
    rows = np.zeros(stack.shape[:2], bool)
    for _, index, top, height in products:
        span = index, slice(top, top + height)
        rows[span] = ~np.isfinite(stack[span]).all(axis=1)
    reached = sums[rows]
    if rows.any() and not rows.all():
        multiply(np.where(rows.reshape(*a.shape[:-1], 1), a.dtype.type(0), a))
    sums[rows] = _never_finite(reached)
    for b, index, top, height in products:
        if b in counts:
            tile, columns = sums[index, top : top + height], np.flatnonzero(counts[b])
            tile[:, columns] = _never_finite(tile[:, columns])


def _never_finite(sums: Array) -> Array:
    return np.where(np.isfinite(sums), np.float32(np.nan), sums)
