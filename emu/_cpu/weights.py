"""The weights of `emu`: B held as [N,K] in its own type or packing, and a function to apply it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from emu._cpu import blocks, products
from npumat._dtypes import Array, name_of
from npumat._kernels.activation import ACTIVATIONS
from npumat._kernels.elementwise import aligned_empty, contiguous_rows, convert
from npumat._lowering.slicing import COLUMNS, overwrite
from npumat._quant import wrap_rows
from npumat._quant.packing import pack_codes, unpack
from npumat.backend import QuantizedRows, Weight

#: (a [M,K], b [N,K], out [M,N])
Product = Callable[[Array, Any, Array], None]

#: Those for which `products.kernel_product` can stand in.
_ON_KERNELS = (products.dense_product, products.quantized_product, products.nibble_product)
_SMALL_BYTES = 4096


def snapshot(x: Array) -> Array:
    """A C-contiguous copy that the kernels read quickly."""
    if x.nbytes < _SMALL_BYTES:
        return x.copy()
    return convert(x, x.dtype, aligned_empty(x.shape, x.dtype))


class _Rows(Weight):
    scaled_types = ("float32", "float16", "bfloat16")
    activations = ACTIVATIONS
    _product: Product
    _rows: Any
    #: The order in which K is held, if not its own.
    _order: Array | None = None

    def multiply(self, a: Array, out: Array) -> None:
        self._product(a if self._order is None else a.take(self._order, axis=1), self._rows, out)

    def multiply_scaled(
        self,
        a: Array,
        rows: Array | None,
        columns: Array | None,
        bias: Array | None,
        out: Array,
        activation: str | None = None,
    ) -> bool:
        a = a if self._order is None else a.take(self._order, axis=1)
        return self._fused(a, out, (name_of(out.dtype), rows, columns, bias, activation))

    def window(self, rows: int, columns: slice) -> Weight:
        window = object.__new__(type(self))
        window.__dict__ = self.__dict__ | {"_rows": self._part(rows, columns)}
        return window

    def _part(self, rows: int, columns: slice) -> Any:
        return self._rows[..., columns, :rows]

    def _fused(self, a: Array, out: Array, epilogue: products.Epilogue | None) -> bool:
        on_kernels = self._product in _ON_KERNELS
        return on_kernels and products.kernel_product(a, self._rows, out, epilogue)


class Dense(_Rows):
    def __init__(self, product: Product, b: Array, keep: bool) -> None:
        self._product = product
        rows = b.swapaxes(-1, -2)
        self._rows = snapshot(rows) if keep else rows
        self.nbytes = b.nbytes

    def read(self) -> Any:
        return self._rows.swapaxes(-1, -2)

    def write(self, b: Array, row: int, column: int) -> None:
        k, n = b.shape[-2:]
        convert(b.swapaxes(-1, -2), b.dtype, self._rows[..., column : column + n, row : row + k])


class Nibbles(_Rows):
    """int4, two to a byte."""

    def __init__(self, product: Product, b: Array) -> None:
        self._product = product
        self._length = len(b)
        self._rows = snapshot(pack_codes(b.T, "int4"))
        self.nbytes = self._rows.nbytes

    def read(self) -> Array:
        return unpack(self._rows, "int4", self._length).T

    def write(self, b: Array, row: int, column: int) -> None:
        (k, n), skipped = b.shape, row % 2
        held = self._rows[column : column + n, row // 2 : -(-(row + k) // 2)]
        codes = unpack(held, "int4", 2 * held.shape[1])  # the bytes at its ends hold other rows too
        codes[:, skipped : skipped + k] = b.T
        held[...] = pack_codes(codes, "int4")

    def _part(self, rows: int, columns: slice) -> Any:
        return self._rows[columns, : -(-rows // 2)]


class Quantized(_Rows):
    """Any format. Scattered groups (g_idx) are gathered into runs, and A is reordered to suit."""

    def __init__(self, product: Product, b: Any, keep: bool) -> None:
        rows: QuantizedRows = b.rows(b.ndim - 2)
        self._product = product
        self._order = _order_of_groups(rows) if keep else None
        if self._order is not None:
            rows = _reordered(rows, self._order)._replace(group_index=None)
        self._rows = self._copy(rows) if keep else rows
        parts = (*self._rows, self._order)
        self.nbytes = sum(part.nbytes for part in parts if isinstance(part, np.ndarray))

    def read(self) -> Any:
        rows = self._held()
        if self._order is not None:
            places = np.argsort(self._order).astype(np.int32)
            rows = _reordered(rows, places)._replace(group_index=places // rows.group_size)
        return wrap_rows(rows).T

    def write(self, b: Any, row: int, column: int) -> None:
        rows = b.rows(b.ndim - 2)
        self._store(rows if self._order is None else _reordered(rows, self._order), column)

    def _store(self, rows: QuantizedRows, column: int) -> None:
        overwrite(self._rows, COLUMNS, column, rows)

    def _part(self, rows: int, columns: slice) -> Any:
        return self._rows.select((..., columns, slice(None)))

    def _copy(self, rows: QuantizedRows) -> Any:
        return rows._replace(
            data=snapshot(rows.data),
            scales=rows.scales.copy(),
            zero_points=None if rows.zero_points is None else rows.zero_points.copy(),
            group_index=None if rows.group_index is None else rows.group_index.copy(),
        )

    def _held(self) -> QuantizedRows:
        rows: QuantizedRows = self._rows
        return rows


class InPanels(Quantized):
    """The same, for the kernel of compute="fast". It is always a copy."""

    column_step = blocks.PANEL

    def __init__(self, kernels: Any, b: Any) -> None:
        self._kernels, self._shape = kernels, b.shape[::-1]
        super().__init__(blocks.rounded_product, b, keep=True)

    def multiply(self, a: Array, out: Array) -> None:
        a = contiguous_rows(a) if self._order is None else a.take(self._order, axis=1)
        self._kernels.multiply_blocks(a, out, None, *self._rows)

    def _fused(self, a: Array, out: Array, epilogue: products.Epilogue | None) -> bool:
        done: bool = self._kernels.multiply_blocks(contiguous_rows(a), out, epilogue, *self._rows)
        return done

    def _copy(self, rows: QuantizedRows) -> blocks.Panels:
        return blocks.pack(self._kernels, rows)

    def _store(self, rows: QuantizedRows, column: int) -> None:
        blocks.overwrite(self._rows, column, rows)

    def _part(self, rows: int, columns: slice) -> blocks.Panels:
        return blocks.select(self._rows, columns)

    def _held(self) -> QuantizedRows:
        return blocks.unpack(self._rows, *self._shape)


def suits_panels(rows: QuantizedRows) -> bool:
    """Whether its groups are whole blocks or halves, or can be gathered into such."""
    gathered = rows.group_index is None or _order_of_groups(rows) is not None
    whole = products.has_regular_groups(rows._replace(group_index=None), blocks.BLOCK)
    return gathered and (whole or blocks.in_halves(rows))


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
