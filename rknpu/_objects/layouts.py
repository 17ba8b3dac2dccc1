"""Whole matrices to and from the bytes that a context reads and writes."""

from __future__ import annotations

import numpy as np

from npumat._dtypes import Array, DType, by_name
from rknpu._calls import NATIVE, NORMAL, PER_GROUP, Info
from rknpu._chips import TYPES, Chip, nbytes
from rknpu._host import layout


def host_dtype(element: str) -> DType:
    """On the host, int4 takes a byte."""
    return by_name("int8" if element == "int4" else element)


def stored_b(b: Array, info: Info, chip: Chip) -> Array:
    """The bytes of B in the context's layout. Native B is tiled separately for each segment."""
    element = TYPES[info.type].b
    if info.b_layout != NATIVE:
        rows = b if info.b_layout == NORMAL else b.T
        return stored_rows(rows, element, rows.shape[1])
    segment = info.group_size if info.b_quant == PER_GROUP else chip.segment
    (k, n), tile = b.shape, chip.tiles[info.type]
    out = np.empty((k, nbytes(element, n)), np.uint8)
    for start in range(0, k, segment):
        piece, target = b[start : start + segment], out[start : start + segment]
        layout.pack_b(piece, target.reshape(-1), len(piece), n, tile, element == "int4")
    return out.reshape(-1)


def stored_rows(x: Array, element: str, group: int) -> Array:
    """The bytes of `x` as (columns / group, rows, group)."""
    out = np.empty(nbytes(element, x.size), np.uint8)
    layout.pack_a(x, out, x.shape[0], x.shape[1], group, element == "int4")
    return out


def matrix_c(raw: Array, element: str, m: int, group: int) -> Array:
    """A new row-major matrix from the bytes of C."""
    groups = raw.copy().view(by_name(element)).reshape(-1, m, group)
    return groups.transpose(1, 0, 2).reshape(m, -1)
