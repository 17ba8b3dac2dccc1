"""Conversions on either side of a product. None of them warns about inf or NaN."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
from numpy import empty  # np.empty is slow to look up

from npumat._arrays import slices
from npumat._dtypes import Array, DType, name_of
from npumat._kernels.activation import activate
from npumat._kernels.loader import native
from npumat._kernels.rotation import rotate

_FLOATS = ("float32", "float16", "bfloat16")
_FLOAT32, _INT8 = np.dtype(np.float32), np.dtype(np.int8)
_SMALLEST = 512  # elements: NumPy converts fewer sooner than we can choose a kernel
_SMALLEST_SLICE = 4096
_SMALL_COPY = 2**14
_BLOCK_ELEMENTS = 2**19
_CACHE_LINE = 64


def convert(x: Array, dtype: DType, out: Array | None = None) -> Array:
    """`x.astype(dtype)`, in `out` (any strides) if given; `x` itself if there is nothing to do."""
    if out is None:
        if x.dtype == dtype:
            return x
        out = np.empty_like(x, dtype, subok=False)
        if _convert_new(x, out) is not None:
            return out
    elif x.dtype is out.dtype and x.size <= _SMALL_COPY and x.flags.c_contiguous:
        out[...] = x
        return out
    if _convert_in_c(x, out) is None:
        with np.errstate(all="ignore"):
            twice = name_of(out.dtype) == "bfloat16" and x.dtype.kind in "fiu" and x.itemsize > 2
            try:
                np.copyto(out, rounded_to_odd(x) if twice else x, casting="unsafe")
            except TypeError:  # older ml_dtypes lacks some casts between its own types
                np.copyto(out, x.astype(_FLOAT32), casting="unsafe")
    return out


def contiguous_rows(x: Array) -> Array:
    """Matrices, or a copy of them, whose rows are each contiguous."""
    if x.strides[-1] == x.itemsize or x.shape[-1] == 1:
        return x
    return convert(x, x.dtype, empty(x.shape, x.dtype))


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """A new array on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * dtype.itemsize
    memory = empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def padded(x: Array, rows: int, columns: int) -> Array:
    """Matrices with zeros below and to the right, and contiguous rows. Copied only if need be."""
    if x.shape[-2:] == (rows, columns):
        return contiguous_rows(x)
    out = np.zeros((*x.shape[:-2], rows, columns), x.dtype)
    convert(x, x.dtype, out[..., : x.shape[-2], : x.shape[-1]])
    return out


def rounded_to_odd(x: Array) -> Array:
    """float32 that rounds to bfloat16 as `x` should. ml_dtypes would round twice."""
    if x.dtype == _FLOAT32:
        return x
    near = np.array(x, np.float32)
    bits = near.view(np.uint32)
    inexact = (near != x) & ~np.isnan(near)
    bits -= inexact & (np.abs(near) > np.abs(x.astype(np.float64)))
    bits |= inexact
    return near


def _convert_new(x: Array, out: Array) -> bool | None:
    """As `_convert_in_c`, for an `out` from `empty_like`: the usual case needs few checks."""
    source, target, kernels = _kernel_name(x.dtype), _kernel_name(out.dtype), native("linear")
    matrix = x.ndim == 2 and x.size and x.flags.c_contiguous and x.flags.aligned
    if source and target and kernels and matrix:
        overflowed: bool = kernels.convert(source, x, target, out)
        return overflowed
    return None


@cache
def _kernel_name(dtype: DType) -> str:
    """What the kernels call a type of floats that they read, or ""."""
    return dtype.name if dtype.isnative and dtype.name in _FLOATS else ""


def _convert_in_c(x: Array, out: Array) -> bool | None:
    """Whether float16 overflowed, or None if no kernel suits these arrays."""
    if x.size < _SMALLEST or native("linear") is None or x.shape != out.shape:
        return None
    source, target = name_of(x.dtype), name_of(out.dtype)
    copy = x.dtype == out.dtype and x.itemsize in (1, 2, 4, 8) and not x.dtype.hasobject
    if not (copy or (source in _FLOATS and target in _FLOATS)):
        return None
    if not (_plain(x) and _plain(out)) or np.may_share_memory(x, out):
        return None
    return _convert_matrices(source, x, target, out)


def _plain(x: Array) -> bool:
    return x.dtype.isnative and x.dtype.alignment == x.itemsize and x.flags.aligned


def _convert_matrices(source: str, x: Array, target: str, out: Array) -> bool | None:
    if x.ndim != 2:
        if x.ndim == 1 or (x.flags.c_contiguous and out.flags.c_contiguous):
            x, out = x.reshape(1, -1), out.reshape(1, -1)
        elif x[0].size < _SMALLEST_SLICE:
            return None
        else:
            found = [_convert_matrices(source, y, target, z) for y, z in zip(x, out, strict=True)]
            return None if None in found else any(found)
    if out.strides[1] != out.itemsize or out.shape[1] == 1:
        x, out = x.T, out.T
    if out.strides[1] != out.itemsize or x.itemsize not in x.strides:
        return None
    if x.strides[1] != x.itemsize and len(x) == 1:
        return None
    return bool(native("linear").convert(source, x, target, out))


