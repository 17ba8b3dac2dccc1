"""np.matmul's shape rules, and the reduction of a batched product to 2-D ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from npumat._dtypes import Array
from npumat._lowering.operand_types import Matrix, rearrange, shape_of
from npumat._quant.rows import QuantizedRows

Shape = tuple[int, ...]


def result_shape(a: Shape, b: Shape) -> Shape:
    """The shape of `a @ b`, for the shapes as the caller gave them."""
    inner = b[-2] if len(b) > 1 else b[0]
    if a[-1] != inner:
        hint = "; did you mean b.T?" if len(b) > 1 and b[-1] == a[-1] else ""
        raise ValueError(
            f"a of shape {a} and b of shape {b} differ along the summed axis: "
            f"{a[-1]} and {inner}{hint}"
        )
    if len(b) <= 2:
        return a[:-1] + b[1:]
    try:
        return (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], b[-1])
    except ValueError:
        raise ValueError(
            f"the batch axes of a of shape {a} and b of shape {b} do not broadcast"
        ) from None


def flatten(x: Matrix) -> Matrix:
    """[..., K] as [rows, K]."""
    shape = shape_of(x)
    if len(shape) == 2:
        return x
    rows = math.prod(shape[:-1])
    return rearrange(x, lambda part: part.reshape(rows, part.shape[-1]))


def matrices(b: Matrix) -> Iterator[Matrix]:
    """The 2-D matrices of [..., N, K] or [K], in C order."""
    batch = shape_of(b)[:-2]
    if not batch:
        yield flatten(b)
        return
    for index in np.ndindex(batch):
        yield take(b, index)


def take(x: Matrix, index: Any) -> Matrix:
    return rearrange(x, lambda part: part[index])


def partners(a: Matrix, b_batch: Shape, sums: Array) -> Iterator[tuple[Matrix, Array]]:
    """For each of b's matrices in C order: all rows of `a` that meet it, and where they go.

    `sums` is the whole result, [*batch, M, N] or, for a vector `a`, [*batch, N].
    """
    if len(shape_of(a)) == 1:
        a, sums = take(a, None), sums[..., None, :]
    batch = sums.shape[:-2]
    a = rearrange(a, lambda part: np.broadcast_to(part, batch + part.shape[-2:]))
    sizes = (1,) * (len(batch) - len(b_batch)) + b_batch
    for index in np.ndindex(sizes):
        where = tuple(i if size > 1 else slice(None) for i, size in zip(index, sizes, strict=True))
        yield flatten(take(a, where)), sums[where]


def stack(parts: Sequence[Matrix], batch: Shape) -> Matrix:
    """The inverse of `matrices`, for at least one matrix."""

    def join(arrays: Sequence[Any]) -> Array:
        joined = arrays[0] if len(arrays) == 1 else np.stack(arrays)
        return np.reshape(joined, batch + arrays[0].shape)

    rows = [part for part in parts if isinstance(part, QuantizedRows)]
    if not rows:
        return join(parts)
    zero_points = [part.zero_points for part in rows]
    return rows[0]._replace(
        data=join([part.data for part in rows]),
        scales=join([part.scales for part in rows]),
        zero_points=None if zero_points[0] is None else join(zero_points),
    )
