"""Device names: opening them on first use, and choosing from a list."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from npumat._devices.backends import (
    BUILT_IN,
    canonical,
    entry,
    open_backend,
    plugins,
    while_opening,
)
from npumat._devices.connection import Connection
from npumat._devices.device import Device
from npumat._errors import DeviceError, Error, UnavailableError, UnsupportedError
from npumat._ffi.fork import NoFork, after_fork
from npumat._ffi.log import log, logs_info
from npumat.backend import Backend

T = TypeVar("T")
#: What `device=` takes.
DeviceLike: TypeAlias = "Device | str | Sequence[Device | str] | None"
Choice: TypeAlias = "tuple[Device | str, ...]"

_lock = threading.RLock()
_shared: dict[str, Device] = {}
#: Why each device that could not be opened is absent.
_absent: dict[str, str] = {}
#: The names that are being opened right now.
opening: list[str] = []


def device(name: DeviceLike | Backend = None, **options: Any) -> Device:
    """Open a device: `name`, or the first that is present in a list; by default NPUMAT_DEVICE's.

    Without options, a name always gives the one Device that `device=name` uses too. With options
    the Device is new. A `Backend` of your own becomes a Device as well.
    """
    if isinstance(name, Backend):
        if options:
            raise TypeError(f"a Backend takes its options itself, not {', '.join(options)}")
        return Device(name, type(name).__name__, None)
    choice = parse(name)
    if not options:
        return choose(choice, lambda *_: None)[1]
    if len(choice) != 1 or not isinstance(choice[0], str):
        raise ValueError(f"options ({', '.join(options)}) need the name of one device")
    return open_new(choice[0], options)


def devices() -> list[Device]:
    """The devices that are usable here: those of `auto`, in its order, and then third-party ones.

    Emulated chips are not listed.
    """
    names, found = [], []
    for backend in BUILT_IN:
        try:
            names += [facts["device"] for facts in entry(backend).survey()]
        except Error as error:
            log("info", "skipped %s: %s", backend, error)
    for name in (*names, *plugins()):
        try:
            found.append(device(name))
        except Error as error:
            log("info", "skipped %s: %s", name, error)
    return found


def parse(request: DeviceLike) -> Choice:
    """The Devices and checked names that `device=` lists."""
    if isinstance(request, str):
        return _parse_text(request)
    if request is None:
        try:
            return _parse_text(os.environ.get("NPUMAT_DEVICE", "").strip() or "auto")
        except ValueError as error:
            raise ValueError(f"NPUMAT_DEVICE: {error}") from None
    if isinstance(request, Device):
        return (request,)
    if isinstance(request, (list, tuple)) and all(isinstance(x, (str, Device)) for x in request):
        if not request:
            raise ValueError("device is an empty list")
        return tuple(item for part in request for item in parse(part))
    raise TypeError(f"device must be a Device, a name or a list of them, not {request!r}")


@lru_cache(maxsize=256)
def _parse_text(text: str) -> Choice:
    names: list[str] = []
    for name in filter(None, (part.strip().lower() for part in text.split(","))):
        names += map(canonical, BUILT_IN if name == "auto" else [name])
    if not names:
        raise ValueError(f"device {text!r} names no device")
    return tuple(dict.fromkeys(names))


def choose(
    choice: Choice, attempt: Callable[[Connection, Any], T], job: Any = None
) -> tuple[T, Device, dict[str, str]]:
    """`attempt(connection, job)` on the first device that is present and does not refuse.

    Gives its result, that device, and why each earlier one was skipped. Only a refusal moves on:
    a failed run is raised.
    """
    skipped: dict[str, str] = {}
    refused = False
    item: Any
    for item in choice:
        found = _shared.get(item) if type(item) is str else item
        if found is None or (found._connection.closed and found is not item):
            if item in _absent and len(choice) > 1:  # it is sought again only if named alone
                skipped[item] = _absent[item]
                continue
            try:
                found = _open_shared(item)
            except UnavailableError as error:
                if len(choice) == 1 and isinstance(error, DeviceError):
                    raise
                skipped[item] = str(error)
                continue
        try:
            result = attempt(found._connection, job)
        except UnsupportedError as error:
            skipped[found.name], refused = str(error), True
            continue
        if skipped and logs_info():
            for name, reason in skipped.items():
                log("info", "skipped %s for %s: %s", name, found.name, reason)
        return result, found, skipped
    reasons = "\n".join(f"{name}: {reason}" for name, reason in skipped.items())
    if not refused:
        raise UnavailableError(reasons)
    remedy = "" if "emu" in skipped else '\nList "emu" in device= too, to let the CPU do it.'
    raise UnsupportedError(reasons + remedy)


def _open_shared(name: str) -> Device:
    with _lock, NoFork():
        if name not in _shared or _shared[name]._connection.closed:
            try:
                _shared[name] = open_new(name, {})
            except UnavailableError as error:
                _absent[name] = str(error)
                raise
            _absent.pop(name, None)
        return _shared[name]


def open_new(name: str, options: dict[str, Any]) -> Device:
    with _lock, NoFork(), while_opening():
        opening.append(name)
        try:
            return Device(open_backend(name, **options), name, options)
        finally:
            opening.pop()


def _forget() -> None:
    """A forked child opens its own devices, and inherits no lock from a thread that it lacks."""
    global _lock
    _lock = threading.RLock()
    for name in [name for name, found in _shared.items() if found._connection.inherited]:
        del _shared[name]


after_fork(_forget)
device.__module__ = "npumat"  # what pickles of a Device name
