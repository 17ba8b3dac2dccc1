"""Device names: opening them on first use, and choosing from a list."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

from npumat._devices.device import Device
from npumat._errors import Error, UnavailableError, UnsupportedError
from npumat._ffi.signals import SignalsHeld
from npumat.backend import Backend

T = TypeVar("T")
#: What `device=` takes.
DeviceLike: TypeAlias = "Device | str | Sequence[Device | str] | None"
Choice: TypeAlias = "tuple[Device | str, ...]"

BACKENDS = ("rknpu", "ascend", "levelzero", "emu")
_NUMBERED = ("ascend", "levelzero")

logger = logging.getLogger("npumat")
_opening = threading.RLock()
_shared: dict[str, Device] = {}
_absent: dict[str, str] = {}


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
        return choose(choice, lambda found: found)[0]
    if len(choice) != 1 or not isinstance(choice[0], str):
        raise ValueError(f"options ({', '.join(options)}) need the name of one device")
    return open_new(choice[0], options)


def devices() -> list[Device]:
    """The devices that are usable here, in the order of `auto`. Emulated chips are not listed."""
    found = []
    for backend in BACKENDS:
        try:
            names = [facts["device"] for facts in entry(backend).survey()]
        except Error as error:
            logger.info("skipped %s: %s", backend, error)
            continue
        for name in names:
            try:
                found.append(device(name))
            except Error as error:
                logger.info("skipped %s: %s", name, error)
    return found


def parse(request: DeviceLike) -> Choice:
    """The Devices and checked names that `device=` lists."""
    if request is None:
        try:
            return _parse_text(os.environ.get("NPUMAT_DEVICE", "").strip() or "auto")
        except ValueError as error:
            raise ValueError(f"NPUMAT_DEVICE: {error}") from None
    if isinstance(request, Device):
        return (request,)
    if isinstance(request, str):
        return _parse_text(request)
    if isinstance(request, (list, tuple)) and all(isinstance(x, (str, Device)) for x in request):
        if not request:
            raise ValueError("device is an empty list")
        return tuple(item for part in request for item in parse(part))
    raise TypeError(f"device must be a Device, a name or a list of them, not {request!r}")


@lru_cache(maxsize=256)
def _parse_text(text: str) -> Choice:
    names: list[str] = []
    for name in filter(None, (part.strip().lower() for part in text.split(","))):
        names += map(_canonical, BACKENDS if name == "auto" else [name])
    if not names:
        raise ValueError(f"device {text!r} names no device")
    return tuple(dict.fromkeys(names))


def _canonical(name: str) -> str:
    backend, colon, target = name.partition(":")
    if backend in _NUMBERED and (target.isdecimal() or not colon):
        return f"{backend}:{int(target)}" if colon else backend
    if name in BACKENDS:
        return name
    if backend == "emu":
        chips = entry("emu").CHIPS
        if target in chips:
            return name
        raise ValueError(f"device {name!r} names no chip; emu has {', '.join(chips)}")
    raise ValueError(
        f"device {name!r} is unknown; use auto, rknpu, levelzero[:N], ascend[:N], emu or emu:CHIP"
    )


def choose(choice: Choice, attempt: Callable[[Device], T]) -> tuple[T, dict[str, str]]:
    """`attempt` on the first device that is present and does not refuse; and the others' reasons.

    Only a refusal moves on. A failed run is raised.
    """
    skipped: dict[str, str] = {}
    refused = False
    for item in choice:
        try:
            found = item if isinstance(item, Device) else _find(item, retry=len(choice) == 1)
        except UnavailableError as error:
            skipped[str(item)] = str(error)
            continue
        try:
            result = attempt(found)
        except UnsupportedError as error:
            skipped[found.name], refused = str(error), True
            continue
        for name, reason in skipped.items():
            logger.info("skipped %s for %s: %s", name, found.name, reason)
        return result, skipped
    reasons = "\n".join(f"{name}: {reason}" for name, reason in skipped.items())
    if not refused:
        raise UnavailableError(reasons)
    remedy = "" if "emu" in skipped else '\nList "emu" in device= too, to let the CPU do it.'
    raise UnsupportedError(reasons + remedy)


def first_present(choice: Choice) -> Device | None:
    """The first device of a list, if that is known already and there is nothing to log."""
    for item in choice:
        found = _shared.get(item) if isinstance(item, str) else item
        if found is not None:
            return None if found._guard.closed else found
        if item not in _absent or logger.isEnabledFor(logging.INFO):
            return None
    return None


def _find(name: str, *, retry: bool) -> Device:
    """The shared Device of that name. An absent one is sought again only if named alone."""
    found = _shared.get(name)
    if found is not None and not found._guard.closed:
        return found
    if not retry and name in _absent:
        raise UnavailableError(_absent[name])
    _watch_forks()
    with _opening:
        if name not in _shared or _shared[name]._guard.closed:
            try:
                _shared[name] = open_new(name, {})
            except UnavailableError as error:
                _absent[name] = str(error)
                raise
            _absent.pop(name, None)
        return _shared[name]


def open_new(name: str, options: dict[str, Any]) -> Device:
    package, _, target = name.partition(":")
    module = entry(package)
    _watch_forks()
    with _opening, SignalsHeld():
        return Device(module.open_backend(target or None, **options), name, options)


def entry(package: str) -> ModuleType:
    """A backend's entry module, once it is sure that its package is ours."""
    spec = find_spec(package)
    folders = spec.submodule_search_locations or [] if spec else []
    if not any((Path(folder) / "_entry.py").is_file() for folder in folders):
        other = (spec.origin or ", ".join(folders)) if spec else None
        cause = f"is shadowed by {other}; remove or rename that" if other else "is missing"
        raise UnavailableError(f"npumat's package `{package}` {cause}, and reinstall npumat")
    return import_module(f"{package}._entry")


@cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget)


def _forget() -> None:
    """A forked child opens its own devices, and inherits no lock from a thread that it lacks."""
    global _opening
    _opening = threading.RLock()
    for name in [name for name, found in _shared.items() if found._guard.inherited]:
        del _shared[name]
