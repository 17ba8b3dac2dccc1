"""The checks on `grow=`, and on the values and the indices that change such a weight."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from npumat._arguments import Options, OptionTypes, operand
from npumat._arrays import as_array
from npumat._dtypes import Array, DType, is_float, name_of
from npumat._kernels.elementwise import convert
from npumat._lowering.batches import Shape, reshape_rows, weight_rows
from npumat._lowering.epilogue import reach
from npumat._lowering.operand_types import Matrix, OperandType, holds, type_of
from npumat._lowering.precision import apply_compute, type_after_compute
from npumat._lowering.slicing import COLUMNS, ROWS
from npumat._quant import QuantizedArray
from npumat._quant.formats import OFFSET_FORMATS
from npumat.backend import QuantizedRows

#: What compute="fast" may lose, of a new column's or row's largest value, in the weight's type.
_FAST_ROUNDING = 2.0**-8


def check_growth(grow: Any, shape: Shape, given: OperandType, types: OptionTypes) -> None:
    if not (isinstance(grow, str) and grow in ("columns", "rows")):
        raise ValueError(f'grow must be None, "columns" or "rows", not {grow!r}')
    if len(shape) < 2:
        raise ValueError(f"a weight that grows must have rows and columns, not shape {shape}")
    if grow == "rows" and type_after_compute(given, types.compute).quantized:
        cause = f"b is {given.name}" if given.quantized else 'compute="int8" quantises b'
        raise ValueError(
            f'{cause}, with scales along its columns, so grow="rows" cannot lengthen them; '
            'use float16, with compute="float16" or "fast", or plain integers'
        )
    sizes = {"bias": types.bias and types.bias.shape, "out_scale": types.out_scale}
    for name, size in (sizes | {"out_zero_point": types.out_zero_point}).items():
        if grow == "columns" and size and size[-1] != 1:
            raise ValueError(
                f'{name} has a value for each column, which grow="columns" would outgrow; '
                f"pass it with each call, as in nm.matmul(a, layer, {name}=...)"
            )


class Growth(NamedTuple):
    """How a weight grows."""

    #: "columns" or "rows".
    name: str
    #: An array of the type that it is held in.
    like: Matrix
    options: Options
    #: Whether it is an affine array that stands for integers.
    integers: bool

    @property
    def axis(self) -> int:
        """In the caller's [..., K, N]."""
        return -1 if self.name == "columns" else -2

    @property
    def engine_axis(self) -> int:
        return COLUMNS if self.name == "columns" else ROWS

    def resized(self, shape: Shape, length: int) -> Shape:
        return (*shape[:-1], length) if self.axis == -1 else (*shape[:-2], length, shape[-1])

    def appended(self, more: Any, shape: Shape) -> tuple[Matrix, int]:
        """`more` as the weight holds it, and its `reach`."""
        more = _array(more, "more")
        came = more.shape
        if more.ndim == len(shape) - 1:
            more = self._with_axis(more)
        if more.ndim != len(shape) or self.resized(more.shape, 0) != self.resized(shape, 0):
            fits = ", ".join(str(size) if size >= 0 else "any" for size in self.resized(shape, -1))
            raise ValueError(
                f"more of shape {came} does not fit a weight of shape {shape} that grows by "
                f"{self.name}; it must have shape ({fits}), or lack that axis"
            )
        return self._as_held(more, "more")

    def assigned(self, index: Any, values: Any, shape: Shape) -> tuple[Array, Matrix, int]:
        """The columns or rows that `index` picks, and as `appended` for their values."""
        indices, values = self._indices(index, shape), _array(values, "values")
        wanted, came = self.resized(shape, indices.size), values.shape
        try:
            if isinstance(values, np.ndarray):
                picked = wanted if indices.ndim else np.delete(wanted, self.axis).tolist()
                values = np.broadcast_to(values, picked)
            values = values if indices.ndim else self._with_axis(values)
        except (ValueError, IndexError):
            values = None
        if values is None or values.shape != wanted:
            raise ValueError(
                f"values of shape {came} do not fit {indices.size} of the {self.name} of a weight "
                f"of shape {shape}"
            )
        return indices.ravel(), *self._as_held(values, "values")

    def _with_axis(self, x: Any) -> Any:
        return x[..., None] if self.axis == -1 else x[..., None, :]

    def _indices(self, index: Any, shape: Shape) -> Array:
        """Not negative, and 0-d for an integer."""
        items = list(index) if isinstance(index, tuple) else [index]
        dots = next((place for place, item in enumerate(items) if item is ...), len(items))
        del items[dots : dots + 1]
        items[dots:dots] = [slice(None)] * (len(shape) - len(items))
        item, length = items.pop(self.axis), shape[self.axis]
        whole = all(isinstance(x, slice) and x == slice(None) for x in items)
        if not whole or len(items) >= len(shape):
            form = "[..., i]" if self.axis == -1 else "[..., i, :]"
            raise IndexError(f"only whole {self.name} can be assigned, as in layer{form} = values")
        if isinstance(item, slice):
            return np.arange(*item.indices(length))
        indices = np.asarray(item)
        if indices.dtype == bool and indices.shape == (length,):
            return np.flatnonzero(indices)
        if indices.ndim > 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise IndexError(
                f"an index of {self.name} must be an integer, a slice, a vector of integers or "
                f"{length} booleans, not {item!r}"
            )
        if (outside := indices[(indices < -length) | (indices >= length)]).size:
            raise IndexError(f"index {outside[0]} is out of range for {length} {self.name}")
        return np.asarray(indices.astype(np.intp) % max(length, 1))

    def _as_held(self, x: Any, name: str) -> tuple[Matrix, int]:
        like, compute = self.like, self.options.types.compute
        b, given, shape = operand(x, name, True, self.options.integers)
        if compute and not type_of(like).is_integer:
            if isinstance(b, np.ndarray) and given.is_integer:  # which `compute` would not round
                b, given = b.astype(np.float64), OperandType("float64")
            b = apply_compute(b, given, compute, name)
        if isinstance(like, np.ndarray):
            b = _cast(b, like.dtype, compute == "fast", self.engine_axis, name)
        else:
            b = _quantized_alike(b, like, name)
            if self.integers and not np.all(b.scales == 1):
                raise ValueError(f"{name} must have scales of 1, as the weight stands for integers")
        return reshape_rows(b, weight_rows(shape)), reach(b, type_of(b))


