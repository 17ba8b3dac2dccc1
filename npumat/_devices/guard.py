"""Serialises the calls to one backend, and owns the weights that are loaded on it."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from npumat._devices.weight_handle import WeightHandle
from npumat._errors import AbsentError, Error
from npumat._ffi.fork import Origin
from npumat._ffi.log import log
from npumat._ffi.signals import SignalsHeld, SignalsResent
from npumat.backend import Backend, Experts, Mode, Weight

T = TypeVar("T")
_EXIT_WAIT_SECONDS = 10
guards: weakref.WeakSet[Guard] = weakref.WeakSet()


class Guard:
    """The only way into one backend. It keeps the promises that `npumat.backend` makes."""

    def __init__(self, backend: Backend, name: str) -> None:
        self.backend = backend
        self.name = name
        self._title = f"device {name}"
        self.closed = False
        self.busy = False
        #: A weak reference to each WeightHandle that is neither closed nor collected.
        self.weights: set[object] = set()
        self._thread_safe = backend.thread_safe
        #: Whether `call` would do nothing but call. Small products then skip it.
        self.unguarded = self._thread_safe
        self._origin = Origin()
        self._lock = threading.RLock()
        self._backend_closed = False
        #: What must be closed some day, with the reference that notices its handle being dropped.
        self._live: dict[object, tuple[Weight | Experts, object]] = {}
        #: The keys in `_live` that are to be closed as soon as the backend is free.
        self._dropped: deque[object] = deque()

    @property
    def inherited(self) -> bool:
        """Whether it came through a fork, and cannot be used here."""
        return not self._thread_safe and self._origin.inherited

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        if self.unguarded:
            return function(*arguments)
        if not self._thread_safe:
            self._origin.check(self._title)
        with self._lock, SignalsHeld():
            if self.busy:
                raise Error(f"{self._title} was called again from inside one of its calls")
            if self.closed:
                raise ValueError(f"{self._title} is closed")
            self.busy = True
            try:
                if self._dropped:
                    self._sweep()
                return function(*arguments)
            finally:
                if self._dropped or self.closed:
                    self._leave()
                self.busy = False

    def load(self, load: Callable[[], Weight | Experts | None]) -> WeightHandle | None:
        """Run a backend's load, and own the result before anything can interrupt."""

        def adopt() -> WeightHandle | None:
            loaded = load()
            return None if loaded is None else WeightHandle(self, loaded)

        return self.call(adopt)

    def track(self, handle: WeightHandle, loaded: Weight | Experts) -> object:
        """Count a weight until `release` gets the key that this returns, or `handle` is dropped.

        The accounts are kept by callbacks that are C functions, which no signal can interrupt.
        """
        self.weights.add(weakref.ref(handle, self.weights.discard))
        key = weakref.ref(handle, None if self._thread_safe else self._dropped.append)
        hash(key)  # which is only possible while `handle` lives
        if not self._thread_safe:
            self._live[key] = loaded, weakref.ref(handle, lambda _: self._collect(key))
        return key

    def release(self, key: object, wait: float) -> None:
        """Close a weight if the backend is free within `wait` seconds, and else when it is."""
        self.weights.discard(key)  # weak references to one live object are equal
        if not (self._thread_safe or self.inherited):
            self._dropped.append(key)
            self._tidy(wait)

    def _collect(self, key: object) -> None:
        with SignalsResent():
            self.release(key, 0)

    def close(self, wait: float = -1) -> None:
        """Refuse further calls, and free everything once the call in progress has ended."""
        if self._thread_safe:
            self.closed, self.unguarded = True, False
        elif not self.inherited:
            with SignalsHeld():
                self.closed = True
                self._tidy(wait)

    def _tidy(self, timeout: float) -> None:
        with SignalsHeld():
            if not self._lock.acquire(timeout=timeout):
                return
            try:
                if not self.busy:  # else this is a finaliser, inside a call
                    self.busy = True
                    self._leave()
            finally:
                self._lock.release()

    def _leave(self) -> None:
        """Free what was closed or dropped while the backend was busy."""
        try:
            closing = self.closed and not self._backend_closed
            if closing:
                self._backend_closed = True
                self._dropped.extend(self._live)
            self._sweep()
            if closing:
                _quietly(self.backend.close)
        finally:
            self.busy = False

    def _sweep(self) -> None:
        while self._dropped:
            if found := self._live.pop(self._dropped.popleft(), None):
                _quietly(found[0].close)

    def close_with(self, owner: object) -> None:
        """Close when `owner` is collected, or at exit."""
        guards.add(self)
        if not self._thread_safe:
            weakref.finalize(owner, self._close_dropped).atexit = False
            _watch_exit()

    def _close_dropped(self) -> None:
        with SignalsResent():
            self.close()


def load(backend: Backend, mode: Mode, b: Any, keep: bool) -> Weight:
    """A matrix or a batch of them, loaded for `mode`. Call it through the backend's Guard."""
    if b.ndim == 2:
        backend.check(mode, b)
        return backend.load(mode, b, keep=keep)
    weight = backend.load_batch(mode, b, keep=keep)
    if weight is None:
        raise AbsentError(f"it has no batched product for {mode}")
    return weight


def load_writable(backend: Backend, mode: Mode, b: Any) -> Weight:
    """The same, for a weight that is kept and written to."""
    if b.ndim == 2:
        backend.check(mode, b)
    weight = backend.load_writable(mode, b)
    if weight is None:
        raise AbsentError(f"it has no batched product for {mode}")
    return weight


def _quietly(close: Callable[[], None]) -> None:
    """A handle is gone even if freeing it failed, and no result depends on that."""
    try:
        close()
    except Error as error:
        log("warning", "while freeing: %s", error)


@cache
def _watch_exit() -> None:
    # After weakref's own hook, so that backends close before their handles' finalisers run.
    atexit.register(_close_all)


def _close_all() -> None:
    for guard in list(guards):
        if not guard.backend.thread_safe:
            guard.close(_EXIT_WAIT_SECONDS)
