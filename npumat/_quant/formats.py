"""The quantised formats, as table rows."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from npumat._dtypes import Array

#: Elements that share an MX scale.
BLOCK = 32
#: The E8M0 byte that stands for NaN.
NAN_SCALE = 255
SCALE_MODES = ("floor", "ceil", "even", "rceil")
SCALE_TYPES = ("float16", "bfloat16", "float32")


class Element(NamedTuple):
    """An MX element type."""

    #: Its name in ml_dtypes (or NumPy).
    dtype: str
    bits: int
    mantissa_bits: int
    #: The exponents of its smallest and largest normal numbers.
    emin: int
    emax: int
    largest: float


MX_FORMATS = {
    "mxfp8_e4m3": Element("float8_e4m3fn", 8, 3, -6, 8, 448.0),
    "mxfp8_e5m2": Element("float8_e5m2", 8, 2, -14, 15, 57344.0),
    "mxfp6_e2m3": Element("float6_e2m3fn", 6, 3, 0, 2, 7.5),
    "mxfp6_e3m2": Element("float6_e3m2fn", 6, 2, -2, 4, 28.0),
    "mxfp4_e2m1": Element("float4_e2m1fn", 4, 1, 0, 2, 6.0),
    "mxint8": Element("int8", 8, 6, 0, 0, 127 / 64),
}
#: The least and greatest code.
AFFINE_FORMATS = {"int8": (-128, 127), "int4": (-8, 7)}
FORMATS = (*AFFINE_FORMATS, *MX_FORMATS)


def check_choice(value: Any, choices: Collection[str], argument: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(choices)}, not {value!r}")


def is_packed(format: str) -> bool:
    """Whether two codes share a byte."""
    return format in ("int4", "mxfp4_e2m1")


def row_bytes(format: str, length: int) -> int:
    return (length + 1) // 2 if is_packed(format) else length


def group_count(length: int, group_size: int | None) -> int:
    return 1 if group_size is None else -(-length // group_size)


@cache
def element_values(format: str) -> Array:
    """float32 [256]: the value of each MX code. Bits above the element's width are ignored."""
    element = MX_FORMATS[format]
    codes = np.arange(256)
    if format == "mxint8":
        return np.asarray(codes.astype(np.int8) / 64, np.float32)
    sign, one = 1 << (element.bits - 1), 1 << element.mantissa_bits
    field, mantissa = np.divmod(codes % sign, one)
    steps = np.where(field > 0, mantissa + one, mantissa)
    values = steps * 2.0 ** (np.maximum(field - 1, 0) + element.emin) / one
    special = values > element.largest
    values[special] = np.where(mantissa[special] == 0, np.inf, np.nan)
    return np.asarray(np.where(codes & sign, -values, values), np.float32)


@cache
def scale_values() -> Array:
    """float32 [256]: the value of each E8M0 byte."""
    return np.array([*(2.0**exponent for exponent in range(-127, 128)), np.nan], np.float32)
