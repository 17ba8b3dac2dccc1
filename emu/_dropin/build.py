"""Compiles librknnrt.so, once, into the user's cache."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import cffi

from emu._dropin import source
from emu._rknn.library import VirtualRknn
from npumat import UnavailableError

LIBRARY, REDIRECT = "librknnrt.so", "redirect.so"


def library_folder(runtime: VirtualRknn) -> Path:
    """The folder of a library like `runtime`."""
    if sys.platform != "linux":
        raise UnavailableError("librknnrt.so can only be built on Linux")
    from emu._dropin.cache import cached_folder  # it needs modules that Windows lacks

    libpython = _libpython()
    parts = source.parts(runtime, libpython)
    sources = [path.read_bytes() for path in (Path(__file__), source.HERE / "redirect.c")]
    recipe = repr((parts, sources, cffi.__version__, sys.version))
    build = partial(_build, parts, libpython)
    return cached_folder(runtime.chip, recipe, (LIBRARY, REDIRECT), build)


def _build(parts: tuple[str, str, str], libpython: Path, work: Path, folder: Path) -> None:
    """Compile the files in `work`, for use in `folder`."""
    compiler, headers = _compiler(), _headers()
    # The library must outlive dlclose: it holds an interpreter.
    linking = ["-soname", LIBRARY, "-z", "nodelete", "-rpath", str(libpython.parent)]
    arguments = {
        LIBRARY: [
            *(f"-I{header}" for header in headers),
            *("-fvisibility=hidden", "library.c", str(libpython), "-pthread", "-ldl"),
            *(word for option in linking for word in ("-Xlinker", option)),
        ],
        REDIRECT: [
            f"-DLIBRARY={source.c_string(str(folder / LIBRARY))}",
            *("-nostdlib", "-fno-stack-protector", str(source.HERE / "redirect.c")),
        ],
    }
    source.emit(*parts, work / "library.c")
    for output, rest in arguments.items():
        command = [*compiler, "-shared", "-fPIC", "-O1", "-o", output, *rest]
        done = subprocess.run(
            command, cwd=work, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
        if done.returncode:
            raise UnavailableError(f"{compiler[0]} cannot build {output}:\n{done.stderr}")


def _compiler() -> list[str]:
    given = os.environ.get("CC", "").strip()
    for name, *options in [shlex.split(given)] if given else (["cc"], ["gcc"], ["clang"]):
        if found := shutil.which(name):
            return [os.path.abspath(found), *options]
    missing = f"CC={given} was not found" if given else "none was found"
    raise UnavailableError(
        f"building {LIBRARY} needs a C compiler, but {missing}; install gcc or clang, or set CC"
    )


def _headers() -> list[str]:
    folders = [sysconfig.get_path(name) for name in ("include", "platinclude")]
    if not (Path(folders[0]) / "Python.h").is_file():
        raise UnavailableError(
            f"building {LIBRARY} needs Python.h, which is not in {folders[0]};"
            " install Python's development package (python3-dev on Debian)"
        )
    return folders


def _libpython() -> Path:
    """Pythons that are linked statically, as conda's are, often have one all the same."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so"
    folders = [sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix) / "lib"]
    if multiarch := sysconfig.get_config_var("MULTIARCH"):
        folders.append(Path(sys.base_prefix) / "lib" / multiarch)
    for folder in filter(None, folders):
        for path in Path(folder) / f"{name}.1.0", Path(folder) / name:
            if path.is_file():
                return path
    raise UnavailableError(
        f"building {LIBRARY} needs {name}, which this Python lacks; install it (libpython3-dev on"
        " Debian), or use a Python that was configured with --enable-shared"
    )
