"""rknn_matmul_set_quant_params as the real library behaves, which differs from its manual."""

from __future__ import annotations

import numpy as np

from emu._rknn.rules import Mode, Shape
from emu._rknn.tables import MALLOC_FAIL, PER_CHANNEL, PER_GROUP, PER_GROUP_TYPES
from emu._runtime import Misuse, Refusal
from npumat._dtypes import Array

#: Per-channel int8 output multiplies by a table of fractions with so many bits.
SHIFT = 14


class Scales:
    """The table of multipliers that the NPU reads: none for per-layer, and zeros until set."""

    def __init__(self, mode: Mode, shape: Shape) -> None:
        self._mode = mode
        groups = shape.k // mode.group_size if mode.quant == PER_GROUP else 1
        if groups < 0:
            raise Refusal(MALLOC_FAIL, f"cannot allocate scales for {groups} groups")
        dtype = np.float16 if mode.type in PER_GROUP_TYPES else np.int16
        self.table = np.zeros(groups * max(shape.n, 0) if mode.quant else 0, dtype)
        self._filled = False

    def set(self, name: str, scales: Array, zero_points: Array) -> list[str]:
        """Store what the real library would. Returns how that differs from what was asked."""
        mode, warnings = self._mode, []
        if mode.type in PER_GROUP_TYPES and not mode.quant:
            raise Misuse(f"per-layer scales for type {mode.type} crash the real library")
        if zero_points.any():
            warnings.append("zero points have no effect")
        if mode.type in PER_GROUP_TYPES:
            self._store(scales)
            if name != "B":
                warnings.append(f"a scale for {name} overwrites the first scales of B")
        elif (mode.type, mode.quant, name) == (3, PER_CHANNEL, "B"):
            with np.errstate(all="ignore"):
                fractions = np.nan_to_num(np.rint(scales / scales.max() * 2**SHIFT))
            self._store(fractions.clip(-(2**15), 2**15 - 1))
            if scales.max() != 1:
                warnings.append("the scales of B are divided by the greatest of them")
        elif (scales != 1).any():
            warnings.append(f"a scale for {name} has no effect on type {mode.type}")
        return warnings

    def _store(self, values: Array) -> None:
        if values.size > self.table.size:
            raise Misuse(f"{values.size} scales overrun the table of {self.table.size}")
        with np.errstate(all="ignore"):
            self.table[: values.size] = values
        self._filled |= values.size == self.table.size

    def zero_reason(self) -> str | None:
        """Why the results will be zero, if they will."""
        mode = self._mode
        if mode.quant and mode.type not in (3, 7, 8, 15):
            kind = "group" if mode.quant == PER_GROUP else "channel"
            return f"type {mode.type} with per-{kind} scales gives all zeros"
        if mode.quant and not self._filled:
            return f"not all {self.table.size} scales of B were set; the others are zero"
        return None

    def multipliers(self, segment: int, n: int) -> Array | None:
        """Those of one segment's N columns. The table is group-major."""
        if not self._mode.quant:
            return None
        start = segment * n if self._mode.quant == PER_GROUP else 0
        row = self.table[start : start + n]
        return np.zeros_like(row) if self._mode.type == 9 else row
