"""Seeded operands for tests."""

import math

import numpy as np
from hypothesis import strategies as st

import npumat as nm
from npumat._dtypes import by_name

CODED = ("uint4", "uint8", "nvfp4")
LAYOUTS = ("c", "fortran", "stepped", "reversed", "read-only", "swapped", "unaligned")


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


#: In float64. (1 + tanh(y)) / 2 is the sigmoid of 2y, which keeps its digits in the left tail.
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
    "silu": lambda x: x * _sigmoid(x),
}


def random(shape, dtype, seed=0):
    rng, dtype = np.random.default_rng(seed), by_name(dtype)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        low, high = max(info.min, -1000), min(info.max, 1000)
        return rng.integers(low, high, shape, endpoint=True).astype(dtype)
    values = rng.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values > 0 if dtype.kind == "b" else values).astype(dtype)


def with_outliers(shape, seed=0):
    """Activations of which one channel in 500, and at least one, is 50 times the rest."""
    x, k = random(shape, "float32", seed), shape[-1]
    x[..., np.random.default_rng(seed).choice(k, -(-k // 500), replace=False)] *= 50
    return x


def coded(format, shape, group_size=32, scale_type="float16", seed=0):
    """Random codes along the last axis, in a format that `quantize` does not make."""
    rng = np.random.default_rng(seed)
    size = 16 if format == "nvfp4" else group_size
    groups = (*shape[:-1], -(-shape[-1] // size) if size else 1)
    count = 256 if format == "uint8" else 16
    codes, scales = rng.integers(0, count, shape), rng.uniform(1, 4, groups) / count
    if format == "nvfp4":
        return nm.MXArray(codes, scales, format=format, axis=-1)
    offsets = -scales * count * rng.uniform(0.3, 0.7, groups)
    scales, offsets = (x.astype(by_name(scale_type)) for x in (scales, offsets))
    return nm.AffineArray(codes, scales, offsets=offsets, format=format, axis=-1, group_size=size)


def laid_out(x, layout):
    """The same values, arranged another way in memory."""
    if layout == "fortran":
        return np.array(x, order="F")
    if layout == "stepped":
        return np.repeat(x, 2, axis=-1)[..., ::2]
    if layout == "reversed":
        return np.flip(np.flip(x).copy())
    if layout == "swapped" and x.dtype.kind in "iuf":
        return x.astype(x.dtype.newbyteorder())
    if layout == "unaligned":
        return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    x = x.copy()
    x.flags.writeable = layout != "read-only"
    return x


sizes = st.integers(1, 70) | st.sampled_from([1, 16, 32, 33, 64, 96, 97, 130])
seeds = st.integers(0, 2**16)
layouts = st.sampled_from(LAYOUTS)


@st.composite
def batched_shapes(draw):
    """Shapes that np.matmul accepts: vectors, broadcast batches and empty axes."""
    small = st.integers(0, 5) | st.integers(1, 3)
    m, k, n = draw(small), draw(small), draw(small)
    batch = draw(st.lists(st.integers(1, 3) | st.integers(0, 2), max_size=3))

    def side(matrix):
        if draw(st.integers(0, 4)) == 0:
            return (k,)
        own = batch[draw(st.integers(0, len(batch))) :]
        return (*(draw(st.sampled_from([size, size, 1])) for size in own), *matrix)

    return side((m, k)), side((k, n))
