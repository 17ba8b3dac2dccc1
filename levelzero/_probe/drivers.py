"""Initialises Level Zero, and lists its drivers.

There are two routes: zeInit with zeDriverGet, and zeInitDrivers. Intel's header calls it undefined
to use both zeDriverGet and zeInitDrivers. The first route is deprecated, but it is the one that
serves alone: zeInitDrivers silently skips a driver older than 24.48, such as the legacy1 driver.
"""

from __future__ import annotations

import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from levelzero._capi import check, new_struct
from levelzero._probe import diagnosis
from levelzero._probe.queries import fetch
from npumat import DeviceError, UnavailableError
from npumat._ffi.fork import Origin
from npumat._ffi.library import Library


@dataclass
class _Loader:
    """What is known of one library. The lock also guards the loader's own lists of drivers."""

    origin: Origin = field(default_factory=Origin)
    lock: threading.RLock = field(default_factory=threading.RLock)
    #: Kept, so that a later probe cannot take the other route.
    drivers: list[Any] = field(default_factory=list)


_loaders: weakref.WeakKeyDictionary[Library, _Loader] = weakref.WeakKeyDictionary()


def list_drivers(lib: Library) -> list[Any]:
    """The driver handles, by zeInit or, if that has none, by zeInitDrivers."""
    loader = _loaders.setdefault(lib, _Loader())
    loader.origin.check("Level Zero driver")
    with loader.lock:
        if not loader.drivers:
            try:
                loader.drivers = _initialise(lib)
            except UnavailableError:
                _loaders.pop(lib, None)  # nothing was started, so a forked child may try again
                raise
        return loader.drivers


def add_hidden_drivers(lib: Library) -> bool:
    """Make `list_drivers` include those that only zeInitDrivers finds. True if there were any.

    The flags of a process's first zeInit hold for good, so a library that asked for NPUs alone has
    hidden the GPUs from that route. This mixes the routes: call it only when no GPU was found.
    """
    loader = _loaders[lib]
    with loader.lock:
        hidden = [driver for driver in _init_drivers(lib) if driver not in loader.drivers]
        loader.drivers = loader.drivers + hidden
    return bool(hidden)


def _initialise(lib: Library) -> list[Any]:
    status = lib.zeInit(0)  # 0 excludes no type of driver
    try:
        drivers = [] if status else fetch(lib, "zeDriverGet", "ze_driver_handle_t", optional=True)
        if found := list(drivers) or _init_drivers(lib):
            return found
        check("zeInit", status)
    except DeviceError as error:
        raise UnavailableError(diagnosis.explain(lib.path, str(error))) from None
    raise UnavailableError(diagnosis.explain(lib.path, "it lists no driver"))


def _init_drivers(lib: Library) -> list[Any]:
    """What zeInitDrivers finds: nothing, if it fails or the loader is too old to have it."""
    if hasattr(lib, "zeInitDrivers"):
        flags = lib.ZE_INIT_DRIVER_TYPE_FLAG_GPU | lib.ZE_INIT_DRIVER_TYPE_FLAG_NPU
        wanted = new_struct("ze_init_driver_type_desc_t", "INIT_DRIVER_TYPE_DESC", flags=flags)
        with suppress(DeviceError):
            return list(fetch(lib, "zeInitDrivers", "ze_driver_handle_t", after=[wanted]))
    return []
