"""`topk` gives what sorting the whole product would."""

import numpy as np
import pytest

import npumat as nm
from npumat._engine import growing_weight, top_k
from tests.operands import random


def sorted_product(scores, k):
    order = np.argsort(-scores.astype(np.float64), axis=-1, kind="stable")[..., :k]
    return np.take_along_axis(scores, order, axis=-1), order


def assert_top_k(layer, a, k):
    scores, indices = layer.topk(a, k)
    expected = sorted_product(layer(a), k)
    assert (scores.dtype, indices.dtype) == (expected[0].dtype, np.int64)
    assert np.array_equal(indices, expected[1])
    assert np.array_equal(scores.astype(float), expected[0].astype(float), equal_nan=True)


def whole_numbers(shape, dtype, seed=0):
    """Their sums are exact in any order, and often tie."""
    return (random(shape, "int8", seed) >> 6).astype(dtype)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(top_k, "_BLOCK_SCORES", 256)
    monkeypatch.setattr(top_k, "_BLOCK_ROWS", 4)
    monkeypatch.setattr(top_k, "_MOST_SCORES", 1024)
    monkeypatch.setattr(growing_weight, "_LARGEST_IN_PLACE", 2**14)
    monkeypatch.setattr(growing_weight, "_LARGEST_RELOADED", 2**14)


@pytest.mark.parametrize("grow", [None, "columns", "rows"])
@pytest.mark.parametrize("dtype", [pytest.param("int8", marks=pytest.mark.rig), "float16"])
def test_any_k(device, dtype, grow):
    a, b = whole_numbers((6, 40), dtype), whole_numbers((40, 700), dtype, 1)
    with nm.prepare(b, grow=grow, device=device) as layer:
        for k in (1, 10, 700):
            assert_top_k(layer, a, k)


@pytest.mark.rig
def test_a_weight_of_many_blocks(device):
    a, b = whole_numbers((2, 32), "int8"), random((32, 13000), "int8", 1)
    with nm.prepare(b, device=device) as layer:
        assert_top_k(layer, a, 5)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "bias_shape"),
    [
        ((8,), (8, 300), (300,)),
        ((0, 8), (8, 300), ()),
        ((3, 0), (0, 300), (300,)),
        ((2, 5, 8), (8, 300), (5, 1)),
        ((8,), (2, 8, 300), (2, 300)),
        ((3, 1, 5, 8), (2, 8, 300), (3, 2, 5, 300)),
    ],
)
def test_the_shapes_of_matmul(device, a_shape, b_shape, bias_shape):
    a, b = whole_numbers(a_shape, "float16"), whole_numbers(b_shape, "float16", 1)
    with nm.prepare(b, bias=whole_numbers(bias_shape, "float32", 2), device=device) as layer:
        assert_top_k(layer, a, 4)


@pytest.mark.parametrize(
    "options",
    [
        {"out_dtype": "bfloat16", "activation": "relu", "bias": np.arange(300) % 7},
        {"out_scale": np.linspace(0.5, 2, 300), "out_zero_point": np.arange(300) % 5},
        {"compute": "int8"},
        {"compute": "fast"},
        {"strategy": "autotune"},
    ],
    ids=lambda options: "-".join(options),
)
def test_it_ranks_the_finished_results(device, options):
    a, b = whole_numbers((5, 128), "float16"), whole_numbers((128, 300), "float16", 1)
    if options == {"compute": "fast"}:  # whose sums are not exact, so that none may tie
        b = random(b.shape, "float16")
    with nm.prepare(b, device=device, **options) as layer:
        scores, indices = layer.topk(a, 6)
        expected = sorted_product(layer(a), 6)
        assert np.array_equal(indices, expected[1])
        assert np.allclose(scores.astype(float), expected[0].astype(float), rtol=1e-5)


def test_nan_comes_last(device):
    a, b = np.ones((3, 32), np.float16), whole_numbers((32, 400), "float16")
    a[1, 0], b[0, :395] = np.nan, np.nan
    b[0, 200] = 1
    with nm.prepare(b, device=device) as layer:
        scores, indices = layer.topk(a, 9)
    assert sorted(indices[0, :6]) == [200, 395, 396, 397, 398, 399]
    assert indices[0, 6:].tolist() == [0, 1, 2]
    assert np.isnan(scores[0]).tolist() == [False] * 6 + [True] * 3
    assert indices[1].tolist() == list(range(9))
