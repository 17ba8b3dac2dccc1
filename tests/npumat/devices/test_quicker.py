"""device="a|b": the device that should be quicker, by a model and by real calls."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import emu
import npumat as nm
from npumat._devices import registry
from npumat._devices.names import groups_of, parse
from npumat._engine import estimate, ranking
from npumat.testing import assert_product
from tests.operands import random, with_outliers
from tests.toy import Toy

BOARD = "emu:rk3588|emu"
TINY = np.ones((4, 4), np.float16)


@pytest.fixture
def npu():
    nm.device("emu:rk3588").close()
    with nm.device("emu:rk3588") as fresh:
        yield fresh


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("fastest", [["rknpu", "ascend", "levelzero", "emu"]]),
        ("levelzero, RKNPU | cpu ,ascend", [["levelzero"], ["rknpu", "emu"], ["ascend"]]),
        ("emu|cpu", [["emu"]]),
        (["emu:bmg", "rknpu|emu"], [["emu:bmg"], ["rknpu", "emu"]]),
    ],
)
def test_a_bar_binds_tighter_than_a_comma(text, groups):
    assert list(map(list, groups_of(parse(text)))) == groups


@pytest.mark.parametrize(
    ("text", "message"), [("emu|", "each side"), ("emu|npu", "'npu' is unknown")]
)
def test_wrong_names(text, message):
    with pytest.raises(ValueError, match=message):
        nm.matmul(TINY, TINY, device=text)


def test_small_products_stay_on_the_cpu(npu):
    batch, layer = np.ones((1000, 4, 4), np.float16), nm.prepare(TINY, device=BOARD)
    assert (nm.matmul(batch, batch, device=BOARD) == 4).all()
    for x in batch:
        assert nm.matmul(x, x, device=BOARD)[0, 0] == layer(x)[0, 0] == 4
    assert (npu.stats()["runs"], npu.stats()["weights"]) == (0, 0)


def test_the_npu_wins_from_about_five_million_multiply_adds():
    for m, expected in ((20, "emu"), (200, "emu:rk3588")):
        a, b = np.ones((m, 256), np.float16), np.ones((256, 256), np.float16)
        assert nm.explain(a, nm.prepare(b, device=BOARD)).device == expected


def test_int4_decodes_on_the_cpu_and_prefills_on_the_npu(npu):
    b = nm.quantize(random((4096, 4096), "float16"), "int4", axis=0, group_size=32)
    a = with_outliers((256, 4096))
    with nm.prepare(b, compute="fast", device=BOARD) as layer:
        for m, expected, forms in ((1, "emu", 0), (256, npu, 1), (1, "emu", 1)):
            plan, before = nm.explain(a[:m], layer), npu.stats()["weights_packed"]
            assert plan.device == expected
            runs = npu.stats()["runs"]
            result = layer(a[:m])
            assert (layer.device, npu.stats()["runs"] > runs) == (expected, expected is npu)
            assert_product(result[:2, :99], a[: min(m, 2)], b[:, :99], compute="fast")
            assert layer.nbytes == pytest.approx(b.nbytes + forms * b.size, rel=0.02)
            assert npu.stats()["weights_packed"] - before == (expected is npu)
        copy = pickle.loads(pickle.dumps(layer))
        assert np.array_equal(copy(a[:1]), result)
        assert nm.explain(a, copy).device == npu
    assert npu.stats()["weights"] == 0


def test_a_weight_that_is_rounded_for_two_devices_stays_within_the_bound():
    a, b = with_outliers((300, 512)), random((512, 512), "float32", 1)
    with nm.prepare(b, compute="fast", device=BOARD) as layer:
        for m, expected in ((1, "emu"), (300, "emu:rk3588")):
            assert_product(layer(a[:m]), a[:m], b, compute="fast")
            assert layer.device == expected


def test_a_wrong_guess_of_the_first_call_costs_no_memory():
    b = np.ones((256, 256), np.float16)
    with nm.prepare(b, device=BOARD) as layer:
        assert layer.device == "emu"
        layer(b)
        assert (layer.device, layer.nbytes) == ("emu:rk3588", pytest.approx(b.nbytes, rel=0.2))
        assert (layer(b.astype(np.float32)) == 256).all()  # which only the CPU takes
        assert layer.device == "emu"


def test_explain_gives_the_estimates():
    plan = nm.explain(TINY, TINY, device=BOARD)
    assert len(plan) == 6
    assert 0 < plan.seconds == pickle.loads(pickle.dumps(plan)).seconds < 1e-4
    assert f"estimate {plan.seconds * 1e3:.3g} ms, modelled" in str(plan)
    assert plan.skipped["emu:rk3588"].endswith("ms, modelled")
    for _ in range(9):
        nm.matmul(TINY, TINY, device=BOARD)
    assert nm.explain(TINY, TINY, device=BOARD).seconds == plan.seconds
    assert nm.explain(TINY, TINY, device="emu:rk3566|emu").seconds > plan.seconds


@pytest.mark.parametrize(
    ("device", "dtype", "expected"),
    [
        ("emu:bmg|emu", "float16", "emu:bmg"),
        ("emu|emu:bmg", "float16", "emu"),
        ("emu:rk3588,emu", "float16", "emu:rk3588"),
        ("emu:rk3588|emu:bmg|emu", "float32", "emu:bmg"),
        (BOARD, "float32", "emu"),
    ],
)
def test_without_two_estimates_the_first_that_can_does_it(device, dtype, expected):
    x = TINY.astype(dtype)
    for plan in (nm.explain(x, x, device=device), nm.explain(x, nm.prepare(x, device=device))):
        assert (plan.device, plan.seconds) == (expected, None)


def test_a_weight_that_does_not_fit_the_quicker_device_stays_on_the_other(monkeypatch):
    b = np.ones((8192, 4096), np.float16)
    with nm.device("emu:rk3588", memory_limit=2**26) as small:
        monkeypatch.setitem(registry._shared, "emu:rk3588", small)
        with nm.prepare(b, device=BOARD) as layer:
            assert (layer(b.T[:64]) == 8192).all()
            plan = nm.explain(b.T[:64], layer)
            assert layer.device == plan.device == "emu"
            assert "memory_limit" in plan.skipped["emu:rk3588"]


def test_a_change_reaches_both_devices_or_neither(npu):
    a, b = random((300, 256), "float16"), random((256, 4000), "float16", 1)
    with nm.prepare(b[:, :500], grow="columns", device=BOARD) as layer:

        def check(n):
            for m, expected in ((1, "emu"), (300, npu)):
                assert_product(layer(a[:m]), a[:m], b[:, :n])
                assert layer.device == expected

        check(500)
        emu.runtime_of(npu).faults.memory = 1
        with pytest.raises(nm.DeviceError, match="out of NPU memory"):
            layer.append(b[:, 500:])
        emu.runtime_of(npu).faults.memory = None
        check(500)
        layer.append(b[:, 500:])
        layer[:, 7] = b[:, 7] = 1
        check(4000)


def test_experts_choose_too(npu):
    x, w = random((400, 256), "float16"), random((2, 256, 256), "float16", 1)
    with nm.prepare_grouped(w, device=BOARD) as experts:
        for m, expected in ((1, "emu"), (400, npu)):
            assert_product(experts(x[:m], [1] * m), x[:m], w[1].T)
            assert experts.device == expected
    runs = npu.stats()["runs"]
    nm.grouped_matmul(x[:1], w, [0], device=BOARD)
    assert npu.stats()["runs"] == runs


class Timed(Toy):
    """Hardware with a model, whose calls take `seconds` by the test's clock."""

    def __init__(self, clock, modelled, seconds):
        super().__init__()
        self.clock, self.modelled, self.seconds, self.calls = clock, modelled, seconds, 0

    def estimate(self, mode, shape, keep, cpu):
        return self.modelled

    def during_multiply(self):
        self.clock.now += self.seconds
        self.calls += 1


