import numpy as np
import pytest

from npumat import _kernels
from npumat._dtypes import by_name
from npumat._kernels.elementwise import quantize_rows
from npumat._kernels.rotation import rotate, rotate_back, signs_for
from tests.npumat.kernels.test_elementwise import FLOATS, assert_same
from tests.operands import with_outliers

pytestmark = pytest.mark.rig
LENGTHS = (1, 2, 3, 8, 17, 32, 64, 100, 128, 255, 256, 300, 1024)


@pytest.mark.parametrize("k", LENGTHS[:-1])
def test_it_is_orthogonal(k):
    matrix = rotate(np.eye(k))
    np.testing.assert_allclose(matrix.astype(float) @ matrix.T, np.eye(k), atol=1e-6)
    np.testing.assert_allclose(rotate_back(matrix), np.eye(k), atol=1e-6)


def test_it_spreads_an_outlier_and_gathers_no_constant():
    assert (np.abs(rotate(np.eye(256))) == 1 / 16).all()
    assert np.abs(rotate(np.ones((1, 256)))).max() < 4


@pytest.mark.parametrize("name", FLOATS)
def test_the_kernel_gives_the_twins_bits(isa, name):
    for k in LENGTHS:
        x = with_outliers((6, k)).astype(by_name(name))
        x[1], x[2, -1], x[3, 0] = 0, np.nan, np.inf
        found = quantize_rows(x, signs_for(k))
        with _kernels.forced("numpy"):
            codes, scales = quantize_rows(x, signs_for(k))
        assert np.array_equal(found[0], codes)
        assert_same(found[1], scales)
        assert np.isnan(scales).tolist() == [False, False, True, True, False, False]
        assert np.abs(codes[0].astype(int)).max() == 127
