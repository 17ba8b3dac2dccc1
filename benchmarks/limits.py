"""The machine's read bandwidth and arithmetic peaks, measured by the loops of limits.c."""

from __future__ import annotations

import ctypes
import itertools
import os
import platform
import subprocess
import sys
import tempfile
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from benchmarks import harness, peers

#: Ways to read: (with the widest vectors, streams for each thread, bytes to prefetch ahead).
READS = tuple(itertools.product((0, 1), (1, 2, 4, 8, 16), (0, 1024)))


@cache
def cache_bytes() -> int:
    """The size of the last-level cache, or 0 if the system does not say."""
    sizes = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index*/size")
    return 1024 * max((int(size.read_text().strip().rstrip("K")) for size in sizes), default=0)


def uncached_bytes() -> int:
    """How much memory must be read in turn, so that it comes from RAM."""
    return min(max(160 << 20, 4 * cache_bytes()), 1 << 30)


class Limits:
    """Samples of the rates, taken between rows: a shared machine's bandwidth can halve."""

    def __init__(self) -> None:
        #: Bytes a second under "read", and multiply-adds a second under "float32" and "int8".
        self.samples: list[dict[str, float]] = []

    def sample(self) -> None:
        if self._loops is None:
            return
        harness.settle()
        loops, threads = self._loops, peers.threads()
        address = ctypes.c_void_p(self._memory.ctypes.data + -self._memory.ctypes.data % 64)
        size = ctypes.c_long(uncached_bytes())
        found = {
            "read": max(loops.read_rate(threads, address, size, *way) for way in READS),
            "float32": max(loops.float32_rate(threads) for _ in range(8)),
            "int8": max(loops.int8_rate(threads) for _ in range(8)),
        }
        self.samples.append(found)

    def least_time(self, work: harness.Work) -> tuple[float, str]:
        """The milliseconds that nothing could beat, and the rate that sets them.

        Each rate is the better of the last two samples, which stand either side of the last row.
        """
        rates = {name: max(each[name] for each in self.samples[-2:]) for name in self.samples[-1]}
        amounts = {"read": work.weight_bytes, work.arithmetic: work.multiply_adds}
        return max((1e3 * amount / rates[name], name) for name, amount in amounts.items())

    @cached_property
    def _memory(self) -> np.ndarray:
        return np.arange(uncached_bytes() // 8 + 8, dtype=np.int64)

    @cached_property
    def _loops(self) -> ctypes.CDLL | None:
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        options = ["-O2", native, "-ffp-contract=fast", "-pthread", "-shared", "-fPIC"]
        source = Path(__file__).with_suffix(".c")
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/limits.so"
            try:
                command = [os.environ.get("CC", "cc"), *options, source, "-o", path]
                subprocess.run(command, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"the machine's limits are not measured: {error}", file=sys.stderr)
                return None
            loops = ctypes.CDLL(path)
        for function in (loops.read_rate, loops.float32_rate, loops.int8_rate):
            function.restype = ctypes.c_double
        return loops
