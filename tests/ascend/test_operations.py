"""Grouped products, cross and MatrixDiagV3 on the card."""

import numpy as np
import pytest

import npumat as nm
from ascend._backend import card as _card
from npumat._dtypes import by_name
from tests.ascend.helpers import A2, A950, card, exact, whole
from tests.operands import random


def check_grouped(device, counts, n, k, dtype):
    experts = np.repeat(np.arange(len(counts)), counts)
    x, grad = (whole((len(experts), size), by_name(dtype), size, limit=2) for size in (k, n))
    w = whole((len(counts), n, k), by_name(dtype), limit=2)
    y = nm.grouped_matmul(x, w, experts, device=device)
    dx, dw = nm.grouped_matmul_backward(x, w, grad, experts, device=device)
    expected_dw = np.zeros(w.shape)
    np.add.at(expected_dw, experts, exact(grad)[:, :, None] * exact(x)[:, None])
    assert np.array_equal(y, np.einsum("tk,tnk->tn", exact(x), exact(w)[experts]).astype(dtype))
    assert np.array_equal(dx, np.einsum("tn,tnk->tk", exact(grad), exact(w)[experts]).astype(dtype))
    assert np.array_equal(dw, expected_dw)


@pytest.mark.parametrize(
    ("chip", "version", "suffix"), [(A2, "8.1", "V4"), (A2, None, "V5"), (A950, None, "V5")]
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    "counts",
    [[1], [0, 30, 0, 11, 0], [2] + [1] * 1030 + [0, 3]],
    ids=["one row", "empty experts", "over 1024 experts"],
)
def test_grouped_products_are_native(monkeypatch, chip, version, suffix, dtype, counts):
    monkeypatch.setattr(_card, "BLOCK_BYTES", 5 * sum(counts))
    with card(chip, version) as (device, runtime):
        check_grouped(device, [1], 3, 5, dtype)  # the first-use checks
        runtime.calls.clear()
        check_grouped(device, counts, 3, 5, dtype)
        assert runtime.calls[f"aclnnGroupedMatmul{suffix}"]
        assert bool(runtime.calls["aclnnGroupedMatmulAdd"]) == (dtype != "float32")
        assert not runtime.calls["aclnnMm"]


def test_a_run_of_1024_prepared_experts_without_rows_is_skipped():
    x, w = whole((2, 3), "float32"), whole((2050, 2, 3), "float32", 1)
    with card() as (device, runtime), nm.prepare_grouped(w, device=device) as experts:
        runtime.calls.clear()
        assert np.array_equal(experts(x, [2049, 0]), [w[2049] @ x[0], w[0] @ x[1]])
        assert runtime.calls["aclnnGroupedMatmulV5"] == 2


@pytest.mark.parametrize(("n", "k"), [(1, 4), (4, 1), (1, 1), (65536, 2), (2, 65536)])
def test_shapes_that_the_grouped_operation_would_misread_or_refuse(n, k):
    with card() as (device, runtime):
        check_grouped(device, [1], 3, 5, "float32")  # the first-use checks
        runtime.calls.clear()
        check_grouped(device, [1, 2], n, k, "float32")
        assert not runtime.calls["aclnnGroupedMatmulV5"]


@pytest.mark.parametrize(("n", "k"), [(65536, 2), (2, 65536)])
def test_the_950_too_adds_gradients_only_up_to_65535(n, k):
    x, w, grad = (whole(shape, "float16", limit=2) for shape in ((2, k), (1, n, k), (2, n)))
    with card(A950) as (device, _):
        _, dw = nm.grouped_matmul_backward(x, w, grad, [0, 0], device=device)
    assert np.array_equal(dw[0], exact(grad).T @ exact(x))


def test_experts_that_pass_the_memory_limit_go_one_by_one():
    with card(memory_limit=2**20) as (device, _):
        check_grouped(device, [1, 0, 2, 1, 1], 256, 256, "float32")
        with pytest.raises(nm.UnsupportedError, match="memory_limit"):
            nm.prepare_grouped(np.ones((5, 256, 256), np.float32), device=device)


@pytest.mark.parametrize(
    "dtype", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
def test_integer_cross_wraps_as_numpy_does(monkeypatch, dtype):
    monkeypatch.setattr(_card, "BLOCK_BYTES", 200)
    info = np.iinfo(dtype)
    a, b = np.random.default_rng(0).integers(info.min, info.max, (2, 9, 3), dtype)
    with card() as (device, _):
        assert np.array_equal(nm.cross(a, b, device=device), np.cross(a, b))


def test_half_cross_is_rounded_once():
    a, b = np.float16([[0, 301, 300]]), np.float16([[0, 302, 301]])
    with card() as (device, _):
        assert nm.cross(a, b, device=device).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("version", ["8.1", None])
@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "uint32", "complex64", "complex128"])
def test_matrix_diag_moves_the_bits(monkeypatch, version, dtype):
    monkeypatch.setattr(_card, "BLOCK_BYTES", 100)
    x, options = random((5, 3, 4), dtype), {"k": (-1, 1), "padding_value": 1, "align": "LEFT_RIGHT"}
    with card(A2, version) as (device, runtime):
        result = nm.matrix_diag(x, **options, device=device)
        assert runtime.calls["aclopCompileAndExecute"] > 1
    expected = nm.matrix_diag(x, **options, device="emu")
    assert (result.dtype, result.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize(("shape", "k", "side"), [((0,), 0, 0), ((0, 3), 0, 3), ((0,), 2, 2)])
def test_empty_diagonals_never_reach_the_kernel(shape, k, side):
    with card() as (device, runtime):
        nm.matrix_diag(np.ones(1), device=device)
        runtime.calls.clear()
        result = nm.matrix_diag(np.ones(shape), k, padding_value=7, device=device)
        assert not runtime.calls["aclopCompileAndExecute"]
    assert np.array_equal(result, np.full((*shape[:-1], side, side), 7))


def test_matrix_diag_refusals():
    with card() as (device, _), pytest.raises(nm.UnsupportedError, match="2147483647 elements"):
        nm.matrix_diag(np.ones(46341, np.int8), device=device)
    with card(A950) as (device, _), pytest.raises(nm.UnsupportedError, match="Ascend 950"):
        nm.matrix_diag(np.ones(2), device=device)
