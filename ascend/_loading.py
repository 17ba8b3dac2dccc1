"""Finds CANN's shared objects, under either generation of names, and makes one Library of them.

The names come from the headers and documents of 8.1.RC1, 8.5, 9.0 and 9.1, and are tested on small
libraries of ours. No real export table was seen, and nothing of 8.2 or 8.3.
"""

from __future__ import annotations

import os
import re
import sys
from functools import cache, cached_property
from pathlib import Path

from ascend._capi import HEADER, STUB_REMEDY, get_ffi
from npumat import UnavailableError
from npumat._ffi.library import Library, MissingSymbolError, SharedObject

_ROOTS = ("/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest")
_RUNTIMES = ("libacl_rt.so", "libascendcl.so")
_SPLIT_OPERATORS = ("libopapi_math.so", "libopapi_nn.so", "libopapi_transformer.so")
_ALL_OPERATORS = "libopapi.so"
_ACLOP = ("libacl_mdl.so", "libacl_op_executor.so", "libacl_op_compiler.so")

_RUNTIME_FUNCTION = r"acl(rt|sys|Init|Finalize|GetRecent|DataType|\w+DataBuffer)"
_ACLOP_FUNCTION = r"acl(op|\w+TensorDesc|SetTensorConst|SetTensorPlaceMent|SetCompileopt)"


def load() -> Library:
    """CANN's C API: from ASCEND_HOME_PATH if set, else from the loader's path or /usr/local."""
    return _load(os.environ.get("ASCEND_HOME_PATH", ""))


@cache
def _load(home: str) -> Library:
    failures: list[str] = []
    roots = [os.path.abspath(home)] if home else _ROOTS
    folders = [*([] if home else [""]), *(os.path.join(root, "lib64") for root in roots)]
    for folder in folders:
        for name in _RUNTIMES:
            if runtime := _open(folder, name, failures):
                if _is_stub(runtime.path):
                    raise UnavailableError(f"{runtime.path} is a stub for linking; {STUB_REMEDY}")
                objects = _Objects(folder, runtime)
                return Library(get_ffi(), HEADER, runtime.path, objects.address_of)
    if failures:
        raise UnavailableError(
            f"CANN cannot be loaded ({'; '.join(failures)}); "
            "install the NPU driver, and source CANN's set_env.sh before Python starts"
        )
    names = " or ".join(_RUNTIMES)
    if home:
        raise UnavailableError(f"ASCEND_HOME_PATH={home} has no {names} in lib64")
    raise UnavailableError(
        f"CANN ({names}) was not found; install the toolkit, "
        "and source its set_env.sh, which sets ASCEND_HOME_PATH"
    )


def _open(folder: str, name: str, failures: list[str]) -> SharedObject | None:
    """A shared object, or None. Any cause but its absence is added to `failures`."""
    path = os.path.join(folder, name)
    try:
        return SharedObject(path, getattr(os, "RTLD_GLOBAL", 0))
    except OSError as error:
        if os.path.exists(path) if folder else _found_but_broken(name, error):
            failures.append(f"{name}: {error}")
        return None


def _found_but_broken(name: str, error: OSError) -> bool:
    absent = re.search(rf"{re.escape(name)}: (cannot open|No such file)", str(error))  # glibc, musl
    return sys.platform == "linux" and not absent


def _is_stub(path: str) -> bool:
    """Decided from the folder's name, because calling a stub prints to stdout."""
    folders = Path(path).parent.parts[-3:]
    return "lib64" not in folders[-1:] and not {"devlib", "stub"}.isdisjoint(folders)


def _already_loaded(name: str) -> SharedObject | None:
    try:
        return SharedObject(name, os.RTLD_NOLOAD)
    except OSError:
        return None


class _Objects:
    """The shared objects of one installation, each group opened when first asked for."""

    def __init__(self, folder: str, runtime: SharedObject) -> None:
        self._folder = folder
        self._runtime = runtime
        self._failures: list[str] = []

    def address_of(self, name: str) -> int | None:
        address = self._runtime.address_of(name)
        if address is not None or re.match(_RUNTIME_FUNCTION, name):
            return address
        for shared in self._aclop if re.match(_ACLOP_FUNCTION, name) else self._operators:
            if (address := shared.address_of(name)) is not None:
                return address
        if self._failures:
            raise MissingSymbolError(f"CANN's {name} cannot be had ({'; '.join(self._failures)})")
        return None

    @cached_property
    def _operators(self) -> list[SharedObject]:
        """libopapi.so and its split successors must never share a process."""
        base = self._open_all("libnnopbase.so")
        if loaded := _already_loaded(_ALL_OPERATORS):
            return [*base, loaded]
        choices = [_SPLIT_OPERATORS, (_ALL_OPERATORS,)]
        if "torch_npu" in sys.modules:  # it opens libopapi.so at its first operation
            choices.reverse()
        return base + (self._open_all(*choices[0]) or self._open_all(*choices[1]))

    @cached_property
    def _aclop(self) -> list[SharedObject]:
        return self._open_all(*_ACLOP)

    def _open_all(self, *names: str) -> list[SharedObject]:
        return list(filter(None, (_open(self._folder, name, self._failures) for name in names)))
