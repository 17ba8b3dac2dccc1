"""Finds and loads every vendor's shared libraries, against the declarations in include/."""

from __future__ import annotations

import ctypes
import os
import re
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from npumat._errors import UnavailableError
from npumat._ffi.fork import NoFork
from npumat._ffi.signals import SignalsHeld

#: The Python module inside each library that `npumat emulate` builds, in any release.
DROP_IN_MODULE = "_npumat_librknnrt"
_parsing = threading.RLock()


class MissingSymbolError(UnavailableError, AttributeError):
    """The library is too old for a function, or is another library. `hasattr` understands it."""


def include_folder() -> Path:
    """include/, in an installed package or in a source tree."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "_include"
    return installed if installed.is_dir() else package.parent / "include"


def declarations(header: str) -> str:
    """A header as cffi takes it: without comments, conditional sections or includes.

    The headers are valid C. What only a compiler may see stands between `#ifndef NPUMAT_CFFI`
    and `#endif /* NPUMAT_CFFI */`; of the other directives only integer `#define`s are kept.
    """
    text = (include_folder() / header).read_text(encoding="utf-8")
    text = re.sub(r"#ifndef NPUMAT_CFFI\n.*?#endif /\* NPUMAT_CFFI \*/", "", text, flags=re.S)
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.S)
    return re.sub(r"^#(?!define \w+ +-?\d\w* *$).*$", "", text, flags=re.M)


def ffi_for(header: str, prelude: str = "") -> Any:
    """The one cffi FFI of a header. `prelude` declares what differs between platforms."""
    with NoFork(), _parsing:
        return _parse(header, prelude)


@cache
def _parse(header: str, prelude: str) -> Any:
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(prelude + declarations(header))
    return ffi


@cache
def prototypes(header: str) -> dict[str, str]:
    """The C type of a pointer to each function that a header declares."""
    pattern = r"^(?!typedef)(\w[\w ]*?[ *]+)(\w+)\(([^;{}]*)\);"
    found = re.findall(pattern, declarations(header), flags=re.M)
    return {name: f"{result}(*)({' '.join(rest.split())})" for result, name, rest in found}


class Library:
    """A vendor's C API: functions as cffi function pointers, and constants, bound on first use.

    `address_of` gives a function's address, or None. A real library and a virtual runtime differ
    in nothing else but `emulated`, which a backend takes over from the library that it is handed.
    """

    def __init__(
        self,
        ffi: Any,
        header: str,
        path: str,
        address_of: Callable[[str], int | None],
        *,
        emulated: bool = False,
    ) -> None:
        self.ffi = ffi
        self.path = path
        self.emulated = emulated
        self._prototypes = prototypes(header)
        self._address_of = address_of

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._prototypes:
            address = self._address_of(name)
            if address is None:
                raise MissingSymbolError(f"{self.path} has no function {name}")
            value = self.ffi.cast(self._prototypes[name], address)
        else:
            value = constant(self.ffi, name)
        setattr(self, name, value)
        return value

    def __repr__(self) -> str:
        return f"<Library {self.path}>"


def invoke(lib: Library, function: str, *arguments: Any) -> Any:
    """Call a C function. Signals wait: a virtual runtime would lose a handler's exception."""
    with SignalsHeld():
        return getattr(lib, function)(*arguments)


def constant(ffi: Any, name: str) -> int:
    """The value of an enumerator or a `#define`."""
    return int(getattr(_constants(ffi), name))


@cache
def _constants(ffi: Any) -> Any:
    return ffi.dlopen("kernel32" if os.name == "nt" else None)


class SharedObject:
    """A loaded shared library. Opening one parses no C, so an absent vendor costs little.

    It is never unloaded: vendor libraries leave threads and exit handlers behind.
    """

    def __init__(self, path: str, flags: int = 0) -> None:
        with NoFork():
            self._loaded = ctypes.CDLL(path, flags)
        self.path = path if os.path.dirname(path) else _mapped_path(path)

    def address_of(self, name: str) -> int | None:
        function = getattr(self._loaded, name, None)
        return None if function is None else ctypes.cast(function, ctypes.c_void_p).value

    @property
    def emulated(self) -> bool:
        """Whether `npumat emulate` built it. A symbol tells, as paths and variables can mislead."""
        return self.address_of(f"PyInit_{DROP_IN_MODULE}") is not None


def find(what: str, variable: str, candidates: Sequence[str], remedy: str) -> SharedObject:
    """Load the file that environment `variable` names, or else the first candidate that loads."""
    given = os.environ.get(variable)
    if given:
        try:
            return SharedObject(os.path.abspath(given) if os.path.isfile(given) else given)
        except OSError as error:
            raise UnavailableError(f"{variable}={given} cannot be loaded: {error}") from None
    failures = []
    for candidate in candidates:
        try:
            return SharedObject(candidate)
        except OSError as error:
            if os.path.exists(candidate) or not _is_absent(candidate, error):
                failures.append(str(error))
    cause = f"cannot be loaded ({'; '.join(failures)})" if failures else "was not found"
    raise UnavailableError(f"{what} {cause}; {remedy}, or set {variable} to its path")


def _is_absent(candidate: str, error: OSError) -> bool:
    """Whether the file itself is missing, rather than a dependency."""
    text = str(error)
    return isinstance(error, FileNotFoundError) or (candidate in text and "No such file" in text)


def _mapped_path(name: str) -> str:
    """Where the dynamic loader found a bare name, as far as /proc tells."""
    try:
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return name
    paths = (line.split(maxsplit=5)[-1] for line in lines)
    return next((path for path in paths if os.path.basename(path).startswith(name)), name)
