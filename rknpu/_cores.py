"""Which of the NPU's cores a device uses."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Iterable

import numpy as np

from npumat import DeviceError
from npumat._arrays import whole_number
from npumat._dtypes import Array
from npumat._ffi.owners import on_error
from rknpu import _types as types
from rknpu._calls import Info, Shape
from rknpu._chips import Chip
from rknpu._discovery import Connection
from rknpu._objects.context import Context

_TRIAL = Shape(1, 32, 32)
_CORE_CALLS = ("rknn_matmul_set_core_mask", "rknn_matmul_run")


def named_cores(cores: Iterable[int], chip: Chip) -> tuple[int, ...]:
    if not isinstance(cores, Iterable) or isinstance(cores, (str, bytes)):
        raise TypeError(f"cores must be a list of core numbers such as [0, 1], not {cores!r}")
    name = f"cores of an {chip.name}"
    chosen = tuple(whole_number(core, name, 0, chip.cores - 1) for core in cores)
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"cores must list at least one core, and each once, not {list(chosen)}")
    return chosen


def working_cores(npu: Connection, named: tuple[int, ...] | None) -> tuple[int, ...]:
    """Try each core once. One that fails is dropped with a warning, unless it was named.

    An RK3583 answers like an RK3588 and has two. On some boards' images two of the three hang.
    """
    cores = named or tuple(range(npu.chip.cores))
    failures = {core: error for core in cores if (error := _failure_on(npu, core))}
    working = tuple(core for core in cores if core not in failures)
    if not failures:
        return working
    dead = " and ".join(f"core {core}" for core in failures)
    problem = f"{dead} of the NPU failed a trial run (missing, or hung)"
    if named or not working:
        first = next(iter(failures.values()))
        remedy = "name other cores in cores=" if named else "see dmesg"
        raise DeviceError(first.function, first.code, f"{problem}; {remedy}")
    warnings.warn(
        f"{problem}, so only cores={list(working)} will be used; "
        "pass that to npumat.device to skip the trial of the others",
        RuntimeWarning,
        stacklevel=2,
    )
    return working


def context_on(npu: Connection, core: int, info: Info, a: Array, b: Array) -> Context:
    """A context that is ready to multiply these on one core."""
    context = Context(npu, info)
    with on_error(context.close):
        context.write("A", a)
        context.write("B", b)
        context.set_core_mask(1 << core)
    return context


def _failure_on(npu: Connection, core: int) -> DeviceError | None:
    m, k, n = _TRIAL
    a, b = np.zeros((m, k), np.int8), np.zeros((k, n), np.int8)
    try:
        with context_on(npu, core, Info(types.I8_I8_I32, (_TRIAL,)), a, b) as context:
            context.run()
    except DeviceError as error:
        traceback.clear_frames(error.__traceback__)  # their buffers would stay allocated
        if error.function not in _CORE_CALLS:
            raise
        return error
    return None
