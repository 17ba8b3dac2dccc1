"""All that a fork changes. A child has its parent's locks and handles, but only one of its threads.

- `Origin` tells a child that something is its parent's.
- `NoFork` makes a fork wait while another thread holds a lock that the child could not replace:
  a module's import lock, or a vendor library's mutex.
- `after_fork` and `ProcessLock` let the child replace the locks that are ours.
"""

from __future__ import annotations

import importlib
import os
import sys
import time
from _thread import RLock, get_ident
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from npumat._errors import UnavailableError
from npumat._ffi.signals import SignalsHeld, holding

T = TypeVar("T")
#: After this long a fork goes ahead, whoever is inside a NoFork block.
_LONGEST_WAIT_SECONDS = 30
_POLL_SECONDS = 0.001

#: The threads that are inside a NoFork block, and those that are about to fork.
_inside: set[int] = set()
_forking: set[int] = set()
_child_hooks: list[Callable[[], None]] = []
_hooked = not hasattr(os, "register_at_fork")


class Origin:
    """The process in which something was made."""

    __slots__ = ("_pid",)

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child of that one."""
        return self._pid != os.getpid()

    def check(self, what: str) -> None:
        """Refuse to use `what` in a forked child."""
        if self._pid != os.getpid():
            raise UnavailableError(
                f"the {what} belongs to the process that this one was forked from; "
                "open it again here, or use the 'spawn' start method"
            )


class ProcessLock:
    """A re-entrant lock, of which each forked child has its own."""

    __slots__ = ("_locks",)

    def __init__(self) -> None:
        self._locks: dict[int, RLock] = {}

    def here(self) -> RLock:
        pid = os.getpid()
        return self._locks.get(pid) or self._locks.setdefault(pid, RLock())


class NoFork(SignalsHeld):
    """A `with` block that other threads' forks wait for. It may nest, and holds signals back."""

    __slots__ = ("_outermost",)

    def __enter__(self) -> None:
        SignalsHeld.__enter__(self)
        thread = get_ident()
        self._outermost = thread not in _inside
        if self._outermost:
            if not _hooked:
                _hook()
            _inside.add(thread)
            while _forking and thread not in _forking:
                _inside.discard(thread)
                time.sleep(_POLL_SECONDS)
                _inside.add(thread)

    def __exit__(self, *_: object) -> None:
        if self._outermost:
            _inside.discard(get_ident())
        SignalsHeld.__exit__(self)


def without_fork(function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    """A call in a NoFork block, which is quicker where signals are held already."""
    thread = get_ident()
    if _hooked and thread in holding and thread not in _inside:
        _inside.add(thread)
        try:
            if not _forking:
                return function(*arguments)
        finally:
            _inside.discard(thread)
    with NoFork():
        return function(*arguments)


def import_module(name: str) -> Any:
    """For every import that happens after `import npumat`."""
    with NoFork():
        return importlib.import_module(name)


def after_fork(hook: Callable[[], None]) -> None:
    """Call `hook` in each child that is forked after the first NoFork block."""
    _child_hooks.append(hook)


def _hook() -> None:
    global _hooked
    _hooked = True
    os.register_at_fork(before=_wait, after_in_parent=_resume, after_in_child=_reset)


def _wait() -> None:
    thread, start = get_ident(), time.monotonic()
    _forking.add(thread)
    # logging's own fork hook may have run first, and taken the lock that an import needs.
    logging_lock: Any = getattr(sys.modules.get("logging"), "_lock", None)
    if held := bool(_inside - {thread}) and logging_lock is not None and logging_lock._is_owned():
        logging_lock.release()
    try:
        for polls in count(1):
            if not _inside - {thread} or time.monotonic() - start > _LONGEST_WAIT_SECONDS:
                break
            time.sleep(_POLL_SECONDS)
            if polls % 100 == 0:  # a thread inside may need a lock from one that we keep outside
                _forking.discard(thread)
                time.sleep(5 * _POLL_SECONDS)
                _forking.add(thread)
    finally:
        if held:
            logging_lock.acquire()


def _resume() -> None:
    _forking.discard(get_ident())


def _reset() -> None:
    _forking.clear()
    _inside.intersection_update({get_ident()})
    for hook in _child_hooks:
        hook()
