"""What every quantised array can do."""

from __future__ import annotations

import copyreg
import math
from typing import Any, ClassVar, NoReturn, TypeVar

import numpy as np

import npumat
from npumat._arrays import as_integer
from npumat._dtypes import Array, as_dtype, name_of
from npumat._quant.checks import check_axis, check_rows
from npumat._quant.decode import decode_rows
from npumat._quant.formats import BASIC_FORMATS, FORMATS, SCALE_TYPES
from npumat._quant.indexing import split_index
from npumat._quant.packing import each_group, pack_codes, unpack_codes
from npumat.backend import QuantizedRows

_Q = TypeVar("_Q", bound="QuantizedArray")
_PICKLE_VERSIONS = (1, 2)


class QuantizedArray:
    """An immutable array of codes, whose scales are shared along the axis that a product sums."""

    __slots__ = ("__weakref__", "_group_size", "_per_layer", "_position", "_rows", "_shape")
    __array_ufunc__ = None  # so that `ndarray @ q` reaches __rmatmul__

    #: Those that it holds.
    _formats: ClassVar[tuple[str, ...]]
    _rows: QuantizedRows
    #: The axis of this array that is stored last. The others keep their order.
    _position: int
    #: As it was asked for; `_rows.group_size` is never more than K for affine formats.
    _group_size: int | None
    _per_layer: bool

    def _set(
        self, rows: QuantizedRows, position: int, group_size: int | None, per_layer: bool
    ) -> None:
        if per_layer:
            rows = each_group(rows, lambda x: np.broadcast_to(x, (*rows.data.shape[:-1], 1)))
        self._rows = rows
        self._position = position % rows.data.ndim
        shape = list(rows.data.shape[:-1])
        shape.insert(self._position, rows.length)
        self._shape = tuple(shape)
        self._group_size = group_size
        self._per_layer = per_layer

    @classmethod
    def _wrap(
        cls: type[_Q],
        rows: QuantizedRows,
        position: int,
        group_size: int | None,
        per_layer: bool = False,
    ) -> _Q:
        """An array over rows that are known to be valid. A per-layer one has 0-d scales."""
        array = object.__new__(cls)
        array._set(rows, position, group_size, per_layer)
        return array

    def _with(self: _Q, rows: QuantizedRows, position: int) -> _Q:
        return self._wrap(rows, position, self._group_size, self._per_layer)

    @property
    def format(self) -> str:
        """Such as "int4" or "mxfp8_e4m3"."""
        return self._rows.format

    @property
    def axis(self) -> int | None:
        """The axis that a product must sum over, or None if there is one scale for all."""
        return None if self._per_layer else self._position

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return self._rows.data.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of its packed codes, scales, and zero points or offsets."""
        return sum(part.nbytes for part in self._compact() if isinstance(part, np.ndarray))

    @property
    def codes(self) -> Array:
        """One element a byte, read-only: int8 for int8 and int4, and otherwise uint8."""
        return self._read_only_view(unpack_codes(self._rows))

    @property
    def scales(self) -> Array:
        """Read-only, in this array's shape with one entry along `axis` for each group.

        A per-layer scale is 0-d. MX scales are E8M0 bytes, as uint8.
        """
        return self._read_only_view(self._compact().scales)

    @property
    def T(self: _Q) -> _Q:
        """The array with its last two axes swapped. Nothing is copied."""
        if self.ndim < 2:
            return self
        if self._position >= self.ndim - 2:
            return self._with(self._compact(), 2 * self.ndim - 3 - self._position)
        rows = each_group(self._rows, lambda x: x.swapaxes(-2, -3))
        return self._with(rows._replace(data=rows.data.swapaxes(-2, -3)), self._position)

    def dequantize(self, dtype: Any = np.float32) -> Array:
        """The values as a new float16, bfloat16, float32 or float64 array."""
        dtype = as_dtype(dtype, "dtype")
        if name_of(dtype) not in (*SCALE_TYPES, "float64"):
            raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, not {dtype}")
        return np.moveaxis(decode_rows(self._rows, dtype), -1, self._position)

    @classmethod
    def from_rows(cls: type[_Q], rows: QuantizedRows) -> _Q:
        """The inverse of `rows`: an array [..., R, K], summed over K. Nothing is copied."""
        check_rows(rows, cls._formats)
        return cls._of_rows(rows)

    @classmethod
    def _of_rows(cls: type[_Q], rows: QuantizedRows) -> _Q:
        grouped = FORMATS[rows.format].block or rows.scales.shape[-1] != 1
        return cls._wrap(rows, -1, rows.group_size if grouped else None)

    def rows(self, axis: int) -> QuantizedRows:
        """Its packed storage, for a backend whose product sums over `axis`."""
        if axis == self._position:
            return self._rows
        axis = check_axis(as_integer(axis, "axis"), self.ndim, "the array")
        if axis == self._position:
            return self._rows
        if not self._per_layer:
            raise ValueError(
                f"the product sums over axis {axis} of an {self.format} array of shape "
                f"{self.shape}, but its scales run along axis {self.axis}; "
                f"pass its .T, or quantise with axis={axis}"
            )
        return self._with_codes(self.codes, axis)._rows

    def _with_codes(self: _Q, codes: Array, position: int) -> _Q:
        """An array of `codes` with this array's per-layer scale and zero point."""
        length = codes.shape[position]
        data = pack_codes(np.moveaxis(codes, position, -1), self.format)
        rows = self._compact()._replace(data=data, length=length, group_size=max(length, 1))
        return self._with(rows, position)

    def _compact(self) -> QuantizedRows:
        """The rows, with a per-layer scale and zero point as 0-d arrays."""
        if not self._per_layer:
            return self._rows
        return each_group(self._rows, lambda x: np.full((), x.flat[0] if x.size else 1, x.dtype))

    def _read_only_view(self, x: Array) -> Array:
        view = np.moveaxis(x, -1, self._position) if x.ndim else x.view()
        view.flags.writeable = False
        return view

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self: _Q) -> Any:
        return (self[index] for index in range(len(self)))

    def __getitem__(self: _Q, index: Any) -> _Q:
        """Integers, slices or one array of indices, over any axes but the quantised one."""
        if self._per_layer:
            return self._index_layer(index)
        stored, position = split_index(index, self.shape, self._position)
        rows = self._rows.select(stored)
        if rows.data.strides[-1] != 1:  # NumPy is free to lay out what an array index picks
            rows = rows._replace(data=np.ascontiguousarray(rows.data))
        return self._with(rows, position)

    def _index_layer(self: _Q, index: Any) -> _Q:
        try:
            stored, position = split_index(index, self.shape, self._position)
        except IndexError:
            codes = self.codes[index]
            if not np.ndim(codes):
                raise IndexError("use .dequantize() to read one element") from None
            return self._with_codes(codes, -1)
        data = np.ascontiguousarray(self._rows.data[stored])
        return self._with(self._compact()._replace(data=data), position)

    def __matmul__(self, other: Any) -> Any:
        if hasattr(other, "__rmatmul__") and callable(other):  # a prepared weight
            return NotImplemented
        return npumat.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return npumat.matmul(other, self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(
            "a quantised array is not converted implicitly; call .dequantize() for its values"
        )

    def __repr__(self) -> str:
        affine_groups = self._group_size is not None and not FORMATS[self.format].block
        groups = f", group_size={self._group_size}" if affine_groups else ""
        name = type(self).__name__
        return f"<{name} {self.format}, shape={self.shape}, axis={self.axis}{groups}>"

    def __getstate__(self) -> dict[str, Any]:
        rows = self._compact()
        return {
            "version": 1 if self.format in BASIC_FORMATS else 2,
            "format": self.format,
            "shape": rows.shape,
            "position": self._position,
            "group_size": self._group_size,
            "data": np.ascontiguousarray(rows.data),
            "scales": rows.scales,
            "zero_points": rows.zero_points,
            "group_index": rows.group_index,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") not in _PICKLE_VERSIONS:
            raise ValueError(
                f"this quantised array was pickled in form {state.get('version')}, and this npumat "
                f"reads forms up to {_PICKLE_VERSIONS[-1]}; upgrade npumat"
            )
        rows = make_rows(
            state["format"],
            state["data"],
            state["scales"],
            state["zero_points"],
            state["shape"][-1],
            state["group_size"],
            state["group_index"],
        )
        self._set(rows, state["position"], state["group_size"], not rows.scales.ndim)

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg.__newobj__, (type(self),), self.__getstate__()  # type: ignore[attr-defined]


def make_rows(
    format: str,
    data: Array,
    scales: Array,
    zero_points: Array | None,
    length: int,
    group_size: int | None,
    group_index: Array | None = None,
) -> QuantizedRows:
    """Rows for a group size as callers give it: None for one group, or more than K."""
    if group_size is None or (group_size > length and not FORMATS[format].block):
        group_size = max(length, 1)
    return QuantizedRows(format, data, scales, zero_points, length, group_size, group_index)
