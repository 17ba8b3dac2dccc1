"""The objects that own handles, used without the backend."""

import gc
import itertools
import threading

import numpy as np
import pytest

import emu
import npumat as nm
from levelzero import CommandList, Context, Kernel, Memory, Module
from levelzero._kernels import FOLDER

SPIRV = (FOLDER / "portable_f32.spv").read_bytes()
X = np.arange(16, dtype=np.float32).reshape(4, 4)


class Parts:
    def __init__(self, runtime):
        self.context = Context.open(library=runtime.lib)
        self.commands = CommandList(self.context)
        self.module = Module(self.context, SPIRV)
        self.kernel = Kernel(self.module, "portable_f32")
        self.x, self.y = Memory(self.context, 64), Memory(self.context, 64)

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
    with Context.open(library=runtime.lib) as context, Memory(context, 100, host=True) as memory:
        view = memory.array()[10:]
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
        a, c = Memory(parts.context, 64), Memory(parts.context, 64)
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
    return Memory(Context.open(library=parts.context.lib), 64)


REFUSED = {
    "not a SPIR-V module": lambda p: Module(p.context, b"\0" + SPIRV[1:]),
    "truncated or damaged": lambda p: Module(p.context, SPIRV[:4000]),
    "version 1.6": lambda p: Module(p.context, SPIRV[:5] + b"\6" + SPIRV[6:]),
    "name must be one of": lambda p: Kernel(p.module, "other"),
    "nbytes must be": lambda p: Memory(p.context, 0),
    "not 4294967296": lambda p: Memory(p.context, 2**32),
    "offset must be": lambda p: p.x.at(64),
    "no view": lambda p: p.x.array(),
    "cannot copy 64 bytes": lambda p: p.commands.copy(p.x.at(1), X),
    "cannot copy 65 bytes": lambda p: p.commands.copy(np.empty(99), p.x, 65),
    "overlap": lambda p: p.commands.copy(p.x.at(4), p.x, 8),
    "C-contiguous": lambda p: p.commands.copy(p.x, X.T),
    "read-only": lambda p: p.commands.copy(np.frombuffer(bytes(64)), p.x),
    "source must be Memory or an array": lambda p: p.commands.copy(p.x, b"1234"),
    "another context": lambda p: p.launch(a=foreign(p)),
    "takes 6 arguments": lambda p: p.launch(extra=1),
    "must be Memory, not ndarray": lambda p: p.launch(a=X),
    "must be int32, not float": lambda p: p.launch(m=4.0),
    "must fit 32 bits": lambda p: p.launch(m=2**32),
    "group_count must be": lambda p: p.commands.launch(p.kernel, [], [0]),
    "group_size must be": lambda p: p.commands.launch(p.kernel, [], [1], [3]),
    "driver must be": lambda p: Context(p.context.lib, None, p.context.device),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_c_would_take_on_trust_is_refused(parts, message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message](parts)
    out = parts.start()
    parts.commands.synchronize()
    assert np.array_equal(out, X @ X)


def test_an_absent_gpu(runtime):
    with pytest.raises(nm.UnavailableError, match=r"levelzero:3.*levelzero:0"):
        Context.open("levelzero:3", library=runtime.lib)


def test_a_failed_build_carries_its_log(parts):
    with pytest.raises(nm.DeviceError, match=r"(?s)BUILD_FAILURE.*dpas8_i8") as caught:
        Module(parts.context, (FOLDER / "dpas8_i8.spv").read_bytes())
    assert caught.value.function == "zeModuleCreate"
