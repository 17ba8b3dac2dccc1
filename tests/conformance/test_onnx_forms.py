"""Integer products as ONNX's MatMulInteger and QLinearMatMul state them."""

import numpy as np
import pytest

import npumat as nm
from tests.conformance.table import refusable
from tests.operands import random


def shifted(codes, zero_points, axis, **options):
    return nm.AffineArray(
        codes,
        np.ones(np.shape(zero_points), "f4"),
        zero_points,
        format="int8",
        axis=axis,
        **options,
    )


def test_zero_points_are_taken_off_exactly(device):
    a, ones = shifted(np.int8([[5, 7]]), np.int8(2), None), np.ones((2, 1), np.int8)
    with refusable(device, "int8"):
        result = nm.matmul(a, ones, out_dtype=np.int32, device=device)
        assert (result.dtype, result.tolist()) == (np.int32, [[8]])


@pytest.mark.parametrize("groups", [1, 4])
def test_sums_beyond_float32_stay_exact(device, groups):
    x, y = random((3, 2048), "int8") | 96, random((2048, 5), "int8", 1) | 96
    x, y = x & 127, y & 127
    p, q = np.full((3, 1), -127, np.int8), random((groups, 5), "int8", 2) | -64
    a, b = shifted(x, p, 1), shifted(y, q, 0, group_size=2048 // groups)
    expected = (x.astype(int) - p) @ (y.astype(int) - q.repeat(2048 // groups, axis=0))
    assert expected.min() > 2**24
    with refusable(device, "int8"), nm.prepare(b, out_dtype="int32", device=device) as layer:
        assert np.array_equal(layer(a), expected)
        assert np.array_equal(nm.matmul(a, b, out=np.empty((3, 5), int), device=device), expected)


def test_a_scale_and_a_zero_point_of_one_element_are_scalars(device):
    ones, options = np.ones((4, 4), np.int8), {"out_scale": [0.5], "out_zero_point": [3]}
    with refusable(device, "int8"):
        assert (nm.matmul(ones, ones, device=device, **options) == 11).all()
        assert nm.matmul(ones[0], ones[0], device=device, **options).shape == ()
