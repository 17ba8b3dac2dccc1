"""A virtual Level Zero runtime for the Intel GPUs of `emu:CHIP`."""

from __future__ import annotations

from typing import Any

from emu._faults import Faults
from emu._runtime import Runtime
from emu._ze.compute import ComputeRuntime
from levelzero import _entry
from npumat.backend import Backend


def create_runtime(chip: str, faults: Faults | None = None, **options: Any) -> Runtime:
    return ComputeRuntime(chip, faults, **options)


def open_backend(runtime: Runtime, **options: Any) -> Backend:
    return _entry.open_backend(None, library=runtime.lib, **options)
