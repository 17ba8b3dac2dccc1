import tracemalloc

import numpy as np
from hypothesis import strategies as st

import npumat as nm
from npumat._dtypes import by_name
from npumat._quant.formats import FORMATS
from tests.operands import CODED, coded

FORMAT_NAMES = st.sampled_from(["int4", "int8"]) | st.sampled_from(list(FORMATS))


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
    for name in ("codes", "scales", "zero_points", "offsets", "group_index"):
        if getattr(expected, name, None) is None:
            assert getattr(found, name, None) is None, name
        else:
            assert_same(getattr(found, name), getattr(expected, name))
    assert_same(found.dequantize(), expected.dequantize())


def random_floats(shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def scratch_bytes(work):
    """The most memory that `work` held beyond what it returned."""
    tracemalloc.start()
    try:
        result = work()  # noqa: F841
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak - kept


def to_words(codes, bits=4):
    """Unsigned codes [..., n] in int32 words, the first in the lowest bits."""
    per_word = 32 // bits
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % per_word)])
    runs = padded.astype(np.uint32).reshape(*codes.shape[:-1], -1, per_word)
    return (
        (runs << np.arange(0, 32, bits, dtype=np.uint32))
        .sum(axis=-1, dtype=np.uint32)
        .view(np.int32)
    )


@st.composite
def quantized_arrays(draw, least=0):
    """Every format, rank, axis and grouping, from every type of float."""
    shape = draw(st.lists(st.integers(least, 5), max_size=3))
    position = draw(st.integers(0, len(shape)))
    shape.insert(position, draw(st.sampled_from([least, 1, 7, 32, 33, 70])))
    dtype = by_name(draw(st.sampled_from(["float32", "float16", "bfloat16"])))
    x, format = random_floats(shape, draw(st.integers(0, 9)), dtype), draw(FORMAT_NAMES)
    if format in CODED:
        shape.append(shape.pop(position))
        q = coded(format, shape, draw(st.sampled_from([None, 5, 32])), dtype.name)
        return q.T if draw(st.booleans()) else q
    if format.startswith("mx"):
        return nm.quantize(x, format, axis=position)
    grouping = draw(st.sampled_from(["layer", None, 1, 5, 32, 128]))
    axis, size = (None, None) if grouping == "layer" else (position, grouping)
    q = nm.quantize(x, format, axis=axis, group_size=size, symmetric=draw(st.booleans()))
    return q.T if draw(st.booleans()) else q
