"""Quantised rows to floats."""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat._arrays import check_size
from npumat._dtypes import Array
from npumat._kernels.elementwise import convert
from npumat._kernels.loader import native
from npumat._quant.formats import ELEMENTS, MX_FORMATS, OFFSET_FORMATS, element_values, scale_values
from npumat._quant.kernel_inputs import KERNEL_ELEMENTS, affine_arguments, as_matrix, flattened
from npumat._quant.packing import per_element, row_blocks, unpack_codes
from npumat.backend import QuantizedRows


def decode_rows(rows: QuantizedRows, dtype: Any = np.float32, out: Array | None = None) -> Array:
    """The values [..., R, K], in `out` (any strides; its type wins) if given.

    They are computed in float32 and then rounded, except for float64, which is exact.
    """
    shape = rows.shape
    if out is None:
        check_size(shape, np.dtype(dtype).itemsize, "the dequantised array")
        out = np.empty(shape, dtype)
    elif out.shape != shape:
        raise ValueError(f"out must have shape {shape}, not {out.shape}")
    kernels = native("quant")
    if kernels is None or out.dtype == np.float64:
        working = np.float64 if out.dtype == np.float64 else np.float32
        for block in row_blocks(shape):
            convert(decode_in_numpy(rows.select(block), working), out.dtype, out[block])
    elif out.size and _takes_rows(out) and (out.ndim == 2 or rows.data.flags.c_contiguous):
        _decode_in_c(kernels, rows, out)
    else:
        for block in row_blocks(shape, KERNEL_ELEMENTS):
            target = out[block]
            values = target if _takes_rows(target) else np.empty(target.shape, np.float32)
            _decode_in_c(kernels, rows.select(block), values)
            if values is not target:
                convert(values, out.dtype, target)
    return out


def _takes_rows(out: Array) -> bool:
    """Whether C can write straight into `out`."""
    rows = out.strides[1] == 4 if out.ndim == 2 else out.flags.c_contiguous
    return rows and out.dtype == np.float32 and out.flags.aligned


def _decode_in_c(kernels: Any, rows: QuantizedRows, out: Array) -> None:
    rows, out = flattened(rows), as_matrix(out)
    if rows.data.strides[1] != 1:  # an array index lays out its result as it likes
        rows = rows._replace(data=np.ascontiguousarray(rows.data))
    if rows.format in MX_FORMATS:
        kernels.decode_mx(MX_FORMATS[rows.format], rows.data, rows.scales, out)
    elif rows.format in ELEMENTS:
        kernels.decode_nvfp4(ELEMENTS[rows.format], rows.data, rows.scales, out)
    elif rows.format in OFFSET_FORMATS:
        kernels.decode_offset(*affine_arguments(rows), out)
    else:
        kernels.decode_affine(*affine_arguments(rows), rows.group_index, out)


def decode_in_numpy(rows: QuantizedRows, dtype: Any) -> Array:
    """The values as a new array, computed in `dtype`: the twin of the kernels."""
    format, codes = rows.format, unpack_codes(rows)
    values: Array
    values = (
        element_values(format).astype(dtype).take(codes)
        if format in ELEMENTS
        else codes.astype(dtype)
    )
    scales = scale_values().take(rows.scales) if format in MX_FORMATS else rows.scales
    zeros = None if rows.zero_points is None else per_element(rows.zero_points.astype(dtype), rows)
    with np.errstate(all="ignore"):
        if zeros is not None and format not in OFFSET_FORMATS:
            values -= zeros
        values *= per_element(scales.astype(dtype), rows)
        if zeros is not None and format in OFFSET_FORMATS:
            values += zeros
    return values
