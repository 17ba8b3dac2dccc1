"""Who may be inside librknnrt at one time."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from npumat._ffi.signals import SignalsHeld

T = TypeVar("T")


class LibraryLock:
    """Lets one thread at a time create or destroy: doing so at once is blamed for kernel panics.

    Finalisers run at any moment, so a release never waits. It is left to whoever is inside, and
    stays in the queue until it has ended.

    A fork waits until nobody is inside. Most of the library's calls take one mutex, and a child
    that inherited it locked would hang.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[Callable[[], None]] = deque()
        self._running: set[int] = set()
        self._forking = False
        os.register_at_fork(
            before=self._empty, after_in_parent=self._reopen, after_in_child=self._disown
        )

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """A `with` block in which no other thread creates or destroys anything."""
        try:
            with self._lock:
                self._run_pending_releases()
                yield
        finally:
            self._drain()

    def shared(self, function: Callable[..., T], *arguments: Any) -> T:
        """For the calls that threads may make at once. `function` must not take a turn."""
        thread = threading.get_ident()
        try:
            self._running.add(thread)
            if self._waiting or self._forking:
                self._running.discard(thread)
                with self.exclusive():
                    self._running.add(thread)
            return function(*arguments)
        finally:
            self._running.discard(thread)

    def release(self, call: Callable[[], int]) -> int:
        """The status of `call`, or 0 if another thread will make it."""
        codes = []
        self._waiting.append(lambda: codes.append(call()))
        self._drain()
        return codes[0] if codes else 0

    def wait_for_releases(self) -> None:
        """Wait for the releases that were left to other threads, as `turn` and `run` do first."""
        if self._waiting:
            with self.exclusive():
                pass

    def _drain(self) -> None:
        while self._waiting and self._lock.acquire(blocking=False):
            try:
                self._run_pending_releases()
            finally:
                self._lock.release()

    def _run_pending_releases(self) -> None:
        while self._waiting:
            with SignalsHeld():
                try:
                    self._waiting[0]()
                finally:
                    self._waiting.popleft()

    def _empty(self) -> None:
        self._lock.acquire()
        self._forking = True
        while self._running - {threading.get_ident()}:
            time.sleep(0.001)

    def _reopen(self) -> None:
        self._forking = False
        self._lock.release()
        self._drain()

    def _disown(self) -> None:
        self._waiting.clear()
        self._running.clear()
        self._reopen()


_shared: dict[str, LibraryLock] = {}


def library_lock() -> LibraryLock:
    """The process's one, made at first use. Threads that race for that get the same."""
    return _shared.get("one") or _shared.setdefault("one", LibraryLock())
