"""The objects that own handles, used without the backend."""

import gc
import itertools
import struct
import threading

import numpy as np
import pytest

import emu
import npumat as nm
from levelzero import Buffer, CommandList, Context, Kernel, Module
from levelzero._kernels import FOLDER

SPIRV = (FOLDER / "portable_f32.spv").read_bytes()
OPENCL_MODEL, VULKAN_MODEL = (struct.pack("<3I", 0x3000E, *model) for model in [(2, 2), (0, 1)])
X = np.arange(16, dtype=np.float32).reshape(4, 4)


class Parts:
    def __init__(self, runtime):
        self.context = Context(runtime.lib)
        self.commands = CommandList(self.context)
        self.module = Module(self.context, SPIRV)
        self.kernel = Kernel(self.module, "portable_f32")
        self.x, self.y = Buffer(self.context, 64), Buffer(self.context, 64)

    def launch(self, **changes):
        arguments = {"a": self.x, "b": self.x, "c": self.y, "m": 4, "k": 4, "n": 4} | changes
        self.commands.launch(self.kernel, list(arguments.values()), [1])

    def start(self, x=X):
        out = np.zeros_like(x)
        self.commands.copy(self.x, x.copy())
        self.launch()
        self.commands.copy(out, self.y)
        return out


@pytest.fixture
def runtime():
    made = emu.runtime("bmg")
    yield made
    gc.collect()
    assert not made.misuse


@pytest.fixture
def parts(runtime):
    return Parts(runtime)


def test_a_product_arrives_with_synchronize(parts):
    out = parts.start()
    assert not out.any()
    parts.commands.synchronize()
    assert np.array_equal(out, X @ X)
    assert parts.kernel.parameters == ("pointer",) * 3 + ("int32",) * 3
    assert parts.kernel.group_size == (16, 16, 1)


def test_any_order_of_closing_with_work_pending(runtime):
    for order in itertools.permutations(["context", "commands", "module", "kernel", "x"]):
        parts = Parts(runtime)
        out = parts.start()
        for name in (*order, *order, "y"):
            getattr(parts, name).close()
        assert np.array_equal(out, X @ X)
        assert runtime.report() == []


def test_dropping_frees_everything(runtime):
    Parts(runtime).start()
    assert runtime.live() == {}


def test_a_view_outlives_its_memory_and_context(runtime):
    with Context(runtime.lib) as context, Buffer(context, 100, host=True) as memory:
        view = memory.view()[10:]
    view[:] = 1
    assert runtime.live() == {"context": 1, "host memory": 1}
    del view
    assert runtime.live() == {}


@pytest.mark.parametrize("name", ["commands", "kernel", "x"])
def test_use_after_close(parts, name):
    getattr(parts, name).close()
    with pytest.raises(ValueError, match="is closed"):
        parts.start()


