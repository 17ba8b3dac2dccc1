"""Opens `levelzero[:N]`, and describes each device for `npumat probe`."""

from __future__ import annotations

from typing import Any

from levelzero._probe.discovery import available, find_gpu, resolve
from npumat._ffi.fork import NoFork
from npumat._ffi.library import Library
from npumat.backend import Backend


def open_backend(target: str | None, *, library: Library | None = None, **options: Any) -> Backend:
    if target is not None and not target.isdecimal():
        raise ValueError(f"device must be levelzero or levelzero:N, not 'levelzero:{target}'")
    lib = resolve(library)
    gpu = find_gpu(lib, int(target or 0))

    with NoFork():
        from levelzero._backend import LevelZeroBackend
    return LevelZeroBackend(lib, gpu, **options)


def survey(library: Library | None = None) -> list[dict[str, Any]]:
    lib = resolve(library)
    return [{**found.record.to_dict(), "library": lib.path} for found in available(lib)]
