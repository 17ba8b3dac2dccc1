"""Opens `levelzero[:N]`, and describes each device for `npumat probe`."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from levelzero._discovery import Found, discover, resolve
from levelzero._records import DeviceInfo
from npumat._errors import DeviceError, UnavailableError
from npumat._library import Library
from npumat.backend import Backend


def open_backend(target: str | None, *, library: Library | None = None, **options: Any) -> Backend:
    if target is not None and not target.isdecimal():
        raise ValueError(f"device must be levelzero or levelzero:N, not 'levelzero:{target}'")
    lib = resolve(library)
    name = f"levelzero:{int(target or 0)}"
    devices = {found.record.device: found for found in _discover(lib)}
    if name not in devices:
        raise UnavailableError(f"there is no {name}; Level Zero has {', '.join(devices)}")
    driver, device, record = devices[name]
    if record.kind != "gpu":
        what = "an Intel NPU" if record.kind == "npu" else f"of type {record.kind}"
        raise UnavailableError(f"{name} ({record.name}) is {what}, which cannot run GPU kernels")

    from levelzero._backend import LevelZeroBackend

    backend: Backend = LevelZeroBackend(lib, driver, device, record, **options)
    return backend


def survey(library: Library | None = None) -> list[dict[str, Any]]:
    lib = resolve(library)
    return [{**as_json(found.record), "library": lib.path} for found in _discover(lib)]


def as_json(record: DeviceInfo) -> dict[str, Any]:
    """A record as `npumat probe --json` shows it."""
    facts: dict[str, Any] = json.loads(json.dumps(asdict(record)))
    facts["ip_version"] = str(record.ip_version) if record.ip_version else None
    facts["spirv_version"] = "{}.{}".format(*record.spirv_version)
    facts["driver"]["api_version"] = "{}.{}".format(*record.driver.api_version)
    facts["sub_devices"] = [as_json(part) for part in record.sub_devices]
    return {"device": record.device, "backend": "levelzero", **facts}


def _discover(lib: Library) -> list[Found]:
    """A driver that cannot describe its devices has none that we could use."""
    try:
        return discover(lib)
    except DeviceError as error:
        raise UnavailableError(f"{lib.path} cannot list its devices: {error}") from error
