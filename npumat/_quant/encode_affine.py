"""Floats to int8 or int4 codes: one pass finds the scales, and a second rounds.

Fitting the scales takes about 50 bytes of scratch memory a group.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat._dtypes import Array, DType, name_of
from npumat._kernels.loader import native
from npumat._quant.base import make_rows
from npumat._quant.checks import as_integers, as_scales, narrowed, owned, per_group
from npumat._quant.formats import AFFINE_FORMATS, group_count
from npumat._quant.kernel_inputs import affine_arguments, as_matrix, flattened, float_matrices
from npumat._quant.packing import each_group, empty_data, pack_into, per_element
from npumat.backend import QuantizedRows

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
) -> QuantizedRows:
    """`x` with `axis` moved last. If that is None, the scale and zero point are 0-d."""
    grouping = x.shape, axis, group_size
    x = np.moveaxis(x, -1 if axis is None else axis, -1)
    limits = AFFINE_FORMATS[format]
    below, above = _extremes(x, group_size)
    zero_points = None
    if scale is None:
        if zero_point is not None:
            raise ValueError("zero_point needs scale; symmetric=False finds both from the data")
        if axis is None:
            with np.errstate(invalid="ignore"):
                below, above = np.array(below.max(initial=0)), np.array(above.max(initial=0))
        scales, zero_points = _fit_scales(below, above, limits, symmetric, x.dtype)
    else:
        scales = owned(per_group(as_scales(scale, "scale"), "scale", *grouping))
        wide = scales.astype(np.float32)
        if not np.all(np.isfinite(wide) & (wide > 0)):
            raise ValueError("scale must be positive and finite")
        if not (np.isfinite(below).all() and np.isfinite(above).all()):
            raise ValueError("x holds NaN or inf, which no code stands for under a given scale")
        if zero_point is not None:
            zero_points = as_integers(zero_point, "zero_point", limits, format)
            zero_points = per_group(zero_points, "zero_point", *grouping).astype(np.int8, "C")
        elif not symmetric:
            raise ValueError("with scale given, symmetric=False needs zero_point too")
    data = empty_data(format, x.shape)
    rows = make_rows(format, data, scales, zero_points, x.shape[-1], group_size)
    _fill(rows, x)
    return rows


def _extremes(x: Array, group_size: int | None) -> tuple[Array, Array]:
    """For each group, [..., groups]: how far it reaches below zero, and how far above."""
    length, kernels = x.shape[-1], native("quant")
    below, above = np.zeros((2, *x.shape[:-1], group_count(length, group_size)), np.float32)
    size = min(group_size or length, length)
    for block, values in float_matrices(x, narrowed, for_c=kernels is not None):
        lows, highs = as_matrix(below[block]), as_matrix(above[block])
        if kernels is not None:
            kernels.extremes(name_of(values.dtype), values, size, highs, lows)
            continue
        starts = np.arange(0, length, size)
        with np.errstate(all="ignore"):
            np.maximum(-np.minimum.reduceat(values, starts, axis=1), 0, out=lows)
            np.maximum(np.maximum.reduceat(values, starts, axis=1), 0, out=highs)
    return below, above


def _fit_scales(
    below: Array, above: Array, limits: tuple[int, int], symmetric: bool, dtype: DType
) -> tuple[Array, Array | None]:
    """Scales and zero points that cover each range. An empty range gets scale 1."""
    steps = limits[1] if symmetric else limits[1] - limits[0]
    with np.errstate(all="ignore"):
        below, above = below.astype(np.float64), above.astype(np.float64)
        exact = (np.maximum(below, above) if symmetric else below + above) / steps
        exact = np.where(exact == 0, 1.0, np.where(np.isfinite(exact), exact, np.nan))
        scales = _round_scales(exact, steps, dtype)
        if symmetric:
            return scales, None
        lower = np.rint(limits[0] + below / scales.astype(np.float64)) - limits[0]
        lower = np.nan_to_num(lower, nan=-limits[0]).clip(0, steps)
        if scales.dtype == np.float32:  # a rounded zero point must not push an end out to inf
            most = _RANGES.get(name_of(dtype), (0, np.finfo(np.float32).max))[1]
            cap = most / np.maximum(lower, steps - lower)
            np.copyto(scales, cap * (1 - 2.0**-23), where=scales > cap)
    return scales, np.asarray(limits[0] + lower, np.int8)


def _round_scales(exact: Array, steps: int, dtype: DType) -> Array:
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


def _fill(rows: QuantizedRows, x: Array) -> None:
    """Round `x` into `rows.data`."""
    kernels = native("quant")
    if not rows.scales.ndim:
        rows = each_group(rows, lambda value: np.broadcast_to(value, (*x.shape[:-1], 1)))
    for block, values in float_matrices(x, narrowed, for_c=kernels is not None):
        part = flattened(rows.select(block))
        if kernels is None:
            pack_into(part.data, _codes(values, part), rows.format)
        else:
            kernels.encode_affine(*affine_arguments(part), name_of(values.dtype), values)


def _codes(values: Array, rows: QuantizedRows) -> Array:
    with np.errstate(all="ignore"):
        codes: Array = np.rint(values / per_element(rows.scales.astype(np.float32), rows))
        codes[np.isnan(codes)] = 0
        if rows.zero_points is not None:
            codes += per_element(rows.zero_points, rows)
    return codes.clip(*AFFINE_FORMATS[rows.format], out=codes).astype(np.int8)
