"""`quantize`, against slow references and exact cases."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npumat as nm
from npumat._dtypes import by_name
from npumat._quant.formats import BASIC_FORMATS, MX_FORMATS, SCALE_MODES
from tests.npumat.quant.helpers import assert_same, assert_same_array, random_floats, scratch_bytes

FLOAT_ELEMENTS = [name for name in MX_FORMATS if name != "mxint8"]


@given(
    format=st.sampled_from(["int8", "int4"]),
    dtype=st.sampled_from(["float16", "bfloat16", "float32", "float64"]),
    size=st.sampled_from([1e-6, 1e-2, 1, 1e4]),
    group_size=st.sampled_from([None, 1, 16, 100]),
    symmetric=st.booleans(),
)
def test_affine_error_is_at_most_half_a_step(format, dtype, size, group_size, symmetric):
    x = ((random_floats((3, 70, 2)) + 0.5) * size).astype(by_name(dtype))
    q = nm.quantize(x, format, axis=1, group_size=group_size, symmetric=symmetric)
    steps = np.repeat(q.scales.astype(np.float64), group_size or 70, axis=1)[:, :70]
    x = x.astype(np.float64)
    assert np.all(np.abs(q.dequantize(np.float64) - x) <= steps * 0.5001)
    assert np.all((steps == 1) | (steps <= np.abs(x).max() / (6 if format == "int4" else 120)))
    assert (q.zero_points is None) == symmetric


def test_given_scales_saturate_and_round_to_even():
    q = nm.quantize([200, -200, 0.5, 1.5, 2.5, -0.5], "int4", axis=None, scale=1)
    assert q.codes.tolist() == [7, -8, 0, 2, 2, 0]
    q = nm.quantize([[1, 3e38], [1, -2]], "int8", axis=1, scale=[0.5, 2], zero_point=[10, -128])
    assert q.codes.tolist() == [[12, 127], [-128, -128]]


@pytest.mark.parametrize("format", BASIC_FORMATS)
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_zeros_stay_zeros_and_a_broken_group_spoils_no_other(format, bad):
    x = np.zeros((3, 32), np.float32)
    x[1:], x[1, 5] = 1, bad
    for symmetric in (True, format.startswith("mx")):
        values = nm.quantize(x, format, axis=1, symmetric=symmetric).dequantize()
        assert np.all(values[0] == 0)
        assert np.isnan(values[1]).all()
        np.testing.assert_allclose(values[2], 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "peak", "scale_type"),
    [
        ("float16", 1, "float16"),
        ("bfloat16", 1e30, "bfloat16"),
        ("float16", 1e-4, "float32"),
        ("float16", 65504, "float32"),
        ("float64", 1, "float32"),
        ("int64", 100, "float32"),
        ("float32", 3.4028234e38, "float32"),
        ("float32", 1e-44, "float32"),
    ],
)
def test_scales_keep_a_short_type_only_where_it_holds_them(dtype, peak, scale_type):
    x = np.array([peak, -peak], by_name(dtype))
    q = nm.quantize(x, "int8", axis=0)
    assert q.scales.dtype.name == scale_type
    np.testing.assert_allclose(q.dequantize(), x.astype(np.float32), rtol=0.01)


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize(
    ("dtype", "most"), [("float16", 65504), ("bfloat16", 3.38e38), ("float32", 3.4028234e38)]
)
def test_the_largest_values_stay_finite_under_a_zero_point(format, axis, dtype, most):
    x = np.array([[-most, most * share] for share in np.linspace(0, 1, 50)], by_name(dtype))
    for values in (x, -x):
        q = nm.quantize(values, format, axis=axis, symmetric=False)
        error = q.dequantize(dtype).astype(np.float64) - values.astype(np.float64)
        assert np.all(np.abs(error) <= 1.6 * q.scales.astype(np.float64))


@pytest.mark.parametrize(("mode", "byte", "value"), [("floor", 127, 448), ("rceil", 128, 512)])
def test_an_e4m3_block_with_maximum_500(mode, byte, value):
    q = nm.quantize([500.0], "mxfp8_e4m3", axis=0, scale_mode=mode)
    assert (q.scales[0], q.dequantize()[0]) == (byte, value)


def reference_exponent(peak, element, mode):
    half, exponent = math.frexp(peak)
    up = {
        "floor": False,
        "ceil": half > 0.5,
        "even": 2 * half >= 2 - 2.0 ** -(element.mantissa_bits + 1),
        "rceil": 2 * half * 2**element.emax > element.largest,
    }[mode]
    return min(max(exponent - 1 + up - element.emax, -127), 127) if peak else -127


@pytest.mark.parametrize("mode", SCALE_MODES)
@pytest.mark.parametrize("format", MX_FORMATS)
def test_mx_scales_at_every_edge(format, mode):
    fields = np.array([0, 1, 2, 9, 16, 127, 136, 254])[:, None] << 23
    edges = (fields + (np.arange(256) << 15)).ravel()
    peaks = np.add.outer(edges, [-1, 0, 1]).clip(0).astype(np.int32).view(np.float32)
    q = nm.quantize(peaks.reshape(-1, 1), format, axis=1, scale_mode=mode)
    expected = [reference_exponent(p, MX_FORMATS[format], mode) for p in peaks.ravel().tolist()]
    assert (q.scales[:, 0].astype(int) - 127).tolist() == expected


@pytest.mark.parametrize("format", FLOAT_ELEMENTS)
def test_mx_rounds_every_float16_as_ml_dtypes_does(format):
    element = MX_FORMATS[format]
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)].astype(np.float32)
    values = values[np.abs(values) < 2.0 ** (element.emax + 1)]
    x = np.stack([values, np.full_like(values, element.largest)], axis=1)
    expected = x.clip(-element.largest, element.largest).astype(by_name(element.dtype))
    assert_same(nm.quantize(x.astype(np.float16), format, axis=1).codes, expected.view(np.uint8))


def test_float64_is_rounded_once():
    q = nm.quantize([2.5 + 1e-12, 2.5, 3.5 - 1e-12, 8 - 1e-12], "mxfp4_e2m1", axis=0)
    assert q.dequantize().tolist() == [3, 2, 3, 6]


@pytest.mark.parametrize("format", ["int4", "mxfp4_e2m1", "mxfp8_e5m2"])
def test_strides_and_axes_do_not_matter(format):
    x = random_floats((3, 301, 1400))[::-1, :, ::2]
    rows = nm.quantize(np.ascontiguousarray(x.swapaxes(1, 2)), format, axis=2)
    assert_same_array(nm.quantize(x, format, axis=-2), rows.T)


@pytest.mark.parametrize("format", ["int4", "mxfp4_e2m1"])
def test_scratch_memory_is_bounded(format):
    x = np.broadcast_to(random_floats((4096, 1), dtype=np.float16), (4096, 2048))
    q = nm.quantize(x[:, :8], format, axis=0)[:, [0] * 2048]
    assert scratch_bytes(lambda: nm.quantize(x, format, axis=0)) < x.size // 2
    assert scratch_bytes(lambda: q.dequantize(np.float16)) < x.size * 3 // 4


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"format": "fp8"}, ValueError, "format must be one of int8, int4, mxfp8_e4m3"),
        ({"x": ["a"]}, TypeError, "x must be an array of numbers"),
        ({"x": [1j]}, TypeError, "x must be real"),
        ({"x": 1.0}, ValueError, "x must have at least one axis"),
        ({"x": [1e300]}, ValueError, "x has a finite value beyond"),
        ({"x": [1e300], "format": "mxint8"}, ValueError, "x has a finite value beyond"),
        ({"x": np.broadcast_to(0.0, (2**25, 2**25))}, ValueError, "too large"),
        ({"x": [np.nan], "scale": 1}, ValueError, "x holds NaN or inf"),
        ({"scale": 0}, ValueError, "scale must be positive"),
        ({"scale": [1, 2, 3]}, ValueError, "scale must have shape"),
        ({"zero_point": 1}, ValueError, "zero_point needs scale"),
        ({"scale": 1, "zero_point": 128}, ValueError, "zero_point must be in"),
        ({"scale": 1, "symmetric": False}, ValueError, "needs zero_point"),
        ({"symmetric": "no"}, TypeError, "symmetric must be True or False"),
        ({"scale_mode": "ceil"}, ValueError, "scale_mode is for the MX formats"),
        ({"format": "mxint8", "scale_mode": "up"}, ValueError, "scale_mode must be one of"),
        ({"format": "mxint8", "group_size": 16}, ValueError, "group_size is always 32"),
        ({"format": "mxint8", "scale": 1}, ValueError, "are for int8 and int4"),
        ({"format": "mxint8", "axis": None}, ValueError, "axis cannot be None"),
    ],
)
def test_errors_name_the_argument(changes, error, message):
    with pytest.raises(error, match=message):
        nm.quantize(**{"x": np.ones((2, 4)), "format": "int8", "axis": -1} | changes)
