"""compute="fast": at most 2% more error, on whichever route a device takes."""

import pickle

import numpy as np
import pytest

import npumat as nm
from npumat._dtypes import by_name
from npumat.testing import assert_product
from tests.conformance.table import refusable
from tests.operands import LAYOUTS, laid_out, random, with_outliers

rig = pytest.mark.rig
N = 135  # with fewer than 128 columns, emu would not round a float weight
QUANTISED = {
    "int4 in 32s": {"format": "int4", "group_size": 32},
    "int4 in 128s with zero points": {"format": "int4", "group_size": 128, "symmetric": False},
    "int4 in 24s": {"format": "int4", "group_size": 24},
    "int8 in 16s": {"format": "int8", "group_size": 16},
    "int8 in 16s with zero points": {"format": "int8", "group_size": 16, "symmetric": False},
    "int8 by channel": {"format": "int8"},
    "int8 in 48s with zero points": {"format": "int8", "group_size": 48, "symmetric": False},
    "mxfp4": {"format": "mxfp4_e2m1"},
    "mxfp8": {"format": "mxfp8_e4m3"},
    "mxint8": {"format": "mxint8"},
}
WEIGHTS = ("float16", "bfloat16", "float32", "float64", "int8", "uint16", *QUANTISED)


def weight(kind, *shape):
    if kind in QUANTISED:
        return nm.quantize(random(shape, "float16", 1), axis=-2, **QUANTISED[kind])
    return random(shape, kind, 1)


def values(x):
    return x.astype(np.float64) if isinstance(x, np.ndarray) else x.dequantize(np.float64)


def error(found, a, b):
    expected = values(a) @ values(b)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture
def fast(device):
    with refusable(device, "compute=fast"):
        nm.explain(np.ones((1, 1), "f4"), np.ones((1, 1), "f4"), compute="fast", device=device)
        return {"compute": "fast", "device": device}
    pytest.skip("it has no float or int8 product")


@rig
@pytest.mark.parametrize("kind", WEIGHTS)
def test_it_adds_at_most_two_percent_with_outliers(fast, kind):
    a, b = with_outliers((33, 1000)), weight(kind, 1000, N)
    with nm.prepare(b, **fast) as layer:
        assert error(layer(a), a, b) < 0.02
        assert error(np.concatenate([layer(row[None]) for row in a[:4]]), a[:4], b) < 0.02
    assert error(nm.matmul(a, b, **fast), a, b) < 0.02


@rig
@pytest.mark.parametrize("k", [1, 2, 3, 31, 33, 255, 257, 511, 576, 4096, 11008])
def test_any_k(fast, k):
    a, b = with_outliers((8, k)), weight("float16", k, N)
    with nm.prepare(b, **fast) as layer:
        assert error(layer(a), a, b) < 0.02


def test_a_k_whose_integer_sums_could_overflow(fast):
    k = 2**17 + 300
    a, b = np.ones((2, k), np.float32), np.ones((k, 32), np.float16)
    with nm.prepare(b, **fast) as layer:
        np.testing.assert_allclose(layer(a), k, rtol=0.02)


def test_rows_with_a_mean_and_rows_of_any_size(fast):
    a, b = random((6, 512), "float32") + 3, weight("float32", 512, N)
    a *= np.float32([0, 1e-25, 1e-6, 1, 1e6, 1e25])[:, None]
    with nm.prepare(b, **fast) as layer:
        found = layer(a)
    assert not found[0].any()
    assert all(error(found[i], a[i], b) < 0.02 for i in range(1, 6))


@rig
@pytest.mark.parametrize("kind", ["float16", "int4 in 32s", "mxfp4"])
@pytest.mark.parametrize("out_dtype", ["float32", "float16"])
def test_a_row_with_nan_or_inf_spoils_no_other(fast, kind, out_dtype):
    a, b = with_outliers((19, 300)), weight(kind, 300, N)
    with nm.prepare(b, out_dtype=out_dtype, **fast) as layer:
        clean = layer(a)
        a[1, 7], a[4, 299], a[17, 0] = np.nan, np.inf, -np.inf
        found = layer(a)
    spoiled = np.isin(np.arange(19), [1, 4, 17])
    assert not np.isfinite(found[spoiled]).any()
    assert np.array_equal(found[~spoiled], clean[~spoiled])


