"""out = A[M,K] @ B[N,K].T, by a C kernel that reads B as it is stored, or else on BLAS.

A is float32 with a float32 `out`, or int8 with an int32 `out`. No size is zero, `out` has
contiguous rows, and nothing warns about inf or NaN.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from emu._cpu import blas
from npumat._dtypes import Array, name_of
from npumat._kernels.elementwise import contiguous_rows, convert
from npumat._kernels.loader import native
from npumat._quant import decode_rows
from npumat._quant.formats import FORMATS
from npumat._quant.packing import unpack
from npumat.backend import QuantizedRows

_ANY = sys.maxsize
#: The most rows of A that the kernels take, for floats and for integers. BLAS takes more.
_MOST_ROWS = {
    "portable": (4, 4),
    "avx2": (_ANY, _ANY),
    "avx512+vnni": (_ANY, _ANY),
    "neon": (64, 16),
    "neon+dotprod": (64, _ANY),
}
_MOST_FLOAT32_ROWS = 256  # BLAS reads float32 as it is, so a kernel only saves it a packed copy
_FEW_ROWS = 12  # up to here, reading a [K,N] matrix in place beats transposing it
_TINY = 2**14  # multiplications that cost less than a call of NumPy
_TRANSPOSED_BYTES = 2**22
_GROUP_MULTIPLE = 32


def dense_product(a: Array, b: Array, out: Array) -> None:
    """B is float32, float16 or bfloat16, or int8 like A, with any strides."""
    (m, k), n, name = a.shape, len(b), name_of(b.dtype)
    by_rows = b.strides[1] == b.itemsize or k == 1
    by_columns = not by_rows and b.strides[0] == b.itemsize
    kernels = native("linear")
    if kernels is None:
        _dense_on_blas(a, b, out, by_columns)
    elif by_columns and (m * k * n <= _TINY or (m <= _FEW_ROWS and name != "float32")):
        kernels.multiply_columns(name, contiguous_rows(a), b.T, out)
    elif m * k * n > _TINY and not _beats_blas(name, m, by_rows):
        _dense_on_blas(a, b, out, by_columns)
    elif by_rows:
        kernels.multiply_rows(name, contiguous_rows(a), b, out)
    else:
        _multiply_transposed(kernels, name, contiguous_rows(a), b, out)


def _beats_blas(name: str, m: int, by_rows: bool) -> bool:
    if name == "float32" and not (by_rows and 1 < m <= _MOST_FLOAT32_ROWS):
        return False
    return _kernels_for(m, integer=name == "int8") is not None


def _kernels_for(m: int, *, integer: bool) -> Any:
    kernels = native("linear")
    if kernels is None or m > _MOST_ROWS[native("pool").level()][integer]:
        return None
    return kernels


def _multiply_transposed(kernels: Any, name: str, a: Array, b: Array, out: Array) -> None:
    n, k = b.shape
    height = min(n, max(256, _TRANSPOSED_BYTES // (k * b.itemsize)))
    scratch = np.empty((height, k), b.dtype)
    for top in range(0, n, height):
        part = b[top : top + height]
        panel = convert(part, b.dtype, scratch[: len(part)])
        kernels.multiply_rows(name, a, panel, out[:, top : top + height])


def _dense_on_blas(a: Array, b: Array, out: Array, by_columns: bool) -> None:
    if b.dtype == np.float32:
        blas.blas_product(a, b, out)
        return
    product = blas.integer_product if b.dtype == np.int8 else blas.float_product
    product(a, lambda rows, panel: convert(b[rows], panel.dtype, panel), out, transposed=by_columns)


def quantized_product(a: Array, b: QuantizedRows, out: Array) -> None:
    """B is affine or MX. Each weight is its float32 value, as `decode_rows` gives it."""
    kernels = _kernels_for(len(a), integer=False)
    if kernels is not None and _kernels_read(b):
        name = FORMATS[b.format].operand
        factors = (b.scales, name_of(b.scales.dtype), b.zero_points, b.group_size)
        kernels.multiply_rows(name, contiguous_rows(a), contiguous_rows(b.data), out, *factors)
        return
    blas.float_product(a, lambda rows, panel: decode_rows(b.select(rows), out=panel), out)


def _kernels_read(b: QuantizedRows) -> bool:
    """Whether its groups are runs that the kernels' vectors do not straddle."""
    whole = b.group_size >= b.length or b.group_size % _GROUP_MULTIPLE == 0
    return whole and b.group_index is None and b.scales.flags.aligned


def nibble_product(a: Array, b: Array, out: Array) -> None:
    """A is int8, and B is int4 as `pack_codes` gives it."""
    m, k = a.shape
    kernels = _kernels_for(m, integer=True)
    if kernels is not None:
        kernels.multiply_rows("int4", contiguous_rows(a), b, out)
        return
    blas.integer_product(a, lambda rows, panel: np.copyto(panel, unpack(b[rows], "int4", k)), out)
