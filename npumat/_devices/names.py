"""What `device=` says: a list of devices, some of which may be alternatives."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeAlias

from npumat._devices.backends import BUILT_IN, canonical
from npumat._devices.device import Device

#: What `device=` takes.
DeviceLike: TypeAlias = "Device | str | Sequence[Device | str] | None"
Choice: TypeAlias = "tuple[Device | str, ...]"

#: As `npumat.defaults` has set it.
default_device: ContextVar[DeviceLike] = ContextVar("npumat device", default=None)
#: As the pytest plugin has set it, for all threads. Weights that named no device follow it.
imposed_device: str | None = None


class Alternatives(tuple["Device | str", ...]):
    """A Choice with a `|` in it. Whoever has no estimates takes it as a plain list."""

    #: What the commas separate.
    groups: tuple[Choice, ...]
    #: The engine's cache.
    rankings: dict[Any, Any]


def parse(request: DeviceLike) -> Choice:
    """The Devices and checked names that `device=` lists."""
    if isinstance(request, str):
        return _parse_text(request)
    if request is None:
        if (default := default_device.get()) is not None:
            return parse(default)
        try:
            return _parse_text(
                os.environ.get("NPUMAT_DEVICE", "").strip() or imposed_device or "auto"
            )
        except ValueError as error:
            raise ValueError(f"NPUMAT_DEVICE: {error}") from None
    if isinstance(request, Device):
        return (request,)
    if isinstance(request, (list, tuple)) and all(isinstance(x, (str, Device)) for x in request):
        if not request:
            raise ValueError("device is an empty list")
        return _choice(group for part in request for group in groups_of(parse(part)))
    raise TypeError(f"device must be a Device, a name or a list of them, not {request!r}")


def as_given(request: DeviceLike) -> DeviceLike:
    """A checked `device=` in a form to keep, which the caller cannot change."""
    return request if request is None or isinstance(request, (str, Device)) else tuple(request)


def groups_of(choice: Choice) -> tuple[Choice, ...]:
    return choice.groups if isinstance(choice, Alternatives) else tuple((x,) for x in choice)


@lru_cache(maxsize=256)
def _parse_text(text: str) -> Choice:
    groups: list[list[str]] = []
    for part in filter(None, (part.strip().lower() for part in text.split(","))):
        names = [name.strip() for name in part.split("|")]
        if "" in names:
            raise ValueError(f"device {text!r} needs a name on each side of |")
        if names == ["auto"]:
            groups += [[name] for name in BUILT_IN]
        else:
            every = (BUILT_IN if name in ("auto", "fastest") else [name] for name in names)
            groups.append([canonical(name) for some in every for name in some])
    if not groups:
        raise ValueError(f"device {text!r} names no device")
    return _choice(dict.fromkeys(tuple(dict.fromkeys(group)) for group in groups))


def _choice(groups: Iterable[Choice]) -> Choice:
    listed = tuple(groups)
    items = tuple(item for group in listed for item in group)
    if len(items) == len(listed):
        return items
    choice = Alternatives(items)
    choice.groups, choice.rankings = listed, {}
    return choice
