"""Finds the weights and handles that a stretch of code leaves open, on any device."""

from __future__ import annotations

import gc
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from npumat._devices.guard import guards
from npumat._devices.registry import open_new
from npumat._ffi.handles import Handle, observers


@contextmanager
def watching() -> Iterator[Callable[[], list[str]]]:
    """Gives a function that lists what the block has made so far, and not closed or dropped."""
    earlier = _weights()
    handles: weakref.WeakSet[Handle[Any]] = weakref.WeakSet()

    def observe(handle: Handle[Any]) -> None:
        if not _in_a_backend():
            handles.add(handle)

    def count() -> Counter[str]:
        kinds = [handle._resource.kind for handle in list(handles) if not handle.closed]
        return Counter(["prepared weight"] * len(_weights() - earlier) + kinds)

    def leaks() -> list[str]:
        if count():
            gc.collect()
        return [f"leak: {n} x {kind}, neither closed nor dropped" for kind, n in count().items()]

    observers.append(observe)
    try:
        yield leaks
    finally:
        observers.remove(observe)


def _weights() -> set[object]:
    return set().union(*(guard.residents for guard in list(guards) if not guard.closed))


def _in_a_backend() -> bool:
    """Whether a device is at work or being opened. It keeps what it makes until it closes."""
    if any(guard.busy for guard in list(guards)):
        return True
    callers = traceback.walk_stack(sys._getframe(1))  # this frame would make a cycle
    return any(frame.f_code is open_new.__code__ for frame, _ in callers)
