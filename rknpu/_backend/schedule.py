"""Which runs make up a product, and which core does each. Pure functions, chosen by cost."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from rknpu._backend.cost import product_seconds, run_cost, task_rows
from rknpu._backend.tiling import Tiling


class Rows(NamedTuple):
    """Rows of A that meet one matrix of B."""

    #: Which matrix of B.
    b: int
    #: Which matrix of A and of the result, and the first row there.
    a: int
    top: int
    height: int


class Run(NamedTuple):
    """One tile of A by one block of B."""

    rows: Rows
    #: What its rows are padded to.
    m: int
    part: int
    chunk: int


class RowTiles(NamedTuple):
    """`whole` tiles of `m` rows, and then one that is padded to `last`."""

    seconds: float
    m: int
    whole: int
    last: int


@lru_cache(maxsize=4096)
def row_tiles(tiling: Tiling, m: int, count: int) -> RowTiles:
    """The quickest way to cover `m` rows for each of `count` matrices, and its modelled time."""
    block, offered = tiling.block, tiling.rows
    blocks, options = count * tiling.chunks * tiling.parts, []
    least = min(m, task_rows(block), offered[-1]) / (tiling.cores + 1)
    for size in offered[bisect_left(offered, least) : bisect_left(offered, m) + 1]:
        whole = (m - 1) // size
        last = offered[bisect_left(offered, m - whole * size)]
        full, end = run_cost(block, size), run_cost(block, last)
        loads = _loads(tiling, count, whole, full.seconds, end.seconds)
        read = blocks * (whole * full.read + end.read)
        extra = blocks * (whole * full.sums + end.sums) - count * m * tiling.parts * block.n
        seconds = product_seconds(block.chip, loads, read, extra)
        options.append(RowTiles(seconds, size, whole, last))
    return min(options)


def _loads(tiling: Tiling, count: int, whole: int, full: float, end: float) -> list[float]:
    """Each core's seconds under `schedule`. A whole tile's run takes `full`, the last's `end`."""
    tiles = tiling.chunks * whole * full
    part = tiles + tiling.chunks * end
    cuts = []
    for core in range(tiling.cores + 1):
        parts, rest = divmod(count * tiling.parts * core, tiling.cores)
        wanted = part * rest / tiling.cores
        start, run = (0, full) if wanted < tiles else (tiles, end)
        cuts.append(parts * part + start + round((wanted - start) / run) * run)
    return [stop - start for start, stop in pairwise(cuts)]


def schedule(tiling: Tiling, products: Sequence[Rows]) -> list[list[Run]]:
    """The runs for each core that gets any.

    All runs are listed with K innermost, and the list is cut into stretches of equal cost
    (stream-K). So cores get whole matrices if there are enough, or else columns, rows or chunks.
    """
    count = min(len(products), 2 * tiling.cores)  # more of them would change little
    runs = [run for rows in products for run in _runs(tiling, rows, count)]
    costs = {m: run_cost(tiling.block, m).seconds for m in {run.m for run in runs}}
    share = sum(costs[run.m] for run in runs) / tiling.cores
    queues: list[list[Run]] = [[] for _ in range(tiling.cores)]
    done = 0.0
    for run in runs:
        queues[int((done + costs[run.m] / 2) / share)].append(run)
        done += costs[run.m]
    return [queue for queue in queues if queue]


def _runs(tiling: Tiling, rows: Rows, count: int) -> Iterator[Run]:
    _, size, whole, last = row_tiles(tiling, rows.height, count)
    b, a, top, m = rows
    tiles = [
        (Rows(b, a, top + done, min(size, m - done)), size if done < whole * size else last)
        for done in range(0, m, size)
    ]
    for part in range(tiling.parts):
        for tile, padded in tiles:
            for chunk in range(tiling.chunks):
                yield Run(tile, padded, part, chunk)
