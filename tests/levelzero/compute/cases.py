"""Operands for one kernel, and its product with nothing but the backend in between."""

import numpy as np

import npumat as nm
from npumat._devices.guard import load
from npumat._dtypes import by_name
from tests.operands import random


def weight(mode, k, n, group_size=32, symmetric=False, batch=()):
    if mode.b != "affine_int4":
        return random((*batch, k, n), mode.b, 1)
    values = random((*batch, k, n), "float32", 1)
    return nm.quantize(values, "int4", axis=-2, group_size=group_size, symmetric=symmetric)


def values(x):
    return x.dequantize(np.float64) if isinstance(x, nm.AffineArray) else x.astype(np.float64)


def multiply(backend, mode, a, b):
    out = np.full((*a.shape[:-1], b.shape[-1]), 77, by_name(mode.c))
    loaded = load(backend, mode, b, True)
    try:
        loaded.multiply(a, out)
    finally:
        loaded.close()
    return out


def assert_right(out, a, b):
    """Integers exactly; floats within the bound of float32 sums in any order."""
    a, b = values(a), values(b)
    room = 0 if out.dtype.kind == "i" else (b.shape[-2] + 2) * 2.0**-24 * (np.abs(a) @ np.abs(b))
    wrong = ~(np.abs(out - a @ b) <= room)
    assert not wrong.any(), f"{a.shape} x {b.shape} is wrong at {np.argwhere(wrong)[:4].tolist()}"
