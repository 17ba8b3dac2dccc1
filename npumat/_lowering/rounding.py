"""compute="fast": the operands of the routes that round, and the way back from them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from npumat._dtypes import Array, DType, float_limits, name_of
from npumat._kernels.elementwise import convert, padded, quantize_rows
from npumat._kernels.rotation import rotate_back, signs_for
from npumat._lowering.operand_types import Matrix
from npumat._quant import decode_rows
from npumat._quant.kernel_inputs import KERNEL_ELEMENTS, as_matrix, flattened, float_matrices
from npumat._quant.packing import row_blocks
from npumat.backend import QuantizedRows

#: The values that share a scale, in a weight that is quantised for a mode that rounds.
GROUP = 64
_FLOAT32 = np.dtype(np.float32)
_LARGEST = float_limits("float32").largest
_LEAST_PEAK = 2.0**-110  # below this, an int8 scale would be a coarse subnormal


def to_float32(x: Array, name: str) -> Array:
    _check_range(x, name)
    return convert(x, _FLOAT32)


def _check_range(x: Array, name: str) -> None:
    """Refuse float64 whose largest finite value float32 would lose."""
    if x.dtype != np.float64:
        return
    peak = np.abs(x).max(initial=0, where=np.isfinite(x))
    if peak > _LARGEST or 0 < peak < _LEAST_PEAK:
        fault, remedy = ("large", "down") if peak > 1 else ("small", "up")
        raise ValueError(
            f'{name} has values too {fault} for compute="fast", which works in float32; '
            f"scale it {remedy}"
        )


def _float_rows(x: Matrix, name: str) -> Iterator[tuple[tuple[Any, ...], Array]]:
    """Indices over the rows of `x`, each with those rows as a matrix that the kernels read."""
    if isinstance(x, np.ndarray):
        _check_range(x, name)
        return float_matrices(x, lambda part: convert(part, _FLOAT32), for_c=True)
    blocks = row_blocks(x.shape, KERNEL_ELEMENTS)
    return ((block, as_matrix(decode_rows(x.select(block)))) for block in blocks)


def rotated_int8(x: Matrix, name: str) -> tuple[Array, Array]:
    """The int8 codes of the rotated rows, and a float32 scale for each row."""
    shape = x.shape
    signs = signs_for(shape[-1])
    if type(x) is np.ndarray and x.ndim == 2 and x.dtype is _FLOAT32:
        return quantize_rows(x, signs)
    codes, scales = np.empty(shape, np.int8), np.empty(shape[:-1], np.float32)
    for block, values in _float_rows(x, name):
        as_matrix(codes[block])[:], scales[block].reshape(-1)[:] = quantize_rows(values, signs)
    return codes, scales


def from_rotated_int8(codes: Array, scales: Array, dtype: DType) -> Array:
    """Floats for which `rotated_int8` gives these again."""
    out = np.empty(codes.shape, dtype)
    for block in row_blocks(codes.shape):
        values = rotate_back(as_matrix(codes[block])) * scales[block].reshape(-1, 1)
        _store(values, as_matrix(out[block]))
    return out


def grouped_int8(x: Matrix, name: str) -> QuantizedRows:
    """`x` in int8, with a float32 scale for each GROUP."""
    *rows, k = x.shape
    groups = math.ceil(k / GROUP)
    codes, scales = np.empty((*rows, k), np.int8), np.empty((*rows, groups), np.float32)
    for block, values in _float_rows(x, name):
        for part in row_blocks(values.shape, KERNEL_ELEMENTS):
            count = len(values[part])
            whole = padded(values[part], count, groups * GROUP)
            part_codes, part_scales = quantize_rows(whole.reshape(-1, GROUP))
            as_matrix(codes[block])[part] = part_codes.reshape(count, -1)[:, :k]
            as_matrix(scales[block])[part] = part_scales.reshape(count, -1)
    return QuantizedRows("int8", codes.view(np.uint8), scales, None, k, min(GROUP, k))


def from_grouped_int8(rows: QuantizedRows, dtype: DType) -> Array:
    """Floats for which `grouped_int8` gives these again."""
    return decode_rows(flattened(rows), dtype).reshape(rows.shape)


def normalized(x: Matrix, dtype: DType, name: str) -> tuple[Array, Array]:
    """The rows as 16-bit floats, and a power of two for each: NaN, with zeros, if it is not finite.

    A row's norm becomes 64 to 128, so not even float16 sums of two such rows can overflow.
    """
    halves, scales = np.empty(x.shape, dtype), np.empty(x.shape[:-1], np.float32)
    for block, values in _float_rows(x, name):
        for part in row_blocks(values.shape):
            rows = convert(values[part], _FLOAT32)
            with np.errstate(all="ignore"):
                norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
                powers = np.ldexp(np.float32(1), (np.frexp(norms)[1] - 7).clip(-126, 126))
                rows = rows / powers[:, None]
            rows[~np.isfinite(norms)], powers[~np.isfinite(norms)] = 0, np.nan
            convert(rows, dtype, as_matrix(halves[block])[part])
            scales[block].reshape(-1)[part] = powers
    return halves, scales


def _store(values: Array, out: Array) -> None:
    """The rounding errors must not take a value past the end of its type."""
    largest = min(float_limits(name_of(out.dtype)).largest, _LARGEST)
    convert(values.clip(-largest, largest), out.dtype, out)
