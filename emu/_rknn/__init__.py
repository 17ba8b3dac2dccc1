"""A virtual librknnrt: Rockchip's matmul API, with rules and layouts of its own."""

from __future__ import annotations

from typing import Any

from emu._faults import Faults
from emu._rknn.library import VirtualRknn
from emu._runtime import Runtime
from npumat._ffi.fork import NoFork
from npumat.backend import Backend


def create_runtime(chip: str, faults: Faults | None = None) -> VirtualRknn:
    return VirtualRknn(chip, faults)


def open_backend(runtime: Runtime, **options: Any) -> Backend:
    with NoFork():
        from rknpu._entry import open_backend
    return open_backend(None, library=runtime.lib, chip=runtime.chip, **options)
