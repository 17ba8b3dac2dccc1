"""A Level Zero runtime whose launches run the SPIR-V that it was given, on the CPU."""

import ctypes
import mmap
from math import prod

import numpy as np

from emu._ze.compute import ComputeRuntime
from emu._ze.compute_spirv import POINTER, read_entries
from npumat._kernels.elementwise import aligned_empty
from tests.levelzero.compute.opencl import cpu


def fenced(data):
    """A copy that ends where readable memory does, with NaN before it.

    A kernel that reads or writes even one element too far kills the process, as it may a GPU.
    """
    size = -(-data.size // mmap.PAGESIZE) * mmap.PAGESIZE + mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(block.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    before, copy = block[: size - data.size], block[size - data.size : size]
    before[:], copy[:] = 0xFF, data
    return before, copy


def run_with_stand_in(launch, run):
    """Run twice: first to fill the log that dpas_stand_in.cl describes, and then to use it."""
    width, items = launch.entry.sub_group_size, prod(launch.group_size) * prod(launch.group_count)
    entries = 8 * (launch.scalars[1] // 16 + 2)  # a lane has up to 8 calls for each step of K
    log = aligned_empty((items // width, width, entries, 8), np.dtype(np.uint32))
    calls = log[:, :, 0, 0]
    for _ in range(2):
        calls[...] = 0
        cpu().run(*run, offset=(log.ctypes.data, entries, 0))
    assert 0 < calls.max() < entries
    assert (calls == calls[:, :1]).all(), "some lanes of a sub-group missed a DPAS"


class ExecutingRuntime(ComputeRuntime):
    def __init__(self, chip):
        super().__init__(chip)
        self.modules = {}
        self.executed = set()

    def zeModuleCreate(self, context, device, description, module, log):
        spirv = self.ffi.buffer(description.pInputModule, description.inputSize)[:]
        self.modules.update(dict.fromkeys(read_entries(spirv), spirv))
        return super().zeModuleCreate(context, device, description, module, log)

    def _execute(self, launch, memory):
        name = launch.entry.name
        before, copies = zip(*map(fenced, memory), strict=True)
        copies[2][:] = 0xFF
        addresses, scalars = (copy.ctypes.data for copy in copies), iter(launch.scalars)
        arguments = [
            next(addresses) if size == POINTER else next(scalars).to_bytes(size, "little")
            for size in launch.entry.parameters
        ]
        run = (self.modules[name], name, arguments, launch.group_size, launch.group_count)
        if launch.entry.dpas:
            run_with_stand_in(launch, run)
        else:
            cpu().run(*run)
        memory[2][:] = copies[2]
        assert all((part == 0xFF).all() for part in before), "it wrote before a buffer"
        assert all(map(np.array_equal, memory, copies)), "it changed an input"
        self.executed.add(name)
