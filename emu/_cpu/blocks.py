"""compute="fast": A is rounded to int8 in blocks along K, and meets B's codes in integer sums.

The kernel (c/linear/block_product.h) reads B in panels. Its twin rounds A in the same way, and
multiplies in floats.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from emu._cpu.products import quantized_product
from npumat._dtypes import Array, name_of
from npumat._kernels.elementwise import aligned_empty, contiguous_rows, padded
from npumat._quant.formats import BY_OPERAND, FORMATS, group_count, row_bytes
from npumat.backend import QuantizedRows

OPERANDS = [name for name in BY_OPERAND if not name.startswith(("mxfp6", "mxfp8"))]
#: The values of A that share a scale, and the columns of B that are read together.
BLOCK = PANEL = 32


class Panels(NamedTuple):
    """B as the kernel takes it: see c/linear/block_layout.h."""

    operand: str
    data: Array
    scales: Array
    scale_type: str
    zero_points: Array | None
    group_size: int
    lanes: int


def in_halves(b: QuantizedRows) -> bool:
    """Whether each block has two scales, and no more: NVFP4 and Q6_K."""
    int8 = b.format == "int8" and b.zero_points is None and b.group_size < b.length
    return b.group_size == BLOCK // 2 and (int8 or b.format == "nvfp4")


def pack(kernels: Any, b: QuantizedRows) -> Panels:
    """A copy of B [N,K], whose groups are whole blocks or `in_halves`."""
    format, (n, k) = FORMATS[b.format], b.shape
    width = row_bytes(b.format, -(-k // BLOCK) * BLOCK)
    data = aligned_empty((-(-n // PANEL), width * PANEL), np.dtype(np.uint8))
    lanes = kernels.pack_panels(format.bits, contiguous_rows(b.data), data)
    zero_points = None if b.zero_points is None else _by_panel(b.zero_points)
    scales, scale_type = _by_panel(b.scales, 1 + in_halves(b)), name_of(b.scales.dtype)
    return Panels(format.operand, data, scales, scale_type, zero_points, b.group_size, lanes)


def unpack(panels: Panels, n: int, k: int) -> QuantizedRows:
    """The inverse of `pack`."""
    format, words = BY_OPERAND[panels.operand], _words(panels)
    rows = words.copy().view(np.uint8).reshape(len(words) * PANEL, -1)
    data = np.ascontiguousarray(rows[:n, : row_bytes(format.name, k)])
    zero_points = None if panels.zero_points is None else _by_row(panels.zero_points, n)
    scales = _by_row(panels.scales, n)[:, : group_count(k, panels.group_size)]
    return QuantizedRows(format.name, data, scales, zero_points, k, panels.group_size)


def select(panels: Panels, columns: slice) -> Panels:
    """Those that hold these columns of B, which start a panel."""
    some = slice(columns.start // PANEL, -(-columns.stop // PANEL))
    operand, data, scales, scale_type, zero_points, *rest = panels
    zero_points = None if zero_points is None else zero_points[some]
    return Panels(operand, data[some], scales[some], scale_type, zero_points, *rest)


def overwrite(panels: Panels, start: int, b: QuantizedRows) -> None:
    """Put B [n,K] in the place of the columns from `start`."""
    words, n = _words(panels), len(b.data)
    panel, place = np.divmod(np.arange(start, start + n), PANEL)
    data = np.zeros((n, *words.shape[3:]), np.uint32)
    data.view(np.uint8).reshape(n, -1)[:, : b.data.shape[1]] = b.data
    words[panel, place // panels.lanes, place % panels.lanes] = data
    for held, new in ((panels.scales, b.scales), (panels.zero_points, b.zero_points)):
        if held is not None and new is not None:
            held.reshape(len(held), -1, PANEL)[panel, : new.shape[1], place] = new


def _words(panels: Panels) -> Array:
    """A view of the codes: [panel, vector, lane] picks a column, and then [block, word]."""
    bits, lanes = BY_OPERAND[panels.operand].bits, panels.lanes
    words = panels.data.view(np.uint32).reshape(len(panels.data), -1, PANEL // lanes, bits, lanes)
    return words.transpose(0, 2, 4, 1, 3)


def _by_panel(x: Array, multiple: int = 1) -> Array:
    """[N, groups] as new [panels, groups * PANEL], with the groups padded to a multiple."""
    groups, count = -(-x.shape[1] // multiple) * multiple, -(-len(x) // PANEL)
    out = aligned_empty((count, groups, PANEL), x.dtype)
    out[...] = padded(x, count * PANEL, groups).reshape(count, PANEL, groups).swapaxes(1, 2)
    return out.reshape(count, -1)


def _by_row(x: Array, n: int) -> Array:
    return x.reshape(len(x), -1, PANEL).swapaxes(1, 2).reshape(len(x) * PANEL, -1)[:n].copy()


def rounded_product(a: Array, b: QuantizedRows, out: Array) -> None:
    """The twin of the kernel."""
    values, factors = round_blocks(a)
    quantized_product(values, b, out)
    with np.errstate(all="ignore"):
        out *= factors


def round_blocks(a: Array) -> tuple[Array, Array]:
    """float32 `a` [M,K] as the kernel sees it: values, times a power of two [M,1] for each row.

    A row that is not finite has zeros, times NaN.
    """
    (m, k), one = a.shape, np.float32(1)
    with np.errstate(all="ignore"):
        peaks = np.abs(a).max(axis=1, keepdims=True)
        exponents = np.frexp(np.maximum(peaks, 2.0**-126))[1] - 1
        factors = np.ldexp(one, exponents - exponents.clip(-30, 30))
        factors[~np.isfinite(peaks)] = np.nan
        x = np.where(np.isfinite(peaks), a * (one / factors), np.float32(0))
        x = padded(x, m, -(-k // BLOCK) * BLOCK).reshape(m, -1, BLOCK)
        scales = np.abs(x).max(axis=2, keepdims=True, initial=2.0**-60) * (one / np.float32(127))
        scales = (scales.view(np.int32) & ~3).view(np.float32)
        return (np.rint(x * (one / scales)) * scales).reshape(m, -1)[:, :k], factors
