"""`grouped_matmul`: a backend's own operation if it has one, else a plain product an expert."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from npumat import _arguments as arguments
from npumat._devices.device import Device
from npumat._devices.registry import DeviceLike, choose, parse
from npumat._dtypes import Array
from npumat._engine.weight import Product
from npumat._lowering.batches import take
from npumat._lowering.epilogue import Epilogue, finish
from npumat._lowering.operand_types import Matrix
from npumat._lowering.precision import reduce
from npumat._lowering.routes import Request
from npumat._ops.grouped.job import Job, check_job, check_weights
from npumat._ops.grouped.native import has_experts, is_native, load_experts, used_experts


def grouped_matmul(
    x: Any,
    w: Any,
    row_experts: Any = None,
    *,
    offsets: Any = None,
    out_dtype: Any = None,
    compute: str | None = None,
    strategy: str = "auto",
    device: DeviceLike = None,
) -> Array:
    """y[m] = w[expert of row m] @ x[m], for x [M,K] and w [E,N,K], in x's type.

    `row_experts` [M] names each row's expert; an id out of range gives a zero row. `offsets`
    [E+1] does the same for rows that are sorted by expert. `w` may be quantised along K.
    """
    choice = parse(device)
    options = arguments.settings(None, out_dtype, compute, strategy, None, None)
    weights = check_weights(w)
    job = check_job(x, weights.shape, weights.form, row_experts, offsets, options)

    def run(found: Device) -> Array:
        next(found._sound_routes(job.need))
        if len(job.x) and is_native(job, weights.form) and has_experts(found, job.x, strategy):
            resident = load_experts(
                found, used_experts(weights.matrix, job.routing), strategy, False
            )
            if resident is not None:
                try:
                    y: Array = resident.multiply(job.x, job.routing.offsets)
                    return y
                finally:
                    resident.close()
        return by_expert(job, weights.shape[1], partial(_expert, found, weights.matrix, compute))

    return job.routing.scatter(choose(choice, run)[0], job.rows)


def _expert(device: Device, w: Matrix, compute: str | None, expert: int) -> Product:
    return Product(device, reduce(take(w, expert), compute, "w"))


def by_expert(job: Job, n: int, expert: Callable[[int], Product]) -> Array:
    y = np.empty((len(job.x), n), job.epilogue.dtype)
    x = reduce(job.x, job.compute, "x")
    for index, rows in job.routing.groups():
        multiply_into(y[rows], expert(index), take(x, rows), job.need, job.epilogue)
    return y


def multiply_into(
    out: Array, product: Product, a: Matrix, need: Request, epilogue: Epilogue
) -> None:
    finish(product.sums(a, need, out), epilogue, out)
