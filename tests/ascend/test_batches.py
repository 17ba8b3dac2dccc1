"""Batches go to the card many matrices at a time."""

import pickle
from functools import partial

import numpy as np
import pytest

import npumat as nm
from ascend._backend import card as _card
from tests.ascend.helpers import A2, A950, card, exact, whole

BATCHED, INT8 = "aclnnBatchMatMul", "aclnnQuantMatmulV5"


def operands(dtype, k=40, n=6):
    return whole((2, 5, 3, k), dtype, 1, 100), whole((2, 5, k, n), dtype, 2, 100)


def launches(runtime, multiply, expected):
    """The operations that a product runs once the first-use checks are behind it."""
    multiply()
    runtime.calls.clear()
    assert np.array_equal(multiply(), expected)
    return {
        name: count
        for name, count in runtime.calls.items()
        if name.startswith("aclnn") and not name.endswith("Size")
    }


@pytest.mark.parametrize(
    ("chip", "version", "soc", "dtype", "expected"),
    [
        (A2, None, None, "float16", {BATCHED: 1}),
        (A2, "8.5", None, "float16", {BATCHED: 1}),
        (A950, "9.0.0", None, "float16", {BATCHED: 1}),
        (A950, None, None, "float32", {BATCHED: 1}),
        (A2, None, None, "int8", {INT8: 1}),
        (A2, "8.1", None, "int8", {"aclnnQuantMatmulV4": 1}),
        (A2, "8.5", "Ascend310P3", "float16", {BATCHED: 1}),
        (A2, None, "Ascend310B4", "float16", {"aclnnMm": 10}),
    ],
)
def test_a_batch_is_one_launch_with_unrounded_sums(chip, version, soc, dtype, expected):
    a, b = operands(dtype)
    by_columns = b.swapaxes(2, 3).copy().swapaxes(2, 3)
    with card(chip, version, soc) as (device, runtime):
        for x, y in ((a, b), (a[0, 0], by_columns)):
            right = exact(x) @ exact(y)
            assert launches(runtime, partial(nm.matmul, x, y, device=device), right) == expected


@pytest.mark.parametrize(("dtype", "operation"), [("float16", BATCHED), ("int8", INT8)])
def test_a_long_batch_goes_in_runs_of_matrices_and_blocks_of_rows(monkeypatch, dtype, operation):
    monkeypatch.setattr(_card, "BLOCK_BYTES", 4 * 4 * 16 * (100 + 6))  # 16 rows of 4 matrices
    a, b = whole((2, 5, 20, 100), dtype), operands(dtype, k=100)[1]
    right = exact(a) @ exact(b)
    with card() as (device, runtime), nm.prepare(b, device=device) as layer:
        for multiply in (partial(layer, a), partial(nm.matmul, a, b, device=device)):
            assert launches(runtime, multiply, right) == {operation: 2 + 2 + 1}


@pytest.mark.parametrize(
    ("version", "soc", "operations"),
    [
        (None, None, f"aclnnMm or {BATCHED}"),
        ("8.5", None, f"aclnnMm or, in float32, {BATCHED}"),
        ("8.1", None, f"aclnnMm or {BATCHED}, in float32"),
        (None, "Ascend310B4", "aclnnMm"),
    ],
)
def test_a_plan_names_the_batched_operation(version, soc, operations):
    with card(A2, version, soc) as (device, _):
        assert f"({operations})" in nm.explain(*operands("float16"), device=device).route


def test_a_prepared_batch_is_read_back_for_a_pickle():
    a, b = operands("float16")
    with nm.prepare(b, device=f"emu:{A2}") as layer, pickle.loads(pickle.dumps(layer)) as twin:
        assert layer.nbytes == b.nbytes
        assert np.array_equal(twin(a), exact(a) @ exact(b))


def test_large_matrices_go_one_by_one_rather_than_widened():
    a, b = whole((2, 1, 512), "float16"), whole((2, 512, 260), "float16", 1)
    with card(A2, "8.5") as (device, runtime), nm.prepare(b, device=device) as layer:
        assert launches(runtime, partial(layer, a), exact(a) @ exact(b)) == {"aclnnMm": 2}
        assert layer.nbytes == b.nbytes


def test_a_batch_larger_than_the_memory_limit_passes_through():
    a, b = whole((80, 2, 64), "float32"), whole((80, 64, 64), "float32", 1)
    with card(memory_limit=2**20) as (device, _):
        assert np.array_equal(nm.matmul(a, b, device=device), a @ b)
        with pytest.raises(nm.UnsupportedError, match="memory_limit"):
            nm.prepare(b, device=device)
