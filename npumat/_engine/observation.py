"""What the pytest plugin sees of products."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from npumat._devices.device import Device
from npumat._devices.names import Choice
from npumat._engine.estimate import Work

T = TypeVar("T")


class Product(NamedTuple):
    """One finished call of `matmul`, of a prepared weight, or of any other operation."""

    device: Device
    #: The devices that it was allowed, and why some were passed over.
    choice: Choice
    skipped: Mapping[str, str]
    #: None for an operation whose time has no model.
    work: Work | None
    #: Whether this was no product, but the preparing of a weight for that work.
    preparing: bool = False


#: Each is called with every Product, in the thread that asked for it.
observers: list[Callable[[Product], None]] = []


def observed(
    found: tuple[T, Device, Mapping[str, str]],
    choice: Choice,
    work: Work | None = None,
    *,
    preparing: bool = False,
) -> T:
    """The result in what `choose` has returned, once the observers know of it."""
    result, device, skipped = found
    for observe in tuple(observers):
        observe(Product(device, choice, skipped, work, preparing))
    return result
