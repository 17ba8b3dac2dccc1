"""B whose parts are loaded on a device: the products with them, and with a window of them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from npumat._devices.weight_handle import LoadedHandle
from npumat._dtypes import Array
from npumat._engine.executable import Executable
from npumat._engine.plan import Signature
from npumat._engine.weight import DeviceWeight, Scales, multiply_scaled
from npumat._lowering.batches import broadcast
from npumat._lowering.operand_types import Matrix, as_public
from npumat._lowering.parts import OperandPart
from npumat._lowering.slicing import COLUMNS, ROWS, cut
from npumat.backend import Mode


class ResidentWeight(DeviceWeight):
    """The matrix of each of its `parts` is a handle."""

    __slots__ = ()
    kept = True

    def multiply(self, mode: Mode, a: Matrix, b: LoadedHandle, out: Array) -> None:
        b.multiply(a if type(a) is ndarray else as_public(a), out)

    def multiply_scaled(
        self, mode: Mode, a: Array, b: LoadedHandle, scales: Scales, out: Array
    ) -> bool:
        return multiply_scaled(b, b.scaled_types, a, scales, out)

    def multiply_whole(self, executable: Executable, a: Any, out: Array) -> None:
        handle = self.parts(executable)[0][0]
        handle.multiply(a if out.ndim == 2 else broadcast(a, out.shape[:-2]), out)

    def totals(self, mode: Mode, b: LoadedHandle, k: int) -> Array:
        if b.totals is None:
            rows = (*self.shape[:-2], 1)
            out = np.empty((*rows, self.shape[-2]), mode.c)
            b.multiply(np.ones((*rows, k), np.int8), out)
            b.totals = out[..., 0, :]
        return b.totals

    def matrices(self) -> Sequence[ResidentWeight]:
        raise NotImplementedError

    def column_step(self) -> int:
        """Windows are cheapest if they start at a multiple of this."""
        raise NotImplementedError

    def window(self, k: int, start: int, stop: int) -> ResidentWeight:
        """The first `k` rows of these columns. Only on a backend that `writes_in_place`."""
        return self if (stop - start, k) == self.shape[-2:] else Window(self, k, start, stop)

    def column_blocks(self, width: int) -> Iterable[DeviceWeight]:
        n, k = self.shape[-2:]
        if n <= width or not k or not self.connection.writes_in_place():
            return [self]
        step = self.column_step()
        width = max(width // step, 1) * step
        return (self.window(k, start, min(start + width, n)) for start in range(0, n, width))


class Window(ResidentWeight):
    """It shares the memory of the `whole`, and is valid until that is written to."""

    __slots__ = ("_each", "_last", "_start", "_whole")

    def __init__(self, whole: ResidentWeight, k: int, start: int, stop: int) -> None:
        self.connection, self.plans, self.borrowed = whole.connection, whole.plans, None
        self.shape, self.segments = (*whole.shape[:-2], stop - start, k), None
        self._whole, self._start = whole, start
        self._each: list[ResidentWeight] = []
        #: The parts that the whole gave last, and their windows.
        self._last: tuple[Any, list[OperandPart]] = None, []

    def window(self, k: int, start: int, stop: int) -> ResidentWeight:
        return self._whole.window(k, self._start + start, self._start + stop)

    def parts(self, executable: Executable) -> list[OperandPart]:
        whole, (last, parts) = self._whole.parts(executable), self._last
        if whole is not last:
            parts = [self._window_of(*part) for part in whole]
            self._last = whole, parts
        return parts

    def _window_of(
        self, handle: Any, start: int, scales: Array | None, offsets: Array | None
    ) -> OperandPart:
        n, k = self.shape[-2:]
        columns = slice(self._start, self._start + n)
        return (
            handle.window(k, columns),
            start,
            None if scales is None else scales[..., columns],
            None if offsets is None else offsets[..., columns],
        )

    def source(self) -> Matrix:
        n, k = self.shape[-2:]
        b = cut(self._whole.source(), COLUMNS, self._start, self._start + n)
        return b if k == b.shape[-1] else cut(b, ROWS, 0, k)

    def matrices(self) -> Sequence[ResidentWeight]:
        if not self._each:
            (n, k), start = self.shape[-2:], self._start
            self._each = [each.window(k, start, start + n) for each in self._whole.matrices()]
        return self._each

    def check(self, executable: Executable) -> list[OperandPart]:
        return self._whole.check(executable)

    def column_step(self) -> int:
        return self._whole.column_step()

    def kind(self) -> Hashable:
        return self._whole.kind()

    def repays_rounding(self, signature: Signature, a: Matrix | None) -> bool:
        return self._whole.repays_rounding(signature, a)

    def prefer(self, signature: Signature, executable: Executable) -> None:
        self._whole.prefer(signature, executable)

    def keep_only(self, executables: list[Executable]) -> None:
        self._whole.keep_only(executables)
