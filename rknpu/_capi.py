"""librknnrt's C API: its declarations, where the library lives, and what its codes mean."""

from __future__ import annotations

import struct
from typing import Any

from npumat import DeviceError
from npumat._ffi.library import Library, ffi_for, find

HEADER = "rknn_matmul_api.h"
VARIABLE = "NPUMAT_RKNN_LIBRARY"
CANDIDATES = (
    "/usr/lib/librknnrt.so",
    "/usr/lib/aarch64-linux-gnu/librknnrt.so",
    "/usr/lib/arm-linux-gnueabihf/librknnrt.so",
    "/usr/local/lib/librknnrt.so",
    "/usr/lib64/librknnrt.so",
    "librknnrt.so",
)
_MEANINGS = {
    -1: "RKNN_ERR_FAIL",
    -2: "RKNN_ERR_TIMEOUT",
    -3: "RKNN_ERR_DEVICE_UNAVAILABLE",
    -4: "RKNN_ERR_MALLOC_FAIL",
    -5: "RKNN_ERR_PARAM_INVALID",
    -7: "RKNN_ERR_CTX_INVALID",
    -10: "RKNN_ERR_DEVICE_UNMATCH",
    -12: "out of NPU memory or file descriptors",  # create passes on the driver's ENOMEM
    -13: "RKNN_ERR_TARGET_PLATFORM_UNMATCH",
}


def prelude(pointer_bytes: int) -> str:
    """The one declaration that differs between aarch64 and armhf."""
    return f"typedef uint{8 * pointer_bytes}_t rknn_context;\n"


def get_ffi() -> Any:
    """The cffi FFI of the header, parsed on first use."""
    return ffi_for(HEADER, prelude(struct.calcsize("P")))


class InstalledLibrary(Library):
    """A librknnrt file. It is loaded once, so the whole process shares its state."""


def load() -> Library:
    """Find librknnrt: the file that NPUMAT_RKNN_LIBRARY names, or else the installed one."""
    remedy = "install Rockchip's runtime (the rknpu2 package of your board's distribution)"
    shared = find("librknnrt.so", VARIABLE, CANDIDATES, remedy)
    return InstalledLibrary(
        get_ffi(), HEADER, shared.path, shared.address_of, emulated=shared.emulated
    )


def failure(function: str, code: int, detail: str = "") -> DeviceError:
    """The error for a status code other than zero."""
    return DeviceError(function, code, "; ".join(filter(None, [_MEANINGS.get(code), detail])))


def check(function: str, code: int, detail: str = "") -> None:
    """Raise DeviceError unless `code` is RKNN_SUCC."""
    if code:
        raise failure(function, code, detail)
