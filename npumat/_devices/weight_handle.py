"""The handles through which the engine reaches a backend's weights, under the device's guard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from npumat._dtypes import Array
from npumat.backend import Experts, Weight

if TYPE_CHECKING:
    from npumat._devices.guard import Guard

CLOSED = "the prepared weight is closed"


class LoadedHandle:
    """The products with a weight."""

    __slots__ = ("_guard", "_loaded", "activations", "scaled_types", "totals")
    _guard: Guard
    _loaded: Any
    #: Its sums along K, once a product with zero points has needed them.
    totals: Array | None
    #: The types of `out`, and the activations, that are offered to `multiply_scaled`.
    scaled_types: Sequence[str]
    activations: Sequence[str]

    def multiply(self, a: Any, other: Any) -> Any:
        loaded = self._loaded
        if self._guard.unguarded and loaded is not None:
            return loaded.multiply(a, other)
        return self._guard.call(self._multiply, a, other)

    def multiply_scaled(self, *arguments: Any) -> bool:
        if self._guard.unguarded:
            return self._multiply_scaled(arguments)
        return self._guard.call(self._multiply_scaled, arguments)

    def _multiply(self, a: Any, other: Any) -> Any:
        return self._open().multiply(a, other)

    def _multiply_scaled(self, arguments: tuple[Any, ...]) -> bool:
        done: bool = self._open().multiply_scaled(*arguments)
        return done

    def _open(self) -> Any:
        if (loaded := self._loaded) is None:
            raise ValueError(CLOSED)
        return loaded


class WeightHandle(LoadedHandle):
    """A weight on a device. Dropping it frees it."""

    __slots__ = ("__weakref__", "_key", "column_step", "nbytes")

    def __init__(self, guard: Guard, loaded: Weight | Experts) -> None:
        self._guard, self._loaded, self.totals = guard, loaded, None
        self.scaled_types = scaled_types(loaded)
        self.activations = getattr(loaded, "activations", ())
        self.column_step: int = getattr(loaded, "column_step", 1)
        self.nbytes: int = getattr(loaded, "nbytes", 0)
        self._key = guard.track(self, loaded)

    def read(self) -> Any:
        return self._guard.call(lambda: self._open().read())

    def write(self, b: Any, row: int, column: int) -> None:
        try:
            self._guard.call(self._write, b, row, column)
        except ValueError:
            if not self._guard.closed:  # else the weight is gone, and its next product says so
                raise
        self.totals = None

    def _write(self, b: Any, row: int, column: int) -> None:
        self._open().write(b, row, column)

    def window(self, rows: int, columns: slice) -> LoadedHandle:
        return _WindowHandle(self, rows, columns)

    def close(self) -> None:
        """Harmless when repeated, and a second call finishes one that a signal cut short."""
        self._loaded = None  # first, so that no call starts on it
        self._guard.release(self._key, -1)


class _WindowHandle(LoadedHandle):
    """A window that may start at any column. The backend's is made in each call."""

    __slots__ = ("_columns", "_rows", "_skipped", "_whole")

    def __init__(self, whole: WeightHandle, rows: int, columns: slice) -> None:
        self._guard, self._loaded, self.totals = whole._guard, None, None
        self._whole, self._rows = whole, rows
        self._skipped = columns.start % whole.column_step
        self._columns = slice(columns.start - self._skipped, columns.stop)
        self.scaled_types = () if self._skipped else whole.scaled_types
        self.activations = whole.activations

    def _multiply(self, a: Any, other: Array) -> None:
        if not self._skipped:
            self._open().multiply(a, other)
            return
        wider = np.empty((*other.shape[:-1], self._skipped + other.shape[-1]), other.dtype)
        self._open().multiply(a, wider)
        other[...] = wider[..., self._skipped :]

    def _open(self) -> Any:
        return self._whole._open().window(self._rows, self._columns)


def scaled_types(loaded: Weight | Experts) -> Sequence[str]:
    """Its `scaled_types`, if it has a `multiply_scaled` of its own."""
    if not isinstance(loaded, Weight) or type(loaded).multiply_scaled is Weight.multiply_scaled:
        return ()
    return loaded.scaled_types
