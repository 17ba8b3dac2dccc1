"""The virtual runtime catches what Intel's driver lets through. These call the C functions."""

import numpy as np
import pytest

import emu
from levelzero import Buffer, CommandList, Context, Kernel, Module
from levelzero._capi import new_struct
from levelzero._kernels import FOLDER
from levelzero._objects import commands


class Bench:
    """A 16 x 16 x 16 product, ready to launch. By default its list is not an in-order one."""

    def __init__(self, chip="bmg", name="portable_f16", group_size=(16, 16, 1), version="23.26"):
        self.runtime = emu.runtime(chip, emu.Faults(version=version))
        self.lib, self.ffi = self.runtime.lib, self.runtime.ffi
        context = Context(self.lib)
        module = Module(context, (FOLDER / f"{name}.spv").read_bytes())
        self.owners = {
            "context": context,
            "module": module,
            "kernel": Kernel(module, name),
            "commands": CommandList(context),
            "a": Buffer(context, 512, host=True),
            "c": Buffer(context, 1024, host=True),
            "device": Buffer(context, 1024),
        }
        vars(self).update({key: owner._handle.value for key, owner in self.owners.items()})
        self.a_view = self.owners["a"].view(np.float16)
        self.c_view = self.owners["c"].view(np.float32)
        self.a_view[:] = 1
        self.no_events = (self.ffi.NULL, 0, self.ffi.NULL)
        for index, value in enumerate([self.a, self.a, self.c, 16, 16, 16]):
            assert self.set(index, value) == 0
        if group_size:
            assert self.lib.zeKernelSetGroupSize(self.kernel, *group_size) == 0

    def set(self, index, value, kind="uint32_t"):
        data = self.ffi.new(f"{kind if isinstance(value, int) else 'void *'} *", value)
        return self.lib.zeKernelSetArgumentValue(
            self.kernel, index, len(self.ffi.buffer(data)), data
        )

    def launch(self, counts=(1, 1, 1)):
        grid = self.ffi.new("ze_group_count_t *", counts)
        function = self.lib.zeCommandListAppendLaunchKernel
        return function(self.commands, self.kernel, grid, *self.no_events)

    def copy(self, target, source, size):
        function = self.lib.zeCommandListAppendMemoryCopy
        return function(self.commands, target, source, size, *self.no_events)

    def wait(self):
        return self.lib.zeCommandListHostSynchronize(self.commands, 2**64 - 1)

    def build(self, spirv):
        code = self.ffi.from_buffer("uint8_t[]", spirv)
        desc = new_struct(
            "ze_module_desc_t", "MODULE_DESC", inputSize=len(spirv), pInputModule=code
        )
        device, out = self.owners["context"]._device, self.ffi.new("ze_module_handle_t *")
        return self.lib.zeModuleCreate(self.context, device, desc, out, self.ffi.NULL)

    def shifted(self, pointer, offset):
        return self.ffi.cast("char *", pointer) + offset


def test_results_arrive_only_with_the_wait():
    bench = Bench()
    assert bench.launch() == 0
    assert np.isnan(bench.c_view).all()
    assert bench.set(4, 1) == 0  # too late for that launch
    assert bench.wait() == 0
    assert (bench.c_view == 16).all()