def test_threads_share_a_kernel(parts):
    results = {}

    def work(size):
        x = X[:size, :size].copy()
        commands, out = CommandList(parts.context), np.zeros_like(x)
        a, c = Buffer(parts.context, 64), Buffer(parts.context, 64)
        for _ in range(30):
            commands.copy(a, x)
            commands.launch(parts.kernel, [a, a, c, size, size, size], [1])
            commands.copy(out, c, out.nbytes)
            commands.synchronize()
            results[size] = results.get(size, 0) + np.array_equal(out, x @ x)

    threads = [threading.Thread(target=work, args=(size,)) for size in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(range(1, 5), 30)


def foreign(parts):
    return Buffer(Context(parts.context._lib), 64)


REFUSED = {
    "not a SPIR-V module": lambda p: Module(p.context, b"\0" + SPIRV[1:]),
    "truncated or damaged": lambda p: Module(p.context, SPIRV[:4000]),
    "damaged header": lambda p: Module(p.context, SPIRV[:4] + bytes(4) + SPIRV[8:]),
    "version 1.6": lambda p: Module(p.context, SPIRV[:5] + b"\6" + SPIRV[6:]),
    "name must be one of": lambda p: Kernel(p.module, "other"),
    "nbytes must be": lambda p: Buffer(p.context, 0),
    "not 4294967296": lambda p: Buffer(p.context, 2**32),
    "offset must be": lambda p: p.x.at(64),
    "no view": lambda p: p.x.view(),
    "cannot copy 64 bytes": lambda p: p.commands.copy(p.x.at(1), X),
    "cannot copy 65 bytes": lambda p: p.commands.copy(np.empty(99), p.x, 65),
    "overlap": lambda p: p.commands.copy(p.x.at(4), p.x, 8),
    "C-contiguous": lambda p: p.commands.copy(p.x, X.T),
    "read-only": lambda p: p.commands.copy(np.frombuffer(bytes(64)), p.x),
    "source must be a Buffer or an array": lambda p: p.commands.copy(p.x, b"1234"),
    "another context": lambda p: p.launch(a=foreign(p)),
    "takes 6 arguments": lambda p: p.launch(extra=1),
    "must be a Buffer, not ndarray": lambda p: p.launch(a=X),
    "must be int32, not float": lambda p: p.launch(m=4.0),
    "must fit 32 bits": lambda p: p.launch(m=2**32),
    "group_count must be": lambda p: p.commands.launch(p.kernel, [], [0]),
    "group_size must be": lambda p: p.commands.launch(p.kernel, [], [1], [3]),
    "lib must be": lambda p: Context("levelzero:0"),
    "device must be": lambda p: Context(p.context._lib, -1),
    "context must be": lambda p: Buffer(p.module, 64),
    "context must be of type Context, not int": lambda p: CommandList(0),
    "module must be": lambda p: Kernel(p.context, "portable_f32"),
    "kernel must be": lambda p: p.commands.launch(p.module, [], [1]),
    "arguments must be": lambda p: p.commands.launch(p.kernel, p.x, [1]),
    "group_count must be a list": lambda p: p.commands.launch(p.kernel, [], 1),
    "spirv must be the bytes": lambda p: Module(p.context, "kernel.spv"),
    "flags must be": lambda p: Module(p.context, SPIRV, None),
    "not shaders": lambda p: Module(p.context, SPIRV.replace(OPENCL_MODEL, VULKAN_MODEL)),
    "timeout must be": lambda p: CommandList(p.context, timeout=-1),
    "dtype must be": lambda p: Buffer(p.context, 64, host=True).view(object),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_c_would_take_on_trust_is_refused(parts, message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message](parts)
    out = parts.start()
    parts.commands.synchronize()
    assert np.array_equal(out, X @ X)


def test_what_the_checks_rely_on_cannot_be_changed(parts):
    for owner, name in [(parts.x, "nbytes"), (parts.kernel, "parameters")]:
        with pytest.raises(AttributeError):
            setattr(owner, name, 10**6)


def test_spirv_that_would_make_an_old_driver_exit_is_refused(parts):
    newer = SPIRV[:5] + b"\5" + SPIRV[6:]
    assert Module(parts.context, newer).kernels == ("portable_f32", "portable_f32_rows")
    with pytest.raises(ValueError, match=r"version 1\.5; the device takes 1\.4"):
        Module(Context(emu.runtime("dg2", emu.Faults(version="22.43")).lib), newer)


def test_an_absent_gpu(runtime):
    with pytest.raises(nm.UnavailableError, match=r"levelzero:3.*levelzero:0"):
        Context(runtime.lib, 3)


def test_a_failed_build_carries_its_log(parts):
    with pytest.raises(nm.DeviceError, match=r"(?s)BUILD_FAILURE.*dpas8_i8") as caught:
        Module(parts.context, (FOLDER / "dpas8_i8.spv").read_bytes())
    assert caught.value.function == "zeModuleCreate"