def _array(x: Any, name: str) -> Any:
    return x if isinstance(x, QuantizedArray) else as_array(x, name)


def _cast(x: Matrix, dtype: DType, fast: bool, axis: int, name: str) -> Array:
    """`x` in the weight's type, if that loses nothing that the caller has not allowed."""
    if isinstance(x, QuantizedRows):
        raise TypeError(f"{name} is quantised, but the weight is {dtype}; call .dequantize()")
    if x.dtype == dtype:
        return x
    source, target = name_of(x.dtype), name_of(dtype)
    if x.dtype.kind != "c" or dtype.kind == "c":
        cast, allowed = convert(x, dtype), _FAST_ROUNDING if fast and is_float(target) else 0
        if (is_float(source) and holds(target, source)) or _is_near(cast, x, allowed, axis):
            return cast
    raise TypeError(
        f"{name} has {source} values that the weight's {target} cannot hold; "
        "convert them with .astype, if they may change"
    )


def _is_near(new: Array, old: Array, allowed: float, axis: int) -> bool:
    """Whether no value has changed by more than this share of its column's or row's largest."""
    wide = np.clongdouble if new.dtype.kind == "c" else np.longdouble  # which hold any int64
    new, old = ((x.astype("f4") if x.dtype.kind == "V" else x).astype(wide) for x in (new, old))
    changed = (new != old) & ~(np.isnan(new) & np.isnan(old))
    across = ROWS if axis == COLUMNS else COLUMNS
    peaks = np.abs(old).max(across, keepdims=True, initial=0, where=np.isfinite(old))
    peaks = np.broadcast_to(peaks, old.shape)[changed]
    return bool(np.all(np.abs(new[changed] - old[changed]) <= allowed * peaks))


def _quantized_alike(x: Matrix, like: QuantizedRows, name: str) -> QuantizedRows:
    if isinstance(x, QuantizedRows):
        if x.zero_points is None and like.zero_points is not None:
            x = x._replace(zero_points=np.zeros(x.scales.shape, np.int8))
        same_groups = np.array_equal(x.group_index, like.group_index)  # type: ignore[arg-type]
        if _described(x) == _described(like) and same_groups:
            return x
    raise TypeError(
        f"{name} must be quantised like the weight ({_described(like)}), not {_described(x)}; "
        "take it from the same kind of file, or from nm.quantize with the same options"
    )


def _described(x: Matrix) -> str:
    if not isinstance(x, QuantizedRows):
        return name_of(x.dtype)
    groups = f"{'scattered ' * (x.group_index is not None)}groups of {x.group_size}"
    zeros = "" if x.zero_points is None or x.format in OFFSET_FORMATS else ", with zero points"
    return f"{x.format} in {groups}{zeros}"
