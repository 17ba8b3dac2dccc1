"""Many mixed calls, with memory and handle counts watched: python -m tests.soak [--calls N]."""

import argparse
import contextlib
import gc
import logging
import os
import random as chance
import sys
from collections import deque
from pathlib import Path

import numpy as np

import emu
import npumat as nm
from npumat.testing import assert_product
from tests.operands import random

DEVICES = "emu,emu:rk3588,emu:rk3576,emu:bmg,emu:ascend950"
ALLOWED_GROWTH = 16 * 2**20
ROWS, SHAPES = (1, 3, 20, 70), ((32, 16), (100, 97), (256, 40))


class Workload:
    """Seeded calls of every kind on one device, with errors and faults among them."""

    def __init__(self, name):
        self.device, self.dice = nm.device(name), chance.Random(name)
        self.runtime = emu.runtime_of(self.device) if name.startswith("emu:") else None
        self.weights = [random(shape, dtype) for shape in SHAPES for dtype in ("float16", "int8")]
        for b in self.weights[::2]:
            self.weights.append(nm.quantize(b, "int4", axis=0, group_size=32))
            self.weights.append(nm.quantize(b, "mxfp8_e4m3", axis=0))
        self.layers = deque(maxlen=8)  # the oldest is dropped, not closed
        self.prepare()

    def operands(self, b=None):
        b = self.dice.choice(self.weights) if b is None else b
        dtype = "int8" if getattr(b, "dtype", None) == np.int8 else "float16"
        return random((self.dice.choice(ROWS), b.shape[0]), dtype, self.dice.randrange(99)), b

    def matmul(self):
        a, b = self.operands()
        compute = self.dice.choice([None, None, "int8", "fast"])
        assert_product(nm.matmul(a, b, compute=compute, device=self.device), a, b, compute=compute)

    def prepare(self):
        b = self.dice.choice(self.weights)
        self.layers.append((b, nm.prepare(b, device=self.device)))

    def call(self):
        b, layer = self.dice.choice(self.layers)
        a, _ = self.operands(b)
        assert_product(layer(a), a, b)

    def grouped(self):
        x, w = self.operands(self.weights[0])
        experts, ids = np.stack([w.T, w.T]), np.arange(len(x)) % 2
        y = nm.grouped_matmul(x, experts, ids, device=self.device)
        assert_product(y, x, w)
        assert_product(
            nm.grouped_matmul_backward(x, experts, y, ids, device=self.device)[0], y, w.T
        )

    def fault(self):
        if self.runtime:
            self.runtime.faults.fail = self.dice.randint(1, 8)
            with contextlib.suppress(nm.DeviceError):
                self.dice.choice([self.matmul, self.prepare, self.call])()
            self.runtime.faults.fail = None

    def step(self):
        kinds = [self.call, self.matmul, self.prepare, self.grouped, self.fault]
        self.dice.choices(kinds, [12, 4, 2, 1, 1])[0]()


def reading(loads):
    """Resident bytes, open files and handles, with the prepared weights let go."""
    for load in loads:
        load.layers.clear()
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    handles = sum(load.device.stats()["handles"] for load in loads)
    result = pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir("/proc/self/fd")), handles
    for load in loads:
        load.prepare()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--device", default=DEVICES)
    args = parser.parse_args()
    logging.getLogger("npumat").setLevel(logging.ERROR)  # injected faults hit frees too
    loads, readings = [Workload(name) for name in args.device.split(",")], []
    for tenth in range(1, 11):
        for step in range(args.calls // 10):
            loads[step % len(loads)].step()
        readings.append(reading(loads))
        memory, files, handles = readings[-1]
        calls = args.calls // 10 * tenth
        print(
            f"{calls:7} calls {memory / 2**20:7.1f} MiB {files:4} fds {handles:5} handles",
            flush=True,
        )
    # The first half fills the caches.
    early, late = np.max(readings[:5], axis=0), np.max(readings[5:], axis=0)
    grown = late > early + np.array([ALLOWED_GROWTH, 0, 0])
    problems = [f"{name} grew" for name in np.array(["memory", "fds", "handles"])[grown]]
    for load in loads:
        load.device.close()
        problems += load.runtime.report() if load.runtime else []
    print("\n".join(problems) or "Flat, and nothing is left.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
