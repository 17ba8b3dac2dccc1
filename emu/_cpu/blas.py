"""Products on BLAS, with B widened a panel at a time: the NumPy twin of the product kernels.

B is [N,K] here, as in the kernels. NumPy's own integer and float16 products are hundreds of times
slower than this.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from npumat._arrays import slices
from npumat._dtypes import Array

#: Writes the given rows of B into a float32 array.
Widen = Callable[[slice, Array], object]

_CACHED_PANEL = 2**17  # elements: a few rows of A read the panel before it leaves the cache
_LARGEST_PANEL = 2**21


def blas_product(a: Array, b: Array, out: Array) -> None:
    """out = a @ b.T, in a type that BLAS has, for matrices or batches."""
    with np.errstate(all="ignore"):
        np.matmul(_for_blas(a), _for_blas(b.swapaxes(-1, -2)), out=out)


def _for_blas(x: Array) -> Array:
    """`x`, copied if its strides would send NumPy to its slow loop."""
    if x.flags.c_contiguous:
        return x
    (rows, columns), (down, across), size = x.shape[-2:], x.strides[-2:], x.itemsize
    fits = (across == size and down >= columns * size) or (down == size and across >= rows * size)
    return x if fits else np.ascontiguousarray(x)


def float_product(a: Array, widen: Widen, out: Array, *, transposed: bool = False) -> None:
    """out = a @ B.T in float32. `transposed` says that B lies in memory as [K,N]."""
    a, (m, k) = _for_blas(a), a.shape
    for columns, panel in _panels(widen, out.shape[1], m, k, transposed):
        blas_product(a, panel, out[:, columns])


def integer_product(
    a: Array, widen: Widen, out: Array, *, transposed: bool = False, peak: int = 128
) -> None:
    """out = a @ B.T exactly, for integers of magnitude up to `peak` and an int32 `out`."""
    run = 2**24 // peak**2  # float32 holds every partial sum of this many products
    m, k = a.shape
    wide = a.astype(np.float32, order="C")
    for columns, panel in _panels(widen, out.shape[1], m, k, transposed):
        sums = out[:, columns]
        np.copyto(sums, wide[:, :run] @ panel[:, :run].T, casting="unsafe")
        for part in slices(run, k, run):
            sums += (wide[:, part] @ panel[:, part].T).astype(np.int32)


def _panels(
    widen: Widen, n: int, m: int, k: int, transposed: bool
) -> Iterator[tuple[slice, Array]]:
    elements = _CACHED_PANEL if m <= 4 and not transposed else _LARGEST_PANEL
    height = min(n, max(16, elements // k))
    scratch = np.empty((height, k), np.float32, order="F" if transposed else "C")
    for top in range(0, n, height):
        rows = slice(top, min(n, top + height))
        panel = scratch[: rows.stop - top]
        widen(rows, panel)
        yield rows, panel


def int64_product(a: Array, b: Array, out: Array) -> None:
    """out = a @ b.T exactly, as float64 products of digits short enough to lose nothing."""
    room = 53 - a.shape[-1].bit_length()
    a_bits, b_bits = _bits(a), _bits(b)
    a_width = min(a_bits, max(room // 2, room - b_bits))
    b_width = room - a_width
    out[...] = 0
    a_digits = list(_digits(a, a_bits, a_width))
    for b_shift, y in _digits(b, b_bits, b_width):
        for a_shift, x in a_digits:
            if a_shift + b_shift < 64:  # parts may wrap; their sum fits
                out += (x @ y.swapaxes(-1, -2)).astype(np.int64) << (a_shift + b_shift)


def _bits(x: Array) -> int:
    return max(-int(x.min()), int(x.max()), 1).bit_length()


def _digits(x: Array, bits: int, width: int) -> Iterator[tuple[int, Array]]:
    """(shift, digit) pairs that add up to `x`. Only the last digit has a sign."""
    for shift in range(0, bits, width):
        digit = x >> shift
        if shift + width < bits:
            digit &= (1 << width) - 1
        yield shift, digit.astype(np.float64)
