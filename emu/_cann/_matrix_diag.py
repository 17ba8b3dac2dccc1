"""The MatrixDiagV3 operator: its shape inference and its kernel."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from emu._cann._status import GE_FAILURE, need
from emu._cann._tensors import Shape
from npumat._dtypes import Array

_ALIGNMENTS = ("RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT")


class Band(NamedTuple):
    """Diagonals `lower` to `upper` of an output of `shape`."""

    lower: int
    upper: int
    shape: Shape
    align: str

    @classmethod
    def infer(cls, x: Shape, k: Array, rows: int, columns: int, align: str) -> Band:
        def check(condition: object, reason: str) -> None:
            need(condition, f"MatrixDiagV3: {reason}", GE_FAILURE)

        check(align in _ALIGNMENTS, f"align cannot be {align!r}")
        check(x, "x must have a rank of at least 1")
        check(k.ndim <= 1 and k.size in (1, 2), "k must be a scalar, or hold 1 or 2 elements")
        lower, upper = int(k.flat[0]), int(k.flat[-1])
        check(lower <= upper, "k[0] must not exceed k[1]")
        count = upper - lower + 1
        check(count == 1 or x[-2:-1] == (count,), f"x {x} must hold {count} diagonals")
        least = x[-1] - min(upper, 0), x[-1] + max(lower, 0)
        if rows == columns == -1:
            rows = columns = max(least)
        rows, columns = least[0] if rows == -1 else rows, least[1] if columns == -1 else columns
        check(rows >= least[0] and columns >= least[1], f"the output must be at least {least}")
        check(rows == least[0] or columns == least[1], f"only one size may exceed {least}")
        return cls(lower, upper, (*x[: -1 if count == 1 else -2], rows, columns), align)

    def fill(self, y: Array, x: Array, padding: Array) -> None:
        rows, columns = self.shape[-2:]
        diagonals = x[..., None, :] if self.lower == self.upper else x
        above, below = self.align.split("_")
        y[...] = padding
        for d in range(max(self.lower, 1 - rows), min(self.upper, columns - 1) + 1):
            length = min(rows + min(d, 0), columns - max(d, 0))
            start = x.shape[-1] - length if (above if d > 0 else below) == "RIGHT" else 0
            steps = np.arange(length)
            values = diagonals[..., self.upper - d, start : start + length]
            y[..., steps - min(d, 0), steps + max(d, 0)] = values
