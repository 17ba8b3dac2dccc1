"""out = A[..., M, K] @ B[..., N, K].T: small matrices all at once, and large ones one by one."""

from __future__ import annotations

from itertools import product as indices
from typing import Any

import numpy as np

from emu._cpu import blas
from emu._cpu.products import avoids_blas, reads_in_place
from emu._cpu.weights import Product
from npumat._dtypes import Array, name_of
from npumat._kernels.elementwise import convert
from npumat._kernels.loader import native
from npumat._quant import decode_rows
from npumat._quant.packing import row_blocks

_FLOAT32 = np.dtype(np.float32)
#: From this many elements of each B, a call from Python for each matrix is worth its cost.
LARGE = 2**12
_LONGEST_EXACT_K = 2**24 // 128**2  # float32 holds every sum of this many int8 products
_BLOCK_ELEMENTS = 2**17


def batch_product(product: Product, a: Array, b: Any, out: Array) -> None:
    """`product` is the one for a single matrix."""
    (n, k), m, plain = b.shape[-2:], a.shape[-2], type(b) is np.ndarray
    if product in (blas.blas_product, blas.int64_product):
        product(a, b, out)
    elif plain and _multiplied_in_c(a, b, out):
        return
    elif plain and b.itemsize == 4 and not avoids_blas():
        blas.blas_product(a, b, out)
    elif n * k < LARGE and (out.dtype.kind == "f" or k <= _LONGEST_EXACT_K):
        for block in row_blocks((*b.shape[:-2], max(n * k, m * max(n, k))), _BLOCK_ELEMENTS):
            wide = convert(b[block], _FLOAT32) if plain else decode_rows(b.select(block))
            with np.errstate(all="ignore"):
                out[block] = convert(a[block], _FLOAT32) @ wide.swapaxes(-1, -2)
    else:
        for index in indices(*map(range, b.shape[:-2])):
            product(a[index], b[index] if plain else b.select(index), out[index])


def _multiplied_in_c(a: Array, b: Array, out: Array) -> bool:
    """The kernel takes one batch axis, and declines before it writes anything."""
    kernels, name, m, (n, k) = native("linear"), name_of(b.dtype), a.shape[-2], b.shape[-2:]
    short = (k if b.strides[-1] == b.itemsize else 2 * n) < 32  # rows that do not fill a vector
    if not kernels or (short and b.itemsize == 4) or not (m == 1 or reads_in_place(m, b)):
        return False
    if b.ndim == 3:
        return bool(kernels.multiply_dense(name, a, b, out))
    longest = b.shape.index(max(b.shape[:-2]))
    a, b, out = (x.swapaxes(longest, -3) for x in (a, b, out))
    outer = indices(*map(range, b.shape[:-3]))
    return all(kernels.multiply_dense(name, a[index], b[index], out[index]) for index in outer)
