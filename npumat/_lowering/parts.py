"""Turns an operand into the matrices that a route hands to the device."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

from npumat._dtypes import Array, by_name, is_float, name_of
from npumat._errors import UnsupportedError
from npumat._kernels.elementwise import convert
from npumat._lowering.half_split import split
from npumat._lowering.operand_types import Matrix, shape_of
from npumat._lowering.routes import Route
from npumat._quant import decode_rows, unpack_codes
from npumat._quant.rows import QuantizedRows

#: The longest K whose int8 sums always fit int32.
LONGEST_INT8_RUN = (2**31 - 1) // 128**2


class OperandPart(NamedTuple):
    """A part of an operand: (matrix - offsets[:, None]) * scales[:, None], from `start` along K.

    The operand is the sum of its pieces.
    """

    matrix: Matrix
    start: int = 0
    #: float32, or float64 where float32 could overflow between the two operands' scales.
    scales: Array | None = None
    offsets: Array | None = None


def encode(x: Matrix, route: Route, name: Literal["a", "b"]) -> list[OperandPart]:
    """The pieces of 2-D operand `name`; UnsupportedError if its values rule the route out."""
    mode = route.mode
    step, target = (route.a, mode.a) if name == "a" else (route.b, mode.b)
    if step == "codes" or target == "int8":
        pieces = _codes(x, target, _runs(shape_of(x)[1], route))
        if is_float(mode.c) and any(piece.offsets is not None for piece in pieces):
            # Taken off rounded sums, an offset would leave their error behind: zeros would not be.
            raise UnsupportedError(f"{mode} cannot apply the zero points of {name} exactly")
        return pieces
    if step == "same":
        return [OperandPart(x)]
    dtype = by_name(target)
    if not isinstance(x, QuantizedRows):
        return [OperandPart(convert(x, dtype))]
    if step == "decode":
        decoded = decode_rows(x, by_name("float32" if target == "float32" else "float64"))
        return [OperandPart(convert(decoded, dtype))]
    terms = split(x, dtype, exact=step == "terms", name=name)
    return [
        OperandPart(term, 0, None if scales is None else tame(scales)) for term, scales in terms
    ]


def _runs(k: int, route: Route) -> list[slice]:
    """The stretches of K that one primitive product covers."""
    run = route.run or k
    longest = LONGEST_INT8_RUN if route.mode.c == "int32" else k
    return [
        slice(start, min(start + longest, first + run))
        for first in range(0, k, run)
        for start in range(first, min(first + run, k), longest)
    ]


def _codes(x: Matrix, target: str, runs: list[slice]) -> list[OperandPart]:
    if not isinstance(x, QuantizedRows):
        codes, offsets = _signed(x)
        return [OperandPart(codes[:, run], run.start, None, offsets) for run in runs]
    codes = x.data.view(np.int8) if x.format == "int8" else unpack_codes(x)
    pieces = []
    for run in runs:
        group = run.start // x.group_size
        part, zeros = codes[:, run], None
        if x.zero_points is not None and x.zero_points[:, group].any():
            zeros = x.zero_points[:, group].astype(np.int16)
            if target not in (x.format, "int4"):  # the wider type has room for code - zero
                part, zeros = part - zeros[:, None], None
        scales = x.scales[:, group]
        if target == "bfloat16":
            part, scales = _at_true_size(part, scales)
        part = convert(part, by_name("int8" if target == "int4" else target))
        pieces.append(OperandPart(part, run.start, tame(scales), zeros))
    return pieces


def _at_true_size(codes: Array, scales: Array) -> tuple[Array, Array]:
    """Move each scale's power of two into the codes, or bfloat16 sums could overflow needlessly."""
    scales = scales.astype(np.float32)
    powers = np.ldexp(np.float32(1), (np.frexp(scales)[1] - 1).clip(-100, 100))
    return codes * powers[:, None], scales / powers


def _signed(x: Array) -> tuple[Array, Array | None]:
    """Integers of up to 8 bits as int8, and the offsets that restore them."""
    if name_of(x.dtype) == "uint8":
        return (x ^ np.uint8(128)).view(np.int8), np.full(len(x), -128, np.int16)
    return x.astype(np.int8, copy=False), None


def restore(matrices: list[Array], type_name: str) -> Array:
    """A plain operand of that type, from the matrices of its pieces."""
    joined = matrices[0] if len(matrices) == 1 else np.concatenate(matrices, axis=1)
    if type_name == "uint8" and joined.dtype == np.int8:
        return joined.view(np.uint8) ^ np.uint8(128)
    if joined.dtype.kind == "c" and not type_name.startswith("complex"):
        joined = joined.real
    return convert(joined, by_name(type_name))


def tame(scales: Array) -> Array:
    """Scales as a OperandPart holds them."""
    scales = np.ascontiguousarray(scales, np.float32)
    if len(scales) == 1:  # a decoding step, where three calls of NumPy would show
        reach = abs(math.frexp(scales.item())[1])
    else:
        reach = np.abs(np.frexp(scales)[1]).max()
    return scales if reach <= 40 else scales.astype(np.float64)


def nbytes(piece: OperandPart, target: str) -> int:
    """What a piece's matrix takes on a device, before any padding."""
    x = piece.matrix
    if isinstance(x, QuantizedRows):
        return sum(part.nbytes for part in (x.data, x.scales, x.zero_points) if part is not None)
    return (x.size + 1) // 2 if target == "int4" else x.nbytes