# Each chain stops at the first call that fails.
MISUSE = {
    "has 4 bytes, not 8": lambda b: b.set(3, 16, "uint64_t"),
    "has 8 bytes, not 4": lambda b: b.set(0, 16),
    "host address of the value": lambda b: b.lib.zeKernelSetArgumentValue(b.kernel, 0, 8, b.device),
    "a needs 544 bytes, but has 512": lambda b: b.set(3, 17) or b.launch(),
    "c needs 1024 bytes, but has 1020": lambda b: b.set(2, b.shifted(b.c, 4)) or b.launch(),
    "not aligned": lambda b: b.set(3, 1) or b.set(0, b.shifted(b.a, 1)) or b.launch(),
    "leave part of C": lambda b: b.set(5, 65) or b.launch(),
    "launch nothing": lambda b: b.launch((1, 1, 0)),
    "must not be 0": lambda b: b.set(4, 0) or b.launch(),
    "not all been written": lambda b: (
        b.copy(b.device, b.a, 511) or b.wait() or b.copy(b.c, b.device, 512)
    ),
    "not memory that Level Zero allocated": lambda b: (
        b.set(0, b.ffi.cast("void *", 4096)) or b.launch()
    ),
    "freed or never was": lambda b: b.owners["device"].close() or b.copy(b.device, b.a, 4),
    "overlaps the memory that is written": lambda b: b.set(0, b.c) or b.launch(),
    "no barrier": lambda b: b.launch() or b.copy(b.device, b.c, 4),
    "the host changed memory": lambda b: b.launch() or b.a_view.fill(2) or b.wait(),
    "still uses this memory": lambda b: b.launch() or b.lib.zeMemFree(b.context, b.c),
    "launch of this kernel": lambda b: b.launch() or b.lib.zeKernelDestroy(b.kernel),
    "list has commands": lambda b: b.launch() or b.lib.zeCommandListDestroy(b.commands),
    "module still has its kernel": lambda b: b.lib.zeModuleDestroy(b.module),
    "context still has": lambda b: b.lib.zeContextDestroy(b.context),
    "not a live kernel": lambda b: b.owners["kernel"].close() or b.launch(),
    "not a live allocation": lambda b: b.lib.zeMemFree(b.context, b.shifted(b.a, 8)),
    "not SPIR-V": lambda b: b.build(b"kernel void f() {}  "),
    "damaged": lambda b: b.build((FOLDER / "dp4a_i8.spv").read_bytes()[:8000]),
}


@pytest.mark.parametrize("message", MISUSE)
def test_misuse_fails_and_says_why(message):
    bench = Bench()
    assert MISUSE[message](bench) == bench.runtime.misuse_code
    (said,) = bench.runtime.misuse
    assert message in said
    assert bench.wait() == 0


def test_a_barrier_orders_commands():
    bench = Bench()
    assert bench.launch() == 0
    assert bench.lib.zeCommandListAppendBarrier(bench.commands, *bench.no_events) == 0
    assert (bench.copy(bench.device, bench.c, 4), bench.wait()) == (0, 0)


@pytest.mark.parametrize(("version", "ordered"), [("23.26", False), ("23.35", True)])
def test_an_old_driver_ignores_the_in_order_flag(monkeypatch, version, ordered):
    monkeypatch.setattr(commands, "_has_in_order_lists", lambda _: True)
    bench = Bench(version=version)
    assert bench.launch() == 0
    assert (bench.copy(bench.device, bench.c, 4) == 0) == ordered


def test_the_total_of_allocations_is_not_checked_but_reported():
    runtime = emu.runtime("bmg", emu.Faults(memory=1000))
    context = Context(runtime.lib)
    buffers = [Buffer(context, 600), Buffer(context, 400)]
    assert not runtime.misuse
    buffers.append(Buffer(context, 1))
    assert "it pages" in runtime.misuse[0]


def test_group_sizes():
    bench = Bench(group_size=None)
    refusal = bench.lib.ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION
    assert bench.lib.zeKernelSetGroupSize(bench.kernel, 3, 1, 1) == refusal
    assert bench.launch() == bench.runtime.misuse_code
    assert "no group size" in bench.runtime.misuse[0]


@pytest.mark.parametrize(
    ("chip", "width", "expected"),
    [("bmg", 16, 16), ("dg2", 8, 16), ("dg2", 16, 0), ("mtl", 8, 0), ("tgl", 16, 0)],
)
def test_dpas_builds_with_the_multiply_deleted_where_it_does_not_fit(chip, width, expected):
    bench = Bench(chip, f"dpas{width}_f16", (4 * width, 1, 1))
    assert (bench.launch(), bench.wait()) == (0, 0)
    assert (bench.c_view == expected).all()
