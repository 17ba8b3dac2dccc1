"""The weights of `emu`: B held as [N,K] in its own type or packing, and a function to apply it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npumat._dtypes import Array
from npumat._kernels.elementwise import convert
from npumat._quant import wrap_rows
from npumat._quant.packing import pack_codes, unpack
from npumat.backend import QuantizedRows, Weight

#: (a [M,K], b [N,K], out [M,N])
Product = Callable[[Array, Any, Array], None]

_CACHE_LINE = 64
_SMALL_BYTES = 4096


def snapshot(x: Array) -> Array:
    """A C-contiguous copy, on a cache line so that no vector load straddles two."""
    if x.nbytes < _SMALL_BYTES:
        return x.copy()
    memory = np.empty(x.nbytes + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return convert(x, x.dtype, memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape))


class Dense(Weight):
    def __init__(self, product: Product, b: Array, keep: bool) -> None:
        self._product = product
        rows = b.swapaxes(-1, -2)
        self._rows = snapshot(rows) if keep else rows
        self.nbytes = b.nbytes

    def multiply(self, a: Array, out: Array) -> None:
        self._product(a, self._rows, out)

    def read(self) -> Array:
        return self._rows.swapaxes(-1, -2)


class Nibbles(Weight):
    """int4, two to a byte."""

    def __init__(self, product: Product, b: Array) -> None:
        self._product = product
        self._length = len(b)
        self._data = snapshot(pack_codes(b.T, "int4"))
        self.nbytes = self._data.nbytes

    def multiply(self, a: Array, out: Array) -> None:
        self._product(a, self._data, out)

    def read(self) -> Array:
        return unpack(self._data, "int4", self._length).T


class Quantized(Weight):
    """Affine or MX. Scattered groups (g_idx) are gathered into runs, and A is reordered to suit."""

    def __init__(self, product: Product, b: Any, keep: bool) -> None:
        rows: QuantizedRows = b.rows(b.ndim - 2)
        self._product = product
        self._order = _order_of_groups(rows) if keep else None
        if self._order is not None:
            rows = _reordered(rows, self._order)._replace(group_index=None)
        self._rows = _copied(rows) if keep else rows
        parts = (*self._rows, self._order)
        self.nbytes = sum(part.nbytes for part in parts if isinstance(part, np.ndarray))

    def multiply(self, a: Array, out: Array) -> None:
        self._product(a if self._order is None else a.take(self._order, axis=1), self._rows, out)

    def read(self) -> Any:
        rows = self._rows
        if self._order is not None:
            places = np.argsort(self._order).astype(np.int32)
            rows = _reordered(rows, places)._replace(group_index=places // rows.group_size)
        return wrap_rows(rows).T


def _order_of_groups(rows: QuantizedRows) -> Array | None:
    """The order of K that makes scattered groups into regular runs, if there is one."""
    if rows.group_index is None:
        return None
    order = np.argsort(rows.group_index, kind="stable").astype(np.int32)
    regular = np.array_equal(rows.group_index[order], np.arange(rows.length) // rows.group_size)
    return order if regular else None


def _reordered(rows: QuantizedRows, order: Array) -> QuantizedRows:
    if rows.format != "int4":
        return rows._replace(data=rows.data.take(order, axis=1))
    codes = unpack(rows.data, "int4", rows.length)
    return rows._replace(data=pack_codes(codes.take(order, axis=1), "int4"))


def _copied(rows: QuantizedRows) -> QuantizedRows:
    return rows._replace(
        data=snapshot(rows.data),
        scales=rows.scales.copy(),
        zero_points=None if rows.zero_points is None else rows.zero_points.copy(),
        group_index=None if rows.group_index is None else rows.group_index.copy(),
    )
