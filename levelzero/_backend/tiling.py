"""Cuts a product into launches whose buffers fit the device. Pure."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from levelzero._backend import layouts
from levelzero._backend.layouts import ALIGNMENT, GROUP_MULTIPLE
from levelzero._kernels import Program
from npumat import UnsupportedError
from npumat._arrays import round_up, slices
from npumat.backend import QuantizedRows

#: No buffer is larger, so neither the driver's 4 GiB limit nor 32-bit indices are ever reached.
LARGEST_BUFFER = 2**30
#: The rows of A and C that are in flight take up to this much, or `LEAST_ROWS` if that is more.
WORKSPACE = 2**27
LEAST_ROWS = 8
_MOST_COLUMNS = 2**20
_SUM_BYTES = 4
# Linux and Windows reset a GPU whose launch takes a few seconds. These many multiply-adds, without
# and with DPAS, are under a second at 50 and at 1000 GFLOPS.
_MOST_WORK = {False: 2**34, True: 2**38}
_TILE = 64  # rows and columns: a smaller launch leaves part of a group idle


class Panel(NamedTuple):
    """The part of B in one buffer: some whole matrices, or some columns of one."""

    matrices: slice
    columns: slice
    #: The bytes of one matrix in each of the kernel's arrays; where those start, and the end.
    sizes: tuple[int, ...]
    offsets: list[int]

    @property
    def nbytes(self) -> int:
        return self.offsets[-1]


class Tiling:
    """`count` matrices B[k,n] as panels, for a device whose buffers may have `largest` bytes.

    `group` is the argument of the int4 kernels, or 0.
    """

    def __init__(self, program: Program, shape: tuple[int, ...], group: int, largest: int) -> None:
        self.program, self.group = program, group
        self.count, self.k, self.n = shape
        #: The most that a panel has.
        self.columns = min(self.n, _MOST_COLUMNS, self._most_per_launch(self.k * _TILE))
        one, unit = slice(0, 1), program.width or 1
        while True:
            panel = self._panel(one, slice(0, self.columns))
            self.least_workspace = self.workspace_bytes(1, LEAST_ROWS)
            if max(panel.nbytes, self.least_workspace) <= largest:
                break
            if self.columns <= unit:
                raise UnsupportedError(
                    f"K={self.k} is too long for {program.name} and buffers of up to {largest} "
                    "bytes; multiply parts of K and add the results"
                )
            self.columns = round_up(-(-self.columns // 2), unit)
        fitting = (largest - len(panel.sizes) * ALIGNMENT) // sum(panel.sizes)
        self.panels = [
            self._panel(matrices, columns)
            for matrices in slices(0, self.count, max(fitting, 1) if self.columns == self.n else 1)
            for columns in slices(0, self.n, self.columns)
        ]
        self.nbytes = sum(panel.nbytes for panel in self.panels)

    def _panel(self, matrices: slice, columns: slice) -> Panel:
        groups = self.group and -(-self.k // self.group)
        sizes = layouts.b_sizes(self.program, self.k, length(columns), groups)
        return Panel(matrices, columns, sizes, layouts.b_offsets(sizes, length(matrices)))

    def _most_per_launch(self, work_each: int) -> int:
        """How many rows or columns keep a launch short, in whole tiles."""
        return max(_MOST_WORK[bool(self.program.width)] // work_each // _TILE, 1) * _TILE

    def a_bytes(self, count: int, rows: int) -> int:
        return count * layouts.a_bytes(self.program, rows, self.k)

    def c_offset(self, count: int, rows: int) -> int:
        """The workspace holds some rows of `count` matrices A, and then one panel of their sums."""
        return round_up(self.a_bytes(count, rows), ALIGNMENT)

    def workspace_bytes(self, count: int, rows: int) -> int:
        return self.c_offset(count, rows) + count * rows * self.columns * _SUM_BYTES

    def at_once(self, m: int, room: int) -> tuple[int, int]:
        """The most matrices and rows for one launch whose workspace fits `room`.

        It has LEAST_ROWS of one matrix even if those do not fit.
        """
        each = layouts.line_bytes(self.program, self.k) + self.columns * _SUM_BYTES
        fitting = max((room - ALIGNMENT) // each // LEAST_ROWS, 1) * LEAST_ROWS
        rows = min(fitting, self._most_per_launch(self.k * self.columns))
        if rows < m:
            return 1, rows
        # A small matrix takes as long as a whole tile.
        work = round_up(m, _TILE) * round_up(self.k, _TILE) * round_up(self.columns, _TILE)
        short = _MOST_WORK[bool(self.program.width)] // work
        fitting = (room - ALIGNMENT) // self.workspace_bytes(1, m)
        return max(min(short, fitting, length(self.panels[0].matrices)), 1), m


#: Equal arguments give the same object, which is the key to its launches.
tile = lru_cache(maxsize=256)(Tiling)


def length(part: slice) -> int:
    size: int = part.stop - part.start
    return size


def int4_group(rows: QuantizedRows) -> int:
    """The `group` argument of the int4 kernels; UnsupportedError if they cannot take `rows`."""
    if rows.group_index is not None:
        raise UnsupportedError("the int4 kernels need groups that are runs along K, without g_idx")
    if rows.group_size >= rows.length:
        return round_up(rows.length, GROUP_MULTIPLE)
    if rows.group_size % GROUP_MULTIPLE:
        raise UnsupportedError(
            f"the int4 kernels need a group_size that is a multiple of {GROUP_MULTIPLE}, "
            f"not {rows.group_size}"
        )
    return rows.group_size
