"""Huawei Ascend NPUs, through CANN: its C API (`ffi`, `lib`) and objects that own its handles."""

from __future__ import annotations

from typing import Any

from ascend._capi import get_ffi as _get_ffi
from ascend._loading import load
from ascend._objects.context import Context
from ascend._objects.executors import Executor
from ascend._objects.memory import Buffer, Tensor
from ascend._objects.streams import Stream

__all__ = ["Buffer", "Context", "Executor", "Stream", "Tensor", "load"]


def __getattr__(name: str) -> Any:
    if name == "ffi":
        return _get_ffi()
    if name == "lib":
        return load()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
