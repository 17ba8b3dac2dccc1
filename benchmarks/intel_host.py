"""What a call on an Intel GPU costs the host, with a driver whose commands return at once."""

from __future__ import annotations

import ctypes.util
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle

import numpy as np

import emu
import npumat as nm
from benchmarks.calls import microseconds
from benchmarks.data import normal
from benchmarks.harness import Call, Case, Measured
from npumat.testing import assert_product

TABLE = "Intel host"
_COMMANDS = ("AppendMemoryCopy", "AppendLaunchKernel", "AppendBarrier", "HostSynchronize")
_SILENCED = ("zeKernelSetArgumentValue", *(f"zeCommandList{name}" for name in _COMMANDS))


def cases() -> Iterator[Case]:
    for chip in ("mtl", "bmg"):
        for kind in ("float16", "int4"):
            name = f"{chip}, prepared {kind} 1x4096x1024"
            yield Case(TABLE, name, 7, partial(layers, chip, kind))
        yield Case(TABLE, f"{chip}, matmul 1x64x64", 15, partial(unprepared, chip))


def layers(chip: str, kind: str, stack: ExitStack) -> Measured:
    """Two weights take turns, as a model's do, so each call sets the kernel's arguments."""
    a, w = normal(1, 4096).astype(np.float16), normal(1024, 4096).astype(np.float16)
    b = (nm.quantize(w, "int4", axis=1, group_size=128) if kind == "int4" else w).T
    device = stack.enter_context(nm.device(f"emu:{chip}", runtime=emu.runtime(chip)))
    turns = cycle([stack.enter_context(nm.prepare(b, device=device)) for _ in range(2)])
    assert_product(next(turns)(a), a, b)
    return _silenced(device, lambda: next(turns)(a))


def unprepared(chip: str, stack: ExitStack) -> Measured:
    a, b = normal(1, 64).astype(np.float16), normal(64, 64).astype(np.float16)
    device = stack.enter_context(nm.device(f"emu:{chip}", runtime=emu.runtime(chip)))
    call = partial(nm.matmul, a, b, device=device)
    assert_product(call(), a, b)
    return _silenced(device, call)


def _silenced(device: nm.Device, call: Call) -> Measured:
    lib = emu.runtime_of(device).lib
    # Any C function that returns 0 will do, and this keeps cffi's conversions in the figure.
    zero = ctypes.cast(ctypes.CDLL(ctypes.util.find_library("m")).fegetround, ctypes.c_void_p).value
    for name in _SILENCED:
        setattr(lib, name, lib.ffi.cast(lib.ffi.typeof(getattr(lib, name)), zero))
    x = normal(16, 16)
    ours, theirs = microseconds(call, partial(nm.matmul, x, x, device="emu"))
    return Measured(ours, {"matmul 16x16x16 on emu": theirs}, "µs")
