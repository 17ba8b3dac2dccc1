"""Order, time limits and resets, on each kind of driver release."""

import gc

import numpy as np
import pytest

import emu
import npumat as nm
from levelzero import Buffer, CommandList, Context, Kernel, Module
from levelzero._backend import session
from levelzero._objects import commands
from tests.levelzero.compute.cases import assert_right
from tests.levelzero.compute.test_backend import A, B, opened
from tests.levelzero.compute.test_handles import SPIRV, Parts, X


@pytest.fixture(autouse=True)
def _nothing_abandoned_for_good(monkeypatch):
    monkeypatch.setattr(commands, "_abandoned", [])


def limited(version=None, timeout=0.02):
    runtime = emu.runtime("bmg", emu.Faults(version=version))
    parts = Parts(runtime)
    parts.commands = CommandList(parts.context, timeout=timeout)
    return runtime, parts


@pytest.mark.parametrize(
    ("version", "barriers"), [("23.22", 2), ("23.26", 2), ("23.30", 2), ("23.35", 0), (None, 0)]
)
def test_barriers_are_only_for_drivers_without_in_order_lists(version, barriers):
    runtime, parts = limited(version, None)
    out = parts.start()
    parts.commands.synchronize()
    assert np.array_equal(out, X @ X)
    assert runtime.calls["zeCommandListAppendBarrier"] == barriers
    assert not runtime.misuse


@pytest.mark.parametrize("version", ["23.26", "23.30", "23.35"])
def test_a_wait_that_lasts_its_limit_is_overdue_until_the_gpu_has_finished(version):
    runtime, parts = limited(version)
    result = Buffer(parts.context, 64, host=True)
    parts.commands.copy(parts.x, X)
    parts.launch(c=result)
    runtime.faults.hang = True
    parts.x.close()
    for _ in range(2):
        with pytest.raises(nm.DeviceError, match=r"NOT_READY.*not finished within 0\.02 s"):
            parts.commands.synchronize()
    assert runtime.live()["device memory"] == 2
    runtime.faults.hang = False
    runtime.zeCommandListHostSynchronize(parts.commands._handle.value, 0)  # however long it takes
    parts.commands.synchronize()
    assert np.array_equal(result.view(np.float32), (X @ X).ravel())
    assert runtime.live()["device memory"] == 1
    assert not runtime.misuse


@pytest.mark.parametrize("version", ["23.26", None])
@pytest.mark.parametrize("kind", ["to an array", "from an array", "to a buffer", "from a buffer"])
def test_the_timeout_bounds_a_small_copy(version, kind):
    runtime, parts = limited(version)
    host = X.copy() if "array" in kind else Buffer(parts.context, 64, host=True)
    runtime.faults.hang = True
    parts.commands.copy(parts.x, X)
    parts.launch()
    with pytest.raises(nm.DeviceError, match="not finished within"):
        parts.commands.copy(*((host, parts.y) if kind.startswith("to") else (parts.y, host)))
    assert not runtime.misuse


@pytest.mark.parametrize(
    ("version", "timeout", "function"),
    [(None, None, "MemoryCopy"), ("22.43", 1, "MemoryCopy"), ("23.22", 1, "HostSynchronize")],
)
def test_the_virtual_driver_reports_a_wait_that_nothing_bounds(version, timeout, function):
    runtime, parts = limited(version, timeout)
    runtime.faults.hang = True
    with pytest.raises(nm.DeviceError):
        parts.start()
    runtime.faults.hang = False
    (said,) = runtime.misuse
    assert f"{function}: it would wait for ever" in said


@pytest.mark.parametrize("m", [1, 400])
def test_a_gpu_that_hangs_is_waited_for_once_and_keeps_its_memory(m):
    runtime, limits, a = emu.runtime("bmg"), [], np.ones((m, 64), np.float16)
    with nm.device("emu:bmg", runtime=runtime) as device:
        layer, wait = nm.prepare(B, device=device), runtime.lib.zeCommandListHostSynchronize
        runtime.lib.zeCommandListHostSynchronize = lambda *x: limits.append(x[1]) or wait(*x)
        runtime.faults.hang = True
        for _ in range(2):
            with pytest.raises(nm.DeviceError, match="not finished within 60 s"):
                layer(a)
    assert limits[0] == 60 * 10**9
    assert not any(limits[1:])
    assert runtime.live()["device memory"] == 2
    assert not runtime.misuse


def test_a_driver_that_calls_a_timeout_a_success_gives_no_stale_sums():
    runtime = emu.runtime("bmg", emu.Faults(version="23.26"))
    with nm.device("emu:bmg", runtime=runtime) as device:
        layer = nm.prepare(B, device=device)
        layer(A)
        pending = device._connection.backend._session.commands()._pending
        assert pending.limit == session._WAIT_SECONDS * 10**9
        pending.limit, runtime.faults.hang = 10**6, True
        with pytest.raises(nm.DeviceError, match="not finished"):
            layer(-A)
    assert not runtime.misuse


def test_a_wait_that_keeps_failing_frees_nothing_that_the_gpu_may_use(monkeypatch):
    with opened("bmg") as (device, runtime):
        nm.matmul(A, B, device=device)
        with monkeypatch.context() as patch:
            patch.setattr(runtime.lib, "zeCommandListHostSynchronize", lambda *_: 0x7FFFFFFE)
            for _ in range(2):
                with pytest.raises(nm.DeviceError, match="UNKNOWN"):
                    nm.prepare(B, device=device)
        assert_right(nm.matmul(A, B, device=device), A, B)


@pytest.mark.parametrize("version", ["22.43", None])
@pytest.mark.parametrize("chip", ["mtl", "bmg"])
def test_after_a_reset_the_device_says_so_at_every_use(chip, version):
    with opened(chip, emu.runtime(chip, emu.Faults(version=version))) as (device, runtime):
        layer = nm.prepare(B, device=device)
        runtime.faults.reset = True
        uses = [lambda: layer(A), lambda: layer(A), lambda: nm.matmul(A, B, device=[device, "emu"])]
        for use in uses:
            with pytest.raises(nm.DeviceError, match=r"DEVICE_LOST.*Restart the process"):
                use()
            assert use is uses[0] or not runtime.calls, "an invalid handle was used"
            runtime.calls.clear()
    with opened(chip, runtime) as (device, _), pytest.raises(nm.DeviceError, match="Restart"):
        nm.matmul(A, B, device=device)


def test_a_reset_reaches_every_object_of_every_context_and_all_can_be_closed():
    runtime, parts = limited()
    other, runtime.faults.reset = Context(runtime.lib), True
    for use in [
        parts.start,
        parts.commands.synchronize,
        lambda: Buffer(parts.context, 64),
        lambda: Module(parts.context, SPIRV),
        lambda: Kernel(parts.module, "portable_f32"),
        lambda: CommandList(parts.context),
        lambda: Buffer(other, 64),
    ]:
        with pytest.raises(nm.DeviceError, match=r"DEVICE_LOST.*Restart the process"):
            use()
    for owner in (other, *vars(parts).values()):
        owner.close()
    gc.collect()
    assert runtime.report() == []


def test_the_virtual_23_30_shows_no_results_of_an_in_order_list(monkeypatch):
    monkeypatch.setattr(commands, "_has_in_order_lists", lambda _: True)
    runtime, parts = limited("23.30", None)
    parts.start()
    with pytest.raises(nm.DeviceError):
        parts.commands.synchronize()
    assert "does not flush" in runtime.misuse[0]
