"""Intel GPUs through oneAPI Level Zero: the C API, a capability probe, and a matmul backend."""

from __future__ import annotations

from typing import Any

from levelzero._capi import get_ffi as _get_ffi
from levelzero._capi import load
from levelzero._objects.commands import CommandList
from levelzero._objects.handles import Buffer, Context, Kernel, Module
from levelzero._probe.discovery import probe
from levelzero._records import DeviceInfo, DotProduct

# `ffi` and `lib` are left out, so that `import *` loads nothing.
__all__ = [
    "Buffer",
    "CommandList",
    "Context",
    "DeviceInfo",
    "DotProduct",
    "Kernel",
    "Module",
    "load",
    "probe",
]


def __getattr__(name: str) -> Any:
    if name == "ffi":
        return _get_ffi()
    if name == "lib":
        return load()
    raise AttributeError(f"module 'levelzero' has no attribute {name!r}")
