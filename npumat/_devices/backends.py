"""Finds a backend by name: one of ours, or an entry point in the group `npumat.backends`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from npumat._errors import DeviceError, Error, OpeningError, UnavailableError
from npumat._ffi.fork import NoFork, import_module
from npumat.backend import Backend

#: Our own backends, in the order of `auto`. Each is a package with an `_entry` module.
BUILT_IN = ("rknpu", "ascend", "levelzero", "emu")
_NUMBERED = ("ascend", "levelzero")
_ALIASES = {"cpu": "emu"}
_RESERVED = (*BUILT_IN, *_ALIASES, "auto", "fastest")
_GROUP = "npumat.backends"


class Entry(Protocol):
    """What an `_entry` module offers."""

    def open_backend(self, target: str | None, /, **options: Any) -> Backend:
        """Open the device NAME, or NAME:`target`."""

    def survey(self) -> list[dict[str, Any]]:
        """For each device that is here, its "device" name, its "backend", and facts to show."""


class _Plugin:
    """The Entry of a third-party backend."""

    def __init__(self, name: str, points: list[Any]) -> None:
        self._name, self._points = name, points

    def open_backend(self, target: str | None, /, **options: Any) -> Backend:
        values = sorted({point.value for point in self._points})
        source = f"the entry point {self._name} = {' or '.join(values)}"
        if len(values) > 1:
            raise UnavailableError(f"{source} is ambiguous; uninstall all but one")
        try:
            with NoFork():
                factory = self._points[0].load()
        except Exception as error:
            raise UnavailableError(f"{source} cannot be imported: {error!r}") from error
        try:
            backend = factory(**options) if callable(factory) else factory
        except Exception as error:
            if isinstance(error, Error) or (options and isinstance(error, (TypeError, ValueError))):
                raise
            raise UnavailableError(f"{source} raised {error!r}") from error
        if not (callable(factory) and isinstance(backend, Backend)):
            raise UnavailableError(
                f"{source} must be a Backend subclass, or a function that returns a backend"
            )
        return backend

    def survey(self) -> list[dict[str, Any]]:
        with closing(open_backend(self._name)) as backend:
            facts = {"name": self._name, **backend.describe()}
        return [{**facts, "device": self._name, "backend": self._name}]


def plugins() -> dict[str, _Plugin]:
    """The installed third-party backends, none of which is imported for this."""
    found: dict[str, list[Any]] = {}
    with NoFork():
        for point in import_module("importlib.metadata").entry_points(group=_GROUP):
            found.setdefault(point.name.lower(), []).append(point)
    usable = (
        name for name in sorted(found) if name not in _RESERVED and not set(name) & set(":,|")
    )
    return {name: _Plugin(name, found[name]) for name in usable}


def canonical(name: str) -> str:
    """The one spelling of a device's name; ValueError if it names none."""
    name = _ALIASES.get(name, name)
    backend, colon, target = name.partition(":")
    if backend in _NUMBERED and target.isdecimal():
        return f"{backend}:{int(target)}"
    if backend == "emu" and colon:
        chips = package_entry("emu").CHIPS
        if target not in chips:
            raise ValueError(f"device {name!r} names no chip; emu has {', '.join(chips)}")
    elif name not in BUILT_IN and name not in (installed := plugins()):
        known = ", ".join(["auto", "rknpu", "levelzero[:N]", "ascend[:N]", *installed, "emu"])
        raise ValueError(f"device {name!r} is unknown; use {known} or emu:CHIP")
    return name


def open_backend(name: str, /, **options: Any) -> Backend:
    """A new backend for a canonical name."""
    backend, _, target = name.partition(":")
    with while_opening():
        return entry(backend).open_backend(target or None, **options)


@contextmanager
def while_opening() -> Iterator[None]:
    """A device that lacks the means to open is unavailable."""
    try:
        yield
    except OpeningError:
        raise
    except DeviceError as error:
        raise OpeningError(error) from error
    except (OSError, MemoryError) as error:
        raise UnavailableError(f"opening it raised {error!r}") from error


def entry(backend: str) -> Entry:
    found: Entry | None = package_entry(backend) if backend in BUILT_IN else plugins().get(backend)
    if found is None:
        raise UnavailableError(f"no backend called {backend} is installed any more")
    return found


def package_entry(package: str) -> Any:
    """A built-in backend's `_entry` module, once it is sure that its package is ours."""
    with NoFork():
        spec = find_spec(package)
    folders = spec.submodule_search_locations or [] if spec else []
    if not any((Path(folder) / "_entry.py").is_file() for folder in folders):
        other = (spec.origin or ", ".join(folders)) if spec else None
        cause = f"is shadowed by {other}; remove or rename that" if other else "is missing"
        raise UnavailableError(f"npumat's package `{package}` {cause}, and reinstall npumat")
    return import_module(f"{package}._entry")
