"""`compute=`: the only losses that we inflict on an operand, and only when the caller asks."""

from __future__ import annotations

import numpy as np

from npumat._dtypes import Array, is_float
from npumat._kernels.elementwise import quantize_rows, round_to_half
from npumat._lowering.forms import Form, Matrix, form_of
from npumat._quant import decode_rows
from npumat._quant.rows import Rows

COMPUTE = ("float16", "int8")


def reduced_form(form: Form, compute: str | None) -> Form:
    """What `compute` turns a form into. Integers, and quantised arrays that fit, stay."""
    if compute == "float16" and is_float(form.type):
        return Form("float16")
    fits = form.affine and form.group == 0
    if compute == "int8" and (is_float(form.type) or form.quantized) and not fits:
        return Form("affine_int8")
    return form


def reduce(x: Matrix, compute: str | None, name: str) -> Matrix:
    """`x` in its `reduced_form`."""
    if compute is None:
        return x
    form = form_of(x)
    if form.type.startswith("complex"):
        raise TypeError(f'{name} is {form.type}, so compute="{compute}" cannot apply')
    if reduced_form(form, compute) == form:
        return x
    if isinstance(x, Rows):
        return _per_row_int8(decode_rows(x))
    if compute == "int8":
        return _per_row_int8(x)
    half, overflowed = round_to_half(x)
    if overflowed:
        raise ValueError(
            f'{name} has a finite value that compute="float16" would turn into inf '
            "(the largest is 65504); scale it down"
        )
    return half


def _per_row_int8(x: Array) -> Rows:
    *leading, k = x.shape
    if x.size:
        codes, scales = quantize_rows(x.reshape(-1, k))
    else:
        codes, scales = np.zeros(x.shape, np.int8), np.ones(leading, np.float32)
    data = np.ascontiguousarray(codes).view(np.uint8).reshape(x.shape)
    return Rows("int8", data, scales.reshape(*leading, 1), None, k, max(k, 1))
