"""The Level Zero C API: its declarations, the loader, and the status check."""

from __future__ import annotations

import os
import sys
from functools import cache
from typing import Any

from npumat import DeviceError, UnavailableError
from npumat._ffi.library import Library, SharedObject, constant, ffi_for, find, invoke

HEADER = "ze_api.h"
VARIABLE = "NPUMAT_ZE_LIBRARY"


def get_ffi() -> Any:
    """The cffi FFI of include/ze_api.h, parsed on first use."""
    return ffi_for(HEADER)


def load() -> Library:
    """The Level Zero loader: the file that NPUMAT_ZE_LIBRARY names, or else the system's.

    It is not initialised. A function that an old loader lacks raises when it is first used.
    """
    return _bind(find_loader())


def find_loader() -> SharedObject:
    """The loader as a shared object, found without parsing any C."""
    return _find_loader(os.environ.get(VARIABLE, ""))


@cache
def _find_loader(given: str) -> SharedObject:
    if sys.platform == "win32":
        name, remedy = "ze_loader.dll", "install a current Intel graphics driver"
    else:
        name, remedy = "libze_loader.so.1", "install libze1 and Intel's driver libze-intel-gpu1"
    loader = find(f"the Level Zero loader {name}", VARIABLE, [name], remedy)
    for function in ("zeInit", "zeDriverGet"):
        if loader.address_of(function) is None:
            fix = f"set {VARIABLE} to {name}, or unset it" if given else remedy
            raise UnavailableError(
                f"{loader.path} is not a Level Zero loader: it has no {function}; {fix}"
            )
    return loader


@cache
def _bind(loader: SharedObject) -> Library:
    return Library(get_ffi(), HEADER, loader.path, loader.address_of)


def check(function: str, code: int, detail: str = "") -> None:
    """Raise DeviceError unless `code`, which the C function `function` returned, is success."""
    if code:
        raise DeviceError(function, code, f"{result_name(code)}{', ' if detail else ''}{detail}")


def call(lib: Library, function: str, *arguments: Any) -> None:
    check(function, invoke(lib, function, *arguments))


def is_lacking(code: int) -> bool:
    """Whether it is what some loader returns for a function that its driver does not have."""
    names = ("UNSUPPORTED_FEATURE", "UNSUPPORTED_VERSION", "UNINITIALIZED")
    return any(code == constant(get_ffi(), f"ZE_RESULT_ERROR_{name}") for name in names)


def result_name(code: int) -> str:
    """A status as the vendor spells it, such as "ZE_RESULT_ERROR_UNINITIALIZED (0x78000001)"."""
    name = get_ffi().typeof("ze_result_t").elements.get(code, "an unknown result")
    return f"{name} ({code:#x})"


def new_struct(kind: str, stype: str, **fields: Any) -> Any:
    """A zeroed `kind *` whose stype is ZE_STRUCTURE_TYPE_`stype`, or the constant `stype`.

    The caller keeps alive whatever `fields` point to.
    """
    ffi = get_ffi()
    name = stype if stype.startswith("ZE_") else f"ZE_STRUCTURE_TYPE_{stype}"
    return ffi.new(f"{kind} *", {"stype": constant(ffi, name), **fields})
