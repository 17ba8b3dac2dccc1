"""The k largest scores of each row: the largest first, ties to the lower index, and NaN last."""

from __future__ import annotations

import numpy as np

from npumat._dtypes import Array, DType
from npumat._kernels.elementwise import convert

_FLOAT32 = np.dtype(np.float32)
#: Sorting more than this share of a block takes longer than partitioning it first.
_SPARSE = 1 / 64


class Best:
    """The best so far, of scores that come in blocks, from each row's left to its right."""

    def __init__(self, rows: tuple[int, ...], k: int, dtype: DType) -> None:
        self.scores, self.indices = np.empty((*rows, k), dtype), np.empty((*rows, k), np.int64)

    def add(self, rows: slice, block: Array, start: int) -> None:
        """`block` has these rows of each matrix, from column `start`."""
        place, k = (..., rows, slice(None)), self.scores.shape[-1]
        count, block = block.size // block.shape[-1], block.reshape(-1, block.shape[-1])
        scores, indices = (
            x[place].reshape(count, k)[:, :start] for x in (self.scores, self.indices)
        )
        values, found = _comparable(block), None
        if start >= k:
            found = _beating(values, _comparable(scores[:, -1:]))
            if not found.size:
                return
        if found is None or found.size > max(_SPARSE * block.size, count * k):
            found = _largest(values, k)
        owners, columns = np.divmod(found, block.shape[1])
        owners = np.concatenate([np.arange(count).repeat(scores.shape[1]), owners])
        scores = np.concatenate([scores.ravel(), block.ravel()[found]])
        indices = np.concatenate([indices.ravel(), columns + start])
        order = np.lexsort((_descending(scores), owners))
        kept = min(k, start + block.shape[1])
        order = order[np.searchsorted(owners[order], np.arange(count))[:, None] + np.arange(kept)]
        for target, source in ((self.scores[place], scores), (self.indices[place], indices)):
            target[..., :kept] = source[order].reshape(*target.shape[:-1], kept)


def merged(scores: list[Array], indices: list[Array], k: int) -> tuple[Array, Array]:
    """The best of several selections [M, any], each from later columns than the one before."""
    all_scores, all_indices = np.concatenate(scores, axis=1), np.concatenate(indices, axis=1)
    order = np.argsort(_descending(all_scores), axis=1, kind="stable")[:, :k]
    return np.take_along_axis(all_scores, order, 1), np.take_along_axis(all_indices, order, 1)


def _comparable(scores: Array) -> Array:
    """In a type that NumPy compares quickly."""
    return convert(scores, _FLOAT32) if scores.itemsize == 2 else scores


def _descending(scores: Array) -> Array:
    """Keys that NumPy sorts into our order. It puts NaN last itself."""
    values = _comparable(scores)
    return -values if values.dtype.kind == "f" else ~values


def _beating(values: Array, worst: Array) -> Array:
    """The flat indices of the values that come before their row's `worst`, which is older."""
    better = values > worst
    if (unset := worst != worst).any():
        better |= unset & (values == values)
    return np.flatnonzero(better)


def _largest(values: Array, k: int) -> Array:
    """The flat indices of each row's first k, in no order of size."""
    if values.shape[1] <= k:
        return np.arange(values.size)
    keys = _descending(values)
    keys.partition(k - 1, axis=1)
    last = _descending(keys[:, k - 1 : k])
    del keys
    chosen, tied = values > last, values == last
    if (unset := last != last).any():
        chosen |= unset & (values == values)
        tied |= unset & (values != values)
    room = k - np.count_nonzero(chosen, axis=1)
    if np.count_nonzero(tied) > room.sum():
        tied &= tied.cumsum(axis=1, dtype=np.int32) <= room[:, None]
    return np.flatnonzero(chosen | tied)
