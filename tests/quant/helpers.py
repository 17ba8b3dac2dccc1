import numpy as np


def assert_same(found, expected):
    """The same type, shape and bits, but for which NaN it is."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if found.dtype.kind in "iub":
        np.testing.assert_array_equal(found, expected)
        return
    with np.errstate(invalid="ignore"):
        found, expected = found.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(found, expected)
    assert np.all((np.signbit(found) == np.signbit(expected)) | np.isnan(expected))


def assert_same_array(found, expected):
    """Two quantised arrays that no caller could tell apart."""
    assert type(found) is type(expected)
    for name in ("format", "shape", "axis", "group_size", "nbytes"):
        assert getattr(found, name, None) == getattr(expected, name, None), name
    for name in ("codes", "scales", "zero_points", "group_index"):
        if getattr(expected, name, None) is None:
            assert getattr(found, name, None) is None, name
        else:
            assert_same(getattr(found, name), getattr(expected, name))
    assert_same(found.dequantize(), expected.dequantize())
