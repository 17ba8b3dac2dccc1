"""Opens `levelzero[:N]`, and describes each device for `npumat probe`."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from levelzero._probe.discovery import available, find_gpu, resolve
from levelzero._records import DeviceInfo
from npumat._ffi.fork import NoFork
from npumat._ffi.library import Library
from npumat.backend import Backend


def open_backend(target: str | None, *, library: Library | None = None, **options: Any) -> Backend:
    if target is not None and not target.isdecimal():
        raise ValueError(f"device must be levelzero or levelzero:N, not 'levelzero:{target}'")
    lib = resolve(library)
    gpu = find_gpu(lib, int(target or 0))

    with NoFork():
        from levelzero._backend import LevelZeroBackend
    return LevelZeroBackend(lib, gpu, **options)


def survey(library: Library | None = None) -> list[dict[str, Any]]:
    lib = resolve(library)
    return [{**as_json(found.record), "library": lib.path} for found in available(lib)]


def as_json(record: DeviceInfo) -> dict[str, Any]:
    """A record as `npumat probe --json` shows it."""
    facts: dict[str, Any] = json.loads(json.dumps(asdict(record)))
    facts["ip_version"] = str(record.ip_version) if record.ip_version else None
    facts["spirv_version"] = "{}.{}".format(*record.spirv_version)
    facts["driver"]["api_version"] = "{}.{}".format(*record.driver.api_version)
    facts["sub_devices"] = [as_json(part) for part in record.sub_devices]
    return {"device": record.device, "backend": "levelzero", **facts}
