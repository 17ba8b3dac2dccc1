import numpy as np
import pytest

from tests.emu.cann.card import numbers, restrided

X, W, DY = numbers((7, 5), "f2"), numbers((3, 4, 5), "f2", 1), numbers((7, 4), "f2", 2)
ENDS = np.int64([2, 2, 6])
PARTS = [slice(0, 2), slice(2, 2), slice(2, 6)]
DW = np.stack([DY[part].T @ X[part] for part in PARTS])


def grouped(card, x, w, groups, out, group_type=0, list_type=0, bias=None, name="V5"):
    tuning = [None] * (name == "V5")
    inputs = [x], [w], bias, *[None] * 5, groups, None, None, None
    options = 3, group_type, list_type, 0, *tuning
    return card.run(f"GroupedMatmul{name}", *inputs, *options, ..., None, None, out=[out])


@pytest.mark.parametrize(
    ("name", "groups", "kind"), [("V5", ENDS, 0), ("V4", np.int64([2, 0, 4]), 1)]
)
def test_forward_leaves_later_rows_unwritten(a2, name, groups, kind):
    bias = numbers((3, 4), "f2", 3)
    y = grouped(a2, X, W.swapaxes(1, 2), groups, np.full((7, 4), 99, "f2"), 0, kind, [bias], name)
    rows = [X[part] @ w.T + b for part, w, b in zip(PARTS, W, bias, strict=True)]
    np.testing.assert_array_equal(y, np.concatenate([*rows, np.full((1, 4), 99)]))


def test_weight_gradients(a5):
    np.testing.assert_array_equal(grouped(a5, DY.T, X, ENDS, np.ones_like(W), 2), DW)
    added = a5.run("GroupedMatmulAdd", DY, X, ENDS, ..., True, False, 2, out=np.ones(W.shape, "f4"))
    np.testing.assert_array_equal(added, DW + 1)


@pytest.mark.parametrize(
    ("x", "w", "groups", "out", "group_type", "text"),
    [
        (DY, W, ENDS, X.astype("f4"), 0, "out must be float16"),
        (DY, W, ENDS.astype("i4"), X, 0, "int64"),
        (DY, W, ENDS[1:], X, 0, "3 entries"),
        (restrided(DY), W, ENDS, X, 0, "not transposed"),
        (DY.T.copy(), X, ENDS, W, 2, "x transposed"),
        (DY[:1, :1].copy(), X[:1], ENDS, W[:, :1].copy(), 2, "x transposed"),
        (DY.T, restrided(X), ENDS, W, 2, "weight that is not"),
        (DY[:0].T, X[:0], ENDS * 0, W, 2, "K must not be 0"),
        (DY.T, X, np.zeros(1025, "i8"), W, 2, "1024"),
    ],
)
def test_refusals(a2, x, w, groups, out, group_type, text):
    with a2.refuses(161002, text):
        grouped(a2, x, w, groups, out, group_type)


@pytest.mark.parametrize("ends", [[2, 1, 6], [2, 2, 8], [-1, 2, 6]])
def test_a_bad_group_list_shows_only_when_the_work_runs(a2, ends):
    with a2.reports("aclrtSynchronizeStream: groupList"):
        grouped(a2, DY, W, np.int64(ends), X * 0)
