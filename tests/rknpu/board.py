"""A Rockchip chip for a test: a virtual one, or whatever librknnrt finds."""

import gc
from contextlib import ExitStack

import numpy as np

import emu
import npumat as nm
import rknpu


class Board(ExitStack):
    """Closes what it opened, and then requires a virtual runtime to have nothing to report."""

    def __init__(self, name, **faults):
        super().__init__()
        self.name, self.runtime = name, None
        if name != "rknpu":
            self.runtime = emu.runtime(name.removeprefix("emu:"), emu.Faults(**faults))

    def device(self, **options):
        given = {"runtime": self.runtime} if self.runtime else {"iommu_domain": 0}
        return self.enter_context(nm.device(self.name, **given | options))

    def npu(self, **options):
        return self.enter_context(rknpu.Npu(self.runtime and self.runtime.lib, **options))

    def __exit__(self, *error):
        super().__exit__(*error)
        if self.runtime and not any(error):
            if self.runtime.live():
                gc.collect()
            assert self.runtime.report() == []


def small(shape, dtype="int8", seed=0):
    """Whole numbers from -8 to 7, whose sums are exact in float32."""
    raw = np.random.default_rng([seed, *shape]).bytes(int(np.prod(shape)))
    return (np.frombuffer(raw, np.int8) >> 4).reshape(shape).astype(dtype)


def assert_exact(c, a, b):
    assert np.array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


def assert_multiplies(device, m, k, n, dtype="int8", seed=0):
    a, b = small((m, k), dtype, seed), small((k, n), dtype, seed + 1)
    assert_exact(nm.matmul(a, b, device=device), a, b)


def changes(device, action):
    """What `action` adds to each of the device's counters."""
    before = device.stats()
    action()
    after = device.stats()
    return {name: after[name] - before[name] for name in after if name != "kernels"}
