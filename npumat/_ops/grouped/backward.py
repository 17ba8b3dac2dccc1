"""`grouped_matmul_backward`: a backend's own operation, or two plain products an expert."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from npumat import _arguments as arguments
from npumat._arguments import OptionTypes
from npumat._arrays import check_size
from npumat._devices.connection import Connection
from npumat._devices.names import DeviceLike, parse
from npumat._devices.registry import choose
from npumat._dtypes import Array, DType, name_of
from npumat._engine.observation import observed
from npumat._engine.plan import Call, Signature, signature
from npumat._engine.ranking import ranking_for
from npumat._engine.run import run
from npumat._engine.weight import DeviceWeight
from npumat._kernels.elementwise import convert
from npumat._lowering.epilogue import NO_EPILOGUE
from npumat._lowering.operand_types import Matrix, type_of
from npumat._lowering.precision import apply_compute
from npumat._ops.grouped.job import Job, check_job, floats
from npumat._ops.grouped.native import native_backward
from npumat._ops.grouped.weights import Weights, check_weights
from npumat._quant import decode_rows
from npumat.backend import QuantizedRows


def grouped_matmul_backward(
    x: Any,
    w: Any,
    grad: Any,
    row_experts: Any = None,
    *,
    offsets: Any = None,
    out_dtype: Any = None,
    compute: Any = None,
    strategy: str = "auto",
    device: DeviceLike = None,
) -> tuple[Array, Array]:
    """The gradients of `grouped_matmul` for `grad` [M,N]: dinput in x's type, dweights in float32.

    Padding rows and experts without rows get exact zeros. dweights is one array [E,N,K], even if
    `w` is a list. Quantised experts are decoded one at a time.
    """
    choice = parse(device)
    types = arguments.options(None, out_dtype, compute, strategy).types
    weights = check_weights(w)
    shape = weights.shape
    job = check_job(x, shape, weights.type, row_experts, offsets, types)
    grads = floats(grad, "grad")
    if grads.shape != (job.rows, shape[1]):
        raise ValueError(f"grad must have shape {(job.rows, shape[1])}, not {grads.shape}")
    check_size(shape, 4, "dweights")
    backward = partial(_backward, weights, job.routing.gather(grads), types)
    order = ranking_for(choice, job.work(shape, kept=False)).order  # as for the forward pass
    dinput, dweights = observed(choose(order, backward, job), choice)
    return job.routing.scatter(dinput, job.rows), dweights


def _backward(
    w: Weights, grad: Array, types: OptionTypes, connection: Connection, job: Job
) -> tuple[Array, Array]:
    def signature_for(b: Array, out: Array) -> Signature:
        wanted = types._replace(out_dtype=name_of(out.dtype))
        return signature(type_of(grad), type_of(b), b.shape[-1], wanted, "grad")

    def multiply(a: Array, b: Array, name: str, out: Array) -> None:
        weight = DeviceWeight(connection, apply_compute(b, type_of(b), types.compute, name))
        run(weight, a, Call(signature_for(b, out)), NO_EPILOGUE, out)

    dweights = np.zeros(w.shape, np.float32)
    connection.require_route(signature_for(job.x, dweights).request)
    alike = len(job.x) and grad.dtype == job.x.dtype
    if alike and (native := native_backward(connection, job, w, grad)):
        dweights[job.routing.experts] = native[1]
        return native[0], dweights
    dinput = np.empty(job.x.shape, job.signature.dtype)
    for index, rows in job.routing.groups():
        multiply(grad[rows], _dense(w.matrix(index), grad.dtype).T, "w", dinput[rows])
        multiply(grad[rows].T, job.x[rows].T, "x", dweights[index])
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
