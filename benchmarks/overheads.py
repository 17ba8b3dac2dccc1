"""What npumat costs beyond arithmetic: importing, emulation, memory and growth."""

from __future__ import annotations

import subprocess
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import npumat as nm
from benchmarks.data import GROUP, exact, normal, prepared
from benchmarks.harness import Case, Measured, Race, best_times, close_to

TABLE = "overhead"
WEIGHTS = ("int8", "float16", "W4A16", "mxfp4_e2m1")
#: Ten times a weight no longer fits the cache, so growth is measured from one that does not.
GROWTH_ROWS = 16384


def cases() -> Iterator[Case]:
    yield Case(TABLE, "import numpy, npumat", 1.3, importing)
    for name in WEIGHTS[:2]:
        yield Case(TABLE, f"emu:rk3588 {name} 1024x1024x1024", 1.5, partial(emulation, name))
    for name in WEIGHTS:
        yield Case(TABLE, f"memory of a prepared {name} weight", 1.15, partial(memory, name))
    for name in WEIGHTS[:3]:
        yield Case(TABLE, f"{name} time at ten times N", 1.2, partial(wider, name))
        yield Case(TABLE, f"{name} time at ten times M", 1.2, partial(taller, name, _time))
        yield Case(TABLE, f"{name} memory at ten times M", 1.2, partial(taller, name, _peak))


def importing(stack: ExitStack) -> Measured:
    code = (
        "from time import perf_counter as now; start = now(); import numpy; middle = now(); "
        "import npumat; print(middle - start, now() - start)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", code]).split() for _ in range(9)]
    alone, both = np.array(runs, float).min(axis=0) * 1e3
    return Measured(both, {"import numpy": alone})


def activations(name: str, m: int, k: int) -> np.ndarray:
    return (normal(m, k) * 20).astype(np.int8 if name == "int8" else np.float16)


def weight(name: str, n: int, k: int) -> tuple[Any, int]:
    """A weight [N,K], and its packed size."""
    if name in ("int8", "float16"):
        w = activations(name, n, k)
        return w, w.nbytes
    if name == "W4A16":
        q = nm.quantize(activations(name, n, k), "int4", axis=1, group_size=GROUP)
    else:
        q = nm.quantize(activations(name, n, k), name, axis=1)
    return q, n * k // 2 + q.scales.nbytes


def emulation(name: str, stack: ExitStack) -> Race:
    a, (w, _) = activations(name, 1024, 1024)[::-1].copy(), weight(name, 1024, 1024)
    chip = stack.enter_context(nm.prepare(w.T, device="emu:rk3588"))
    check = close_to(exact(a, w), 0 if name == "int8" else 1e-5)
    return Race(partial(chip, a), {"emu": prepared(stack, a, w)}, check)


def memory(name: str, stack: ExitStack) -> Measured:
    a, (w, packed) = activations(name, 1, 4096), weight(name, 4096, 4096)
    prepared(stack, a, w)()  # imports and first-use checks are not the weight's
    tracemalloc.start()
    stack.callback(tracemalloc.stop)
    prepared(stack, a, w)()
    return Measured(tracemalloc.get_traced_memory()[0] / 2**20, {"packed": packed / 2**20}, "MiB")


def _time(small: Callable[[], Any], large: Callable[[], Any]) -> Measured:
    times = best_times({"small": small, "large": large}, 3)
    return Measured(times["large"].ms, {"ten times the smaller": 10 * times["small"].ms})


def _peak(small: Callable[[], Any], large: Callable[[], Any]) -> Measured:
    """NumPy's allocations. The C kernels' own scratch is a fixed slab."""
    peaks = []
    for call in (small, large):
        tracemalloc.start()
        call()
        peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
        tracemalloc.stop()
    return Measured(peaks[1], {"ten times the smaller": 10 * peaks[0]}, "MiB")


def wider(name: str, stack: ExitStack) -> Measured:
    a, (w, _) = activations(name, 1, 4096), weight(name, 1024, 4096)
    single = prepared(stack, a, w)()
    calls = []
    for copies in (GROWTH_ROWS // 1024, 10 * GROWTH_ROWS // 1024):
        calls.append(prepared(stack, a, w[np.tile(np.arange(1024), copies)]))
        assert np.array_equal(calls[-1](), np.tile(single, copies))
    return _time(*calls)


def taller(name: str, compare: Callable[..., Measured], stack: ExitStack) -> Measured:
    a, (w, _) = activations(name, 1024, 1024), weight(name, 1024, 1024)
    small, large = (prepared(stack, np.tile(a, (copies, 1)), w) for copies in (1, 10))
    if compare is _time:  # malloc reuses a small result's pages, and maps a large one's afresh
        small, large = (partial(call, out=call()) for call in (small, large))
    close_to(np.tile(small(), (10, 1)), 1e-6)("npumat", large())
    return compare(small, large)
