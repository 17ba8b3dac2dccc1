"""Dense products in NumPy."""

from __future__ import annotations

import numpy as np

from npumat._dtypes import Array


def product(a: Array, b: Array) -> Array:
    """The sums of 2-D `a @ b`: exact int32 for 8-bit integers, else float32."""
    with np.errstate(all="ignore"):
        if a.dtype.kind in "iu" and b.dtype.kind in "iu":
            return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(np.int32)
        return a.astype(np.float32) @ b.astype(np.float32)
