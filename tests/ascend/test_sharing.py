"""Threads, and living beside another user of CANN in the process, such as torch_npu."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import emu
import npumat as nm
from ascend import Context, Stream, Tensor
from tests.ascend.helpers import A2, A950, card, exact, virtual, whole

A = whole((3, 40), "float16")
SQUARE = exact(A) @ exact(A).T


def current(lib):
    found = lib.ffi.new("aclrtContext *")
    return None if lib.aclrtGetCurrentContext(found) else found[0]


@pytest.mark.parametrize("their_device", [0, 1])
@pytest.mark.parametrize("private", [False, True], ids=["default context", "own context"])
def test_another_user_keeps_its_context_and_its_stream(their_device, private):
    with virtual(devices=2) as runtime:
        lib = runtime.lib
        context, stream = lib.ffi.new("aclrtContext *"), lib.ffi.new("aclrtStream *")
        assert lib.aclInit(lib.ffi.NULL) == lib.aclrtSetDevice(their_device) == 0
        assert not private or lib.aclrtCreateContext(context, their_device) == 0
        assert lib.aclrtCreateStream(stream) == 0
        theirs = current(lib)

        device = nm.device(f"emu:{A2}", runtime=runtime)
        assert current(lib) == theirs
        layer = nm.prepare(A.T, device=device)
        assert np.array_equal(layer(A), SQUARE)
        for step in (lambda: nm.matrix_diag(A[0], device=device), layer.close, device.close):
            step()
            assert current(lib) == theirs

        assert lib.aclrtSynchronizeStream(stream[0]) == lib.aclrtDestroyStream(stream[0]) == 0
        assert not private or lib.aclrtDestroyContext(context[0]) == 0
        assert lib.aclrtResetDevice(their_device) == 0
        assert not {"aclFinalize", "aclrtResetDeviceForce"} & set(runtime.calls)


@pytest.mark.parametrize("fault", ["fail", "timeout"])
def test_the_other_users_context_comes_back_after_any_failure(fault):
    with virtual(devices=2) as runtime, Context(runtime.lib, 1) as other, other.current() as theirs:
        for nth in range(1, 500):
            setattr(runtime.faults, fault, nth)
            try:
                with nm.device(f"emu:{A2}", runtime=runtime) as device:
                    assert np.array_equal(nm.matmul(A, A.T, device=device), SQUARE)
            except nm.Error:
                pass
            unused = getattr(runtime.faults, fault)
            setattr(runtime.faults, fault, None)
            assert current(runtime.lib) == theirs, nth
            if unused:
                break
        assert 20 < nth < 499


def test_the_device_is_not_reset_under_torch_npu(monkeypatch):
    with virtual() as runtime:
        with nm.device(f"emu:{A2}", runtime=runtime):
            monkeypatch.setitem(sys.modules, "torch_npu", sys)  # it adopts the context, uncounted
            adopted = current(runtime.lib)
        assert adopted == current(runtime.lib) is not None
        assert runtime.lib.aclrtResetDevice(0) == 0


@pytest.mark.parametrize("version", ["8.5", "9.0.0"])
def test_closing_after_torch_npu_has_shut_cann_down_is_quiet(monkeypatch, caplog, version):
    monkeypatch.setitem(sys.modules, "torch_npu", sys)
    runtime = emu.runtime(A2, emu.Faults(version=version))
    with nm.device(f"emu:{A2}", runtime=runtime) as device, nm.prepare(A.T, device=device) as layer:
        layer(A)
        runtime.lib.aclrtResetDeviceForce(0), runtime.lib.aclFinalize()
        runtime.calls.clear()
    assert not caplog.records
    assert not {"aclrtFree", "aclrtDestroyStream"} & set(runtime.calls)
    runtime.misuse.clear()  # the other user's: it reset a device that had streams


def test_two_cards_in_one_thread():
    with virtual(A950, devices=2) as runtime:
        contexts = [Context(runtime.lib, index) for index in (0, 1)]
        streams = [Stream(context) for context in contexts]
        results = [Tensor.empty(context, (3, 3), "float32") for context in contexts]
        for context, stream, c in zip(contexts, streams, results, strict=True):
            with Tensor.from_numpy(context, A) as a:
                stream.run("aclnnMm", a, a.mT, c, 0)
        assert all(np.array_equal(c.numpy(), SQUARE) for c in results)
        for thing in (*contexts, *streams, *results):
            thing.close()


@pytest.mark.parametrize("chip", [A2, A950])
def test_four_threads_on_one_device(chip):
    def work(seed):
        a = whole((seed % 7 + 1, 40), "float16", seed)
        assert np.array_equal(shared(a), exact(a) @ exact(A).T)
        with nm.prepare(a.T.astype(np.int8), device=device) as own:
            assert np.array_equal(own(A.astype(np.int8)), exact(A) @ exact(a).T)
        assert np.array_equal(nm.matrix_diag(a[0], device=[device, "emu"]), np.diag(a[0]))

    with card(chip) as (device, _), ThreadPoolExecutor(4) as pool:
        shared = pool.submit(nm.prepare, A.T, device=device).result()
        list(pool.map(work, range(24)))
        pool.submit(device.close).result()


def test_four_threads_on_one_stream():
    def work(seed):
        x = whole((3, 40), "float32", seed)
        with Tensor.from_numpy(context, x) as a, Tensor.empty(context, (3, 3), "float32") as c:
            stream.run("aclnnMm", a, a.mT, c, 0)
            assert np.array_equal(c.numpy(), x @ x.T)

    with (
        virtual() as runtime,
        Context(runtime.lib) as context,
        Stream(context) as stream,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(work, range(40)))
