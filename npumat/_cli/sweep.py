"""What `npumat bench` measures: prepared products on a device, beside NumPy on the CPU."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

import npumat
from npumat._devices.first_use import pattern
from npumat._dtypes import Array, by_name

PHASES = ("pack", "run", "unpack")
_ROUNDS = 5
_ROUND_SECONDS = 0.01
_TOTAL_SECONDS = 1.0
Row = dict[str, Any]


def activations_for(kind: str) -> str:
    return "float16" if kind == "int4" else kind


def measure(device: npumat.Device, kind: str, m: int, size: int) -> Row:
    """The best times for [m, size] @ [size, size]. NumPy gets float32 copies, its fastest case."""
    a32, b32 = (
        pattern(rows, size, 8, seed).astype(np.float32) for rows, seed in ((m, 1), (size, 2))
    )
    a = a32.astype(by_name(activations_for(kind)))
    with npumat.prepare(_weight(b32, kind), device=device) as layer:
        if not np.array_equal(layer(a), a32 @ b32):  # small whole numbers, so both are exact
            raise npumat.Error(f"{device} gave wrong numbers for {kind} at {m}x{size}x{size}")
        seconds, phases = _best(lambda: layer(a), device)
    numpy_seconds, _ = _best(lambda: a32 @ b32, None)
    return {
        "type": kind,
        "m": m,
        "k": size,
        "n": size,
        "seconds": seconds,
        **{f"{phase}_seconds": phases.get(phase) for phase in PHASES},
        "numpy_seconds": numpy_seconds,
        "speedup": numpy_seconds / seconds,
    }


def _weight(b: Array, kind: str) -> Any:
    if kind != "int4":
        return b.astype(by_name(kind))
    scales = np.ones((-(-len(b) // 128), b.shape[1]), np.float16)
    return npumat.AffineArray(b.astype(np.int8), scales, format="int4", axis=0, group_size=128)


def _best(call: Callable[[], object], device: npumat.Device | None) -> tuple[float, Row]:
    """Seconds per call in the quickest round, and per phase if the device counts them."""
    rounds: list[tuple[float, Row]] = []
    began = time.perf_counter()
    while len(rounds) < _ROUNDS and time.perf_counter() - began < _TOTAL_SECONDS:
        before = device.stats() if device else {}
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _ROUND_SECONDS or not calls:
            call()
            calls += 1
        after = device.stats() if device else {}
        phases = {
            phase: (after[key] - before[key]) / calls
            for phase in PHASES
            if (key := f"{phase}_seconds") in after
        }
        rounds.append((elapsed / calls, phases))
    return min(rounds, key=lambda each: each[0])


def break_even(rows: Sequence[Row]) -> int | None:
    """The smallest size from which the device is ahead at every size measured."""
    largest_first = sorted(rows, key=lambda row: -row["k"])
    ahead = takewhile(lambda row: row["speedup"] > 1, largest_first)
    return min((row["k"] for row in ahead), default=None)
