"""Serialises the librknnrt calls that create or destroy things."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from npumat._ffi.fork import NoFork, after_fork, without_fork

T = TypeVar("T")


class LibraryLock:
    """Lets one thread at a time create or destroy: doing so at once is blamed for kernel panics.

    A finaliser may run while its own thread holds the lock, so a destroy call never waits for it.
    The call joins a queue of pending releases, which the lock's holder runs before it leaves.

    Every call is a NoFork block. Most of them take one mutex inside the library, and a child that
    inherited it locked would hang.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: deque[Callable[[], None]] = deque()
        after_fork(self._pending.clear)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """A `with` block in which no other thread creates or destroys anything."""
        with NoFork():
            try:
                with self._lock:
                    self._run_pending_releases()
                    yield
            finally:
                self._run_if_unlocked()

    def shared(self, function: Callable[..., T], *arguments: Any) -> T:
        """For the calls that threads may make at once."""
        if self._pending:
            self.wait_for_releases()
        return without_fork(function, arguments)

    def release(self, call: Callable[[], int]) -> int:
        """The status of `call`, or 0 if another thread will make it."""
        codes = []
        with NoFork():
            self._pending.append(lambda: codes.append(call()))
            self._run_if_unlocked()
        return codes[0] if codes else 0

    def wait_for_releases(self) -> None:
        """Wait for the releases that were left to other threads."""
        if self._pending:
            with self.exclusive():
                pass

    def _run_if_unlocked(self) -> None:
        while self._pending and self._lock.acquire(blocking=False):
            try:
                self._run_pending_releases()
            finally:
                self._lock.release()

    def _run_pending_releases(self) -> None:
        while self._pending:
            try:
                self._pending[0]()  # it stays in the queue meanwhile, so that others wait for it
            finally:
                self._pending.popleft()


#: The process's one lock.
LOCK = LibraryLock()
