"""How a B is cut into blocks, and which M the runs on such blocks may have.

A run multiplies one tile of A by one block. The host adds up the runs along K.
"""

from __future__ import annotations

from functools import lru_cache
from math import inf
from typing import NamedTuple

from npumat._arrays import round_up
from rknpu._backend.cost import BlockShape, run_cost, task_rows
from rknpu._backend.variants import PAGE

#: The M that a context may offer, besides whole tasks.
_ROWS = (1, 8, 32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 176, 192, 224, 256, 320, 384, 512)
#: Each M costs a file descriptor, so a context has at most this many.
_MOST_SHAPES = 13
#: An M is left out anyway if padding in its place adds less than this share to a run.
_CHEAP_PADDING = 0.1
#: No run has more than this many times the rows that it needs.
_MOST_PADDING = 4


class Tiling(NamedTuple):
    """B as a grid of equal blocks, `chunks` along K and `parts` along N. Its edges are padded."""

    block: BlockShape
    chunks: int
    parts: int
    #: The M that its runs may have, ascending.
    rows: tuple[int, ...]
    cores: int

    @property
    def weight_bytes(self) -> int:
        return self.chunks * self.parts * round_up(self.block.nbytes, PAGE)

    @property
    def scratch_bytes(self) -> int:
        """The memory of one run: A has its first half and C its second.

        It comes in a few sizes, so that weights of any shape share it.
        """
        size = PAGE
        while size < 2 * self.rows[-1] * max(self.block.row_bytes):
            size *= 2
        return size


@lru_cache(maxsize=1024)
def offered_rows(block: BlockShape, most_bytes: int) -> tuple[int, ...]:
    """The M for runs on such a block, whose A and C may each have so many bytes."""

    def cost(m: int) -> float:
        seconds, _, sums = run_cost(block, m)
        return seconds + sums * block.chip.speed.host_add * block.chip.cores

    def loss(index: int) -> float:
        """The share that padding adds, at worst, if that M is left out."""
        least, padded = rows[index - 1] + 1, rows[index + 1]
        needed = rows[index] == height or padded > _MOST_PADDING * least
        return inf if needed else cost(padded) / cost(least) - 1

    most, height = min(_ROWS[-1], most_bytes // max(block.row_bytes)), task_rows(block)
    if block.native:  # runtime 1.6.0 misreads native A unless M is 1 or a multiple of 4
        height = max(1, height - height % 4)
    tasks = range(height, most + 1, height)  # past one task, only whole ones use their pass over B
    rows = sorted({m for m in _ROWS if m <= min(most, height)}.union(tasks[:1], tasks[-1:]))
    while len(rows) > 2:
        cheapest, index = min((loss(index), index) for index in range(1, len(rows) - 1))
        if len(rows) <= _MOST_SHAPES and cheapest > _CHEAP_PADDING:
            break
        del rows[index]
    return tuple(rows)
