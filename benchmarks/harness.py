"""Times contenders side by side, after checking what each computes.

A module of benchmarks has `cases() -> Iterable[Case]`. A case builds its data only when it runs.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

Call = Callable[[], Any]

#: What calls are timed by. `--cpu-time` replaces it.
clock = time.perf_counter

_BURST_SECONDS = 0.1
# Longer than the pools of OpenBLAS, OpenMP and ONNX Runtime spin after their last job.
_SETTLE_SECONDS = 0.15


class Race(NamedTuple):
    """Calls that do the same work. The ratio is our time over that of the fastest sound peer."""

    ours: Call
    peers: Mapping[str, Call]
    #: Raises AssertionError if (contender's name, its result) is wrong. Our name is "npumat".
    #: A peer that fails is left out, as less accurate; if we fail, the run stops.
    check: Callable[[str, Any], None]
    #: Gives other facts to report, after the timing.
    notes: Callable[[], Mapping[str, Any]] = dict


class Measured(NamedTuple):
    """Figures that a case takes for itself, in place of a Race."""

    ours: float
    peers: Mapping[str, float]
    unit: str = "ms"
    notes: Mapping[str, Any] = {}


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
    times = best_times(calls, rounds)
    notes = dict(entry.notes()) | ({"less accurate": wrong} if wrong else {})
    return Measured(times.pop("npumat"), times, "ms", notes)


def best_times(calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
    """The least milliseconds of each call, over interleaved bursts."""
    best = dict.fromkeys(calls, float("inf"))
    gc.collect()
    for turn in range(rounds):
        for name, call in calls.items():
            hopeless = turn > 1 and name != "npumat" and best[name] > 200 + 5 * min(best.values())
            if not hopeless:
                best[name] = min(best[name], _burst(call) * 1e3)
    return best


def _burst(call: Call) -> float:
    time.sleep(_SETTLE_SECONDS)
    best, end = float("inf"), time.perf_counter() + _BURST_SECONDS
    while time.perf_counter() < end:
        start = clock()
        call()
        best = min(best, clock() - start)
    return best


def close_to(expected: np.ndarray, tolerance: float = 0) -> Callable[[str, Any], None]:
    """A check that no element is off by more than `tolerance` times the largest one."""
    allowed = tolerance * np.abs(expected).max()

    def check(name: str, result: Any) -> None:
        values = np.asarray(result.float() if _is_bfloat_tensor(result) else result)
        assert values.shape == expected.shape, f"{name} gave shape {values.shape}"
        error = np.abs(values.astype(np.float64) - expected).max()
        assert error <= allowed, f"{name} is off by {error}, more than {allowed}"

    return check


def _is_bfloat_tensor(result: Any) -> bool:
    return str(getattr(result, "dtype", "")) == "torch.bfloat16"
