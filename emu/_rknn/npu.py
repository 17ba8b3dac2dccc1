"""The NPU: computes C from the bytes of A and B, one segment of K after another."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from emu._rknn import layouts, pages
from emu._rknn.quantisation import SHIFT, Scales
from emu._rknn.rules import Mode, Shape
from emu._rknn.tables import PER_GROUP, TRANSPOSED
from npumat._dtypes import Array, DType, by_name
from npumat._kernels.elementwise import convert

Product = Callable[[Array, Array, Array], Array]

# B is never kept decoded, as the program may write it at any time. For a few rows of A it is
# untiled in pieces that stay in the cache, so that it crosses the memory bus once.
_FEW_ROWS, _PIECE_BYTES = 16, 2**19


def garbage_reason(mode: Mode, shape: Shape) -> str | None:
    """Why the real library gives garbage for this product, though it reports success."""
    chip, (m, k, _) = mode.chip.name, shape
    if mode.quant == PER_GROUP and mode.group_size % mode.chip.tile(mode.type)[1]:
        return f"groups of {mode.group_size} fill no whole tiles of B"
    if chip == "rk3576" and mode.native_ac and m >= 16384:
        return "native A and C with M >= 16384 overflow a register"
    if chip == "rk3588" and mode.version.number < (2, 0) and mode.native_ac and m > 1 and m % 4:
        return "before 2.0, native A is misread unless M is 1 or a multiple of 4"
    short_rows = mode.type != 10 and k * mode.elements.a.bits <= 1024  # int4 goes row by row
    if chip == "rk3588" and not mode.native_ac and m >= 2048 and short_rows:
        return "normal A with M >= 2048 and rows of up to 128 bytes overflows a register"
    if mode.type in (3, 10) and k > mode.segment and (m == 1 or not mode.native_ac):
        return f"with K > {mode.segment}, type {mode.type} reads its narrow partial sums as int32"
    return None


def known_defect(mode: Mode, shape: Shape) -> str | None:
    """How a product that is computed differs from what its type promises."""
    if mode.ac_layout and not mode.native_ac:
        return f"AC_layout={mode.ac_layout} describes A and C as native, but uses them as normal"
    if mode.quant == PER_GROUP and not mode.native_ac:
        return "per-group scales need native A and C; what a board gives without is unknown"
    if shape.k > mode.segment and _adds_to_first_row_only(mode) and shape.m > 1:
        return f"type 4 with normal A and C adds K beyond {mode.segment} to row 0 only"
    if shape.k > mode.segment and mode.type in (3, 10):
        return f"type {mode.type} saturates after each {mode.segment} of K"
    return None


def _adds_to_first_row_only(mode: Mode) -> bool:
    return mode.type == 4 and not mode.native_ac


def multiply(
    mode: Mode, shape: Shape, scales: Scales, a: Array, b: Array, c: Array, product: Product
) -> None:
    """Fill `c`. All three are bytes, and `b` is native or transposed."""
    if garbage_reason(mode, shape):
        pages.fill_garbage(c)
        return
    (m, k, n), elements = shape, mode.elements
    rows = layouts.read_runs(a, m, mode.chip.run_bytes) if mode.native_ac else a.reshape(m, -1)
    values, dtype = layouts.decode(rows, elements.a), by_name(elements.c.dtype)
    wide = by_name("int32" if values.dtype.kind == "i" else "float32")
    total = None
    with np.errstate(all="ignore"):
        for index, start in enumerate(range(0, k, mode.segment)):
            in_place = not start and dtype == wide and not mode.native_ac
            sums = c.view(wide).reshape(m, n) if in_place else np.empty((m, n), wide)
            _sum_segment(mode, values[:, start : start + mode.segment], b, start, sums, product)
            sums = _scaled(sums, scales.multipliers(index, n))
            if total is not None and _adds_to_first_row_only(mode):
                total[0] += sums[0]
            else:
                total = sums if total is None else total + sums
            if mode.type in (3, 4, 10):  # these keep their partial sums in C's type
                total = _narrowed(total, dtype).astype(sums.dtype)
    assert total is not None
    result = np.ascontiguousarray(_narrowed(total, dtype))
    if mode.native_ac:
        layouts.write_runs(result, c, mode.c_run)
    else:
        c[...] = layouts.encode(result, elements.c)


def _sum_segment(mode: Mode, a: Array, b: Array, start: int, out: Array, product: Product) -> None:
    """`a` is one segment's columns of A, and `start` its first row of B."""
    element, (m, n), stop = mode.elements.b, out.shape, start + a.shape[1]
    if mode.b_layout == TRANSPOSED:
        product(a, layouts.decode(b, element).reshape(n, -1)[:, start:stop].T, out)
        return
    sub_n, sub_k = mode.chip.tile(mode.type)
    tiles = b[start * n * element.bits // 8 : stop * n * element.bits // 8]
    step = n if m > _FEW_ROWS else max(1, _PIECE_BYTES * n // tiles.size // sub_n) * sub_n
    for first in range(0, n, step):
        columns = slice(first, first + step)
        piece = layouts.read_tiles(tiles, columns, n, sub_n, sub_k * element.bits // 8)
        product(a, layouts.decode(piece, element).T, out[:, columns])


def _scaled(sums: Array, multipliers: Array | None) -> Array:
    if multipliers is None:
        return sums
    if multipliers.dtype.kind == sums.dtype.kind == "i":
        return sums.astype(np.int64) * multipliers >> SHIFT
    return sums.astype(np.float32) * multipliers.astype(np.float32)


def _narrowed(sums: Array, dtype: DType) -> Array:
    """Floats round to nearest, and integers saturate."""
    if dtype.kind == "i" and dtype != sums.dtype:
        sums = sums.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return convert(sums, dtype)
