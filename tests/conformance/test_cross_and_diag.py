"""`cross` and `matrix_diag` against their peers."""

import json

import numpy as np
import pytest

import npumat as nm
from tests import golden
from tests.conformance.table import must_run, refusable
from tests.operands import random
from tests.support import DATA

ROUNDING = {"float64": 1e-15, "float32": 3e-7, "float16": 2e-3, "bfloat16": 2e-2}


def test_golden_cross(device):
    for case in golden.cases("cross", refused=False):
        given = golden.arrays(case)
        with refusable(device, "cross"):
            y = nm.cross(given["a"], given["b"], case["dim"], device=device)
            assert (y.dtype, y.shape) == (given["y"].dtype, given["y"].shape)
            if "y_f64" in given:
                size = np.prod([np.abs(given[x].astype(float)).max(initial=0) for x in "ab"])
                error = np.abs(y.astype(float) - given["y_f64"])
                assert np.all(error <= ROUNDING[case["dtype"]] * size), case["id"]
            else:
                assert np.array_equal(y, given["y"]), case["id"]


def test_golden_matrix_diag(device):
    for case in golden.cases("matrix_diag", refused=False):
        given = golden.arrays(case)
        sizes = case["k"], case["num_rows"], case["num_cols"]
        with refusable(device, "matrix_diag"):
            y = nm.matrix_diag(
                given["x"], *sizes, given["padding_value"], case["align"], device=device
            )
            assert (y.dtype, y.shape) == (given["y"].dtype, given["y"].shape), case["id"]
            assert y.tobytes() == given["y"].tobytes(), case["id"]


def test_huaweis_matrix_diag_vectors(device):
    for case in json.loads((DATA / "matrix_diag_v3_vectors.json").read_text())["cases"]:
        x = np.arange(1, np.prod(case["x_shape"]) + 1, dtype=np.int32).reshape(case["x_shape"])
        arguments = x, case["k"], case["num_rows"], case["num_cols"], -9, case["align"]
        if "refused" in case:
            with pytest.raises(ValueError, match=r"^(k|align|num_rows|num_cols)\b"):
                nm.matrix_diag(*arguments, device=device)
            continue
        with refusable(device, "matrix_diag"):
            assert nm.matrix_diag(*arguments, device=device).tolist() == case["y"]


def test_a_device_without_them_lets_the_next_one_run(device):
    a, b = random((4, 3), "float32"), random(3, "float32", 1)
    assert np.allclose(nm.cross(a, b, device=[device, "emu"]), np.cross(a, b), atol=1e-6)
    y = nm.matrix_diag([1, 2], k=1, padding_value=9, device=[device, "emu"])
    assert y.tolist() == [[9, 1, 9], [9, 9, 2], [9, 9, 9]]
    if not must_run(device, "cross"):
        with pytest.raises(nm.UnsupportedError, match=r"no (cross|kernel)"):
            nm.cross(a, b, device=device)
