"""Finds the weights and handles that a stretch of code leaves open, on any device."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from npumat._devices.guard import guards
from npumat._devices.registry import opening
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
    return set().union(*(guard.weights for guard in list(guards) if not guard.closed))


def _in_a_backend() -> bool:
    """Whether a device is at work or being opened. It keeps what it makes until it closes."""
    return bool(opening) or any(guard.busy for guard in list(guards))
