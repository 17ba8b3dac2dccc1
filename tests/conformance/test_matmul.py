"""Plain products: types, shapes, strides and exact cases."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npumat as nm
from npumat.testing import assert_product
from tests.conformance.table import must_run, refusable
from tests.operands import batched_shapes, laid_out, layouts, random, seeds, sizes

rig = pytest.mark.rig

# a, b, result, row of the table
TYPES = [
    pytest.param("float16", "float16", "float32", "float16", marks=rig),
    pytest.param("int8", "int8", "int32", "int8", marks=rig),
    pytest.param("uint8", "uint8", "int32", "int8", marks=rig),
    ("uint8", "int8", "int32", "int8"),
    ("int8", "uint8", "int32", "int8"),
    ("float16", "int8", "float32", "float16 x int8"),
    ("uint8", "float16", "float32", "float16 x int8"),
    ("float32", "float32", "float32", "float32"),
    ("float32", "float16", "float32", "float32"),
    ("bfloat16", "bfloat16", "float32", "bfloat16"),
    ("bfloat16", "float16", "float32", "float32"),
]
PROMOTED = [
    ("float64", "float64", "float64"),
    ("float16", "float64", "float64"),
    ("int16", "float16", "float32"),
    ("int32", "float32", "float64"),
    ("int32", "int8", "int32"),
    ("int64", "int64", "int64"),
    ("uint32", "int16", "int64"),
    ("bool", "bool", "bool"),
    ("bool", "int8", "int32"),
    ("complex64", "float16", "complex64"),
    ("complex128", "complex64", "complex128"),
]


@pytest.mark.parametrize(("a_type", "b_type", "result_type", "row"), TYPES)
@settings(max_examples=10)
@given(m=sizes, k=sizes, n=sizes, a_layout=layouts, b_layout=layouts, seed=seeds)
def test_any_size_and_strides(
    device, a_type, b_type, result_type, row, m, k, n, a_layout, b_layout, seed
):
    a, b = random((m, k), a_type, seed), random((k, n), b_type, seed + 1)
    assert device.supports(a_type, b_type) or not must_run(device, row)
    with refusable(device, row):
        c = nm.matmul(laid_out(a, a_layout), laid_out(b, b_layout), device=device)
        assert c.dtype == result_type
        assert_product(c, a, b)
        with nm.prepare(laid_out(b, b_layout), device=device) as layer:
            assert_product(layer(laid_out(a, a_layout)), a, b)


def test_other_types_promote_as_in_numpy(device):
    for a_type, b_type, result_type in PROMOTED:
        a, b = random((3, 9), a_type), random((9, 4), b_type, 1)
        with refusable(device, "promoted types"):
            c = nm.matmul(a, b, device=device)
            assert c.dtype == result_type
            assert_product(c, a, b)


@rig
@settings(max_examples=40)
@given(shapes=batched_shapes(), dtype=st.sampled_from(["float16", "int8"]), layout=layouts)
def test_vectors_batches_and_empty_axes(device, shapes, dtype, layout):
    a, b = random(shapes[0], dtype), random(shapes[1], dtype, 1)
    c = nm.matmul(laid_out(a, layout), laid_out(b, layout), device=device)
    assert isinstance(c, np.generic) == (a.ndim == b.ndim == 1)
    assert_product(c, a, b)
    out = np.flip(np.full(np.shape(c), 7, c.dtype)) if c.ndim else np.array(7, c.dtype)
    with nm.prepare(b, device=device) as layer:
        assert layer(a, out=out) is out
    assert_product(out, a, b)


@rig
@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize(
    "shape", [(1, 8192 + 40, 40), (1100, 40, 33), (2, 32, 9000), (5, 4100, 97)]
)
def test_one_long_axis(device, dtype, shape):
    m, k, n = shape
    a, b = random((m, k), dtype), random((k, n), dtype, 1)
    assert_product(nm.matmul(a, b, device=device), a, b)


@rig
def test_padding_is_cleared_after_a_larger_product(device):
    for k in (36, 64, 36):
        c = nm.matmul(np.ones((4, k), np.float16), np.ones((k, 16), np.float16), device=device)
        assert c.tolist() == [[k] * 16] * 4


@rig
@pytest.mark.parametrize(
    ("value", "dtype", "k", "expected"),
    [
        (127, "int8", 2049, 33048321),
        (1, "int8", 11008, 11008),
        (-128, "int8", 4100, 4100 * 16384),
        (255, "uint8", 33025, 33025 * 65025),
    ],
)
def test_integer_sums_are_exact(device, value, dtype, k, expected):
    c = nm.matmul(np.full((2, k), value, dtype), np.full((k, 3), value, dtype), device=device)
    assert c.tolist() == [[expected] * 3] * 2


@rig
def test_float16_is_summed_in_float32(device):
    a, b = np.full((2, 4096), 0.1, np.float16), np.ones((4096, 3), np.float16)
    assert nm.matmul(a, b, device=device).tolist() == [[409.5] * 3] * 2


@pytest.mark.parametrize(("value", "dtype", "k"), [(-128, "int8", 131072), (255, "uint8", 33026)])
def test_sums_that_could_overflow_need_int64(device, value, dtype, k):
    a, b = np.full((1, k), value, dtype), np.full((k, 2), value, dtype)
    with pytest.raises(ValueError, match=r"overflow int32.*out_dtype=np\.int64"):
        nm.matmul(a, b, device=device)
    expected = [[k * value**2] * 2]
    assert nm.matmul(a, b, out_dtype=np.int64, device=device).tolist() == expected
    with nm.prepare(b, out_dtype=np.int64, device=device) as layer:
        assert layer(a).tolist() == expected


@rig
def test_editing_b_between_calls_changes_the_result(device):
    a, b = np.ones((2, 32), np.int8), np.ones((32, 32), np.int8)
    first = nm.matmul(a, b, device=device)
    b[3, 5] = 9
    assert nm.matmul(a, b, device=device)[0, 5] == 40
    assert (first == 32).all()


@rig
@pytest.mark.parametrize(("dtype", "row"), [("float16", "float16"), ("float32", "float32")])
def test_out_may_be_an_input(device, dtype, row):
    x, w = random((40, 40), dtype), random((40, 40), dtype, 1)
    with refusable(device, row):
        for position in (0, 1):
            pair = [x.copy(), w.copy()]
            assert nm.matmul(*pair, out=pair[position], device=device) is pair[position]
            assert_product(pair[position], x, w)


@rig
@pytest.mark.parametrize("compute", [None, "int8"])
def test_a_non_finite_row_spoils_no_other_row_or_call(device, compute):
    a, b = random((5, 64), "float16"), random((64, 24), "float16", 1)
    a[1, 50], a[3, 63] = np.nan, np.inf
    c = nm.matmul(a, b, compute=compute, device=device)
    assert np.isfinite(c).sum(axis=1).tolist() == [24, 0, 24, 0, 24]
    assert_product(c[::2], a[::2], b, compute=compute)
    b[40:] = np.nan
    assert np.isnan(nm.matmul(a, b, compute=compute, device=device)).all()
    assert np.isfinite(nm.matmul(a[:, :36], b[:36], compute=compute, device=device)).all()


@rig
def test_bias_is_added_before_the_one_rounding(device):
    a, b = np.ones((1, 2049), np.float16), np.ones((2049, 2), np.float16)
    c = nm.matmul(a, b, bias=np.float16([1, 0]), out_dtype=np.float16, device=device)
    assert (c.dtype, c.tolist()) == (np.float16, [[2050, 2048]])


@rig
@pytest.mark.parametrize("compute", ["float16", "int8"])
def test_compute_allows_float32(device, compute):
    a, b, bias = random((9, 70), "float32"), random((70, 20), "float32", 1), random(20, "float32")
    c = nm.matmul(a, b, bias=bias, compute=compute, device=device)
    assert_product(c, a, b, bias=bias, compute=compute)
    limit = {"float16": 1e-3, "int8": 2e-2}[compute]
    assert 0 < np.linalg.norm(c - (a @ b + bias)) < limit * np.linalg.norm(c)
    with nm.prepare(b, bias=bias, compute=compute, device=device) as layer:
        assert_product(a @ layer, a, b, bias=bias, compute=compute)


def test_requantised_output_ties_to_even_and_saturates(device):
    a, b = np.int8([[1], [3], [5], [-5], [127], [-128]]), np.int8([[1, 4]])
    c = nm.matmul(a, b, out_scale=2, out_zero_point=1, device=device)
    assert c.dtype == np.int8
    assert c.T.tolist() == [[1, 3, 3, -1, 65, -63], [3, 7, 11, -9, 127, -128]]


@rig
def test_the_device_works_after_each_kind_of_error(device):
    a, b = random((4, 40), "float16"), random((40, 8), "float16", 1)
    huge = np.broadcast_to(np.float16(1), (10**7, 40))
    too_large, rounded = b.astype("f") * 1e9, {"compute": "float16", "device": device}
    for error, call in [
        (ValueError, lambda: nm.matmul(a, a, device=device)),
        (ValueError, lambda: nm.matmul(huge, huge.T, device=device)),
        (ValueError, lambda: nm.matmul(a * np.float64(1), too_large, **rounded)),
        (
            nm.UnsupportedError,
            lambda: nm.matmul(a, b.astype("f"), strategy="tensor_core", device=device),
        ),
    ]:
        with pytest.raises(error):
            call()
        assert_product(nm.matmul(a, b, device=device), a, b)
