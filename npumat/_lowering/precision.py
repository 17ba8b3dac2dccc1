"""`compute=`: the losses that the caller allows, and that are the same on every device."""

from __future__ import annotations

import numpy as np

from npumat._dtypes import Array, is_float
from npumat._kernels.elementwise import quantize_rows, round_to_half
from npumat._lowering.operand_types import Matrix, OperandType
from npumat._quant import decode_rows
from npumat._quant.packing import row_blocks
from npumat.backend import QuantizedRows

COMPUTE = ("fast", "float16", "int8")
_BLOCK_ELEMENTS = 2**19


def type_after_compute(given: OperandType, compute: str | None) -> OperandType:
    """What `compute` turns a type into. Integers, and quantised arrays that fit, stay.

    So does all under "fast", where each device's route does the rounding (rounding.py).
    """
    if compute == "float16" and is_float(given.name):
        return OperandType("float16")
    fits = given.integers or (given.affine and given.group == 0)
    if compute == "int8" and (is_float(given.name) or given.quantized) and not fits:
        return OperandType("affine_int8")
    return given


def check_compute(given: OperandType, compute: str | None, name: str) -> None:
    if compute is not None and given.name.startswith("complex"):
        raise TypeError(f'{name} is {given.name}, so compute="{compute}" cannot apply')


def apply_compute(x: Matrix, given: OperandType, compute: str | None, name: str) -> Matrix:
    """`x`, whose type is `given`, in its `type_after_compute`."""
    check_compute(given, compute, name)
    if type_after_compute(given, compute) == given:
        return x
    if isinstance(x, QuantizedRows) or compute == "int8":
        return _per_row_int8(x, name)
    return to_half(x, name)


class HalfOverflowError(ValueError):
    """A value is too large for float16."""


def to_half(x: Array, name: str) -> Array:
    half, overflowed = round_to_half(x)
    if overflowed:
        raise HalfOverflowError(
            f'{name} has a finite value that compute="float16" would turn into inf '
            "(the largest is 65504); scale it down"
        )
    return half


def _to_int8(x: Array, name: str) -> tuple[Array, Array]:
    """The codes and scales of `quantize_rows`, unless no float32 scale is small enough."""
    codes, scales = quantize_rows(x)
    if x.itemsize > 4 and (scales <= 2.0**-149).any():
        raise ValueError(
            f'{name} has values that are all too small for compute="int8", whose scales are '
            "float32; scale it up"
        )
    return codes, scales


def _per_row_int8(x: Matrix, name: str) -> QuantizedRows:
    *leading, k = shape = x.shape
    if isinstance(x, np.ndarray) and x.size:
        codes, scales = _to_int8(x.reshape(-1, k), name)
    else:  # in blocks, since all of it in float32 would be many times its size
        codes, scales = np.empty(shape, np.int8), np.ones(leading, np.float32)
        for block in row_blocks(shape, _BLOCK_ELEMENTS):
            assert isinstance(x, QuantizedRows)
            part, part_scales = quantize_rows(decode_rows(x.select(block)).reshape(-1, k))
            codes[block].reshape(-1, k)[:], scales[block].reshape(-1)[:] = part, part_scales
    data = codes.view(np.uint8).reshape(shape)
    return QuantizedRows("int8", data, scales.reshape(*leading, 1), None, k, max(k, 1))
