"""`assert_product`, the comparison that the other tests rely on."""

import numpy as np
import pytest

from npumat.testing import assert_product
from tests.operands import random


def test_the_comparison_catches_each_kind_of_error():
    a, b = random((4, 256), "float16"), random((256, 4), "float16", 1)
    exact = a.astype(float) @ b.astype(float)
    assert_product(exact.astype(np.float16), a, b)
    spoiled = np.where(np.eye(4), np.nan, exact)
    in_half = sum((a[:, k : k + 1] * b[k] for k in range(256)), np.float16(0))
    for wrong in (spoiled, in_half.astype(np.float32), exact[:3], exact + 0.01):
        with pytest.raises(AssertionError):
            assert_product(wrong.astype(np.float32), a, b)
    with pytest.raises(AssertionError, match=r"at \(0, 0\) the result is 16130, not 16129"):
        assert_product(np.int32([[16130]]), np.int8([[127]]), np.int8([[127]]))
    with pytest.raises(AssertionError):
        assert_product(np.float32([[1]]), np.float32([[np.inf]]), np.float32([[1]]))
