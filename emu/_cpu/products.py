"""out = A[M,K] @ B[N,K].T, by a C kernel that reads B as it is stored, or else on BLAS.

A is float32 with a float32 `out`, or int8 with an int32 `out`. No size is zero, `out` has
contiguous rows, and nothing warns about inf or NaN. The scratch memory is about 4 MiB of packed
rows of A (at least 160 of them), and at most one panel of B, of about 8 MiB.
"""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

import numpy as np

from emu._cpu import blas
from npumat._dtypes import Array, name_of
from npumat._kernels.elementwise import contiguous_rows, convert
from npumat._kernels.loader import native
from npumat._quant import decode_rows
from npumat._quant.formats import FORMATS
from npumat._quant.packing import unpack
from npumat.backend import QuantizedRows

#: The type of `out`, and the `rows`, `columns`, `bias` and activation of `Weight.multiply_scaled`.
Epilogue: TypeAlias = "tuple[str, Array | None, Array | None, Array | None, str | None]"

_ANY = sys.maxsize
#: The most rows of A that the kernels take, for floats and for integers. BLAS takes more.
#: Arm's limits are estimates, since nothing has been timed there.
_MOST_ROWS = {
    "portable": (4, 4),
    "avx2": (_ANY, _ANY),
    "avx512+vnni": (_ANY, _ANY),
    "neon": (_ANY, 16),
    "neon+dotprod": (_ANY, _ANY),
}
_MOST_FLOAT32_ROWS = 256  # BLAS reads float32 as it is, so a kernel only saves it a packed copy
_FEW_ROWS = 12  # up to here, reading a [K,N] matrix in place beats transposing it
_FEW_FLOAT32_ROWS = 8  # and up to here, it beats BLAS
_TINY = 2**14  # multiplications that cost less than a call of NumPy
_TRANSPOSED_BYTES = 2**22
_GROUP_MULTIPLE = 16


def dense_product(a: Array, b: Array, out: Array) -> None:
    """B is float32, float16 or bfloat16, or int8 like A, with any strides."""
    kernels, name = native("linear"), name_of(b.dtype)
    tiny = len(a) * b.size <= _TINY
    if kernels and (tiny or reads_in_place(len(a), b)) and kernels.multiply_dense(name, a, b, out):
        return
    if kernels and a.strides[1] != a.itemsize and a.shape[1] > 1:
        dense_product(contiguous_rows(a), b, out)
    elif name == "float32" and not avoids_blas():
        blas.blas_product(a, b, out)
    elif _kernels_for(len(a), integer=name == "int8"):
        _multiply_transposed(kernels, name, a, b, out)
    else:
        product = blas.integer_product if name == "int8" else blas.float_product
        by_columns = b.strides[0] == b.itemsize != b.strides[1]
        product(
            a, lambda rows, panel: convert(b[rows], panel.dtype, panel), out, transposed=by_columns
        )


def reads_in_place(m: int, b: Array) -> bool:
    """Whether the quickest way for m rows is a kernel that reads B [..., N, K] where it is."""
    (n, k), size = b.shape[-2:], b.itemsize
    if b.strides[-1] == size:
        suits = size != 4 or 1 < m <= _MOST_FLOAT32_ROWS or avoids_blas()
    elif (m <= _FEW_FLOAT32_ROWS and n >= 16) if size == 4 else m <= _FEW_ROWS:
        return True
    else:  # a small B in whole vectors, whose sums stay in registers
        suits = size > 1 and n % 16 == 0 and n <= 128 and k <= 256 and m * n * k <= 2**20
    return suits and _kernels_for(m, size == 1) is not None


def avoids_blas() -> bool:
    """Whether the kernels run on another library's threads, which BLAS's own would compete with."""
    pool = native("pool")
    return pool is not None and pool.team_size() > 1 and pool.level() != "portable"


def _kernels_for(m: int, integer: bool) -> Any:
    """The kernels, if they beat BLAS for m rows. All of them do for up to four."""
    kernels = native("linear")
    return (
        kernels
        if m <= 4 or (kernels and m <= _MOST_ROWS[native("pool").level()][integer])
        else None
    )


def _multiply_transposed(kernels: Any, name: str, a: Array, b: Array, out: Array) -> None:
    n, k = b.shape
    height = min(n, max(256, _TRANSPOSED_BYTES // (k * b.itemsize)))
    scratch = np.empty((height, k), b.dtype)
    for top in range(0, n, height):
        part = b[top : top + height]
        panel = convert(part, b.dtype, scratch[: len(part)])
        kernels.multiply_rows(a, out[:, top : top + height], None, name, panel)


def quantized_product(a: Array, b: QuantizedRows, out: Array) -> None:
    """B is quantised. Each weight is its float32 value, as `decode_rows` gives it."""
    if not kernel_product(a, b, out, None):
        blas.float_product(a, lambda rows, panel: decode_rows(b.select(rows), out=panel), out)


def nibble_product(a: Array, b: Array, out: Array) -> None:
    """A is int8, and B is int4 as `pack_codes` gives it."""
    if not kernel_product(a, b, out, None):
        k = a.shape[1]
        blas.integer_product(a, lambda rows, to: np.copyto(to, unpack(b[rows], "int4", k)), out)


def kernel_product(a: Array, b: Any, out: Array, epilogue: Epilogue | None) -> bool:
    """Any of the three products, if a kernel suits it. Otherwise nothing is done."""
    kernels = _kernels_for(len(a), a.itemsize == 1)
    if kernels is None:
        return False
    arguments: tuple[Any, ...]
    if type(b) is QuantizedRows:
        format, data, scales, zero_points, _, group_size, _ = b
        if not (has_regular_groups(b) and scales.flags.aligned):
            return False
        name, scale_type = FORMATS[format].operand, name_of(scales.dtype)
        arguments = name, contiguous_rows(data), scales, scale_type, zero_points, group_size
    elif b.dtype == np.uint8:
        arguments = "int4", b
    elif b.strides[1] == b.itemsize and reads_in_place(len(a), b):
        arguments = name_of(b.dtype), b
    else:
        return False
    done: bool = kernels.multiply_rows(contiguous_rows(a), out, epilogue, *arguments)
    return done


def has_regular_groups(b: QuantizedRows, multiple: int = _GROUP_MULTIPLE) -> bool:
    """Whether no vector of a kernel would straddle two groups."""
    whole = b.group_size >= b.length or b.group_size % multiple == 0
    return whole and b.group_index is None
