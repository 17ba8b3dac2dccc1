"""Weights that grow, against NumPy, under any series of changes and faults."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import emu
import npumat as nm
from npumat._dtypes import by_name
from npumat._engine import growing_weight
from npumat.testing import assert_product
from tests.operands import random, seeds

#: The type of the values, how they are quantised, `compute`, and whether rows can grow.
KINDS = {
    "float16": ("float16", None, None, True),
    "int8": ("int8", None, None, True),
    "uint8": ("uint8", None, None, True),
    "plain int4": ("int4", None, None, True),
    "compute=float16": ("float32", None, "float16", True),
    "compute=fast": ("float16", None, "fast", True),
    "compute=int8": ("float32", None, "int8", False),
    "int4": ("float16", {"format": "int4", "group_size": 32, "symmetric": False}, None, False),
    "fast int4": ("float16", {"format": "int4", "group_size": 32}, "fast", False),
    "int8 channels": ("float32", {"format": "int8", "symmetric": False}, None, False),
    "mxfp4": ("float32", {"format": "mxfp4_e2m1"}, None, False),
}
counts = st.sampled_from([0, 1, 1, 2, 7, 33, 70, 200])
shares = st.floats(0, 1)
#: Which C call of a change or a product fails, if there are that many.
faults = st.none() | st.integers(1, 12)


class Changes(RuleBasedStateMachine):
    """`values` is what the layer must hold, with the axis that grows last."""

    def __init__(self, device, kind, grow):
        super().__init__()
        self.device, self.grow = device, grow
        self.dtype, self.quantiser, self.compute, _ = KINDS[kind]
        self.runtime = emu.runtime_of(device) if device.name.startswith("emu:") else None

    def given(self, values):
        b = values if self.grow == "columns" else values.swapaxes(-1, -2)
        return nm.quantize(b, axis=-2, **self.quantiser) if self.quantiser else b

    def new(self, count, seed, poisoned=False):
        values = random((*self.fixed, count), self.dtype, seed)
        if poisoned and count and values.dtype.kind == "f" and not self.quantiser:
            values[..., 0, -1] = np.nan if seed % 2 else np.inf
        return values

    def succeeds(self, action, fault):
        if self.runtime:
            self.runtime.faults.fail = fault
        done = False
        with suppress(*[nm.Error] * bool(self.runtime and fault)):
            action()
            done = True
        if self.runtime:
            self.runtime.faults.fail = None
        return done

    @initialize(
        batch=st.sampled_from([(), (), (2,), (1, 2)]),
        size=st.sampled_from([5, 64, 136]),
        count=counts,
    )
    def prepare(self, batch, size, count):
        self.fixed = (*batch, size)
        self.values = self.new(count, 0)
        options = {"compute": self.compute, "device": self.device, "grow": self.grow}
        self.layer = nm.prepare(self.given(self.values), **options)

    @rule(count=counts, seed=seeds, poisoned=st.booleans(), fault=faults)
    def append(self, count, seed, poisoned, fault):
        more = self.new(count, seed, poisoned)
        if self.succeeds(lambda: self.layer.append(self.given(more)), fault):
            self.values = np.concatenate([self.values, more], axis=-1)
        self.check(self.layer, 2)

    @rule(share=shares, fault=faults)
    def truncate(self, share, fault):
        length = int(share * self.values.shape[-1])
        if self.succeeds(lambda: self.layer.truncate(length), fault):
            self.values = self.values[..., :length]
        self.check(self.layer, 1)

    @rule(
        places=st.lists(shares, max_size=3),
        run=counts,
        seed=seeds,
        poisoned=st.booleans(),
        fault=faults,
    )
    def assign(self, places, run, seed, poisoned, fault):
        length = self.values.shape[-1]
        starts = [int(place * length) for place in places]
        index = [i for start in starts for i in range(start, min(start + run, length))]
        new = self.new(len(index), seed, poisoned)
        place = (..., index) if self.grow == "columns" else (..., index, slice(None))
        if self.succeeds(lambda: self.layer.__setitem__(place, self.given(new)), fault):
            self.values[..., index] = new

    @rule(m=st.sampled_from([1, 3, 40]), fault=faults)
    def multiply(self, m, fault):
        self.succeeds(lambda: self.check(self.layer, m), fault)
        self.check(self.layer, m)

    @rule()
    def pickle(self):
        with pickle.loads(pickle.dumps(self.layer)) as copy:
            self.check(copy, 2)
            copy.truncate(0)

    def check(self, layer, m):
        b = self.given(self.values)
        a = random(
            (m, b.shape[-2]), self.dtype if self.compute or "int" in self.dtype else "float16", m
        )
        assert layer.shape == b.shape
        assert_product(layer(a), a, b, compute=self.compute)

    def teardown(self):
        if hasattr(self, "layer"):
            self.layer.close()
        assert self.device.stats()["weights"] == 0


@pytest.fixture
def small_segments(monkeypatch):
    """So that small weights have several."""
    monkeypatch.setattr(growing_weight, "_LARGEST_IN_PLACE", 2**15)
    monkeypatch.setattr(growing_weight, "_LARGEST_RELOADED", 2**14)


CASES = [(kind, "columns") for kind in KINDS] + [(x, "rows") for x in KINDS if KINDS[x][-1]]
SHORT = [("int8", "columns"), ("float16", "rows"), ("compute=fast", "columns")]


@pytest.mark.usefixtures("small_segments")
@pytest.mark.parametrize(
    ("kind", "grow"), [pytest.param(*x, marks=[pytest.mark.rig] * (x in SHORT)) for x in CASES]
)
@pytest.mark.slow
def test_any_series_of_changes(device, kind, grow, request):
    examples = 60 if request.config.getoption("exhaustive") else 3
    run_state_machine_as_test(
        # A seed for each case, so that together they try many series.
        hypothesis.seed(request.node.name)(lambda: Changes(device, kind, grow)),
        settings=hypothesis.settings(max_examples=examples, stateful_step_count=12),
    )


@pytest.mark.rig
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_was_cut_off_or_overwritten_reaches_no_sum(device, poison):
    b, a = np.ones((40, 20), np.float16), np.ones((2, 40), np.float16)
    b[[3, 38]] = poison
    with nm.prepare(b, grow="rows", device=device) as layer:
        assert not np.isfinite(layer(a)).any()
        layer.truncate(38)
        assert not np.isfinite(layer(a[:, :38])).any()
        layer[3] = 2
        assert (layer(a[:, :38]) == 39).all()
        layer.append(np.full(20, 3, np.float16))
        assert (layer(a[:, :39]) == 42).all()


@pytest.mark.usefixtures("small_segments")
@pytest.mark.parametrize("grow", ["columns", "rows"])
def test_the_epilogue_follows_the_sums_of_all_segments(device, grow):
    a, b = random((3, 300), "float16"), random((300, 300), "float16", 1)
    options = {"activation": "relu", "out_dtype": "float16"}
    bias = random(300, "float32", 2)
    expected = np.maximum(a.astype(float) @ b.astype(float) + bias, 0)
    with nm.prepare(b, grow=grow, device=device, **options) as layer:
        result = nm.matmul(a, layer, bias=bias)
        assert result.dtype == np.float16
        assert np.all(np.abs(result - expected) <= 2.0**-11 * expected + 1e-4)
        assert nm.explain(a, layer).route.endswith("then relu")


@pytest.mark.usefixtures("small_segments")
@pytest.mark.parametrize("groups", [{"format": "int8"}, {"format": "int4", "group_size": 48}])
def test_a_quantised_a_meets_rows_that_have_grown(device, groups):
    a, b = nm.quantize(random((3, 400), "float16"), axis=1, **groups), random((400, 99), "int8")
    with nm.prepare(b[:50], grow="rows", device=device) as layer:
        for k in (50, 400):
            layer.append(b[layer.shape[0] : k])
            x = a if k == 400 else nm.quantize(a.dequantize()[:, :k], axis=1, **groups)
            assert_product(layer(x), x, b[:k])


def test_columns_that_need_more_than_the_first_ones_did(device):
    """Zero points, a wider range and extreme scales each change how a device holds a weight."""
    codes, a = random((64, 6), "int8") >> 4, random((3, 64), "float16")
    scales = np.float32([[1, 0.5, 0.3, 1e-20, 1e15, 2]])
    b = nm.AffineArray(codes, scales, np.int8([[0, 0, 3, 0, -2, 0]]), format="int8", axis=0)
    for x in (a, nm.quantize(a, "int8", axis=1)):
        with nm.prepare(b[:, :1], grow="columns", device=device) as layer:
            for n in range(1, 6):
                layer(x)
                layer.append(b[:, n])
                assert_product(layer(x), x, b[:, : n + 1])


@pytest.mark.rig
@pytest.mark.usefixtures("small_segments")
@pytest.mark.parametrize("compute", [None, "fast"])
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_columns_whose_scales_have_other_types(device, format, compute):
    def quantized(*blocks):
        return [nm.quantize(x, format, axis=0, group_size=32) for x in blocks]

    usual, a = random((64, 600), "float16"), random((3, 64), "float16", 1)
    tiny, other = usual[:, :2] * np.float16(1e-4), random((64, 2), "bfloat16", 2)
    first, *more = quantized(usual, other, usual[:, :1], tiny, usual[:, 5:8])
    assert len({x.scales.dtype for x in more}) == 3
    b = np.hstack([x.dequantize() for x in (first, *more)])
    with nm.prepare(first, grow="columns", compute=compute, device=device) as layer:
        for x in more:
            layer.append(x)
        layer[..., [3, 604]] = more[2]
        b[:, [3, 604]] = more[2].dequantize()
        assert np.array_equal(layer.__getstate__()["weight"].dequantize(), b)
        exact = a.astype(float) @ b
        assert np.all(np.abs(layer(a) - exact) <= 0.02 * (np.abs(a) @ np.abs(b)))


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8", "float8_e4m3fn", "float16"])
def test_rows_that_share_a_byte_or_a_tile_with_others(device, dtype):
    b = np.abs(random((9, 3), "int4").astype("f4")).clip(0, 7).astype(by_name(dtype))
    with nm.prepare(b[:0], grow="rows", device=device) as layer:
        for start, stop in ((0, 4), (4, 5), (5, 9), (3, 7), (1, 1)):
            layer.truncate(start)
            layer.append(b[start:stop])
            layer[0] = b[0] = b[stop - 1]
            for a in (np.eye(stop, dtype=np.int8), np.eye(stop, dtype=np.float16)):
                assert np.array_equal(layer(a), b[:stop].astype("f4"))


def test_another_thread_sees_no_half_of_a_change(device):
    a, watching, stop = np.ones((1, 64), np.int8), threading.Event(), threading.Event()

    def watch():
        seen = set()
        while not stop.is_set():
            c = layer(a)
            seen.add((c.shape[-1], len(np.unique(c))))
            watching.set()
        return seen

    with nm.prepare(np.ones((2, 64, 90), np.int8), grow="columns", device=device) as layer:
        with ThreadPoolExecutor(1) as pool:
            watcher = pool.submit(watch)
            watcher.add_done_callback(lambda _: watching.set())
            watching.wait()
            try:
                for value in range(2, 14):
                    layer[..., ::-1] = value
                    layer.append(np.full((2, 64, 60), value, np.int8))
                    layer.truncate(90)
            finally:
                stop.set()
        assert {(90, 1)} <= watcher.result() <= {(90, 1), (150, 1)}


def test_no_value_is_loaded_often(device, monkeypatch):
    def counted(connection, b, *rest):
        loaded.append(b.size)
        return weight(connection, b, *rest)

    loaded, weight = [], growing_weight.PreparedWeight
    monkeypatch.setattr(growing_weight, "PreparedWeight", counted)
    with nm.prepare(np.empty((8, 0), np.float16), grow="columns", device=device) as layer:
        for _ in range(256):
            layer.append(np.ones((8, 16), np.float16))
        assert sum(loaded) <= 6 * 8 * 4096
        assert device.stats()["weights"] <= 9
        large = layer.nbytes
        layer.truncate(40)
        assert layer.nbytes <= large / 8
