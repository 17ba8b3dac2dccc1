"""Holds signals back while a C handle has no owner yet, or a device is in the middle of a job.

Python runs a signal's handler between any two bytecodes of the main thread, and the handler may
raise: Ctrl-C, a SIGALRM time-out, `sys.exit` on SIGTERM. No `try` block is safe from that, and an
exception inside a C callback is lost. So for a while the handlers are replaced by one that only
takes note.
"""

from __future__ import annotations

# The signal module's wrappers convert to enums, which costs more than a small product.
import _signal  # type: ignore[import-not-found]
import _thread
import ctypes
import os
from itertools import compress
from typing import Any

_NUMBERS = tuple(sorted(_signal.valid_signals()))
#: The threads that are inside a SignalsHeld block.
holding: set[int] = set()
_last: tuple[list[Any], list[int]] = [], []
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else None


def _handled() -> list[int]:
    """The signals that have Python handlers. They seldom change, so the last answer is reused."""
    global _last
    handlers, last = list(map(_signal.getsignal, _NUMBERS)), _last
    if handlers != last[0]:
        _last = last = handlers, list(compress(_NUMBERS, map(callable, handlers)))
    return last[1]


def _set_handler(number: int, handler: Any) -> None:
    """Change only Python's handler, and keep the C one and its flags, such as faulthandler's."""
    if number == _signal.SIGINT or _sigaction is None:  # every program has this one: keep it quick
        _signal.signal(number, handler)
        return
    action = ctypes.create_string_buffer(256)  # room for any platform's struct sigaction
    _sigaction(number, None, action)
    _signal.signal(number, handler)
    _sigaction(number, action, None)


def _says_not_main_thread(error: Any) -> bool:
    """Whether `_set_handler` itself raised a ValueError, and not a handler that ran inside it."""
    under = error.__traceback__.tb_next
    ours = under and not under.tb_next and under.tb_frame.f_code is _set_handler.__code__
    return bool(ours) and type(error) is ValueError


class SignalsHeld:
    """A `with` block at whose end the signals that arrived inside it are handled. It may nest."""

    __slots__ = ("_handlers", "_pending", "_thread")

    def __enter__(self) -> None:
        self._thread = 0
        thread = _thread.get_ident()
        if thread in holding:
            return
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, Any] = {}
        try:
            for number in _handled():
                self._handlers[number] = _signal.getsignal(number)
                _set_handler(number, self)
        except BaseException as error:
            self._restore()
            if not _says_not_main_thread(error):  # in which no handler runs
                raise
        self._thread = thread
        holding.add(thread)

    def __call__(self, number: int, frame: Any) -> None:
        """The replacement handler. Before and after the block, it passes the signal on."""
        if self._thread == _thread.get_ident():
            self._pending[number] = frame
        else:
            self._handlers[number](number, frame)

    def __exit__(self, *_: object) -> None:
        if not self._thread:
            return
        holding.discard(self._thread)
        try:
            self._thread = 0
            self._restore()
        except BaseException:
            self._restore()
            raise
        finally:
            if self._pending:
                self._deliver()

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:
                _set_handler(number, handler)

    def _deliver(self) -> None:
        number = min(self._pending)
        try:
            self._handlers[number](number, self._pending.pop(number))
        finally:
            if self._pending:
                self._deliver()


class SignalsResent(SignalsHeld):
    """For finalisers, whose exceptions Python drops: another thread sends the signals again."""

    __slots__ = ()

    def _deliver(self) -> None:
        for number in self._pending:
            if hasattr(_signal, "pthread_kill"):
                _thread.start_new_thread(_signal.pthread_kill, (_thread.get_ident(), number))
            else:
                _thread.start_new_thread(_thread.interrupt_main, (number,))  # type: ignore[arg-type]
