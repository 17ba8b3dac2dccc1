"""Floats to int8 or int4 codes: one pass finds the scales, and a second rounds."""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat._dtypes import Array, DType, name_of
from npumat._kernels.elementwise import convert
from npumat._quant.base import make_rows
from npumat._quant.checks import as_integers, as_scales, narrowed, owned, per_group
from npumat._quant.formats import AFFINE_FORMATS, group_count
from npumat._quant.packing import empty_data, pack_into, per_element, row_blocks
from npumat._quant.rows import Rows

_FLOAT32 = np.dtype(np.float32)
#: The smallest normal number and the largest.
_RANGES = {"float16": (2.0**-14, 65504.0), "bfloat16": (2.0**-126, 2.0**128 - 2.0**120)}


def encode_affine(
    x: Array,
    format: str,
    axis: int | None,
    group_size: int | None,
    symmetric: bool,
    scale: Any,
    zero_point: Any,
) -> Rows:
    """`x` with `axis` moved last. If that is None, the scale and zero point are 0-d."""
    grouping = x.shape, axis, group_size
    x = np.moveaxis(x, -1 if axis is None else axis, -1)
    limits = AFFINE_FORMATS[format]
    zero_points = None
    if scale is None:
        if zero_point is not None:
            raise ValueError("zero_point needs scale; symmetric=False finds both from the data")
        low, high = _extremes(x, group_size)
        if axis is None:
            low, high = np.array(low.min(initial=0)), np.array(high.max(initial=0))
        scales, zero_points = _fit(low, high, limits, symmetric, x.dtype)
    else:
        scales = owned(per_group(as_scales(scale, "scale"), "scale", *grouping))
        wide = scales.astype(np.float32)
        if not np.all(np.isfinite(wide) & (wide > 0)):
            raise ValueError("scale must be positive and finite")
        if zero_point is not None:
            zero_points = as_integers(zero_point, "zero_point", limits, format)
            zero_points = per_group(zero_points, "zero_point", *grouping).astype(np.int8, "C")
        elif not symmetric:
            raise ValueError("with scale given, symmetric=False needs zero_point too")
    data = empty_data(format, x.shape)
    rows = make_rows(format, data, scales, zero_points, x.shape[-1], group_size)
    for block in row_blocks(x.shape):
        values = _as_float32(x[block])
        if scale is not None and not np.isfinite(values).all():
            raise ValueError("x holds NaN or inf, which no code stands for under a given scale")
        part = rows if axis is None else rows.select(block)
        pack_into(data[block], _codes(values, part, limits), format)
    return rows


def _as_float32(x: Array) -> Array:
    return narrowed(x, "x") if x.itemsize > 4 else convert(x, _FLOAT32)


def _extremes(x: Array, group_size: int | None) -> tuple[Array, Array]:
    """The least and greatest of each group and zero, [..., groups]."""
    length = x.shape[-1]
    low, high = np.zeros((2, *x.shape[:-1], group_count(length, group_size)), np.float32)
    starts = np.arange(0, length, max(1, min(group_size or length, length)))
    with np.errstate(all="ignore"):
        for block in row_blocks(x.shape):
            values = np.ascontiguousarray(_as_float32(x[block]))
            low[block] = np.minimum(np.minimum.reduceat(values, starts, axis=-1), 0)
            high[block] = np.maximum(np.maximum.reduceat(values, starts, axis=-1), 0)
    return low, high


def _fit(
    low: Array, high: Array, limits: tuple[int, int], symmetric: bool, dtype: DType
) -> tuple[Array, Array | None]:
    """Scales and zero points that cover each range. An empty range gets scale 1."""
    steps = limits[1] if symmetric else limits[1] - limits[0]
    with np.errstate(all="ignore"):
        low, high = low.astype(np.float64), high.astype(np.float64)
        exact = (np.maximum(-low, high) if symmetric else high - low) / steps
        exact = np.where(exact == 0, 1.0, np.where(np.isfinite(exact), exact, np.nan))
        scales = _stored(exact, steps, dtype)
        if symmetric:
            return scales, None
        zero_points = np.nan_to_num(np.rint(limits[0] - low / scales.astype(np.float64)))
    return scales, np.asarray(zero_points.clip(*limits), np.int8)


def _stored(exact: Array, steps: int, dtype: DType) -> Array:
    """Scales in `dtype` if it holds them all well, else in float32.

    A scale of few bits is rounded up, or the largest value of its group would saturate.
    """
    least, most = _RANGES.get(name_of(dtype), (np.inf, 0.0))
    narrow = name_of(dtype) in _RANGES and not np.any(
        (exact < least) | (exact * steps * 1.01 > most)
    )
    scales = exact.astype(dtype if narrow else np.float32)
    bits: Array = scales.view(np.int16 if narrow else np.int32)
    bits += (scales.astype(np.float64) < exact) & (narrow | (exact < 2.0**-126))
    if not narrow:  # the largest float32 must not decode to inf
        bits -= np.isinf(scales * np.float32(steps)) & (scales > exact)
    return scales


def _codes(values: Array, rows: Rows, limits: tuple[int, int]) -> Array:
    def spread(x: Array) -> Array:
        return per_element(np.atleast_1d(x).astype(np.float32), rows)

    with np.errstate(all="ignore"):
        codes: Array = np.rint(values / spread(rows.scales))
        if rows.zero_points is not None:
            codes += spread(rows.zero_points)
        codes[np.isnan(codes)] = 0
    return codes.clip(*limits, out=codes).astype(np.int8)
