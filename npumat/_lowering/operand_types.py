"""An operand, its type, and the types that follow from those of two operands."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from npumat._dtypes import Array, DType, float_limits, integer_range, is_float, name_of
from npumat._quant import wrap_rows
from npumat._quant.formats import BY_OPERAND, FORMATS, Format
from npumat._quant.packing import each_group
from npumat.backend import QuantizedRows

#: An operand [..., rows, K].
Matrix: TypeAlias = "Array | QuantizedRows"

#: The `group` of an array whose groups are not runs along K.
SCATTERED = -1


class OperandType(NamedTuple):
    #: Named as in `Mode`: a dtype, or a format's operand, such as "affine_int4".
    name: str
    #: Elements that share a scale, or 0 if all of a row do.
    group: int = 0
    #: Whether it is an affine array that stands for the integers code - zero point.
    integers: bool = False

    @property
    def format(self) -> Format | None:
        return BY_OPERAND.get(self.name)

    @property
    def quantized(self) -> bool:
        return self.name in BY_OPERAND

    @property
    def affine(self) -> bool:
        return self.format is not None and self.format.family == "affine"

    @property
    def element(self) -> str:
        """The name of its dtype or of its format, such as "int4"."""
        return self.format.name if self.format else self.name

    @property
    def codes(self) -> tuple[int, int] | None:
        """The range of its integers or affine codes, if they are stored in at most 8 bits."""
        found = self.format.codes if self.format else integer_range(self.name)
        if found is None or found[1] - found[0] > 255:
            return None
        return (found[0] - found[1], found[1] - found[0]) if self.integers else found

    @property
    def is_integer(self) -> bool:
        return self.integers or integer_range(self.name) is not None


def type_of(x: Matrix) -> OperandType:
    if not isinstance(x, QuantizedRows):
        return plain_type(x.dtype)
    group = x.group_size if x.group_size < x.length else 0
    return _quantized_type(x.format, group if x.group_index is None else SCATTERED)


@cache
def _quantized_type(format: str, group: int) -> OperandType:
    return OperandType(FORMATS[format].operand, FORMATS[format].block or group)


@cache
def plain_type(dtype: DType) -> OperandType:
    return OperandType(name_of(dtype))


def rearrange(x: Matrix, change: Callable[[Array], Array]) -> Matrix:
    """Apply a change that leaves the last axis alone to each array that makes up `x`."""
    if not isinstance(x, QuantizedRows):
        return change(x)
    return each_group(x, change)._replace(data=change(x.data))


def snapshot(x: Matrix) -> Matrix:
    """A copy of `x`, which may be a view of a file or of the caller's memory."""
    if isinstance(x, QuantizedRows) and x.group_index is not None:
        x = x._replace(group_index=x.group_index.copy())
    return rearrange(x, np.ndarray.copy)


def as_public(x: Matrix) -> Any:
    """An operand as backends and users see it."""
    return wrap_rows(x) if isinstance(x, QuantizedRows) else x


def swapped(x: Any) -> Any:
    """An ndarray or a quantised array with its last two axes swapped."""
    return x.swapaxes(-1, -2) if x.ndim > 2 and isinstance(x, np.ndarray) else x.T


@cache
def result_type(a: OperandType, b: OperandType) -> str:
    """The type of `a @ b` when the caller names none."""
    if a.name == b.name == "bool":
        return "bool"
    if a.codes and b.codes and a.is_integer and b.is_integer:
        return "int32"
    return np.promote_types(_promoting(a), _promoting(b)).name


@cache
def sum_type(a: OperandType, b: OperandType) -> str:
    """The type in which `a @ b` is summed."""
    if a.is_integer and b.is_integer:
        return "int32" if a.codes and b.codes else "int64"
    return result_type(a, b)


def _promoting(operand: OperandType) -> str:
    """The NumPy type that stands for an operand's in promotion."""
    if operand.integers:
        return "int16"
    if operand.quantized or (is_float(operand.name) and operand.name != "float64"):
        return "float32"
    if operand.codes and operand.name != "bool":
        return "int8" if operand.codes[0] else "uint8"
    return operand.name


@cache
def holds(target: str, source: str) -> bool:
    """Whether float or complex type `target` has every value of plain type `source`.

    As in NumPy, 64-bit floats count as holding 64-bit integers.
    """
    if target == source or target == "complex128":
        return True
    if source.startswith("complex") or source == "float64":
        return False
    if target == "float64":
        return True
    if target not in ("float16", "bfloat16", "float32", "complex64"):
        return False
    limits = float_limits("float32" if target == "complex64" else target)
    if integers := integer_range(source):
        return bool(integers[1] <= 2**limits.significant_bits)
    bits, largest, smallest = float_limits(source)
    return (
        bits <= limits.significant_bits
        and largest <= limits.largest
        and smallest >= limits.smallest_subnormal
    )