def test_nor_does_a_column(fast):
    a, b = with_outliers((3, 300)), weight("float16", 300, N)
    b[5, 2], b[299, 39] = np.nan, np.inf
    with nm.prepare(b, **fast) as layer:
        assert np.flatnonzero(~np.isfinite(layer(a)).any(axis=0)).tolist() == [2, 39]
        assert_product(layer(a), a, b, compute="fast")


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "float64", "int16", "int8 by channel"])
def test_any_type_of_activations(fast, kind):
    a, b = weight(kind, 200, 34).T, weight("float16", 200, N)
    with nm.prepare(b, **fast) as layer:
        found = layer(a)
    assert found.dtype == nm.matmul(a, b, device="emu").dtype
    assert_product(found, a, b, compute="fast")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(fast, layout):
    a, b = with_outliers((33, 130)), weight("float32", 130, N)
    with nm.prepare(laid_out(b, layout), **fast) as layer:
        assert_product(layer(laid_out(a, layout)), a, b, compute="fast")


@pytest.mark.parametrize(
    "shapes",
    [((64,), (64, 40)), ((3, 64), (64,)), ((2, 3, 64), (64, 40)), ((2, 3, 64), (2, 64, 5))],
)
def test_vectors_batches_and_nothing(fast, shapes):
    a, b = with_outliers(shapes[0]), random(shapes[1], "float32", 1)
    assert_product(nm.matmul(a, b, **fast), a, b, compute="fast")
    with nm.prepare(b, **fast) as layer:
        assert_product(layer(a), a, b, compute="fast")
    assert not nm.matmul(np.ones((3, 0), "f4"), np.ones((0, 2), "f4"), **fast).any()


@rig
@pytest.mark.parametrize("out_dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("m", [1, 130])
def test_the_bias_is_added_before_the_one_rounding(fast, out_dtype, m):
    a, b, bias = with_outliers((m, 130)), weight("float32", 130, N), random((N,), "float32", 2)
    with nm.prepare(b, **fast) as plain, nm.prepare(b, bias=bias, out_dtype=out_dtype, **fast) as x:
        expected = (plain(a) + bias).astype(by_name(out_dtype))
        assert np.array_equal(x(a), expected)
        assert np.array_equal(x(a, out=np.empty_like(expected)), expected)


def test_integer_products_stay_exact(device):
    a, b = random((40, 130), "int8"), random((130, N), "int8", 1)
    with refusable(device, "int8"), nm.prepare(b, compute="fast", device=device) as layer:
        layer(a.astype(np.float32))
        for found in (layer(a), nm.matmul(a, b, compute="fast", device=device)):
            assert found.dtype == np.int32
            assert np.array_equal(found, a.astype(int) @ b)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_pickle_gives_the_same_results(fast, kind):
    a, b = with_outliers((3, 300)), weight(kind, 300, N)
    with nm.prepare(b, **fast) as layer:
        state = pickle.loads(pickle.dumps(layer.__getstate__()))
        if kind in QUANTISED or "int" in kind:
            assert np.array_equal(values(state["weight"]), values(b))
        with nm.prepare(state["weight"], **fast) as again:
            assert again(a).dtype == layer(a).dtype
            np.testing.assert_allclose(again(a), layer(a), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", ["float16", "int4 in 32s"])
def test_grouped(fast, kind):
    x, experts = with_outliers((70, 130)), np.arange(70) % 2 * 2
    w = weight(kind, 3, 130, N)
    expected = np.einsum("mk,mkn->mn", x, values(w)[experts])
    w = w.swapaxes(1, 2) if isinstance(w, np.ndarray) else w.T
    with nm.prepare_grouped(w, **fast) as layer:
        for found in (layer(x, experts), nm.grouped_matmul(x, w, experts, **fast)):
            assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)
    grad = random((70, N), "float32", 3)
    gradients = nm.grouped_matmul_backward(x, w, grad, experts, **fast)
    exact = nm.grouped_matmul_backward(x, w, grad, experts, device="emu")
    for found, expected in zip(gradients, exact, strict=True):
        assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["float16", "int4 in 32s"])
def test_autotune(fast, kind):
    a, b = with_outliers((33, 130)), weight(kind, 130, N)
    with nm.prepare(b, strategy="autotune", **fast) as layer:
        assert error(layer(a), a, b) < 0.02


@pytest.mark.parametrize("group_size", [16, 24, 32])
def test_explain_names_the_same_route_before_the_first_call_as_after(device, group_size):
    a = random((4, 192), "float16")
    b = nm.quantize(random((192, 64), "float16", 1), "int4", axis=0, group_size=group_size)
    with nm.prepare(b, compute="fast", device=device) as layer:
        before = nm.explain(a, layer).route
        layer(a)
        assert before == nm.explain(a, layer).route
