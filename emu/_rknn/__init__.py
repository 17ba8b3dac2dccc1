"""A virtual librknnrt: Rockchip's matmul API, with rules and layouts of its own.

rules.py has what create refuses, context.py what goes wrong in binding, quantisation.py what
becomes of scales, npu.py the shapes that give garbage, and tables.py the chips and releases.

Caches: a run syncs A, C and a transposed B, and binding syncs a native B, as in the real library.
So most programs need no rknn_mem_sync.

Releases: before 2.0, rknn_matmul_info has 24 bytes and there is no RK3576. 1.5.2 limits K to 2048
for float16 and 4096 for int8. 2.0.0b0 has no groups and no transposed B.

It assumes float32 sums in the host's order, that int8 output rounds down, and that a table of
scales is zero until it is set. Calls take turns, and an unset core mask counts as core 0.

It leaves out the cost of switching IOMMU domains, SRAM, the cache of outside memory and of a second
mapping of a buffer, command lists in the byte counts, a few private descriptors of the int4 types,
and the board's files: /proc/device-tree, /dev/dri and /dev/dma_heap.
"""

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
