"""Conversions on either side of a product. None of them warns about inf or NaN."""

from __future__ import annotations

import numpy as np

from npumat._dtypes import Array, DType


def convert(x: Array, dtype: DType, out: Array | None = None) -> Array:
    """`x.astype(dtype)`, in `out` (any strides) if given; `x` itself if there is nothing to do."""
    with np.errstate(all="ignore"):
        if out is None:
            return x.astype(dtype, copy=False)
        np.copyto(out, x, casting="unsafe")
    return out


def round_to_half(x: Array) -> tuple[Array, bool]:
    """Floats as float16, and whether a finite value became infinite."""
    half = convert(x, np.dtype(np.float16))
    return half, bool(np.any(np.isinf(half) & np.isfinite(x)))


def quantize_rows(x: Array) -> tuple[Array, Array]:
    """Floats [M,K] as int8 codes in -127..127 and float32 scales [M].

    A row of zeros gets scale 1. A row with NaN or inf gets scale NaN and codes 0.
    """
    with np.errstate(all="ignore"):
        x = x.astype(np.float32, copy=False)
        scales = np.abs(x).max(axis=1) / np.float32(127)
        scales[scales == 0] = 1
        scales[~np.isfinite(scales)] = np.nan
        codes = np.nan_to_num(np.rint(x / scales[:, None])).clip(-127, 127)
    return codes.astype(np.int8), scales


def scale_sums(
    c: Array, rows: Array | None, columns: Array | None, bias: Array | None, out: Array
) -> None:
    """out = c * rows[:, None] * columns + bias, in float32; a factor or the bias may be None.

    `c` [M,N] is int32 or float32; `out` is float32. Both are C-contiguous, and may be one array.
    """
    with np.errstate(all="ignore"):
        np.copyto(out, c, casting="unsafe")
        if rows is not None:
            out *= rows[:, None]
        if columns is not None:
            out *= columns
        if bias is not None:
            out += bias
