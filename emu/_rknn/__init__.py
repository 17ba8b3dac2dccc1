"""A virtual librknnrt: Rockchip's matmul API, with rules and layouts of its own."""

from __future__ import annotations

import warnings
from typing import Any

from emu._faults import Faults
from emu._rknn.library import VirtualRknn, makers
from emu._runtime import Runtime
from npumat._ffi.fork import NoFork
from npumat.backend import Backend


def create_runtime(chip: str, faults: Faults | None = None) -> VirtualRknn:
    return VirtualRknn(chip, faults)


def open_backend(runtime: Runtime, **options: Any) -> Backend:
    if any(maker.inherited for maker in list(makers.values())):
        warnings.warn(
            f"emu:{runtime.chip} works in this forked child, but a board would refuse, because the "
            "parent had its NPU open; use the 'spawn' start method",
            RuntimeWarning,
            stacklevel=2,
        )
    with NoFork():
        from rknpu._entry import open_backend
    return open_backend(None, library=runtime.lib, chip=runtime.chip, **options)
