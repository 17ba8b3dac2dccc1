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


class Format(NamedTuple):
    name: str
    #: "affine": signed codes with float scales. "offset": unsigned ones, with float offsets too.
    #: "mx": small floats with power-of-two scales. "nvfp4": the same with float scales.
    family: str
    #: Its name in a backend's `Mode`.
    operand: str
    bits: int
    #: The types that its scales may have.
    scale_types: tuple[str, ...]
    #: The group size, if the format fixes it.
    block: int | None = None
    #: The least and greatest code, if it is affine.
    codes: tuple[int, int] | None = None
    element: Element | None = None


def _affine(name: str, bits: int) -> Format:
    half = 2 ** (bits - 1)
    return Format(name, "affine", f"affine_{name}", bits, SCALE_TYPES, codes=(-half, half - 1))


def _offset(name: str, bits: int) -> Format:
    return Format(name, "offset", f"offset_{name}", bits, SCALE_TYPES)


def _mx(name: str, element: Element) -> Format:
    return Format(name, "mx", name, element.bits, ("uint8",), BLOCK, element=element)


_E2M1 = Element("float4_e2m1fn", 4, 1, 0, 2, 6.0)
FORMATS = {
    format.name: format
    for format in (
        _affine("int8", 8),
        _affine("int4", 4),
        _mx("mxfp8_e4m3", Element("float8_e4m3fn", 8, 3, -6, 8, 448.0)),
        _mx("mxfp8_e5m2", Element("float8_e5m2", 8, 2, -14, 15, 57344.0)),
        _mx("mxfp6_e2m3", Element("float6_e2m3fn", 6, 3, 0, 2, 7.5)),
        _mx("mxfp6_e3m2", Element("float6_e3m2fn", 6, 2, -2, 4, 28.0)),
        _mx("mxfp4_e2m1", _E2M1),
        _mx("mxint8", Element("int8", 8, 6, 0, 0, 127 / 64)),
        _offset("uint8", 8),
        _offset("uint4", 4),
        Format("nvfp4", "nvfp4", "nvfp4", 4, ("float32",), 16, element=_E2M1),
    )
}
BY_OPERAND = {format.operand: format for format in FORMATS.values()}
ELEMENTS = {name: format.element for name, format in FORMATS.items() if format.element}
MX_FORMATS = {name: each for name, each in ELEMENTS.items() if FORMATS[name].family == "mx"}
AFFINE_FORMATS = {name: format.codes for name, format in FORMATS.items() if format.codes}
OFFSET_FORMATS = {
    name: (0, 2**format.bits - 1) for name, format in FORMATS.items() if format.family == "offset"
}
#: Those that `quantize` makes, and that version 1 of the saved files and of the pickles holds.
BASIC_FORMATS = (*AFFINE_FORMATS, *MX_FORMATS)


def check_choice(value: Any, choices: Collection[str], argument: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(choices)}, not {value!r}")


def is_packed(format: str) -> bool:
    """Whether two codes share a byte."""
    return FORMATS[format].bits == 4


def row_bytes(format: str, length: int) -> int:
    return (length + 1) // 2 if is_packed(format) else length


def group_count(length: int, group_size: int | None) -> int:
    return 1 if group_size is None else -(-length // group_size)


@cache
def element_values(format: str) -> Array:
    """float32 [256]: the value of each MX code. Bits above the element's width are ignored."""
    element = ELEMENTS[format]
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
