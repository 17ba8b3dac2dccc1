"""Each strategy runs where table.py says, and is refused elsewhere."""

import numpy as np
import pytest

import npumat as nm
from npumat.testing import assert_product
from tests.conformance.table import must_run, refusable
from tests.operands import random

CASES = [
    ("scalar", "float16", "scalar"),
    ("scalar", "float32", "scalar"),
    ("scalar", "int8", "scalar"),
    ("tensor_core", "float16", "tensor_core float16"),
    ("tensor_core", "bfloat16", "tensor_core bfloat16"),
    ("tensor_core", "int8", "tensor_core int8"),
    ("residue_first", "float16", "residue_first float16"),
    ("residue_first", "bfloat16", "residue_first bfloat16"),
    pytest.param("autotune", "float16", "autotune", marks=pytest.mark.rig),
    pytest.param("autotune", "int8", "autotune", marks=pytest.mark.rig),
]


@pytest.mark.parametrize(("strategy", "dtype", "row"), CASES)
def test_it_runs_or_is_refused(device, strategy, dtype, row):
    a, b = random((5, 70), dtype), random((70, 100), dtype, 1)
    if not must_run(device, row) and device.emulated:
        with pytest.raises(nm.UnsupportedError):
            nm.matmul(a, b, strategy=strategy, device=device)
        return
    with refusable(device, row):
        assert_product(nm.matmul(a, b, strategy=strategy, device=device), a, b)
        assert nm.explain(a, b, strategy=strategy, device=device).strategy == strategy
        with nm.prepare(b, strategy=strategy, device=device) as layer:
            for rows in (a, a[:1], a):
                assert_product(layer(rows), rows, b)
            assert device.stats()["weights"] <= 2
        if dtype != "int8":
            y = nm.grouped_matmul(a, b.T[None], [0] * 5, strategy=strategy, device=device)
            assert_product(y, a, b)


@pytest.mark.parametrize(
    ("strategy", "a_type", "b_type"),
    [
        ("tensor_core", "float32", "float32"),
        ("tensor_core", "float16", "int8"),
        ("residue_first", "int8", "int8"),
        ("residue_first", "float16", "float32"),
    ],
)
def test_types_rule_a_strategy_out_on_every_device(device, strategy, a_type, b_type):
    a, b = np.ones((2, 32), a_type), np.ones((32, 16), b_type)
    with pytest.raises(nm.UnsupportedError, match=f"{strategy}.*{a_type} and {b_type}"):
        nm.matmul(a, b, strategy=strategy, device=[device, "emu"])
