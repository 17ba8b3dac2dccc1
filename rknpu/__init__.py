"""Rockchip NPUs, through librknnrt.

`ffi` and `lib` are the C API. `Npu`, `Context` and `Buffer` own its handles, and refuse the calls
that are known to crash or do nothing. For plain products use `npumat.matmul(a, b, device="rknpu")`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from npumat._ffi.fork import import_module

if TYPE_CHECKING:
    from rknpu._capi import load
    from rknpu._objects.buffer import Buffer
    from rknpu._objects.context import Context
    from rknpu._objects.npu import Npu

    ffi: Any
    lib: Any

__all__ = ["Buffer", "Context", "Npu", "load"]  # not ffi or lib, which `import *` would load

_MODULES = {
    "Buffer": "_objects.buffer",
    "Context": "_objects.context",
    "Npu": "_objects.npu",
    "load": "_capi",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        value = getattr(import_module(f"rknpu.{_MODULES[name]}"), name)
    elif name in ("ffi", "lib"):
        capi = import_module("rknpu._capi")
        value = capi.get_ffi() if name == "ffi" else capi.load()
    else:
        raise AttributeError(f"module 'rknpu' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
