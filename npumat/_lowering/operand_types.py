"""What the lowering knows of an operand: its form, and the types that follow from two forms."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from npumat._dtypes import Array, by_name, integer_range, is_float, name_of
from npumat._quant.rows import QuantizedRows

#: An operand [..., rows, K].
Matrix: TypeAlias = "Array | QuantizedRows"

#: The `group` of an array whose groups are not runs along K.
SCATTERED = -1

# Significant bits, largest value, smallest positive value.
_FLOATS = {
    "float16": (11, 65504.0, 2.0**-24),
    "bfloat16": (8, 2.0**128 - 2.0**120, 2.0**-133),
    "float32": (24, 2.0**128 - 2.0**104, 2.0**-149),
}


class OperandType(NamedTuple):
    #: Named as in `Mode`: a dtype, "affine_int4", "affine_int8" or an MX format.
    type: str
    #: Elements that share a scale, or 0 if all of a row do.
    group: int = 0

    @property
    def affine(self) -> bool:
        return self.type.startswith("affine_")

    @property
    def quantized(self) -> bool:
        return self.type.startswith(("affine_", "mx"))

    @property
    def codes(self) -> tuple[int, int] | None:
        """The range of its integers or affine codes, if they have at most 8 bits."""
        found = integer_range(self.type.removeprefix("affine_"))
        return found if found and found[1] - found[0] < 256 else None


def type_of(x: Matrix) -> OperandType:
    if not isinstance(x, QuantizedRows):
        return OperandType(name_of(x.dtype))
    if x.format.startswith("mx"):
        return OperandType(x.format, x.group_size)
    if x.group_index is not None:
        return OperandType(f"affine_{x.format}", SCATTERED)
    return OperandType(f"affine_{x.format}", x.group_size if x.group_size < x.length else 0)


def shape_of(x: Matrix) -> tuple[int, ...]:
    return (*x.data.shape[:-1], x.length) if isinstance(x, QuantizedRows) else x.shape


def rearrange(x: Matrix, change: Callable[[Array], Array]) -> Matrix:
    """Apply a change that leaves the last axis alone to each array that makes up `x`."""
    if not isinstance(x, QuantizedRows):
        return change(x)
    zero_points = None if x.zero_points is None else change(x.zero_points)
    return x._replace(data=change(x.data), scales=change(x.scales), zero_points=zero_points)


@cache
def result_type(a: OperandType, b: OperandType) -> str:
    """The type of `a @ b` when the caller names none."""
    if a.type == b.type == "bool":
        return "bool"
    if a.codes and b.codes and not (a.quantized or b.quantized):
        return "int32"
    return np.promote_types(_promoting(a), _promoting(b)).name


@cache
def sum_type(a: OperandType, b: OperandType) -> str:
    """The type in which `a @ b` is summed."""
    result = result_type(a, b)
    if integer_range(result):
        return "int32" if a.codes and b.codes else "int64"
    return result


def _promoting(form: OperandType) -> str:
    """The NumPy type that stands for a form in promotion."""
    if form.quantized or (is_float(form.type) and form.type != "float64"):
        return "float32"
    if form.codes and form.type != "bool":
        return "int8" if form.codes[0] else "uint8"
    return form.type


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
    limits = _FLOATS.get("float32" if target == "complex64" else target)
    if limits is None:
        return False
    integers = integer_range(source)
    if integers:
        return bool(integers[1] <= 2 ** limits[0])
    bits, largest, smallest = _FLOATS.get(source) or _small_float(source)
    return bits <= limits[0] and largest <= limits[1] and smallest >= limits[2]


def _small_float(name: str) -> tuple[int, float, float]:
    import ml_dtypes

    info = ml_dtypes.finfo(by_name(name))
    return info.nmant + 1, float(info.max), float(info.smallest_subnormal)
