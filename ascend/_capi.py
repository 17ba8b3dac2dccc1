"""CANN's C API: its declarations, its status codes and its start-up."""

from __future__ import annotations

import re
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

from npumat import DeviceError, UnavailableError
from npumat._ffi.fork import Origin
from npumat._ffi.library import Library, declarations, ffi_for, invoke

HEADER = "acl.h"
STUB_REMEDY = (
    "install the NPU driver, then source CANN's set_env.sh in a new shell "
    "(without a driver it puts the stubs in devlib on LD_LIBRARY_PATH)"
)

_NO_KERNELS = "Install the ops package for this chip, and source set_env.sh before Python starts."
_NO_KERNEL_CODES = (561003, 561107, 561112)
#: A missing kernel may also come under a general code. Then only CANN's text tells.
_GENERAL_CODES = (561000, 561103)
_NO_KERNEL_TEXT = "does not has any binary|Cannot find bin|Kernel Not Found|AclOpKernelInit failed"
_HINTS = {
    207001: "The card is out of memory; `npu-smi info` shows who holds it.",
    500001: "If CANN's operator compiler did not start, install its Python dependencies.",
    507033: "The card may be held by another container, or /dev/davinci* may not be writable.",
    **dict.fromkeys(_NO_KERNEL_CODES, _NO_KERNELS),
}
# The process that initialised each library.
_started: weakref.WeakKeyDictionary[Library, Origin] = weakref.WeakKeyDictionary()


def get_ffi() -> Any:
    return ffi_for(HEADER)


def call(lib: Library, function: str, *arguments: Any) -> None:
    """Call a function that returns a status."""
    check(lib, function, invoke(lib, function, *arguments))


def output(lib: Library, function: str, kind: str) -> Any:
    """Call a function whose one argument is where it writes a `kind`, and return that."""
    written = lib.ffi.new(f"{kind} *")
    call(lib, function, written)
    return written[0]


def make(lib: Library, function: str, *arguments: Any) -> Any:
    """Call a function that returns a pointer, which is NULL on failure."""
    pointer = invoke(lib, function, *arguments)
    if not pointer:
        raise DeviceError(function, None, _recent_message(lib) or "it returned NULL")
    return pointer


def check(lib: Library, function: str, code: int) -> None:
    if code:
        said = ": ".join(filter(None, (_code_names().get(code), _recent_message(lib))))
        raise DeviceError(function, code, f"{said}\n{_HINTS.get(code, '')}".strip())


def lacks_kernel(error: DeviceError) -> bool:
    """Whether an operation failed because CANN has no kernel for it on this chip."""
    if error.code in _GENERAL_CODES:
        return bool(re.search(_NO_KERNEL_TEXT, str(error)))
    return error.code in _NO_KERNEL_CODES


def _recent_message(lib: Library) -> str:
    """This thread's error text. Reading clears it."""
    return text(lib, invoke(lib, "aclGetRecentErrMsg"))


def text(lib: Library, pointer: Any) -> str:
    return lib.ffi.string(pointer).decode(errors="replace").strip() if pointer else ""


@cache
def _code_names() -> dict[int, str]:
    found = re.findall(r"#define (ACL(?:NN)?_ERR\w+) (\d+)", declarations(HEADER))
    return {int(code): name for name, code in found}


def start(lib: Library) -> int:
    """Initialise CANN unless somebody has, and count its devices. It is never finalised."""
    if lib not in _started:
        code = invoke(lib, "aclInit", lib.ffi.NULL)
        if code == lib.ACL_ERROR_COMPILING_STUB_MODE:
            raise UnavailableError(f"{lib.path} is a stub for linking; {STUB_REMEDY}")
        if code == lib.ACL_ERROR_REPEAT_INITIALIZE:
            _recent_message(lib)  # or it would be reported with the next real error
        else:
            check(lib, "aclInit", code)
        _started[lib] = Origin()
    if _started[lib].inherited:
        raise UnavailableError(
            "CANN was started before this process was forked, and cannot be used in it; "
            "use the 'spawn' start method"
        )
    return int(output(lib, "aclrtGetDeviceCount", "uint32_t"))


def cann_version(lib: Library) -> str | None:
    """The release, such as "8.5.0" or "8.1.RC1", if CANN will tell."""
    ffi = lib.ffi
    with suppress(DeviceError, AttributeError):
        version = ffi.new("char[]", lib.ACL_PKG_VERSION_MAX_SIZE)
        call(lib, "aclsysGetVersionStr", ffi.new("char[]", b"runtime"), version)
        return text(lib, version) or None
    with suppress(DeviceError, AttributeError):
        package = ffi.new("aclCANNPackageVersion *")
        call(lib, "aclsysGetCANNVersion", lib.ACL_PKG_NAME_CANN, package)
        return text(lib, package.version) or None
    return None
