"""The cost model: what runs should take on a chip. docs/performance.md has its source and limits.

The library cuts a run's rows of A into tasks, each of as many rows as fit on chip. Every task
reads all of B, and takes the longer of that and its arithmetic. It is ignored that a very narrow B
stays on chip. The host's adding is counted in full, at the best of the published rates (0.3 to 1.2
ns an element), although it overlaps the runs. The cycles of Python are guessed from x86-64.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from npumat._arrays import round_up
from npumat.backend import Cpu
from rknpu._chips import BITS, Chip, Tile, Type, nbytes

_BANK = 32 << 10
_LINE = 64
#: The cycles of all the CPU's cores that pass during the Python around a call, and around a load.
_CALL_CYCLES, _LOAD_CYCLES = 5e5, 15e5
#: How often packing B moves its bytes: it is read, written and flushed.
_PACKING_PASSES = 3


class BlockShape(NamedTuple):
    """The B of one run: `k` by `n`, in whole tiles."""

    chip: Chip
    type: Type
    k: int
    n: int
    #: Whether A and C are in the native layout.
    native: bool

    @property
    def tile(self) -> Tile:
        return self.chip.tiles[self.type.code]

    @property
    def nbytes(self) -> int:
        return nbytes(self.type.b, self.k * self.n)

    @property
    def row_bytes(self) -> tuple[int, int]:
        """Of one row of A, and of one of C."""
        return nbytes(self.type.a, self.k), nbytes(self.type.c, self.n)


class Cost(NamedTuple):
    seconds: float
    #: Bytes of B.
    read: int
    #: Elements of C.
    sums: int


@lru_cache(maxsize=1024)
def task_rows(block: BlockShape) -> int:
    """The most rows of A that share one pass over B."""
    speed, row = block.chip.speed, block.row_bytes[0]
    if block.native:
        return max(1, speed.native_a // row)
    if block.type.a == "int4":
        return 1
    room = speed.normal_a
    if speed.shared_buffer:  # B has banks for two columns of tiles, or else for one
        column = block.tile.n * row
        left = (speed.shared_buffer - round_up(count * column, _BANK) for count in (2, 1))
        room = min(room, next((size for size in left if size > 0), 0))
    return max(1, room // round_up(row, _LINE))


@lru_cache(maxsize=4096)
def run_cost(block: BlockShape, m: int) -> Cost:
    """Of one run with `m` rows, on one core."""
    speed, height = block.chip.speed, task_rows(block)
    row, reading = _row_seconds(block), block.nbytes / speed.core_bandwidth
    c_row = block.row_bytes[1]
    if not block.native and m > 1 and c_row > speed.widest_c:
        row = max(row, c_row / speed.slow_c)
    whole, rest = divmod(m, height)
    seconds = whole * max(height * row, reading) + (max(rest * row, reading) if rest else 0)
    return Cost(speed.submit + seconds, (whole + (rest > 0)) * block.nbytes, m * block.n)


def product_seconds(chip: Chip, loads: list[float], read: int, extra_sums: int) -> float:
    """The busiest core's seconds or the memory's, and then the host's.

    `loads` are each core's seconds. `extra_sums` are the elements of C beyond the result's own:
    partial sums, and padding.
    """
    speed = chip.speed
    woken = sum(load > speed.submit / 2 for load in loads) - 1
    host = woken * speed.wake + extra_sums * speed.host_add
    return max(*loads, read / speed.bandwidth) + host


def host_seconds(chip: Chip, elements: int, loaded: int, cpu: Cpu) -> float:
    """Around the runs of one call: for the `elements` of A and C, and the `loaded` bytes of B."""
    cycles = _CALL_CYCLES + (_LOAD_CYCLES if loaded else 0)
    packing = _PACKING_PASSES * loaded / cpu.bandwidth
    return cycles / cpu.cycles + elements * chip.speed.host_add + packing


def limit_seconds(block: BlockShape, m: int, cores: int) -> float:
    """The least that `m` rows by one matrix of this shape could take on so many cores."""
    speed = block.chip.speed
    bandwidth = min(speed.bandwidth, cores * speed.core_bandwidth)
    return speed.submit + max(m * _row_seconds(block) / cores, block.nbytes / bandwidth)


def _row_seconds(block: BlockShape) -> float:
    return block.k * block.n * BITS[block.type.a] / 8 / block.chip.speed.arithmetic
