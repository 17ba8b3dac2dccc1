"""np.matmul's shape rules, and how any product becomes one of matrices, or of two equal batches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from npumat._dtypes import Array
from npumat._lowering.operand_types import Matrix, rearrange
from npumat.backend import QuantizedRows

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


class Folding(NamedTuple):
    """Views a product as A [..., M, K] by B [..., N, K]. B's batch axes are the only ones left.

    The axes of `a` along which all matrices meet the same B are folded into M.
    """

    #: A's axes before K, once folded. They may be 1 where B's are not.
    a: Shape
    #: The sums [..., M, N].
    sums: Shape
    #: If the folded axes are not together: `a`'s axes before K, and the order that groups them.
    padded: Shape = ()
    order: Shape = ()


def weight_rows(b: Shape) -> Shape:
    """B's axes before K: the batch axes that are not 1, and N."""
    return (*(size for size in b[:-2] if size != 1), b[-1] if len(b) > 1 else 1)


def folding(a: Shape, b: Shape) -> Folding:
    """For the shapes as the caller gave them."""
    rank = max(len(a) - 1, len(b) - 1, 1)
    rows, b_batch = ((1,) * (rank - len(x)) + x for x in (a[:-1], (*b[:-2], 1)))
    own = [axis for axis in range(rank) if b_batch[axis] != 1]
    shared = [axis for axis in range(rank) if b_batch[axis] == 1]
    (*batch, n), m = weight_rows(b), math.prod(rows[axis] for axis in shared)
    found = Folding((*(rows[axis] for axis in own), m), (*batch, m, n))
    if own and any(rows[axis] != 1 and axis < own[-1] for axis in shared):
        return found._replace(padded=rows, order=(*own, *shared))
    return found


def fold(a: Matrix, how: Folding) -> Matrix:
    if how.order:
        order = (*how.order, len(how.order))
        a = rearrange(reshape_rows(a, how.padded), lambda part: part.transpose(order))
    return reshape_rows(a, how.a)


def unfold(sums: Array, how: Folding, shape: Shape) -> Array:
    """The sums, C-contiguous in the result's `shape`."""
    if how.order:
        batch = how.sums[:-2]
        shared = (how.padded[axis] for axis in how.order[len(batch) :])
        order = (*np.argsort(how.order), len(how.order))
        sums = np.ascontiguousarray(sums.reshape(*batch, *shared, how.sums[-1]).transpose(order))
    return sums.reshape(shape)


def reshape_rows(x: Matrix, rows: Shape) -> Matrix:
    """`x` with these axes before K."""
    if not isinstance(x, QuantizedRows):
        return x.reshape(rows + x.shape[-1:])
    return rearrange(x, lambda part: part.reshape(rows + part.shape[-1:]))


def broadcast(x: Matrix, batch: Shape) -> Matrix:
    if x.shape[:-2] == batch:
        return x
    return rearrange(x, lambda part: np.broadcast_to(part, batch + part.shape[-2:]))


def take(x: Matrix, index: Any) -> Matrix:
    return x.select(index) if isinstance(x, QuantizedRows) else x[index]


def matrices(x: Matrix) -> Iterator[Matrix]:
    """The matrices of a batch, in C order."""
    return (take(x, index) for index in product(*map(range, x.shape[:-2])))


def are_alike(parts: Sequence[Matrix]) -> bool:
    """Whether `stack` can join these matrices of one shape, and change none."""

    def storage(x: Matrix) -> tuple[Any, ...]:
        if not isinstance(x, QuantizedRows):
            return (x.dtype,)
        index = None if x.group_index is None else x.group_index.tobytes()
        fields = (field.dtype.name if isinstance(field, np.ndarray) else field for field in x)
        return (*fields, x.scales.shape, index)

    return len(set(map(storage, parts))) == 1


def stack(parts: Sequence[Matrix], batch: Shape) -> Matrix:
    """The inverse of `matrices`, for at least one matrix."""

    def join(arrays: Sequence[Any]) -> Array:
        return np.stack(arrays).reshape(batch + arrays[0].shape)

    rows = [part for part in parts if isinstance(part, QuantizedRows)]
    if not rows:
        return join(parts)
    zero_points = [part.zero_points for part in rows]
    return rows[0]._replace(
        data=join([part.data for part in rows]),
        scales=join([part.scales for part in rows]),
        zero_points=None if zero_points[0] is None else join(zero_points),
    )
