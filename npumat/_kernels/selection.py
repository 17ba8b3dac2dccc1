"""The k largest scores of each row: the largest first, ties to the lower index, and NaN last."""

from __future__ import annotations

import numpy as np

from npumat._dtypes import Array, DType
from npumat._kernels.elementwise import convert
from npumat._kernels.loader import native

_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)
#: Sorting more than this share of a block takes longer than partitioning it first.
_SPARSE = 1 / 64


class Best:
    """The best so far, of scores that come in blocks, from each row's left to its right."""

    def __init__(self, matrices: int, rows: int, k: int, dtype: DType) -> None:
        self._dtype, held = dtype, _comparable_type(dtype)
        self._scores, self._indices = (np.empty((matrices, rows, k), x) for x in (held, np.int64))
        self._kernels = native("linear") if held in (_FLOAT32, _INT32) else None

    def add(self, rows: slice, block: Array, start: int) -> None:
        """`block` is [matrices, these rows, some columns from `start`], and C-contiguous."""
        block = convert(block, self._scores.dtype)
        best = self._scores[:, rows], self._indices[:, rows]
        if self._kernels:
            self._kernels.keep_best(block.dtype == _INT32, block, start, *best)
        else:
            _keep_best(block.reshape(-1, block.shape[-1]), start, *best)

    def result(self) -> tuple[Array, Array]:
        """The scores and the indices, each [matrices * rows, k]."""
        k = self._scores.shape[-1]
        scores, indices = best_of(self._scores.reshape(-1, k), self._indices.reshape(-1, k), k)
        return convert(scores, self._dtype), indices


def best_of(scores: Array, indices: Array, k: int) -> tuple[Array, Array]:
    """The first k of each row of a matrix, in order."""
    keys = _descending(convert(scores, _comparable_type(scores.dtype)))
    order = np.lexsort((indices, keys))[:, :k]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(indices, order, 1)


def _comparable_type(dtype: DType) -> DType:
    """One that holds the scores, and is compared quickly."""
    return _FLOAT32 if dtype.itemsize <= 2 else dtype


def _descending(scores: Array) -> Array:
    """Keys that NumPy sorts into our order. It puts NaN last itself."""
    return -scores if scores.dtype.kind == "f" else ~scores


def _keep_best(block: Array, start: int, best_scores: Array, best_indices: Array) -> None:
    """The twin of the kernel. It keeps the best sorted, where that has a heap."""
    (count, n), k, found = block.shape, best_scores.shape[-1], None
    scores, indices = (x.reshape(count, k)[:, :start] for x in (best_scores, best_indices))
    if start >= k:
        found = np.flatnonzero(_beats(block, scores[:, -1:]))
    if found is None or found.size > max(_SPARSE * block.size, count * k):
        found = _largest(block, k)
    owners, columns = np.divmod(found, n)
    owners = np.concatenate([np.arange(count).repeat(scores.shape[1]), owners])
    scores = np.concatenate([scores.ravel(), block.ravel()[found]])
    indices = np.concatenate([indices.ravel(), columns + start])
    order, kept = np.lexsort((_descending(scores), owners)), min(k, start + n)
    order = order[np.searchsorted(owners[order], np.arange(count))[:, None] + np.arange(kept)]
    for target, source in ((best_scores, scores), (best_indices, indices)):
        target[..., :kept] = source[order].reshape(*target.shape[:-1], kept)


def _beats(block: Array, others: Array) -> Array:
    """Which scores come strictly before their row's one of `others`."""
    better: Array = block > others
    if (is_nan := others != others).any():
        better |= is_nan & (block == block)
    return better


def _largest(block: Array, k: int) -> Array:
    """The flat indices of each row's first k, in no order of size."""
    if block.shape[1] <= k:
        return np.arange(block.size)
    keys = _descending(block)
    keys.partition(k - 1, axis=1)
    last = _descending(keys[:, k - 1 : k])
    del keys
    chosen, tied = _beats(block, last), (block == last) | ((last != last) & (block != block))
    room = k - np.count_nonzero(chosen, axis=1)
    if np.count_nonzero(tied) > room.sum():
        tied &= tied.cumsum(axis=1, dtype=np.int32) <= room[:, None]
    return np.flatnonzero(chosen | tied)
