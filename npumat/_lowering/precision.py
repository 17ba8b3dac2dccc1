"""`compute=`: the only losses that we inflict on an operand, and only when the caller asks."""

from __future__ import annotations

import numpy as np

from npumat._dtypes import Array, is_float
from npumat._kernels.elementwise import quantize_rows, round_to_half
from npumat._lowering.operand_types import Matrix, OperandType, shape_of, type_of
from npumat._quant import decode_rows
from npumat._quant.packing import row_blocks
from npumat._quant.rows import QuantizedRows

COMPUTE = ("float16", "int8")
_BLOCK_ELEMENTS = 2**19


def type_after_compute(form: OperandType, compute: str | None) -> OperandType:
    """What `compute` turns a form into. Integers, and quantised arrays that fit, stay."""
    if compute == "float16" and is_float(form.type):
        return OperandType("float16")
    fits = form.affine and form.group == 0
    if compute == "int8" and (is_float(form.type) or form.quantized) and not fits:
        return OperandType("affine_int8")
    return form


def reduce(x: Matrix, compute: str | None, name: str) -> Matrix:
    """`x` in its `type_after_compute`."""
    if compute is None:
        return x
    form = type_of(x)
    if form.type.startswith("complex"):
        raise TypeError(f'{name} is {form.type}, so compute="{compute}" cannot apply')
    if type_after_compute(form, compute) == form:
        return x
    return (
        _per_row_int8(x) if isinstance(x, QuantizedRows) or compute == "int8" else to_half(x, name)
    )


def to_half(x: Array, name: str) -> Array:
    half, overflowed = round_to_half(x)
    if overflowed:
        raise ValueError(
            f'{name} has a finite value that compute="float16" would turn into inf '
            "(the largest is 65504); scale it down"
        )
    return half


def _per_row_int8(x: Matrix) -> QuantizedRows:
    *leading, k = shape = shape_of(x)
    if isinstance(x, np.ndarray) and x.size:
        codes, scales = quantize_rows(x.reshape(-1, k))
    else:  # in blocks, since all of it in float32 would be many times its size
        codes, scales = np.empty(shape, np.int8), np.ones(leading, np.float32)
        for block in row_blocks(shape, _BLOCK_ELEMENTS):
            assert isinstance(x, QuantizedRows)
            part, part_scales = quantize_rows(decode_rows(x.select(block)).reshape(-1, k))
            codes[block].reshape(-1, k)[:], scales[block].reshape(-1)[:] = part, part_scales
    data = codes.view(np.uint8).reshape(shape)
    return QuantizedRows("int8", data, scales.reshape(*leading, 1), None, k, max(k, 1))
