"""A virtual CANN: Huawei's runtime, aclnn and aclop functions, written from their documentation."""

from __future__ import annotations

from typing import Any

from emu._faults import Faults
from emu._runtime import Runtime
from npumat._ffi.fork import NoFork, import_module
from npumat.backend import Backend


def create_runtime(
    chip: str, faults: Faults | None = None, *, soc: str | None = None, devices: int = 1
) -> Runtime:
    """`soc`, a name as from aclrtGetSocName, makes it another chip; `devices` counts cards."""
    with NoFork():
        from emu._cann._library import VirtualCann
    return VirtualCann(chip, faults, soc, devices)


def open_backend(runtime: Runtime, **options: Any) -> Backend:
    entry = import_module("ascend._entry")
    backend: Backend = entry.open_backend(None, library=runtime.lib, **options)
    return backend
