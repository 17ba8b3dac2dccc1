"""Which operation serves each product, at the edges of what it takes."""

import pickle

import numpy as np
import pytest

import npumat as nm
from ascend._backend import card as _card
from npumat._dtypes import by_name
from npumat.testing import assert_product
from tests import golden
from tests.ascend.helpers import A2, A950, card, exact, mode_of, whole
from tests.operands import random, with_outliers

INT4, MX = "aclnnWeightQuantBatchMatmulV2", "aclnnQuantMatmulV5"
FP8 = ("mxfp8_e4m3", "mxfp8_e5m2")
both_chips = pytest.mark.parametrize("chip", [A2, A950])


def product(device, a, b, **options):
    """The result, and the route that the plan shows."""
    plan = nm.explain(a, b, device=device, **options)
    return nm.matmul(a, b, device=device, **options), str(plan.route)


def read_back(device, mode_types, b):
    backend = device._connection.backend
    weight = backend.load(mode_of(backend, mode_types), b, keep=True)
    try:
        return weight.read()
    finally:
        weight.close()


@pytest.mark.parametrize(
    ("chip", "version", "widened"),
    [(A2, "8.1", True), (A2, "8.5", False), (A950, "9.0.0", True), (A950, "9.1.0", False)],
)
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_sums_of_halves_are_not_rounded(chip, version, widened, half):
    a, b = whole((3, 200), by_name(half), 1, 100), whole((200, 5), by_name(half), 2, 100)
    with card(chip, version) as (device, _):
        result, route = product(device, a, b, strategy="tensor_core")
        assert np.array_equal(result, exact(a) @ exact(b))
        assert ("in float32)" in route) == widened
        with nm.prepare(b, device=device) as layer:
            assert layer.nbytes == b.size * (4 if widened else 2)
        narrow, route = product(device, a[:, :4], b[:4], out_dtype=half)
        assert f"-> {half} (aclnnMm or aclnnBatchMatMul)" in route
        assert np.array_equal(narrow, (exact(a[:, :4]) @ exact(b[:4])).astype(narrow.dtype))


@pytest.mark.parametrize(("version", "operation"), [("8.1", "V4"), ("8.5", "V5")])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("k", "n"), [(1, 1), (1, 5), (5, 1), (33, 7), (65536, 2), (2, 65600)])
def test_int8(version, operation, order, k, n):
    a, b = random((2, k), "int8"), np.array(random((k, n), "int8", 1), order=order)
    with card(A2, version) as (device, _):
        result, route = product(device, a, b)
        assert f"aclnnQuantMatmul{operation}" in route
        assert np.array_equal(result, exact(a) @ exact(b))
        assert np.array_equal(read_back(device, ("int8", "int8", "int32"), b), b)


def int4(k, n, group, scale_type="float16", symmetric=False):
    groups = -(-k // (group or k))
    scales = (2.0 ** whole((groups, n), int, 1, limit=2)).astype(by_name(scale_type))
    zeros = None if symmetric else whole((groups, n), np.int8, 2, limit=8)
    codes = whole((k, n), np.int8, 3, limit=8)
    return nm.AffineArray(codes, scales, zeros, format="int4", axis=0, group_size=group)


@both_chips
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("k", "n", "group"),
    [(128, 16, 32), (97, 7, 64), (128, 8, 128), (33, 1, None), (1, 3, None), (2, 65530, None)],
)
def test_int4_weights_are_decoded_on_the_card(chip, half, k, n, group):
    a, b = whole((2, k), by_name(half)), int4(k, n, group, half, symmetric=n == 7)
    with card(chip) as (device, _):
        result, route = product(device, a, b, out_dtype=half)
        assert INT4 in route
        assert np.array_equal(result, (exact(a) @ exact(b)).astype(np.float32).astype(a.dtype))
        again = read_back(device, (half, "affine_int4", half), b)
        assert again.scales.dtype == b.scales.dtype
        assert np.array_equal(again.dequantize(), b.dequantize())


def ones_beside_4096(rows, group, half="float16"):
    """Operands whose sums are 127, and much less if the activations are approximated."""
    a, codes = np.zeros((rows, 256), by_name(half)), np.ones((256, 64), np.int8)
    a[:, 0], a[:, 1:128], codes[::128] = 4096, 1, 0
    return a, nm.AffineArray(codes, a.dtype.type(1), format="int4", axis=0, group_size=group)


