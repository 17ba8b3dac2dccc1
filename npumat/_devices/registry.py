"""Opens devices on first use, and chooses from a list."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from npumat._devices.backends import BUILT_IN, entry, open_backend, plugins, while_opening
from npumat._devices.connection import Connection
from npumat._devices.device import Device
from npumat._devices.names import Choice, DeviceLike, parse
from npumat._errors import DeviceError, Error, UnavailableError, UnsupportedError
from npumat._ffi.fork import NoFork, after_fork
from npumat._ffi.log import log, logs_info
from npumat.backend import Backend

T = TypeVar("T")

_lock = threading.RLock()
_shared: dict[str, Device] = {}
#: Why each device that could not be opened is absent.
_absent: dict[str, str] = {}
#: The names that are being opened right now.
opening: list[str] = []
#: How many shared devices have been opened so far.
openings = 0


def device(name: DeviceLike | Backend = None, **options: Any) -> Device:
    """Open a device: `name`, or the first that is present in a list; by default the usual one.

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


def present(item: Device | str) -> Device | None:
    """One device of a list, as `choose` would find it."""
    if isinstance(item, Device):
        return item
    try:
        return None if item in _absent else _open_shared(item)
    except UnavailableError:
        return None


def _open_shared(name: str) -> Device:
    global openings
    with _lock, NoFork():
        if name not in _shared or _shared[name]._connection.closed:
            try:
                _shared[name] = open_new(name, {})
            except UnavailableError as error:
                _absent[name] = str(error)
                raise
            _absent.pop(name, None)
            openings += 1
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
