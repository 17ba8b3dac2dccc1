"""A virtual Level Zero runtime for the Intel GPUs of `emu:CHIP`.

It has contexts, device and host memory, immediate command lists, modules and kernels; no queues,
events, shared memory or images. chips.py lists its GPUs and driver releases. It reads names and
signatures from SPIR-V, and computes npumat's kernels from its own statement of their layouts.
Other kernels build, and are refused at launch.

Nothing runs until it is waited for. These are misuse:
- a wrong argument size, or a grid that leaves part of C out;
- a buffer that is short, misaligned, freed or never written;
- a missing barrier, or changing or freeing what a command still needs;
- more allocations than the GPU has memory, or a wait without a limit while it hangs;
- the use of both zeDriverGet and zeInitDrivers, which still succeeds.

As with Intel's compiler, DPAS on a chip without it, or at the wrong width, multiplies nothing.
"""

from __future__ import annotations

from typing import Any

from emu._faults import Faults
from emu._runtime import Runtime
from emu._ze.compute import ComputeRuntime
from levelzero import _entry
from npumat.backend import Backend


def create_runtime(chip: str, faults: Faults | None = None, **options: Any) -> Runtime:
    return ComputeRuntime(chip, faults, **options)


def open_backend(runtime: Runtime, **options: Any) -> Backend:
    return _entry.open_backend(None, library=runtime.lib, **options)
