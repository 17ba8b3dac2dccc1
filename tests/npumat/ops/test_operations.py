"""The argument checks and costs of grouped products, cross, matrix_diag and autotune."""

import time

import numpy as np
import pytest

import npumat as nm
from npumat._dtypes import by_name
from npumat.backend import Mode
from tests import golden
from tests.operands import random
from tests.toy import Toy, ToyWeight

X, W = np.ones((3, 2), np.float32), np.ones((2, 1, 2), np.float32)


@pytest.mark.parametrize(
    ("x", "w", "routing", "error", "words"),
    [
        (X, W, {}, TypeError, "row_experts, offsets or both"),
        (X, W, {"offsets": [1, 2, 3]}, ValueError, "from 0 to the 3 rows"),
        (X, W, {"offsets": [0, 2, 2]}, ValueError, "from 0 to the 3 rows"),
        (X, W, {"offsets": np.uint32([0, 4, 3])}, ValueError, "never decrease"),
        (X, W, {"offsets": [0, 3]}, ValueError, r"offsets must have shape \(3,\)"),
        (X, W, {"offsets": [0, 1, 3], "row_experts": [0, 0, 1]}, ValueError, r"row_experts\[1\]"),
        (X, W, {"row_experts": [0.0, 0, 0]}, TypeError, "must be integers"),
        (X, W, {"row_experts": [0]}, ValueError, "row_experts must have shape"),
        (X.T, W, {"row_experts": [0, 0]}, ValueError, "x must have shape"),
        (X, W[0], {"row_experts": [0] * 3}, ValueError, "w must have shape"),
        (X, W[:0], {"row_experts": [0] * 3}, ValueError, "no empty axis"),
        (X.astype(int), W, {"row_experts": [0] * 3}, TypeError, "x must be float"),
        (X, W.astype(int), {"row_experts": [0] * 3}, TypeError, "w must be float"),
    ],
)
def test_grouped_checks(x, w, routing, error, words):
    with pytest.raises(error, match=words):
        nm.grouped_matmul(x, w, **routing)
    with pytest.raises(error, match=words):
        nm.grouped_matmul_backward(x, w, np.ones((len(x), 1), np.float32), **routing)


def test_grad_must_fit():
    with pytest.raises(ValueError, match=r"grad must have shape \(3, 1\)"):
        nm.grouped_matmul_backward(X, W, X, [0, 0, 0])


def test_only_experts_with_rows_are_touched():
    toy = Toy()
    device, ids = nm.device(toy), [255, 3, 3, 77, 9, 100, 3, 0]
    x, w = np.ones((8, 4), np.float16), np.full((256, 2, 4), 1e9, np.float32)
    w[ids] = 1  # the others would be refused, if they were so much as rounded
    nm.matmul(x, x.T, device=device)
    before = toy.loads
    assert (nm.grouped_matmul(x, w, ids, compute="float16", device=device) == 4).all()
    assert toy.loads - before == 6


@golden.each_case("matrix_diag", refused=True)
def test_matrix_diag_refuses_what_tensorflow_does(case):
    given = golden.arrays(case)
    sizes = case["k"], case["num_rows"], case["num_cols"]
    with pytest.raises(ValueError, match=r"^(x|k|align|num_rows|num_cols|padding_value)\b"):
        nm.matrix_diag(given["x"], *sizes, given["padding_value"], case["align"])


@pytest.mark.parametrize("k", [(1, 2), 1070828000000, 2**31 - 1, 10**30])
def test_matrix_diag_refuses_before_allocating(k):
    with pytest.raises(ValueError, match=r"\bk\b"):
        nm.matrix_diag([1, 2], k=k)


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        ("int8", -128.0, [128, 0.5, np.nan, np.inf, 1j]),
        ("uint64", 2**64 - 1, [-1, 2**64, 2.0**64]),
        ("bool", 1, [2]),
        ("float16", -np.inf, [1e5, 10**400, 1j]),
        ("bfloat16", 3, [1e39]),
        ("complex64", 2j, [1e39j]),
    ],
)
def test_matrix_diag_padding_must_fit(dtype, good, bad):
    x = np.ones(2, by_name(dtype))
    assert nm.matrix_diag(x, padding_value=good)[0, 1].item() == good
    for value in bad:
        with pytest.raises(ValueError, match=r"^padding_value"):
            nm.matrix_diag(x, padding_value=value)


@golden.each_case("cross", refused=True)
def test_cross_refuses_what_torch_does_except_for_unequal_ranks(case):
    a, b = (golden.arrays(case)[name] for name in "ab")
    if a.ndim != b.ndim:
        assert np.allclose(nm.cross(a, b, case["dim"]), np.cross(a, b), atol=1e-6)
        return
    with pytest.raises(ValueError, match=r"length 3|do not broadcast"):
        nm.cross(a, b, case["dim"])


@pytest.mark.parametrize(("shapes", "axis"), [(((3, 4, 2), (3, 2)), 0), (((2, 3, 1), (3, 5)), -2)])
def test_cross_broadcasts_and_promotes_like_numpy(shapes, axis):
    a, b = random(shapes[0], "int16"), random(shapes[1], "float32")
    expected = np.cross(a, b, axis=axis)
    y = nm.cross(a, b, axis, device="emu")
    assert y.dtype == expected.dtype
    np.testing.assert_allclose(y, expected, atol=1e-3)


class Racing(Toy):
    """Two variants. The clock ticks only in the slow one; the other may err in big products."""

    def __init__(self, error):
        super().__init__()
        self.error, self.clock = error, 0

    def modes(self):
        return [
            Mode("float16", "float16", "float32", ("auto",), name) for name in ("slow", "quick")
        ]

    def load(self, mode, b, *, keep):
        def multiply(a, out):
            ToyWeight.multiply(weight, a, out)
            self.clock += mode.variant == "slow"
            out += self.error * (mode.variant == "quick" and len(a) > 10)

        weight = super().load(mode, b, keep=keep)
        weight.multiply = multiply
        return weight


def test_autotune_keeps_the_quickest_and_checks_agreement(monkeypatch):
    a, racing = random((20, 20), "float16"), Racing(0)
    monkeypatch.setattr(time, "perf_counter", lambda: racing.clock)
    device = nm.device(racing)
    assert "quick" in nm.explain(a, a, strategy="autotune", device=device).route
    before = racing.loads
    nm.matmul(a, a, strategy="autotune", device=device)
    assert racing.loads == before + 1
    with pytest.raises(nm.DeviceError, match=r"quick.*disagrees with.*slow"):
        nm.matmul(a, a, strategy="autotune", device=nm.device(Racing(0.01)))
