"""Cuts arrays of any rank, type and strides into the matrices that the kernels take."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from npumat._dtypes import Array, name_of
from npumat._kernels.elementwise import convert
from npumat._quant.formats import SCALE_TYPES, is_packed
from npumat._quant.packing import each_group, row_blocks
from npumat.backend import QuantizedRows

_FLOAT32 = np.dtype(np.float32)
#: A copy of this many elements stays in the cache, and has work for several threads.
KERNEL_ELEMENTS = 2**19


def float_matrices(
    x: Array, narrow: Callable[[Array], Array], *, for_c: bool
) -> Iterator[tuple[tuple[Any, ...], Array]]:
    """Indices over the rows of `x`, each with those rows as a matrix, contiguous along a row.

    That is float32, or for C a 16-bit float too. `narrow` converts what float32 may not hold.
    """
    as_is = for_c and name_of(x.dtype) in SCALE_TYPES
    if as_is and x.size and (x.flags.c_contiguous or (x.ndim == 2 and x.strides[1] == x.itemsize)):
        yield (...,), as_matrix(x)
        return
    for block in row_blocks(x.shape, KERNEL_ELEMENTS if for_c else KERNEL_ELEMENTS // 8):
        part = x[block]
        if part.itemsize > 2 and part.dtype != _FLOAT32:
            part = narrow(part)
        dtype = part.dtype if as_is else _FLOAT32
        if part.dtype != dtype or not part.flags.c_contiguous:
            part = convert(part, dtype, np.empty(part.shape, dtype))
        yield block, as_matrix(part)


def as_matrix(x: Array) -> Array:
    """[..., K] as [rows, K]: a view if `x` is a matrix or C-contiguous."""
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def flattened(rows: QuantizedRows) -> QuantizedRows:
    if rows.data.ndim == 2:
        return rows
    return each_group(rows, as_matrix)._replace(data=as_matrix(rows.data))


def affine_arguments(rows: QuantizedRows) -> tuple[Any, ...]:
    """How the C kernels take an affine matrix."""
    scale_type, size = name_of(rows.scales.dtype), min(rows.group_size, rows.length)
    return is_packed(rows.format), rows.data, scale_type, rows.scales, rows.zero_points, size
