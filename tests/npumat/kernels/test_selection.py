"""The best of scores that come in blocks, against a stable sort of them all."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npumat._dtypes import by_name
from npumat._kernels.loader import native
from npumat._kernels.selection import Best
from tests.operands import seeds

FLOATS = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 2.0**-24, -1.5, 1.5, 3]
VALUES = dict.fromkeys(("float16", "bfloat16", "float32", "float64"), FLOATS)
VALUES |= {
    name: [np.iinfo(name).min, np.iinfo(name).max, 0, 1] for name in ("i1", "i4", "u4", "i8")
}
VALUES["bool"] = [False, True]


@pytest.mark.parametrize("dtype", VALUES)
@settings(max_examples=25)
@given(seed=seeds, n=st.integers(1, 400), share=st.floats(0, 1), width=st.integers(1, 200))
def test_it_is_a_stable_sort(isa, dtype, seed, n, share, width):
    rng, k = np.random.default_rng(seed), 1 + int(share**3 * (n - 1))
    values = np.array(VALUES[dtype], by_name(dtype))
    scores = rng.choice(values, (2, 3, n), p=rng.dirichlet([0.3] * len(values)))
    best = Best(2, 3, k, scores.dtype)
    for start in range(0, n, width):
        for rows in (slice(0, 1), slice(1, 3)):
            best.add(rows, scores[:, rows, start : start + width].copy(), start)
    scores, (found, indices) = scores.reshape(6, n), best.result()
    expected = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :k]
    assert np.array_equal(indices, expected)
    assert found.dtype == scores.dtype
    assert np.array_equal(
        found.astype(float), np.take_along_axis(scores, expected, 1).astype(float), True
    )


@pytest.mark.skipif(native("linear") is None, reason="the C kernels are not built")
@pytest.mark.parametrize(
    ("start", "scores", "indices"),
    [
        (-1, (2, 3, 4), (2, 3, 4)),
        (0, (1, 3, 4), (2, 3, 4)),
        (0, (2, 3, 4), (2, 3, 3)),
        (0, (2, 3, 0), (2, 3, 0)),
    ],
)
def test_the_kernel_checks_its_arguments(start, scores, indices):
    arrays = np.zeros(scores, "f4"), np.zeros(indices, "i8")
    with pytest.raises(ValueError, match=r"shape|start"):
        native("linear").keep_best(False, np.zeros((2, 3, 9), "f4"), start, *arrays)
