"""Element types by name, so that ml_dtypes (a second to import) loads only when one is used."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from npumat._ffi.fork import import_module

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
DType: TypeAlias = "np.dtype[Any]"


class FloatLimits(NamedTuple):
    significant_bits: int
    largest: float
    smallest_subnormal: float


_FLOAT_LIMITS = {
    "float16": FloatLimits(11, 65504.0, 2.0**-24),
    "bfloat16": FloatLimits(8, 2.0**128 - 2.0**120, 2.0**-133),
    "float32": FloatLimits(24, 2.0**128 - 2.0**104, 2.0**-149),
}


def float_limits(name: str) -> FloatLimits:
    if name in _FLOAT_LIMITS:
        return _FLOAT_LIMITS[name]
    info = import_module("ml_dtypes").finfo(by_name(name))
    return FloatLimits(info.nmant + 1, float(info.max), float(info.smallest_subnormal))


@cache
def by_name(name: str) -> DType:
    """The dtype called `name` in NumPy or in ml_dtypes."""
    try:
        return np.dtype(name)
    except TypeError:
        return np.dtype(getattr(import_module("ml_dtypes"), name, name))


@cache
def name_of(dtype: DType) -> str:
    """`dtype.name`, which NumPy computes slowly."""
    return dtype.name


def as_dtype(value: Any, argument: str) -> DType:
    """`value` as a dtype in this machine's byte order; errors name `argument`."""
    try:
        dtype = by_name(value) if isinstance(value, str) else np.dtype(value)
    except TypeError:
        raise TypeError(f"{argument} must be a NumPy dtype, not {value!r}") from None
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_float(name: str) -> bool:
    """Whether `name` is a real floating-point type of up to 64 bits, ml_dtypes' included."""
    return name.startswith(("float", "bfloat")) and name not in ("float96", "float128")


def integer_range(name: str) -> tuple[int, int] | None:
    """The least and greatest value of an integer type or bool; None for any other type."""
    if name == "bool":
        return 0, 1
    if name.startswith("uint"):
        return 0, 2 ** int(name[4:]) - 1
    if name.startswith("int"):
        half = 2 ** (int(name[3:]) - 1)
        return -half, half - 1
    return None
