"""Cuts a product into launches whose buffers fit the device. Pure."""

from __future__ import annotations

from typing import NamedTuple

from levelzero._backend.layouts import ALIGNMENT, GROUP_MULTIPLE, a_bytes, b_bytes, line_bytes
from levelzero._kernels import Program
from npumat import UnsupportedError
from npumat._arrays import round_up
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


class Tiling(NamedTuple):
    """B[k,n] as panels of up to `columns` columns, each in a buffer of its own."""

    program: Program
    k: int
    n: int
    groups: int
    columns: int

    @property
    def panels(self) -> list[slice]:
        starts = range(0, self.n, self.columns)
        return [slice(start, min(start + self.columns, self.n)) for start in starts]

    def panel_bytes(self, columns: int) -> int:
        return b_bytes(self.program, self.k, columns, self.groups)

    @property
    def nbytes(self) -> int:
        return sum(self.panel_bytes(panel.stop - panel.start) for panel in self.panels)

    def c_offset(self, rows: int) -> int:
        """The workspace holds some rows of A, and then one panel of their sums."""
        return round_up(a_bytes(self.program, rows, self.k), ALIGNMENT)

    def workspace_bytes(self, rows: int) -> int:
        return self.c_offset(rows) + rows * self.columns * _SUM_BYTES

    def rows_at_once(self, room: int) -> int:
        """The most rows for one launch whose workspace fits `room`, but at least LEAST_ROWS."""
        each = line_bytes(self.program, self.k) + self.columns * _SUM_BYTES
        fitting = max((room - ALIGNMENT) // each // LEAST_ROWS, 1) * LEAST_ROWS
        return min(fitting, _most_per_launch(self.program, self.k * self.columns))


def _most_per_launch(program: Program, work_each: int) -> int:
    """How many rows or columns keep a launch short, in whole tiles."""
    return max(_MOST_WORK[bool(program.width)] // work_each // _TILE, 1) * _TILE


def tile_matrix(program: Program, k: int, n: int, groups: int, largest: int) -> Tiling:
    """The panels for a device whose buffers may have `largest` bytes."""
    unit = program.width or 1
    found = Tiling(
        program, k, n, groups, min(n, _MOST_COLUMNS, _most_per_launch(program, k * _TILE))
    )
    while max(found.panel_bytes(found.columns), found.workspace_bytes(LEAST_ROWS)) > largest:
        if found.columns <= unit:
            raise UnsupportedError(
                f"K={k} is too long for {program.name} and buffers of up to {largest} bytes; "
                "multiply parts of K and add the results"
            )
        found = found._replace(columns=round_up(-(-found.columns // 2), unit))
    return found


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
