"""Times contenders side by side, after checking what each computes.

A module of benchmarks has `cases() -> Iterable[Case]`. A case builds its data only when it runs.
"""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

Call = Callable[[], Any]

#: What calls are timed by. `--cpu-time` replaces it.
clock = time.perf_counter

_BURST_SECONDS = 0.05
# Longer than the scheduler's tick, which is when other threads' CPU time is counted.
_QUIET_SECONDS = 0.012


class Work(NamedTuple):
    """What one product cannot avoid."""

    weight_bytes: int
    multiply_adds: int
    #: "float32" or "int8".
    arithmetic: str


class Timing(NamedTuple):
    ms: float
    #: CPU time over elapsed time in the burst: it falls short of the threads on a busy machine.
    cores: float


class Race(NamedTuple):
    """Calls that do the same work. The ratio is our time over that of the fastest sound peer."""

    ours: Call
    peers: Mapping[str, Call]
    #: Raises AssertionError if (contender's name, its result) is wrong. Our name is "npumat".
    #: A peer that fails is left out, as less accurate; if we fail, the run stops.
    check: Callable[[str, Any], None]
    #: Gives other facts to report, after the timing.
    notes: Callable[[], Mapping[str, Any]] = dict
    #: How many products a call holds. Times are for one.
    products: int = 1
    work: Work | None = None
    #: Each contender's relative RMS error, without outliers and with them.
    errors: Mapping[str, tuple[float, ...]] = {}


class Measured(NamedTuple):
    """Figures that a case takes for itself, in place of a Race."""

    ours: float
    peers: Mapping[str, float]
    unit: str = "ms"
    notes: Mapping[str, Any] = {}
    cores: Mapping[str, float] = {}


class Case(NamedTuple):
    table: str
    name: str
    #: The greatest acceptable ratio.
    target: float
    #: Whatever it puts on the stack is closed afterwards. ImportError skips the case.
    build: Callable[[ExitStack], Race | Measured]


def run(case: Case, rounds: int) -> dict[str, Any]:
    """The case's row of the report."""
    row = {"table": case.table, "name": case.name, "target": case.target}
    with ExitStack() as stack:
        try:
            built = case.build(stack)
        except ImportError as error:
            return row | {"skipped": str(error)}
        if isinstance(built, Race) and built.work:
            row |= {"work": built.work._asdict(), "errors": built.errors}
        found = built if isinstance(built, Measured) else race(built, rounds)
    if not found.peers:
        return row | {"skipped": "no peer is installed and as accurate", "ours": found.ours}
    peer = min(found.peers, key=found.peers.__getitem__)
    return row | found._asdict() | {"peer": peer, "ratio": found.ours / found.peers[peer]}


def race(entry: Race, rounds: int) -> Measured:
    entry.check("npumat", entry.ours())
    calls, wrong = {"npumat": entry.ours}, []
    for name, call in entry.peers.items():
        try:
            entry.check(name, call())
        except AssertionError:
            wrong.append(name)
        else:
            calls[name] = call
    best = best_times(calls, rounds, peers=calls.keys() - {"npumat"})
    times = {name: each.ms / entry.products for name, each in best.items()}
    notes = dict(entry.notes()) | ({"left out as less accurate": ", ".join(wrong)} if wrong else {})
    cores = {name: each.cores for name, each in best.items()}
    return Measured(times.pop("npumat"), times, "ms", notes, cores)


def best_times(
    calls: Mapping[str, Call], rounds: int, peers: Collection[str] = ()
) -> dict[str, Timing]:
    """The least time of each call, over interleaved bursts.

    After two rounds, one of `peers` that takes thrice another's time gets no more turns.
    """
    best = dict.fromkeys(calls, Timing(float("inf"), 0))
    gc.collect()
    for turn in range(rounds):
        for name, call in calls.items():
            hopeless = name in peers and best[name].ms > 3 * min(best[peer].ms for peer in peers)
            if turn < 2 or not hopeless:
                best[name] = min(best[name], _burst(call))
    return best


def settle() -> None:
    """Waits until no thread of this process runs. ONNX Runtime's spin for 60 ms after a job."""
    for _ in range(100):
        start = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - start < _QUIET_SECONDS / 10:
            return
    print("warning: a thread never sleeps, and slows the next contender", file=sys.stderr)


def _burst(call: Call) -> Timing:
    settle()
    best, began, used = float("inf"), time.perf_counter(), time.process_time()
    while time.perf_counter() < began + _BURST_SECONDS:
        start = clock()
        call()
        best = min(best, clock() - start)
    return Timing(best * 1e3, (time.process_time() - used) / (time.perf_counter() - began))


def close_to(expected: np.ndarray, tolerance: float = 0) -> Callable[[str, Any], None]:
    """A check that no element is off by more than `tolerance` times the largest one."""
    allowed = tolerance * np.abs(expected).max()

    def check(name: str, result: Any) -> None:
        values = as_float64(result)
        assert values.shape == expected.shape, f"{name} gave shape {values.shape}"
        error = np.abs(values - expected).max()
        assert error <= allowed, f"{name} is off by {error}, more than {allowed}"

    return check


def as_float64(result: Any) -> np.ndarray:
    """Any library's array."""
    bfloat_tensor = str(getattr(result, "dtype", "")) == "torch.bfloat16"
    return np.asarray(result.float() if bfloat_tensor else result).astype(np.float64)