def round_to_half(x: Array) -> tuple[Array, bool]:
    """Floats as float16, and whether a finite value became infinite."""
    if x.dtype == np.float16:
        return x, False
    half = np.empty_like(x, np.float16, subok=False)
    overflowed = _convert_new(x, half)
    if overflowed is None:
        overflowed = _convert_in_c(x, half)
    if overflowed is None:
        with np.errstate(all="ignore"):
            infinite = np.isinf(convert(x, half.dtype, half))
            overflowed = bool(infinite.any() and np.isfinite(x[infinite]).any())
    return half, overflowed


def quantize_rows(x: Array, signs: Array | None = None) -> tuple[Array, Array]:
    """Floats [M,K] as C-contiguous int8 codes in -127..127 and float32 scales [M].

    A row of zeros gets scale 1. A row with NaN or inf gets scale NaN and codes 0. A float64 row
    whose scale is beyond float32 raises ValueError.

    With `signs_for(K)`, the rows are rotated first. Their scales are then rounded to eight bits, so
    that rows which are rotated back and stored as 16-bit floats get the same scales again.
    """
    shape, flags, name = x.shape, x.flags, _kernel_name(x.dtype)
    codes, scales = empty(shape, _INT8), empty(shape[0], _FLOAT32)
    kernels = native("linear") if name and flags.aligned else None
    if kernels is not None and flags.c_contiguous:
        kernels.quantize_rows(name, x, codes, scales, signs)
        return codes, scales
    height = max(64, _BLOCK_ELEMENTS // max(shape[1], 1))
    for rows in slices(0, shape[0], height):
        if kernels is None:
            part = x[rows] if signs is None else rotate(x[rows])
            codes[rows], scales[rows] = _quantize_in_numpy(part, short=signs is not None)
        else:
            kernels.quantize_rows(name, contiguous_rows(x[rows]), codes[rows], scales[rows], signs)
    return codes, scales


def _quantize_in_numpy(x: Array, short: bool) -> tuple[Array, Array]:
    with np.errstate(all="ignore"):
        x = x if x.itemsize > 4 else x.astype(np.float32, copy=False)
        peaks = np.abs(x).max(axis=1, initial=0)
        finite = np.isfinite(peaks)
        scales = (peaks / x.dtype.type(127)).astype(np.float32)
        if np.isinf(scales[finite]).any():
            raise ValueError(
                f"{peaks[finite].max():.3g} is too large for int8 with a float32 scale; "
                "scale it down"
            )
        # A subnormal scale is coarse: rounded down, it would push codes past 127.
        coarse = (scales < 2.0**-126) & (scales.astype(np.float64) * 127 < peaks)
        scales[coarse] = np.nextafter(scales[coarse], np.float32(1))
        if short:
            bits = (scales.view(np.int32) + 0x8000) & ~0xFFFF
            scales = np.where(scales >= 2.0**-126, bits.view(np.float32), scales)
        scales[peaks == 0] = 1
        scales[~finite] = np.nan
        codes = np.rint(x / scales[:, None])
    codes[~finite] = 0
    return codes, scales


def are_moderate(scales: Array | None) -> bool:
    """Whether none is beyond 2^40 or 2^-40, so that two of them cannot overflow float32."""
    return scales is None or bool(np.abs(np.frexp(scales)[1]).max() <= 40)


def scale_sums(
    c: Array,
    rows: Array | None,
    columns: Array | None,
    bias: Array | None,
    out: Array,
    activation: str | None = None,
) -> bool:
    """out = activation(c * rows[..., None] * columns[..., None, :] + bias), in float32.

    It does nothing, and returns False, unless the scales `are_moderate`. `c` is int32 or float32,
    and may be `out`. `out` is float32, or a 16-bit float, which is rounded to. The other arrays are
    float32, or None. All are aligned and C-contiguous.
    """
    kernels = native("linear")
    if kernels is not None and c.ndim == 2:
        done: bool = kernels.scale_sums(
            name_of(c.dtype), c, name_of(out.dtype), out, rows, columns, bias, activation
        )
        return done
    if not (are_moderate(rows) and are_moderate(columns)):
        return False
    with np.errstate(all="ignore"):
        wide = out if out.itemsize == 4 else empty(c.shape, _FLOAT32)
        np.copyto(wide, c, casting="unsafe")
        if rows is not None:
            wide *= rows[..., None]
        if columns is not None:
            wide *= columns[..., None, :]
        if bias is not None:
            wide += bias
    if activation and kernels is not None:
        wide, out = (x.reshape(-1, c.shape[-1]) for x in (wide, out))
        return scale_sums(wide, None, None, None, out, activation)
    if activation:
        activate(wide, activation)
    if wide is not out:
        convert(wide, out.dtype, out)
    return True
