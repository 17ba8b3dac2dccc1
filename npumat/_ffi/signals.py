"""Holds Ctrl-C back while a C handle has no owner yet, or a device is in the middle of a job."""

from __future__ import annotations

# The signal module's wrappers convert to enums, which costs more than a small product.
import _signal  # type: ignore[import-not-found]
from typing import Any


class SignalsHeld:
    """A `with` block at whose end a SIGINT that arrived inside it is delivered."""

    __slots__ = ("_handler", "_pending")

    def __enter__(self) -> None:
        self._pending: tuple[Any, ...] | None = None
        self._handler = _signal.getsignal(_signal.SIGINT)
        if not callable(self._handler):
            self._handler = None
            return
        try:
            _signal.signal(_signal.SIGINT, self._hold)
        except ValueError:  # not the main thread, so no handler runs here
            self._handler = None

    def _hold(self, *arguments: Any) -> None:
        self._pending = arguments

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._pending is not None:
                pending, self._pending = self._pending, None
                self._handler(*pending)