@pytest.mark.parametrize("prepared", [False, True])
def test_real_calls_correct_the_model(monkeypatch, prepared):
    clock = SimpleNamespace(now=0.0)
    clock.perf_counter = clock.monotonic = lambda: clock.now
    for module in (estimate, ranking):
        monkeypatch.setattr(module, "time", clock)
    hopeful, modest = Timed(clock, 0.001, 0.05), Timed(clock, 0.01, 0.02)
    for name, backend in (("rknpu", hopeful), ("ascend", modest)):
        monkeypatch.setitem(registry._shared, name, nm.Device(backend, name, {}))
    monkeypatch.setattr(registry, "_absent", {})
    options = {"device": ["rknpu|ascend", "emu"]}
    b = nm.prepare(TINY, **options) if prepared else TINY

    def calls(count):
        before = hopeful.calls, modest.calls
        for _ in range(count):
            nm.matmul(TINY, b, **options)
        return hopeful.calls - before[0], modest.calls - before[1]

    assert "1 ms, modelled" in str(nm.explain(TINY, b, **options))
    calls(10)
    plan = nm.explain(TINY, b, **options)
    assert (plan.device, plan.seconds) == ("ascend", pytest.approx(0.02))
    assert plan.skipped["rknpu"].endswith("50 ms, measured")
    assert calls(100) == (0, 100)
    hopeful.seconds = 0.002  # it was only busy, and gets another chance
    calls(1000)
    assert calls(100) == (100, 0)
