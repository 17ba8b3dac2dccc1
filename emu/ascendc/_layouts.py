"""Memory layouts. In each, an element's offset is its row's offset plus its K index's offset.

A "row" is a row of A or a column of B, so that both operands and both scales read alike.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from emu._cann._elements import BLOCK, ceil_div
from emu.ascendc._rules import require
from emu.ascendc._types import NZ, VECOUT, Input, is_fp4
from npumat._arrays import round_up
from npumat._dtypes import Array

FRACTAL = 16


class Layout(NamedTuple):
    rows: Array
    columns: Array
    #: The elements that the card touches from the start, padding included.
    size: int

    def offsets(self, rows: slice = slice(None), columns: slice = slice(None)) -> Array:
        return self.rows[rows, None] + self.columns[columns]


def k_is_inner(side: str, transposed: bool) -> bool:
    """For an operand or its scale. Plain A is (M, K), and plain B is (K, N)."""
    return transposed == (side == "B")


def scale_count(k: int) -> int:
    """Scales come in pairs."""
    return 2 * ceil_div(k, 2 * BLOCK)


def matrix(shape: tuple[int, int], whole: tuple[int, int], c0: int | None = None) -> Layout:
    """The corner `shape` of a matrix `whole`: row-major, or in column blocks `c0` wide (NZ)."""
    rows, columns = np.arange(shape[0]), np.arange(shape[1])
    if c0:
        rows, columns = rows * c0, columns // c0 * (whole[0] * c0) + columns % c0
    else:
        rows = rows * whole[1]
    return Layout(rows, columns, int(rows[-1] + columns[-1]) + 1)


def operand(side: str, declared: Input, shape: tuple[int, int], whole: tuple[int, int]) -> Layout:
    """A core's (rows, K) out of a stored (rows, K). NZ includes the padding that it reads."""
    c0, k_inner = 64 if is_fp4(declared.dtype) else 32, k_is_inner(side, declared.transposed)
    for inner in (shape[k_inner], whole[k_inner]):
        require(c0 == 32 or inner % 2 == 0, "fp4-inner", f"The inner axis of {side} is {inner}")

    def stored(rows: int, k: int) -> tuple[int, int]:
        outer, inner = (rows, k) if k_inner else (k, rows)
        if declared.format == NZ:
            return round_up(outer, FRACTAL if k_inner else c0), round_up(inner, c0)
        return outer, round_up(inner, c0) if declared.position == VECOUT else inner

    layout = matrix(stored(*shape), stored(*whole), c0 if declared.format == NZ else None)
    rows, ks = layout[:2] if k_inner else layout[1::-1]
    return Layout(rows[: shape[0]], ks if declared.format == NZ else ks[: shape[1]], layout.size)


def scale(side: str, declared: Input, shape: tuple[int, int], whole: tuple[int, int]) -> Layout:
    """The same for a scale, by (row, block of 32). `declared` has the call's flag."""
    step = 32 if declared.position == VECOUT else 1
    k_inner = k_is_inner(side, declared.transposed)
    height, width = shape[0], scale_count(shape[1])
    if declared.format == NZ:
        check_nz_scale(side, declared.transposed)
        rows, blocks = np.arange(round_up(height, FRACTAL)), np.arange(width)
        rows = rows // FRACTAL * FRACTAL * scale_count(whole[1]) + rows % FRACTAL * 2
        blocks = blocks // 2 * 2 * FRACTAL + blocks % 2
    elif k_inner:
        rows = np.arange(height) * round_up(scale_count(whole[1]), step)
        blocks = np.arange(round_up(width, step))
    else:
        rows, blocks = np.arange(round_up(height, step)) * 2, np.arange(width)
        blocks = blocks // 2 * 2 * round_up(whole[0], step) + blocks % 2
    return Layout(rows[:height], blocks[:width], int(rows[-1] + blocks[-1]) + 1)


def check_nz_scale(side: str, transposed: bool) -> None:
    detail = f"scale{side} is NZ, and its transpose flag is {transposed}"
    require(k_is_inner(side, transposed), "scale-nz", detail)


def workspace_bytes(side: str, declared: Input, rows: int, k: int) -> int:
    """What a scale needs of SetLocalWorkspace."""
    if declared.position != VECOUT or declared.format == NZ:
        return 0
    return scale(side, declared, (rows, k), (rows, k)).size
