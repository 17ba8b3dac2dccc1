"""Cross products in NumPy."""

from __future__ import annotations

import numpy as np

from npumat._arrays import slices
from npumat._dtypes import Array
from npumat._kernels.elementwise import convert

_BLOCK_ROWS = 2**14


def cross(a: Array, b: Array) -> Array:
    """Of the rows of two [M,3] arrays. Narrow floats multiply exactly, and round at the end."""
    wide = a.dtype
    if wide.kind not in "iuc":
        wide = np.dtype(np.float64)
    out = np.empty(a.shape, a.dtype)
    with np.errstate(all="ignore"):
        for block in slices(0, len(a), _BLOCK_ROWS):
            x, y = convert(a[block], wide), convert(b[block], wide)
            for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
                out[block, i] = x[:, j] * y[:, k] - x[:, k] * y[:, j]
    return out
