"""Products with quantised operands."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npumat as nm
from npumat._dtypes import by_name
from npumat.testing import assert_product
from tests import golden
from tests.conformance.table import refusable
from tests.operands import coded, random, seeds, sizes

rig = pytest.mark.rig
MX = ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4_e2m1", "mxint8"]

affine = st.fixed_dictionaries(
    {
        "format": st.sampled_from(["int8", "int4"]),
        "group_size": st.sampled_from([None, None, 32, 48, "layer"]),
        "symmetric": st.booleans(),
    }
)
schemes = affine | st.fixed_dictionaries({"format": st.sampled_from(MX)})
scale_types = st.sampled_from(["float16", "float32"])


def quantised(shape, axis, scheme, dtype="float32", seed=0):
    options = dict(scheme, axis=axis)
    if options.get("group_size") == "layer":
        options.update(axis=None, group_size=None)
    return nm.quantize(random(shape, dtype, seed), **options)


@rig
@settings(max_examples=25)
@given(m=sizes, k=sizes, n=sizes, scheme=schemes, dtype=scale_types, seed=seeds, data=st.data())
def test_float16_by_a_quantised_weight(device, m, k, n, scheme, dtype, seed, data):
    compute = data.draw(st.sampled_from([None, None, "float16", "int8"]))
    x, w = random((m, k), "float16", seed), quantised((n, k), 1, scheme, dtype, seed)
    bias = random(n, "float32")
    y = nm.matmul(x, w.T, bias=bias, compute=compute, device=device)
    assert y.dtype == np.float32
    assert_product(y, x, w.T, bias=bias, compute=compute)
    with nm.prepare(w.T, compute=compute, out_dtype=np.float16, device=device) as layer:
        assert_product(layer(x), x, w.T, compute=compute)
    assert_product(nm.matmul(w, x.T, device=device), w, x.T)


@rig
@settings(max_examples=25)
@given(m=sizes, k=sizes, n=sizes, left=schemes, right=schemes, seed=seeds)
def test_both_operands_quantised(device, m, k, n, left, right, seed):
    a, b = quantised((m, k), 1, left, seed=seed), quantised((k, n), 0, right, seed=seed + 1)
    assert_product(nm.matmul(a, b, device=device), a, b)
    with nm.prepare(b, device=device) as layer:
        assert_product(a @ layer, a, b)
        codes = random((m, k), "uint8", seed)
        assert_product(layer(codes), codes, b)


@rig
@pytest.mark.parametrize(
    ("format", "group", "dtype"),
    [
        ("uint4", 32, "float32"),
        ("uint4", 48, "bfloat16"),
        ("uint8", None, "float16"),
        ("nvfp4", 16, ""),
    ],
)
def test_offsets_and_nvfp4(device, format, group, dtype):
    x, w = random((3, 100), "float16"), coded(format, (40, 100), group, dtype)
    for compute in (None, "float16", "int8", "fast"):
        with nm.prepare(w.T, compute=compute, device=device) as layer:
            assert_product(layer(x), x, w.T, compute=compute)
    assert_product(nm.matmul(w, w.T, device=device), w, w.T)
    batch = coded(format, (2, 5, 100), group, dtype).T
    assert_product(nm.matmul(x, batch, device=device), x, batch)


@pytest.mark.parametrize(
    ("format", "compute"), [("uint8", None), ("uint4", "fast"), ("nvfp4", "fast")]
)
def test_offsets_and_nvfp4_grow(device, format, compute):
    x, first = random((3, 80), "float16"), coded(format, (33, 80))
    more = coded(format, (7, 80), scale_type="float32", seed=1)
    with nm.prepare(first.T, compute=compute, grow="columns", device=device) as layer:
        layer.append(more.T)
        y = layer(x)
        if device.name == "emu":
            np.testing.assert_allclose(pickle.loads(pickle.dumps(layer))(x), y, 1e-5, 1e-5)
    assert_product(y[:, :33], x, first.T, compute=compute)
    assert_product(y[:, 33:], x, more.T, compute=compute)


@pytest.mark.parametrize("scheme", [{"format": "int4", "group_size": 32}, {"format": "mxint8"}])
def test_batches_and_vectors(device, scheme):
    for a_shape, b_shape in [((2, 1, 3, 40), (4, 40, 5)), ((40,), (2, 40, 5)), ((2, 3, 40), (40,))]:
        a = quantised(a_shape, -1, scheme)
        b = quantised(b_shape, max(len(b_shape) - 2, 0), scheme, seed=1)
        assert_product(nm.matmul(a, b, device=device), a, b)


@pytest.mark.parametrize(("dtype", "row"), [("float32", "float32"), ("bfloat16", "bfloat16")])
def test_wider_activations(device, dtype, row):
    x = random((3, 96), dtype)
    for scheme in ({"format": "int4", "group_size": 32}, {"format": "int8"}, {"format": MX[0]}):
        w = quantised((96, 24), 0, scheme, dtype)
        with refusable(device, row):
            assert_product(nm.matmul(x, w, device=device), x, w)


@pytest.mark.parametrize(
    "scheme", [{"format": "int8"}, {"format": "int8", "group_size": 32}, {"format": MX[0]}]
)
def test_huge_bfloat16_activations_do_not_overflow_on_the_way(device, scheme):
    x = (random((3, 96), "float32") * np.float32(1e37)).astype(by_name("bfloat16"))
    w = nm.quantize(random((96, 8), "float32", 1) / 1000, axis=0, **scheme)
    with refusable(device, "bfloat16"):
        assert_product(nm.matmul(x, w, device=device), x, w)


@rig
def test_golden_awq_and_gptq(device):
    for case in golden.cases("int4", layout="awq_gemm") + golden.cases("int4", layout="gptq"):
        given, w = golden.arrays(case), golden.int4_weight(case)
        y = nm.matmul(given["x"], w.T, bias=given.get("bias"), device=device)
        allowed = 6e-4 * np.abs(given["y_f64"]).max(initial=0)
        np.testing.assert_allclose(y, given["y_f64"], rtol=0, atol=allowed, err_msg=case["id"])


def test_golden_mx(device):
    for case in golden.cases("mx", op="matmul"):
        (a, b), expected = golden.mx_operands(case), golden.arrays(case)["y_f64"]
        y = nm.matmul(a, b.T, device=device)
        assert np.abs(y - expected).max() <= 1e-5 * np.abs(expected).max(), case["id"]


@rig
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_column_scales(device, dtype):
    scales = np.arange(1, 129, dtype=np.float32)
    w = nm.AffineArray(np.ones((128, 128), np.int8), scales[None], format="int8", axis=0)
    assert (nm.matmul(np.ones((4, 128), dtype), w, device=device) == 128 * scales).all()


@rig
def test_int4_sums_do_not_saturate(device):
    codes = np.full((2, 512), -8, np.int8)
    q = nm.AffineArray(codes, np.float32(1), format="int4", axis=None)
    assert nm.matmul(q, q.T, device=device).tolist() == [[32768] * 2] * 2


def test_integer_results_from_unscaled_codes(device):
    q = nm.AffineArray(np.full((2, 64), -8, np.int8), np.float32(1), format="int4", axis=None)
    c = nm.matmul(q, q.T, out_dtype=np.int16, device=device)
    assert (c.dtype, c.tolist()) == (np.int16, [[4096] * 2] * 2)
    c = nm.matmul(np.full((1, 64), 127, np.int8), q.codes.T.astype(by_name("int4")), device=device)
    assert (c.dtype, c.tolist()) == (np.int32, [[-65024] * 2])


@rig
def test_awq_word(device):
    words = np.array([[0x75316420], [0x88888888]], np.uint32).view(np.int32)
    w = nm.AffineArray.from_awq(words[:1], words[1:], np.full((1, 8), 0.5, np.float16))
    assert nm.matmul(np.float16([[2]]), w.T, device=device).tolist() == [list(range(-8, 0))]


def test_an_all_zero_channel_gives_zeros(device):
    b = random((40, 6), "float32")
    b[:, 2] = 0
    a = np.vstack([random((2, 40), "float32"), np.zeros((1, 40), np.float32)])
    c = nm.matmul(a, b, compute="int8", device=device)
    assert not c[:, 2].any()
    assert not c[2].any()


@pytest.mark.parametrize("size", [2.0**-60, 2.0**20, 2.0**60])
@pytest.mark.parametrize("scheme", [{"format": "int4", "group_size": 32}, {"format": MX[0]}])
def test_values_outside_float16s_range(device, scheme, size):
    x = random((3, 96), "float16")
    w = nm.quantize(random((96, 8), "float32") * np.float32(size), axis=0, **scheme)
    assert_product(nm.matmul(x, w, device=device), x, w)


def test_blocks_of_very_different_sizes_are_right_or_refused(device):
    exponents = np.uint8([[7], [67], [127], [187], [227]])
    w = nm.MXArray(np.full((160, 1), 2, np.uint8), exponents, format="mxfp4_e2m1", axis=0)
    x = np.eye(160, dtype=np.float16)[::32]
    with refusable(device, "float32"):
        assert (nm.matmul(x, w, device=device) == 2.0 ** (exponents - 127.0)).all()


def test_a_nan_block_stays_in_its_row_or_column(device):
    a, b = random((4, 64), "float32"), random((64, 5), "float32", 1)
    a[1, 40], b[3, 2] = np.nan, np.inf
    c = nm.matmul(nm.quantize(a, MX[0], axis=1), nm.quantize(b, MX[0], axis=0), device=device)
    assert (np.isnan(c) == np.logical_or.outer(np.arange(4) == 1, np.arange(5) == 2)).all()


def test_an_infinite_scale_gives_nan_and_no_warning(device):
    scales = np.float16([[1] * 31 + [np.inf]] * 2)
    w = nm.AffineArray(np.zeros((64, 32), int), scales, format="int4", axis=0, group_size=32)
    c = nm.matmul(np.ones((1, 64), np.float16), w, device=device)
    assert np.array_equal(c, [[0] * 31 + [np.nan]], equal_nan=True)


def test_zero_points_leave_nothing_behind_of_a_zero_weight(device):
    x = random((2, 1024), "float16") * np.float16(4) ** random((1024,), "int8").clip(-4, 4)
    zeros = np.full((1, 8), 101)
    w = nm.AffineArray(zeros.repeat(1024, 0), np.ones((1, 8)), zeros, format="int8", axis=0)
    assert not nm.matmul(x, w, device=device).any()
    assert not nm.matmul(x, np.zeros((1024, 8), np.uint8), device=device).any()
