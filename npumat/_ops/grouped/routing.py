"""Which rows of a grouped product go to which expert."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from npumat._arrays import as_array
from npumat._dtypes import Array


class Routing(NamedTuple):
    #: The experts that have rows, ascending.
    experts: Array
    #: Their rows in `order`: experts[i] has offsets[i] to offsets[i + 1].
    offsets: Array
    #: The rows that are not padding, sorted by expert; None if that is all rows as they stand.
    order: Array | None

    def groups(self) -> Iterator[tuple[int, slice]]:
        edges = self.offsets.tolist()
        return zip(self.experts.tolist(), map(slice, edges, edges[1:]), strict=True)

    def gather(self, x: Array) -> Array:
        return x if self.order is None else x[self.order]

    def scatter(self, y: Array, rows: int) -> Array:
        """Sorted results back in their rows, with zeros for padding."""
        if self.order is None:
            return y
        result = np.zeros((rows, y.shape[1]), y.dtype)
        result[self.order] = y
        return result

    def all_offsets(self, experts: int) -> Array:
        """Offsets over every expert, the empty ones too."""
        counts = np.zeros(experts + 1, np.int64)
        counts[self.experts + 1] = np.diff(self.offsets)
        return np.cumsum(counts)


def route(row_experts: Any, offsets: Any, rows: int, experts: int) -> Routing:
    if row_experts is None and offsets is None:
        raise TypeError("give row_experts, offsets or both")
    ids = None if row_experts is None else _indices(row_experts, "row_experts", rows, "row of x")
    if offsets is None:
        assert ids is not None
        return _by_ids(ids, experts)
    edges = _indices(offsets, "offsets", experts + 1, "expert, and one more")
    counts = _counts(edges, rows)
    if ids is not None:
        owners = np.repeat(np.arange(experts), counts)
        if (wrong := np.flatnonzero(ids != owners)).size:
            row = wrong[0]
            raise ValueError(
                f"row_experts and offsets disagree: row_experts[{row}] is {ids[row]}, "
                f"but offsets give that row to expert {owners[row]}"
            )
    used = np.flatnonzero(counts)
    return Routing(used, np.append(edges[used], rows), None)


def _indices(given: Any, name: str, length: int, each: str) -> Array:
    array = as_array(given, name)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    if array.shape != (length,):
        raise ValueError(
            f"{name} must have shape ({length},), a value for each {each}, not {array.shape}"
        )
    return array.astype(np.int64)  # a uint64 that wraps is out of range either way


def _counts(edges: Array, rows: int) -> Array:
    if edges[0] != 0 or edges[-1] != rows:
        raise ValueError(
            f"offsets must run from 0 to the {rows} rows of x, not from {edges[0]} to {edges[-1]}"
        )
    if (falls := np.flatnonzero(edges[1:] < edges[:-1])).size:
        at = falls[0]
        raise ValueError(
            f"offsets must never decrease, but offsets[{at}] is {edges[at]} "
            f"and the next is {edges[at + 1]}"
        )
    return np.diff(edges)


def _by_ids(ids: Array, experts: int) -> Routing:
    order = ids.argsort(kind="stable")
    edges = ids[order].searchsorted(np.arange(experts + 1))
    used = (edges[1:] != edges[:-1]).nonzero()[0]
    first, last = edges[0], edges[-1]
    in_order = last - first == len(ids) and not (ids[1:] < ids[:-1]).any()
    return Routing(
        used, np.append(edges[used], last) - first, None if in_order else order[first:last]
    )
