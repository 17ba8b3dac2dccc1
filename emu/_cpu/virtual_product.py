"""The dense product that the virtual runtimes compute with."""

from __future__ import annotations

import numpy as np

from emu._cpu.blas import integer_product
from emu._cpu.products import dense_product
from npumat._dtypes import Array, name_of
from npumat._kernels.elementwise import convert

_FLOAT32 = np.dtype(np.float32)


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """The sums of 2-D `a @ b`: exact int32 for 8-bit integers, else float32. Any strides will do.

    `out`, if given, has that type and contiguous rows, and is apart from both. It is quickest
    when `b` is the transposed view of an [N,K] array.
    """
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"a of shape {a.shape} and b of shape {b.shape} do not multiply")
    integers = a.dtype.kind in "iu" and b.dtype.kind in "iu"
    if integers and max(a.itemsize, b.itemsize) > 1:
        raise TypeError(f"integers must have 8 bits, not {a.dtype} and {b.dtype}")
    if out is None:
        out = np.empty((a.shape[0], b.shape[1]), np.int32 if integers else np.float32)
    if not (a.size and b.size):
        out[...] = 0
    elif not integers:
        stored = name_of(b.dtype) in ("float16", "bfloat16") and b.dtype.isnative
        b = b if stored else convert(b, _FLOAT32)
        dense_product(_aligned(convert(a, _FLOAT32)), _aligned(b).T, out)
    elif a.dtype == b.dtype == np.int8:
        dense_product(a, b.T, out)
    else:
        integer_product(a, lambda rows, panel: np.copyto(panel, b.T[rows]), out, peak=255)
    return out


def _aligned(x: Array) -> Array:
    return x if x.flags.aligned else x.copy(order="K")
