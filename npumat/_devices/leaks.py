"""Finds the weights and handles that a stretch of code leaves open, on any device."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from npumat._devices.guard import Guard, guards
from npumat._devices.registry import opening
from npumat._ffi.handles import Handle, observers

#: Weights that only took the place of older ones.
_replacements: set[object] = set()


@contextmanager
def replacing() -> Iterator[None]:
    """The weights that this block makes are no leak of the code that is being watched."""
    earlier = _weights(None)
    yield
    _replacements.intersection_update(earlier)
    _replacements.update(_weights(None) - earlier)


@contextmanager
def watching(only: Guard | None = None) -> Iterator[Callable[[], list[str]]]:
    """Gives a function that lists what the block has made so far, and not closed or dropped.

    With `only`, weights on other devices do not count.
    """
    earlier = _weights(only)
    handles: weakref.WeakSet[Handle[Any]] = weakref.WeakSet()

    def observe(handle: Handle[Any]) -> None:
        if not _in_a_backend():
            handles.add(handle)

    def count() -> Counter[str]:
        kinds = [handle._resource.kind for handle in list(handles) if not handle.closed]
        return Counter(["prepared weight"] * len(_weights(only) - earlier - _replacements) + kinds)

    def leaks() -> list[str]:
        if count():
            gc.collect()
        return [f"leak: {n} x {kind}, neither closed nor dropped" for kind, n in count().items()]

    observers.append(observe)
    try:
        yield leaks
    finally:
        observers.remove(observe)


def _weights(only: Guard | None) -> set[object]:
    watched = list(guards) if only is None else [only]
    return set().union(*(guard.weights for guard in watched if not guard.closed))


def _in_a_backend() -> bool:
    """Whether a device is at work or being opened. It keeps what it makes until it closes."""
    return bool(opening) or any(guard.busy for guard in list(guards))
