"""Turns an operand into the matrices that a route hands to the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from npumat._dtypes import Array, DType, by_name, is_float, name_of
from npumat._errors import UnsupportedError
from npumat._kernels.elementwise import convert, quantize_rows
from npumat._lowering.half_split import split
from npumat._lowering.operand_types import Matrix, OperandType
from npumat._lowering.precision import apply_compute, to_half, type_after_compute
from npumat._lowering.rounding import grouped_int8, normalized, rotated_int8, to_float32
from npumat._lowering.routes import AS_CODES, Route
from npumat._lowering.slicing import arrays_of
from npumat._quant import decode_rows, unpack_codes
from npumat._quant.kernel_inputs import flattened
from npumat.backend import QuantizedRows

#: The longest K whose int8 sums always fit int32.
LONGEST_INT8_RUN = (2**31 - 1) // 128**2
_INT8, _FLOAT32 = np.dtype(np.int8), np.dtype(np.float32)


#: (matrix, start, scales, offsets) stands for (matrix - offsets[..., None]) * scales[..., None],
#: from `start` along K. An operand is the sum of its parts. The matrix is [..., rows, run], and the
#: scales are C-contiguous float32. A named tuple would take longer to make than a small product.
OperandPart: TypeAlias = "tuple[Any, int, Array | None, Array | None]"
#: Gives an operand's parts; UnsupportedError if its values rule the route out.
Encoder: TypeAlias = "Callable[[Any], list[OperandPart]]"


def encoder(route: Route, side: Literal["a", "b"]) -> Encoder:
    """How `route` takes operand `side`."""
    mode = route.mode
    step, target = (route.a, mode.a) if side == "a" else (route.b, mode.b)
    by_row = side == "a" and step == "codes" and target == "int8" and not route.run

    def as_codes(x: Any) -> list[OperandPart]:
        int8 = by_row and isinstance(x, QuantizedRows) and x.format == "int8"
        if int8 and x.zero_points is None and x.length <= LONGEST_INT8_RUN:  # as it is stored
            scales = np.ascontiguousarray(x.scales[..., 0], _FLOAT32)
            return [(x.data.view(_INT8), 0, scales, None)]
        parts = _codes(x, target, _runs(x.shape[-1], route), scaled=step == "codes")
        if is_float(mode.c) and any(offsets is not None for *_, offsets in parts):
            # Taken off rounded sums, an offset would leave their error behind: zeros would not be.
            raise UnsupportedError(f"{mode} cannot apply the zero points of {side} exactly")
        return parts

    def rotated(x: Matrix) -> list[OperandPart]:
        codes, scales = rotated_int8(x, side)
        if codes.shape[-1] <= LONGEST_INT8_RUN:
            return [(codes, 0, scales, None)]
        return [(codes[..., run], run.start, scales, None) for run in _runs(x.shape[-1], route)]

    def as_halves(x: Matrix) -> list[OperandPart]:
        halves, scales = normalized(x, by_name(target), side)
        return [(halves, 0, scales, None)]

    if step == "normalize":
        return as_halves
    if step == "rotate":
        return rotated
    if step == "groups":
        return lambda x: [(grouped_int8(x, side), 0, None, None)]
    if step == "narrow":
        return lambda x: [(to_float32(x, side), 0, None, None)]
    if step in AS_CODES or target == "int8":
        return as_codes
    if step == "same":
        return lambda x: [(x, 0, None, None)]
    # The type is looked up only in use: a route that is never taken must not import ml_dtypes.
    if step == "widen":
        return lambda x: [(convert(x, by_name(target)), 0, None, None)]
    if step == "decode":
        exact = by_name("float32" if target == "float32" else "float64")
        return lambda x: [(convert(decode_rows(x, exact), by_name(target)), 0, None, None)]
    return lambda x: _terms(x, by_name(target), step == "terms", side)


def activation_encoder(
    route: Route, given: OperandType, compute: str | None, name: str, long: bool
) -> Encoder:
    """As `encoder` for A, which is of type `given`, and has not yet been through `compute`.

    `long` says that K is over LONGEST_INT8_RUN.
    """
    encode = encoder(route, "a")
    if type_after_compute(given, compute) == given:
        return encode
    if compute == "float16":
        return lambda x: encode(to_half(x, name))
    narrow = not given.quantized and given.name != "float64"  # so every row has a float32 scale
    one_part = narrow and route.mode.a == "int8" and not (long or route.run)

    def as_int8(x: Any) -> list[OperandPart]:
        if one_part and x.ndim == 2:
            codes, scales = quantize_rows(x)
            return [(codes, 0, scales, None)]
        return encode(apply_compute(x, given, compute, name))

    return as_int8


def _terms(x: QuantizedRows, dtype: DType, exact: bool, side: str) -> list[OperandPart]:
    return [
        (term.reshape(x.shape), 0, scales if scales is None else scales.reshape(x.shape[:-1]), None)
        for term, scales in split(flattened(x), dtype, exact=exact, name=side)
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


def _codes(x: Matrix, target: str, runs: list[slice], *, scaled: bool) -> list[OperandPart]:
    if not isinstance(x, QuantizedRows):
        codes, offsets = _signed(x)
        return [(codes[..., run], run.start, None, offsets) for run in runs]
    codes, parts = unpack_codes(x), []
    for run in runs:
        group = run.start // x.group_size
        matrix, zeros = codes[..., run], None
        if x.zero_points is not None and x.zero_points[..., group].any():
            zeros = x.zero_points[..., group].astype(np.int16)
            if target not in (x.format, "int4"):  # the wider type has room for code - zero
                matrix, zeros = matrix - zeros[..., None], None
        scales = x.scales[..., group].astype(np.float32, order="C")  # a copy, which may be kept
        if target == "bfloat16":
            matrix, scales = _at_true_size(matrix, scales)
        matrix = convert(matrix, by_name("int8" if target == "int4" else target))
        parts.append((matrix, run.start, scales if scaled else None, zeros))
    return parts


def _at_true_size(codes: Array, scales: Array) -> tuple[Array, Array]:
    """Move each scale's power of two into the codes, or bfloat16 sums could overflow needlessly."""
    powers = np.ldexp(np.float32(1), (np.frexp(scales)[1] - 1).clip(-100, 100))
    return codes * powers[..., None], scales / powers


def _signed(x: Array) -> tuple[Array, Array | None]:
    """Integers of up to 8 bits as int8, and the offsets that restore them."""
    if name_of(x.dtype) == "uint8":
        return (x ^ np.uint8(128)).view(np.int8), np.full(x.shape[:-1], -128, np.int16)
    return x.astype(np.int8, copy=False), None


def restore(matrices: list[Array], type_name: str) -> Array:
    """A plain operand of that type, from the matrices of its parts."""
    joined = matrices[0] if len(matrices) == 1 else np.concatenate(matrices, axis=-1)
    if type_name == "uint8" and joined.dtype == np.int8:
        return joined.view(np.uint8) ^ np.uint8(128)
    if joined.dtype.kind == "c" and not type_name.startswith("complex"):
        joined = joined.real
    return convert(joined, by_name(type_name))


def nbytes(x: Any, target: str) -> int:
    """What a part's matrix would take on a device, before any padding; or what its handle takes."""
    if isinstance(x, QuantizedRows):
        return sum(y.nbytes for y in arrays_of(x))
    if not isinstance(x, np.ndarray):
        return int(x.nbytes)
    *batch, rows, k = x.shape
    return int(math.prod(batch) * ((rows * k + 1) // 2) if target == "int4" else x.nbytes)
