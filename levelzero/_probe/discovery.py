"""Finds the devices of Level Zero, and pairs the handles of each device with its record."""

from __future__ import annotations

import ctypes
import os
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from levelzero._capi import VARIABLE, find_loader, load
from levelzero._probe import diagnosis
from levelzero._probe.drivers import add_hidden_drivers, list_drivers
from levelzero._probe.queries import fetch, read_device, read_driver
from levelzero._records import DeviceInfo, DriverInfo
from npumat import DeviceError, UnavailableError
from npumat._ffi.fork import NoFork
from npumat._ffi.library import Library, SharedObject


class FoundDevice(NamedTuple):
    """A device. Neither handle is ever freed: both last as long as the process."""

    driver: Any
    device: Any
    record: DeviceInfo


def probe(lib: Library | None = None) -> tuple[DeviceInfo, ...]:
    """Every Level Zero device: discrete GPUs, then integrated ones, then others such as NPUs.

    Raises UnavailableError, with the cause and the fix, if there is none. `lib` stands in for
    the system's loader. It runs in the calling process, and a failed query raises DeviceError.
    """
    return tuple(found.record for found in discover(resolve(lib)))


def resolve(library: Library | None) -> Library:
    """`library`, or the system's loader. A machine with no device finds out without parsing C."""
    if library is not None:
        if not isinstance(library, Library):
            raise TypeError(f"lib must be such as levelzero.load() returns, not {library!r}")
        return library
    try:
        loader = find_loader()
    except UnavailableError as error:
        if os.environ.get(VARIABLE):
            raise
        raise UnavailableError("; ".join([str(error), *diagnosis.hardware_causes()])) from None
    if diagnosis.has_no_device_file() and (code := _init_without_cffi(loader)):
        raise UnavailableError(diagnosis.explain(loader.path, f"zeInit returned {code:#x}"))
    return load()


@cache
def _init_without_cffi(loader: SharedObject) -> int:
    address = loader.address_of("zeInit") or 0
    return int(ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_uint32)(address)(0))


def discover(lib: Library) -> list[FoundDevice]:
    """The devices of every driver that answers, in the order of their npumat names."""
    with NoFork():  # the loader holds a mutex while it starts its drivers
        found = _find_devices(lib)
        if not any(each.record.kind == "gpu" for each in found) and add_hidden_drivers(lib):
            found = _find_devices(lib)
    if not found:
        raise UnavailableError(diagnosis.explain(lib.path, "its drivers list none"))
    return found


def _find_devices(lib: Library) -> list[FoundDevice]:
    found: list[FoundDevice] = []
    failures: list[DeviceError] = []
    seen: set[bytes] = set()
    for driver in list_drivers(lib):
        try:
            info, uuid = read_driver(lib, driver)
            if any(uuid) and uuid in seen:  # one driver under two handles
                continue
            devices = fetch(lib, "zeDeviceGet", "ze_device_handle_t", driver)
            found += [FoundDevice(driver, each, _describe(lib, info, each)) for each in devices]
            seen.add(uuid)
        except DeviceError as error:
            failures.append(error)
    if failures and not any(each.record.kind == "gpu" for each in found):
        raise failures[0]
    found.sort(key=lambda each: (each.record.kind != "gpu", each.record.integrated))
    notes = tuple(f"another driver was left out: {error}" for error in failures)
    return [
        each._replace(record=_named(each.record, f"levelzero:{index}", notes))
        for index, each in enumerate(found)
    ]


def available(lib: Library) -> list[FoundDevice]:
    """As `discover`, but a driver that fails to describe its devices gives UnavailableError."""
    try:
        return discover(lib)
    except DeviceError as error:
        raise UnavailableError(f"{lib.path} cannot list its devices: {error}") from error


def find_gpu(lib: Library, index: int) -> FoundDevice:
    devices, name = available(lib), f"levelzero:{index}"
    if index >= len(devices):
        names = ", ".join(each.record.device for each in devices)
        raise UnavailableError(f"there is no {name}; Level Zero has {names}")
    record = devices[index].record
    if record.kind != "gpu":
        what = "an Intel NPU" if record.kind == "npu" else f"of type {record.kind}"
        raise UnavailableError(f"{name} ({record.name}) is {what}, which cannot run GPU kernels")
    return devices[index]


def _describe(lib: Library, driver: DriverInfo, device: Any) -> DeviceInfo:
    record = read_device(lib, device, driver)
    if record.kind != "gpu":
        return record
    parts = fetch(lib, "zeDeviceGetSubDevices", "ze_device_handle_t", device, optional=True)
    return replace(record, sub_devices=tuple(read_device(lib, part, driver) for part in parts))


def _named(record: DeviceInfo, name: str, notes: tuple[str, ...] = ()) -> DeviceInfo:
    parts = tuple(_named(part, f"{name}.{index}") for index, part in enumerate(record.sub_devices))
    return replace(record, device=name, sub_devices=parts, notes=record.notes + notes)
