"""Measures the NPU itself, without the backend's plan or repairs: for `selftest` and `bench`."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from npumat._arrays import round_up
from rknpu import _types as types
from rknpu._backend.core_context import Key
from rknpu._backend.cost import BlockShape, run_cost
from rknpu._backend.variants import Variant
from rknpu._calls import Info, Shape
from rknpu._capi import check
from rknpu._chips import BITS
from rknpu._cores import context_on
from rknpu._discovery import Connection
from rknpu._objects.context import Context
from rknpu._objects.layouts import host_dtype

#: What `run_times` tries: bytes in a row of A, and rows. Each goes with an N of up to 1024.
_ROW_BYTES = (512, 1024, 2048, 3072, 4096)
_ROWS = (1, 32, 128, 512)
_N = 1024
#: And wider C, at 1024 bytes and 128 rows: nothing is published between 2048 and 8192.
_WIDE_N = (2048, 4096, 8192)
_LONGEST_K = 4096
_REPEATS, _ENOUGH_SECONDS = 10, 0.02


def non_finite(npu: Connection, core: int) -> dict[str, str]:
    """What the NPU makes of 1 + NaN and 1 + inf, each times 1, from A and from B."""
    found = {}
    for name, value in ("nan", np.nan), ("inf", np.inf):
        sums = []
        for side in "AB":
            operands = {"A": np.zeros((1, 32), np.float16), "B": np.zeros((32, 32), np.float16)}
            operands["A"][0, :2] = operands["B"][:2, 0] = 1
            operands[side][0, 0] = value
            with context_on(
                npu, core, Info(types.F16_F16_F32, (Shape(1, 32, 32),)), *operands.values()
            ) as context:
                context.run()
                sums.append(float(context.read()[0, 0]))
        a, b = (_fate(value, total) for total in sums)
        found[name] = a if a == b else f"{a} in A, {b} in B"
    return found


def _fate(value: float, total: float) -> str:
    return "kept" if np.array_equal(value, total, equal_nan=True) else f"read as {total - 1:g}"


def run_times(npu: Connection, core: int, variant: Variant, size: int) -> Iterator[dict[str, Any]]:
    """The time of `rknn_matmul_run` on one core by K run, layout and M, beside the model's.

    N is about `size`, so that a quick benchmark stays quick.
    """
    for block, m in _cases(variant, size):
        _, type_, k, n, native = block
        a, b = (np.ones(shape, host_dtype(type_.a)) for shape in ((m, k), (k, n)))
        with context_on(npu, core, Key(core, block, (m,)).info, a, b) as context:
            context.run()  # binds C
            seconds = npu.calls.lock.shared(_best_run, npu, context)
        yield {
            **{"type": type_.a, "m": m, "k": k, "n": n, "core": core},
            "ac_layout": "native" if native else "normal",
            "seconds": seconds,
            "modelled_seconds": run_cost(block, m).seconds,
        }


def _cases(variant: Variant, size: int) -> Iterator[tuple[BlockShape, int]]:
    sizes = [(row, m, min(_N, round_up(size, 64))) for row in _ROW_BYTES for m in _ROWS]
    sizes += [(1024, 128, n) for n in _WIDE_N if size >= _WIDE_N[0]]
    for native in variant.layouts:
        for row, m, n in sizes:
            if (k := row * 8 // BITS[variant.type.a]) <= _LONGEST_K:
                yield BlockShape(variant.chip, variant.type, k, n, native), m


def _best_run(npu: Connection, context: Context) -> float:
    times: list[float] = []
    run, handle = npu.calls.lib.rknn_matmul_run, context._handle.value
    while len(times) < _REPEATS and sum(times) < _ENOUGH_SECONDS:
        start = perf_counter()
        code = run(handle)
        times.append(perf_counter() - start)
        check("rknn_matmul_run", code)
    return min(times)
