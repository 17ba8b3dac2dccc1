"""Quantised rows to floats."""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat._arrays import check_size
from npumat._dtypes import Array
from npumat._kernels.elementwise import convert
from npumat._quant.formats import element_values, scale_values
from npumat._quant.packing import logical_shape, per_element, row_blocks, unpack_codes
from npumat._quant.rows import Rows


def decode_rows(rows: Rows, dtype: Any = np.float32, out: Array | None = None) -> Array:
    """The values [..., R, K], in `out` (any strides; its type wins) if given.

    They are computed in float32 and then rounded, except for float64, which is exact.
    """
    shape = logical_shape(rows)
    if out is None:
        check_size(shape, np.dtype(dtype).itemsize, "the dequantised array")
        out = np.empty(shape, dtype)
    elif out.shape != shape:
        raise ValueError(f"out must have shape {shape}, not {out.shape}")
    working = np.float64 if out.dtype == np.float64 else np.float32
    for block in row_blocks(shape):
        convert(_values(rows.select(block), working), out.dtype, out[block])
    return out


def _values(rows: Rows, dtype: Any) -> Array:
    codes = unpack_codes(rows)
    values: Array
    if rows.format.startswith("mx"):
        values = element_values(rows.format).astype(dtype).take(codes)
        scales = scale_values().take(rows.scales)
    else:
        values, scales = codes.astype(dtype), rows.scales
        if rows.zero_points is not None:
            values -= per_element(rows.zero_points.astype(dtype), rows)
    with np.errstate(all="ignore"):
        values *= per_element(scales.astype(dtype), rows)
    return values