@pytest.mark.parametrize(("soc", "half"), [(None, "float16"), ("Ascend910_9391", "bfloat16")])
@pytest.mark.parametrize(("rows", "group"), [(1, 128), (16, 128), (17, 128), (8, 64), (9, 64)])
def test_few_rows_of_an_int4_product_are_not_approximated(soc, half, rows, group):
    with card(soc=soc) as (device, _):
        result, route = product(device, *ones_beside_4096(rows, group, half), out_dtype=half)
    assert route.endswith(f"({INT4})")
    assert (result == 127).all()


def test_nor_is_the_last_block_of_many_rows(monkeypatch):
    monkeypatch.setattr(_card, "BLOCK_BYTES", 20 * 4 * (256 + 64))
    with card() as (device, _):
        result, _ = product(device, *ones_beside_4096(41, 128), out_dtype=np.float16)
    assert (result == 127).all()


def test_compute_fast_lets_few_rows_be_approximated():
    options = {"out_dtype": np.float16, "compute": "fast"}
    x, w = with_outliers((4, 1024)).astype(np.float16), random((1024, 64), "float16", 1)
    w = nm.quantize(w, "int4", axis=0, group_size=128, symmetric=False)
    with card() as (device, _):
        assert_product(nm.matmul(x, w, device=device, **options), x, w, compute="fast")
        a, b = ones_beside_4096(2, 128)
        result, route = product(device, a, b, **options)
        assert f"{INT4} with a rounded to 12 bits" in route
        assert (result == 0).all()
        a[0, 1] = np.inf
        assert nm.matmul(a, b, device=device, **options)[:, 0].tolist() == [np.inf, 127]


@both_chips
def test_awq_with_one_group(chip):
    b = int4(64, 16, None)
    a, awq = whole((3, 64), "float16"), nm.AffineArray.from_awq(*b.T.to_awq())
    with card(chip) as (device, _):
        result, route = product(device, a, awq.T, out_dtype=np.float16)
    assert INT4 in route
    assert np.array_equal(result, (exact(a) @ exact(b)).astype(np.float16))


@pytest.mark.parametrize(
    ("b", "words"),
    [
        (int4(96, 4, 48), "groups of 48"),
        (int4(65600, 1, None), "K=65600"),
        (nm.quantize(random((64, 4), "float32"), "int4", axis=0), "float32 scales"),
        (
            nm.AffineArray(np.full((2, 1), -8), np.float16([[9000]]), format="int4", axis=0),
            "float16 scales",
        ),
    ],
    ids=["group", "length", "rounding", "overflow"],
)
def test_other_int4_weights_are_decoded_on_the_host(b, words):
    a = whole((2, b.shape[0]), "float16", limit=2) / 16
    with card() as (device, _):
        mode = mode_of(device._connection.backend, ("float16", "affine_int4", "float16"))
        with pytest.raises(nm.UnsupportedError, match=words):
            device._connection.backend.check(mode, b)
        result, route = product(device, a, b, out_dtype=np.float16)
    assert INT4 not in route
    np.testing.assert_allclose(result, exact(a) @ exact(b), rtol=1e-3, atol=1e-6)


@both_chips
def test_golden_awq_and_gptq_with_a_half_result(chip):
    cases = golden.cases("int4", layout="awq_gemm") + golden.cases("int4", layout="gptq")
    with card(chip) as (device, _):
        for case in cases:
            given, weight = golden.arrays(case), golden.int4_weight(case)
            result, route = product(device, given["x"], weight.T, out_dtype=np.float16)
            rows = weight.rows(1)
            in_runs = rows.group_size % 32 == 0 or rows.group_size >= rows.length
            native = in_runs and rows.group_index is None and result.size > 0
            assert (INT4 in route) == native, case["id"]
            expected = given["y_f64"] - given.get("bias", 0)
            allowed = 6e-4 * np.abs(expected).max(initial=0)
            np.testing.assert_allclose(result, expected, rtol=0, atol=allowed, err_msg=case["id"])


def mx(rows, k, format, seed):
    return nm.quantize(whole((rows, k), "float32", seed) * 2.0**seed, format, axis=1)


