"""`grouped_matmul_backward`: a backend's own operation, or two plain products an expert."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from npumat import _arguments as arguments
from npumat._arrays import check_size
from npumat._devices.device import Device
from npumat._devices.registry import DeviceLike, choose, parse
from npumat._dtypes import Array, DType
from npumat._engine.weight import Product
from npumat._kernels.elementwise import convert
from npumat._lowering.batches import take
from npumat._lowering.epilogue import Epilogue
from npumat._lowering.operand_types import Matrix, OperandType, shape_of, type_of
from npumat._lowering.precision import reduce, type_after_compute
from npumat._lowering.routes import Request
from npumat._ops.grouped.forward import multiply_into
from npumat._ops.grouped.job import Job, check_job, check_weights, floats
from npumat._ops.grouped.native import is_native, native_backward
from npumat._quant import decode_rows
from npumat._quant.rows import QuantizedRows

_FLOAT32 = Epilogue(np.dtype(np.float32))


def grouped_matmul_backward(
    x: Any,
    w: Any,
    grad: Any,
    row_experts: Any = None,
    *,
    offsets: Any = None,
    out_dtype: Any = None,
    compute: str | None = None,
    strategy: str = "auto",
    device: DeviceLike = None,
) -> tuple[Array, Array]:
    """The gradients of `grouped_matmul` for `grad` [M,N]: dinput in x's type, dweights in float32.

    Padding rows and experts without rows get exact zeros.
    """
    choice = parse(device)
    options = arguments.settings(None, out_dtype, compute, strategy, None, None)
    weights = check_weights(w)
    job = check_job(x, weights.shape, weights.form, row_experts, offsets, options)
    grads = floats(grad, "grad")
    if grads.shape != (job.rows, weights.shape[1]):
        raise ValueError(f"grad must have shape {(job.rows, weights.shape[1])}, not {grads.shape}")
    check_size(weights.shape, 4, "dweights")
    run = partial(_backward, job, weights.matrix, job.routing.gather(grads), options)
    (dinput, dweights), _ = choose(choice, run)
    return job.routing.scatter(dinput, job.rows), dweights


def _backward(
    job: Job, w: Matrix, grad: Array, options: arguments.Settings, device: Device
) -> tuple[Array, Array]:
    def need(b: OperandType, epilogue: Epilogue) -> Request:
        a = type_after_compute(type_of(grad), job.compute)
        return arguments.need(a, type_after_compute(b, job.compute), options, epilogue)

    def multiply(out: Array, a: Array, b: Array, name: str, epilogue: Epilogue) -> None:
        product = Product(device, reduce(b, job.compute, name))
        multiply_into(
            out, product, reduce(a, job.compute, "grad"), need(type_of(b), epilogue), epilogue
        )

    next(device._sound_routes(need(type_of(job.x), _FLOAT32)))
    dweights = np.zeros(shape_of(w), np.float32)
    if len(job.x) and grad.dtype == job.x.dtype and is_native(job, type_of(w)):
        native = native_backward(device, job, w, grad)
        if native is not None:
            dweights[job.routing.experts] = native[1]
            return native[0], dweights
    dinput = np.empty(job.x.shape, job.epilogue.dtype)
    for index, rows in job.routing.groups():
        multiply(dinput[rows], grad[rows], _dense(take(w, index), grad.dtype).T, "w", job.epilogue)
        multiply(dweights[index], grad[rows].T, job.x[rows].T, "x", _FLOAT32)
    return dinput, dweights


def _dense(expert: Matrix, dtype: DType) -> Array:
    """An expert as floats, of `dtype` if that loses nothing.

    The gradient sums over N, which a quantised expert's scales do not run along.
    """
    if not isinstance(expert, QuantizedRows):
        return expert
    if dtype == np.float64:
        return decode_rows(expert, dtype)
    values = decode_rows(expert)
    narrow = convert(values, dtype)
    if expert.scales.dtype == dtype:  # an affine weight may be rounded to its scales' type
        return narrow if np.array_equal(np.isinf(narrow), np.isinf(values)) else values
    exact = np.array_equal(convert(narrow, values.dtype), values, equal_nan=True)
    return narrow if exact else values
