"""On emulated chips: a fault at each C call in turn, for every operation."""

import contextlib
import gc

import numpy as np
import pytest

import emu
import npumat as nm
from tests.conformance.table import must_run
from tests.operands import random

A, B = random((3, 64), "float16"), random((64, 96), "float16", 1)
CODES = random((96, 64), "int8")
EXPERTS = random((2, 8, 64), "float16", 2)
INT4 = nm.quantize(B, "int4", axis=0, group_size=32)
MX = nm.quantize(B, "mxfp8_e4m3", axis=0)
W4 = nm.quantize(B, "int4", axis=0)


def prepared(device):
    with nm.prepare(CODES.T, device=device) as layer:
        return np.vstack([layer(CODES[:1]), layer(CODES[:5].view(np.uint8))])


def prepared_experts(device):
    with nm.prepare_grouped(EXPERTS, device=device) as experts:
        return experts(A, [1, 0, 1])


def backward(device):
    dx, dw = nm.grouped_matmul_backward(A, EXPERTS, A[:, :8], [1, 0, 1], device=device)
    return np.append(dx, dw)


OPERATIONS = {
    "matmul": lambda device: nm.matmul(A, B, device=device),
    "prepare": prepared,
    "int4 weight": lambda device: nm.matmul(A, INT4, out_dtype=np.float16, device=device),
    "int4 by int4": lambda device: nm.matmul(W4.T, W4, device=device),
    "mx": lambda device: nm.matmul(MX.T[:4], MX, device=device),
    "grouped": lambda device: nm.grouped_matmul(A, EXPERTS, [1, 0, 1], device=device),
    "prepare_grouped": prepared_experts,
    "backward": backward,
    "cross": lambda device: nm.cross(A[:, :3], A[:, 3:6], device=[device, "emu"]),
    "matrix_diag": lambda device: nm.matrix_diag(A[:, :3], device=[device, "emu"]),
}


@pytest.fixture
def runtime(device):
    if not device.name.startswith("emu:"):
        pytest.skip("only a virtual runtime fails on request")
    return emu.runtime_of(device)


def strikes(runtime, fault, nth, action):
    """Run `action` with the fault set for the nth C call; whether there was such a call."""
    setattr(runtime.faults, fault, nth)
    if fault == "interrupt":
        interrupted = True
        with contextlib.suppress(KeyboardInterrupt):
            action()
            interrupted = False
        assert interrupted == (runtime.faults.interrupt is None)
    else:
        with contextlib.suppress(nm.Error):
            action()
    struck = getattr(runtime.faults, fault) is None
    setattr(runtime.faults, fault, None)
    return struck


@pytest.mark.parametrize("fault", ["fail", "interrupt"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_fault_in_a_warm_call(device, runtime, name, fault):
    def operation():
        assert np.array_equal(OPERATIONS[name](device), expected)

    expected = OPERATIONS[name](device)
    nth = 1
    while strikes(runtime, fault, nth, operation):
        operation()
        assert device.stats()["weights"] == 0
        nth += 1
    assert nth > 1 or name in ("cross", "matrix_diag")


def places(names, exhaustive):
    """Every call's number, or those of the first two, the middle and the last of each function."""
    for name in dict.fromkeys(names):
        found = [nth for nth, other in enumerate(names, 1) if other == name]
        yield from found if exhaustive else sorted({*found[:2], found[len(found) // 2], found[-1]})


@pytest.mark.filterwarnings("ignore:core . of the NPU failed a trial run")
@pytest.mark.parametrize("fault", ["fail", "interrupt"])
@pytest.mark.slow
def test_a_fault_between_opening_and_closing(device, runtime, fault, request):
    def whole_life():
        opened.append(nm.device(device.name, runtime=own))
        assert np.array_equal(nm.matmul(A, B, device=opened[0]), expected)
        opened.pop().close()

    expected, own, opened = nm.matmul(A, B, device=device), emu.runtime(runtime.chip), []
    whole_life()
    names = [call.function for call in own.trace]
    assert len(names) > 10
    for nth in places(names, request.config.getoption("exhaustive")):
        strikes(own, fault, nth, whole_life)
        if opened:
            with opened.pop() as survivor:
                assert np.array_equal(nm.matmul(A, B, device=survivor), expected)
        if own.live():
            gc.collect()
        assert own.report() == [], nth


def test_success_with_zeros_is_caught_at_first_use(device, runtime):
    if not must_run(device, "float16"):
        pytest.skip("it has no such product to check")
    runtime.faults.zeros = True
    with pytest.warns(RuntimeWarning, match="wrong numbers") as caught:
        plan = nm.explain(A, B, device=[device, "emu"])
    assert (plan.device, list(plan.skipped)) == ("emu", [device.name])
    assert str(caught[0].message).startswith(f"{device}: float16 x float16")
    with pytest.raises(nm.UnsupportedError, match="first-use check"):
        nm.matmul(A, B, device=device)


def test_a_failed_run_never_falls_back(device, runtime):
    nm.matmul(A, B, device=device)
    runtime.faults.fail = 1
    with pytest.raises(nm.DeviceError) as caught:
        nm.matmul(A, B, device=[device, "emu"])
    assert caught.value.function in runtime.calls
