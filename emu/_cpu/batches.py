"""out = A[..., M, K] @ B[..., N, K].T: small matrices all at once, and large ones one by one."""

from __future__ import annotations

from itertools import product as indices
from typing import Any

import numpy as np

from emu._cpu import blas
from emu._cpu.weights import Product
from npumat._dtypes import Array
from npumat._kernels.elementwise import convert
from npumat._quant import decode_rows
from npumat._quant.packing import row_blocks

_FLOAT32 = np.dtype(np.float32)
#: From this many elements of each B, the kernels repay a call for each matrix. They do so sooner
#: for a B that BLAS would need widened.
_LARGE, _LARGE_NARROW = 2**18, 2**12
_LONGEST_EXACT_K = 2**24 // 128**2  # float32 holds every sum of this many int8 products
_BLOCK_ELEMENTS = 2**17


def batch_product(product: Product, a: Array, b: Any, out: Array) -> None:
    """`product` is the one for a single matrix."""
    shape, plain = b.shape, isinstance(b, np.ndarray)
    n, k = shape[-2:]
    if product in (blas.blas_product, blas.int64_product):
        product(a, b, out)
    elif plain and b.dtype is _FLOAT32 and n * k < _LARGE:
        blas.blas_product(a, b, out)
    elif n * k < _LARGE_NARROW and (out.dtype.kind == "f" or k <= _LONGEST_EXACT_K):
        largest = max(n * k, a.shape[-2] * max(n, k))
        for block in row_blocks((*shape[:-2], largest), _BLOCK_ELEMENTS):
            wide = convert(b[block], _FLOAT32) if plain else decode_rows(b.select(block))
            with np.errstate(all="ignore"):
                out[block] = convert(a[block], _FLOAT32) @ wide.swapaxes(-1, -2)
    else:
        for index in indices(*map(range, shape[:-2])):
            product(a[index], b[index] if plain else b.select(index), out[index])