@both_chips
@pytest.mark.parametrize("k", [1, 33, 96, 4304])
@pytest.mark.parametrize(
    ("left", "right", "result_type"),
    [
        *((a, b, "float32") for a in FP8 for b in FP8),
        ("mxfp4_e2m1", "mxfp4_e2m1", "float32"),
        ("mxfp8_e4m3", "mxfp4_e2m1", "bfloat16"),
    ],
)
def test_mx_is_native_on_the_950_only(chip, k, left, right, result_type):
    a, b = mx(3, k, left, 1), mx(1 if k == 33 else 5, k, right, 2).T
    with card(chip) as (device, _):
        result, route = product(device, a, b, out_dtype=result_type)
    assert (MX in route) == (chip == A950)
    assert np.array_equal(result, (exact(a) @ exact(b)).astype(by_name(result_type)))


def test_mx_needs_cann_9():
    a = mx(3, 64, FP8[0], 1)
    with card(A950, "8.5") as (device, _):
        result, route = product(device, a, a.T)
    assert MX not in route
    assert np.array_equal(result, exact(a) @ exact(a).T)


@pytest.mark.parametrize("format", [FP8[0], "mxfp4_e2m1"])
def test_a_nan_scale_spoils_its_own_row_and_column_only(format):
    clean = mx(4, 97, format, 1)
    scales = clean.scales.copy()
    scales[2, 3] = 255
    a = nm.MXArray(clean.codes, scales, format=format, axis=1)
    with card(A950) as (device, _):
        result, route = product(device, a, a.T)
        again = read_back(device, (format, format, "float32"), a.T).T
    assert MX in route
    assert np.array_equal(result, exact(a) @ exact(a).T, equal_nan=True)
    assert np.isnan(result).sum() == 7
    assert np.array_equal(again.scales, scales)
    assert np.array_equal(again.codes, a.codes)


@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        (whole((50, 64), "float16"), whole((64, 8), "float16"), {}),
        (whole((50, 64), "int8"), whole((64, 8), "int8"), {}),
        (whole((50, 64), "float16"), int4(64, 7, 32), {"out_dtype": np.float16}),
        (mx(50, 64, FP8[0], 1), mx(8, 64, FP8[1], 2).T, {}),
    ],
    ids=["float", "int8", "int4", "mx"],
)
def test_a_prepared_weight_stays_and_staging_is_bounded_and_reused(monkeypatch, a, b, options):
    monkeypatch.setattr(_card, "BLOCK_BYTES", 2000)
    with card(A950) as (device, runtime), nm.prepare(b, device=device, **options) as layer:
        first = layer(a)
        assert np.array_equal(first, (exact(a) @ exact(b)).astype(first.dtype))
        runtime.calls.clear()
        assert np.array_equal(layer(a), first)
        launches = runtime.calls["aclrtSynchronizeStream"]
        assert launches >= 8
        assert runtime.calls["aclrtMalloc"] == 0
        assert runtime.calls["aclrtMemcpy"] == launches * (2 if isinstance(a, np.ndarray) else 3)


def test_large_staging_is_given_back(monkeypatch):
    monkeypatch.setattr(_card, "CACHED_BYTES", 0)
    a = whole((9, 9), "float32")
    with card() as (device, _):
        nm.matmul(a, a, device=device)
        assert (device.stats()["bytes"], device.stats()["handles"]) == (0, 2)


def test_the_memory_limit_refuses_a_weight_until_there_is_room():
    b = whole((512, 300), "float32")
    with card(memory_limit=2**20) as (device, _):
        with nm.prepare(b, device=device) as layer:
            assert np.array_equal(layer(b.T), b.T @ b)
            assert b.nbytes < device.stats()["bytes"] <= 2**20
            with pytest.raises(nm.UnsupportedError, match="memory_limit=1048576"):
                nm.prepare(b, device=device)
        with nm.prepare(np.hstack([b, b[:, :80]]), device=device) as largest:
            assert np.array_equal(largest(b.T)[:, :300], b.T @ b)


def test_a_pickle_reads_the_weight_from_the_card():
    a, b = whole((2, 64), "float16"), int4(64, 6, 32)
    with nm.prepare(b, out_dtype=np.float16, device=f"emu:{A950}") as layer:
        with pickle.loads(pickle.dumps(layer)) as twin:
            assert np.array_equal(twin(a), layer(a))
        assert np.array_equal(layer(a), (exact(a) @ exact(b)).astype(np.float16))
