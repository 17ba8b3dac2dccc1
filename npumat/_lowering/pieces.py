"""Turns an operand into the matrices that a route hands to the device."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from npumat._dtypes import Array, by_name, name_of
from npumat._kernels.elementwise import convert
from npumat._lowering.forms import Matrix, shape_of
from npumat._lowering.routes import Step
from npumat._lowering.terms import split
from npumat._quant import decode_rows, unpack_codes
from npumat._quant.rows import Rows

#: The longest K whose int8 sums always fit int32.
LONGEST_INT8_RUN = (2**31 - 1) // 128**2


class Piece(NamedTuple):
    """A part of an operand: (matrix - offsets[:, None]) * scales[:, None], from `start` along K.

    The operand is the sum of its pieces.
    """

    matrix: Matrix
    start: int = 0
    #: float32, or float64 where float32 could overflow between the two operands' scales.
    scales: Array | None = None
    offsets: Array | None = None


def run_length(run: int, c_type: str, k: int) -> int:
    """The run along K that one primitive product covers."""
    run = run or k
    if c_type == "int32" and run > LONGEST_INT8_RUN:
        if run == k:
            return LONGEST_INT8_RUN
        return next(n for n in range(LONGEST_INT8_RUN, 0, -1) if run % n == 0)
    return run


def encode(x: Matrix, step: Step, target: str, run: int, name: str) -> list[Piece]:
    """The pieces of a 2-D operand. `run` comes from `run_length`."""
    if step == "codes" or target == "int8":
        return _codes(x, target, run)
    if step == "same":
        return [Piece(x)]
    dtype = by_name(target)
    if not isinstance(x, Rows):
        return [Piece(convert(x, dtype))]
    if step == "decode":
        decoded = decode_rows(x, by_name("float32" if target == "float32" else "float64"))
        return [Piece(convert(decoded, dtype))]
    terms = split(x, dtype, exact=step == "terms", name=name)
    return [Piece(term, 0, None if scales is None else _tame(scales)) for term, scales in terms]


def _codes(x: Matrix, target: str, run: int) -> list[Piece]:
    starts = range(0, shape_of(x)[1], run)
    if not isinstance(x, Rows):
        codes, offsets = _signed(x)
        return [Piece(codes[:, k : k + run], k, None, offsets) for k in starts]
    codes = x.data.view(np.int8) if x.format == "int8" else unpack_codes(x)
    pieces = []
    for k in starts:
        group = k // x.group_size
        part, zeros = codes[:, k : k + run], None
        if x.zero_points is not None and x.zero_points[:, group].any():
            zeros = x.zero_points[:, group].astype(np.int16)
            if target not in (x.format, "int4"):  # the wider type has room for code - zero
                part, zeros = part - zeros[:, None], None
        part = convert(part, by_name("int8" if target == "int4" else target))
        pieces.append(Piece(part, k, _tame(x.scales[:, group]), zeros))
    return pieces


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


def _tame(scales: Array) -> Array:
    scales = np.ascontiguousarray(scales, np.float32)
    exponents = np.frexp(scales)[1]
    return scales if np.abs(exponents).max() <= 40 else scales.astype(np.float64)


def nbytes(piece: Piece, target: str) -> int:
    """What a piece's matrix takes on a device, before any padding."""
    x = piece.matrix
    if isinstance(x, Rows):
        return sum(part.nbytes for part in (x.data, x.scales, x.zero_points) if part is not None)
    return (x.size + 1) // 2 if target == "int4" else x.nbytes
