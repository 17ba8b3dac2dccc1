"""Cuts work into blocks, so that scratch memory does not grow with it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

#: The scratch values of one block: 8 MiB in float32.
SCRATCH_VALUES = 2**21


def blocks(shape: Sequence[int], values_each: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cover `shape`, each of whose elements needs that many scratch values.

    The last axes stay whole as far as they fit, and a cut axis is cut evenly.
    """
    room, cuts = max(SCRATCH_VALUES // values_each, 1), []
    for size in reversed(shape):
        count = -(-size // room)
        cuts.append([slice(size * i // count, size * (i + 1) // count) for i in range(count)])
        room = max(room // size, 1)
    return product(*reversed(cuts))
