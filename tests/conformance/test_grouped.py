"""Grouped products, forward and backward."""

import pickle

import numpy as np
import pytest

import npumat as nm
from npumat.testing import assert_product
from tests import golden
from tests.conformance.table import refusable
from tests.operands import random

ROUNDING = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
TYPES = [pytest.param("float16", marks=pytest.mark.rig), "float32", "bfloat16"]


def assert_near(got, expected, dtype):
    assert (got.dtype, got.shape) == (dtype, expected.shape)
    error = np.abs(got.astype(np.float64) - expected)
    assert error.max(initial=0) <= ROUNDING[dtype] * np.abs(expected).max(initial=0)


@pytest.mark.parametrize("dtype", TYPES)
def test_golden(device, dtype):
    for case in golden.cases("grouped", dtype=dtype):
        given = golden.arrays(case)
        x, w, ids = given["input"], given["weights"], given["row_experts"]
        routing = {"offsets": given.get("offsets"), "device": device}
        with refusable(device, f"grouped {dtype}"):
            assert_near(nm.grouped_matmul(x, w, ids, **routing), given["output"], dtype)
            dx, dw = nm.grouped_matmul_backward(x, w, given["grad_output"], ids, **routing)
            assert_near(dx, given["dinput"], dtype)
            assert_near(dw, given["dweights"], "float32")
            assert not dw[np.setdiff1d(np.arange(len(w)), ids)].any()
            with nm.prepare_grouped(w, device=device) as experts:
                assert_near(experts(x, ids), given["output"], dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_exact_cases(device, dtype):
    x, w = (
        np.array([[1, 2], [3, 4], [5, 6]], dtype),
        np.array([[[1, 0]], [[9, 9]], [[0, 1]]], dtype),
    )
    on = {"device": device}
    with refusable(device, f"grouped {dtype}"):
        assert nm.grouped_matmul(x, w, offsets=[0, 2, 2, 3], **on).tolist() == [[1], [3], [6]]
        grad = np.ones((3, 1), dtype)
        dx, dw = nm.grouped_matmul_backward(x, w, grad, offsets=[0, 2, 2, 3], **on)
        assert (dx.tolist(), dw.tolist()) == (
            [[1, 0], [1, 0], [0, 1]],
            [[[4, 6]], [[0, 0]], [[5, 6]]],
        )
        x[1] = grad[1] = np.nan
        for padding in (0xFFFFFFFF, -1, 3):
            assert nm.grouped_matmul(x, w, [0, padding, 2], **on).tolist() == [[1], [0], [6]]
        dx, dw = nm.grouped_matmul_backward(x, w, grad, [0, -1, 2], **on)
        assert (dx[1].tolist(), dw.tolist()) == ([0, 0], [[[1, 2]], [[0, 0]], [[5, 6]]])
        assert nm.grouped_matmul(x[:0], w, [], **on).shape == (0, 1)
        dx, dw = nm.grouped_matmul_backward(x[:0], w, grad[:0], offsets=[0, 0, 0, 0], **on)
        assert (dx.shape, dw.shape, dw.any()) == ((0, 2), w.shape, False)


@pytest.mark.parametrize(
    ("scheme", "compute"),
    [
        ({"format": "int4", "group_size": 32, "symmetric": False}, None),
        ({"format": "mxfp4_e2m1"}, None),
        (None, None),
        (None, "int8"),
    ],
)
def test_quantised_and_prepared_experts(device, scheme, compute):
    x, w, ids = random((7, 64), "float16"), random((3, 10, 64), "float16", 1), [2, 0, 2, 2, 0, 0, 2]
    w = nm.quantize(w, axis=-1, **scheme) if scheme else w
    with nm.prepare_grouped(w, compute=compute, device=device) as experts:
        stored = pickle.dumps(experts)
        results = [experts(x, ids), nm.grouped_matmul(x, w, ids, compute=compute, device=device)]
    with pickle.loads(stored) as copy:
        results.append(copy(x, ids))
    for y in results:
        assert y.dtype == np.float16
        for row, expert in enumerate(ids):
            assert_product(y[row], x[row], w[expert].T, compute=compute)
    with pytest.raises(ValueError, match="closed"):
        experts(x, ids)


@pytest.mark.parametrize("scheme", [{"format": "int4", "group_size": 32}, {"format": "mxfp4_e2m1"}])
def test_backward_through_quantised_experts(device, scheme):
    x, grad = random((4, 64), "float16"), random((4, 10), "float16", 2)
    w = nm.quantize(random((2, 10, 64), "float16", 1), axis=-1, **scheme)
    dx, dw = nm.grouped_matmul_backward(x, w, grad, [1] * 4, device=device)
    assert_near(dx, grad.astype(float) @ w[1].dequantize(), "float16")
    assert_product(dw[1], grad.T, x)


def test_a_list_of_quantised_experts(device):
    w = [nm.AffineArray([[code, 0]], [[1.0]], format="int8", axis=1) for code in (1, 2)]
    x = np.float16([[3, 0], [3, 0]])
    assert nm.grouped_matmul(x, w, [0, 1], device=device).tolist() == [[3], [6]]
    with nm.prepare_grouped(tuple(w), device=device) as experts:
        assert experts(x, [0, 1]).tolist() == [[3], [6]]


def unlike_experts():
    """Matrices [8,64], no two of which one array could hold."""
    half, rng = random((8, 8, 64), "float16", 1), np.random.default_rng(0)

    def gptq():
        words = rng.integers(-(2**31), 2**31, (10, 8)).astype(np.int32)
        scales = rng.uniform(0.1, 0.2, (2, 8)).astype(np.float16)
        groups = rng.permutation(64) // 32
        return nm.AffineArray.from_gptq(words[:8], words[8:, :1], scales, groups, version=2)

    return [
        nm.quantize(half[0], "int4", axis=1, group_size=32),
        nm.quantize(half[1], "int4", axis=1, group_size=32, symmetric=False),
        nm.quantize(half[2].astype(np.float32), "int4", axis=1, group_size=16),
        nm.quantize(half[3], "int8", axis=1),
        nm.quantize(half[4].T, "int8", axis=None).T,
        nm.quantize(half[5], "mxfp4_e2m1", axis=1),
        half[6],
        gptq(),
        gptq(),
    ]


@pytest.mark.parametrize("compute", [None, "fast", "float16", "int8"])
def test_each_expert_of_a_list_has_its_own_type(device, compute):
    w, ids = unlike_experts(), [8, 0, 7, 1, 6, 2, 5, 3, 4, 8, 0]
    x, on = random((len(ids), 64), "float16"), {"compute": compute, "device": device}
    with nm.prepare_grouped(w, **on) as experts:
        assert (experts.shape, experts.dtype) == ((9, 8, 64), np.float32)
        results = [experts(x, ids), nm.grouped_matmul(x, w, ids, **on)]
        stored = pickle.dumps(experts)
    with pickle.loads(stored) as copy:
        results.append(copy(x, ids))
    for y in results:
        assert y.dtype == np.float16
        for row, expert in enumerate(ids):
            assert_product(y[row], x[row], w[expert].T, compute=compute)


def test_backward_through_a_list(device):
    w = unlike_experts()
    x, grad = random((len(w), 64), "float16"), random((len(w), 8), "float16", 2)
    on = {"compute": "float16", "device": device}  # since some experts decode to float32
    dx, dw = nm.grouped_matmul_backward(x, w, grad, range(len(w)), **on)
    for row, expert in enumerate(w):
        dense = expert if isinstance(expert, np.ndarray) else expert.dequantize()
        assert_product(dx[row], grad[row], dense, compute="float16")
        assert_product(dw[row], grad[row, :, None], x[None, row])
