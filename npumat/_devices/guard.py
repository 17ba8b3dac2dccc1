"""Gives a backend the calm that `npumat.backend` promises it, and owns what is loaded on it."""

from __future__ import annotations

import atexit
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from npumat._errors import Error, UnavailableError
from npumat._ffi.handles import forked_message
from npumat._ffi.signals import SignalsHeld
from npumat.backend import Backend, Experts, Weight

T = TypeVar("T")
CLOSED = "the prepared weight is closed"
_EXIT_WAIT_SECONDS = 10
guards: weakref.WeakSet[Guard] = weakref.WeakSet()


class Guard:
    """The only way into one backend."""

    def __init__(self, backend: Backend, name: str) -> None:
        self.backend = backend
        self.name = name
        self.closed = False
        self._open_door = backend.thread_safe
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self.busy = False
        self._shut = False
        self._live: set[Weight | Experts] = set()
        self._dropped: deque[Weight | Experts] = deque()
        #: A token for each WeightHandle that is neither closed nor collected.
        self.residents: set[object] = set()

    @property
    def inherited(self) -> bool:
        """Whether it came through a fork, and cannot be used here."""
        return not self._open_door and self._pid != os.getpid()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._open_door:
            self._check_open()
            return function(*arguments)
        if self._pid != os.getpid():
            raise UnavailableError(forked_message(f"device {self.name}"))
        with self._lock, SignalsHeld():
            if self.busy:
                raise Error(f"device {self.name} was called again from inside one of its calls")
            self.busy = True
            try:
                self._check_open()
                self._sweep()
                return function(*arguments)
            finally:
                self._leave()

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError(f"device {self.name} is closed")

    def load(self, load: Callable[[], Weight | Experts | None]) -> WeightHandle | None:
        """Run a backend's load, and own the result before anything can interrupt."""

        def adopt() -> WeightHandle | None:
            loaded = load()
            if loaded is None:
                return None
            if not self._open_door:
                self._live.add(loaded)
            return WeightHandle(self, loaded)

        return self.call(adopt)

    def release(self, loaded: Weight | Experts, token: object, wait: float) -> None:
        """Close a weight if the backend is free within `wait` seconds, and else when it is."""
        self.residents.discard(token)
        if not (self._open_door or self.inherited):
            self._dropped.append(loaded)
            self._tidy(wait)

    def close(self, wait: float = -1) -> None:
        """Refuse further calls, and free everything once the call in progress has ended."""
        if self.inherited:
            return
        self.closed = True
        if not self._open_door:
            self._tidy(wait)

    def _tidy(self, timeout: float) -> None:
        if not self._lock.acquire(timeout=timeout):
            return
        try:
            if not self.busy:  # else this is a finaliser or a signal handler, inside a call
                with SignalsHeld():
                    self.busy = True
                    self._leave()
        finally:
            self._lock.release()

    def _leave(self) -> None:
        """Free what was closed or dropped while the backend was busy."""
        try:
            shutting = self.closed and not self._shut
            if shutting:
                self._shut = True
                self._dropped.extend(self._live)
            self._sweep()
            if shutting:
                _quietly(self.backend.close)
        finally:
            self.busy = False

    def _sweep(self) -> None:
        while self._dropped:
            loaded = self._dropped.popleft()
            if loaded in self._live:
                self._live.remove(loaded)
                _quietly(loaded.close)

    def close_with(self, owner: object) -> None:
        """Close when `owner` is collected, or at exit."""
        weakref.finalize(owner, self.close).atexit = False
        guards.add(self)
        _watch_exit()


class WeightHandle:
    """A weight on a device. Dropping it frees it."""

    __slots__ = ("__weakref__", "_finalizer", "_guard", "_loaded", "_token")

    def __init__(self, guard: Guard, loaded: Weight | Experts) -> None:
        self._guard = guard
        self._loaded: Any = loaded
        self._token = object()
        guard.residents.add(self._token)
        # Unlike __del__, this leaves no code to run once closed, where Ctrl-C would be swallowed.
        self._finalizer = weakref.finalize(self, guard.release, loaded, self._token, 0)
        self._finalizer.atexit = False

    def multiply(self, a: Any, other: Any) -> Any:
        return self._guard.call(self._use, "multiply", a, other)

    def read(self) -> Any:
        return self._guard.call(self._use, "read")

    def _use(self, method: str, *arguments: Any) -> Any:
        loaded = self._loaded
        if loaded is None:
            raise ValueError(CLOSED)
        return getattr(loaded, method)(*arguments)

    def close(self) -> None:
        with SignalsHeld():
            loaded, self._loaded = self._loaded, None  # first, so that no call starts on it
            if loaded is not None and self._finalizer.detach():
                self._guard.release(loaded, self._token, -1)


def _quietly(close: Callable[[], None]) -> None:
    """A handle is gone even if freeing it failed, and no result depends on that."""
    try:
        close()
    except Error as error:
        logging.getLogger("npumat").warning("while freeing: %s", error)


@cache
def _watch_exit() -> None:
    # After weakref's own hook, so that backends close before their handles' finalisers run.
    atexit.register(_close_all)


def _close_all() -> None:
    for guard in list(guards):
        if not guard.backend.thread_safe:
            guard.close(_EXIT_WAIT_SECONDS)
