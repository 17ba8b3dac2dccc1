"""Dequantises for a device that multiplies only 16-bit floats, without losing range or bits."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from npumat._arrays import slices
from npumat._dtypes import Array, DType
from npumat._errors import UnsupportedError
from npumat._kernels.elementwise import convert
from npumat._quant import decode_rows
from npumat._quant.formats import ELEMENTS, OFFSET_FORMATS, is_packed
from npumat.backend import QuantizedRows

_FLOAT32 = np.dtype(np.float32)
_MOST_TERMS = 3
_TOLERANCE = np.float32(2.0**-21)  # of each value: what two float16 terms always reach
_BLOCK_ELEMENTS = 2**17


def split(
    x: QuantizedRows, dtype: DType, *, exact: bool, name: str
) -> list[tuple[Array, Array | None]]:
    """`x` [R,K] as a sum of terms: matrices of `dtype`, each with a power of two for every row.

    One term does unless `exact`, or where the values have few enough bits. A weight ("b") may be
    rounded to its scales' type.
    """
    peers_round = name == "b" and x.format not in ELEMENTS
    rounding = x.scales.dtype if peers_round else _FLOAT32
    if rounding == dtype and _far_from_overflow(x):
        return [(decode_rows(x, dtype), None)]
    if rounding == np.float16:  # round to float16's precision, but not to its range
        rounding, exact = _FLOAT32, exact and dtype != np.float16
    count = len(x.data)
    terms: list[tuple[Array, Array]] = []
    height = max(1, _BLOCK_ELEMENTS // x.length)
    for block in slices(0, count, height):
        values = convert(decode_rows(x.select(block), rounding), _FLOAT32)
        for index, (matrix, scales) in enumerate(_terms(values, dtype, exact)):
            if index == _MOST_TERMS:
                raise UnsupportedError(
                    f"{name} has values too far apart along K for {dtype}, even rescaled; "
                    'pass compute="float16" to round the smallest away'
                )
            if index == len(terms):
                terms.append((np.zeros((count, x.length), dtype), np.ones(count, np.float32)))
            terms[index][0][block], terms[index][1][block] = matrix, scales
    return [(matrix, scales) for matrix, scales in terms]


def _far_from_overflow(x: QuantizedRows) -> bool:
    def largest(values: Array) -> float:
        return float(np.abs(convert(values, _FLOAT32)).max())

    reach = largest(x.scales) * (16 if is_packed(x.format) else 255)
    if x.format in OFFSET_FORMATS and x.zero_points is not None:
        reach += largest(x.zero_points)
    return x.scales.dtype != np.float16 or reach <= 65504


def _terms(values: Array, dtype: DType, exact: bool) -> Iterator[tuple[Array, Array]]:
    """Yields terms until they add up to `values`. NaN and inf go into the first."""
    finite = np.isfinite(values)
    rest = values if finite.all() else np.where(finite, values, np.float32(0))
    allowed = np.abs(rest) * _TOLERANCE
    while True:
        with np.errstate(all="ignore"):
            exponents = np.frexp(np.abs(rest).max(axis=1))[1] - 15  # the peak lands under 2^15
            if dtype != np.float16:  # bfloat16 has the range, and larger terms could overflow sums
                exponents[:] = 0
            scales = np.ldexp(np.float32(1), exponents.clip(-126, 126))[:, None]
            matrix = convert(values / scales, dtype)
            rest = values = np.where(finite, rest - convert(matrix, _FLOAT32) * scales, 0)
            done = not exact or bool((np.abs(rest) <= allowed).all())
        yield matrix, scales[:, 0]
        if done:
            return
