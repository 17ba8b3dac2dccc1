"""`grouped_matmul`: a backend's own operation if it has one, else a plain product an expert."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from npumat import _arguments as arguments
from npumat._devices.connection import Connection
from npumat._devices.names import DeviceLike, parse
from npumat._dtypes import Array
from npumat._engine.plan import Call
from npumat._engine.ranking import ranking_for
from npumat._engine.run import run
from npumat._engine.weight import DeviceWeight
from npumat._lowering.batches import take
from npumat._lowering.epilogue import NO_EPILOGUE
from npumat._lowering.precision import apply_compute
from npumat._ops.grouped.job import Job, check_job, check_weights
from npumat._ops.grouped.native import load_experts


def grouped_matmul(
    x: Any,
    w: Any,
    row_experts: Any = None,
    *,
    offsets: Any = None,
    out_dtype: Any = None,
    compute: Any = None,
    strategy: str = "auto",
    device: DeviceLike = None,
) -> Array:
    """y[m] = w[expert of row m] @ x[m], for x [M,K] and w [E,N,K], in x's type.

    `row_experts` [M] names each row's expert; an id out of range gives a zero row. `offsets`
    [E+1] does the same for rows that are sorted by expert. `w` may be quantised along K.
    """
    choice = parse(device)
    types = arguments.options(None, out_dtype, compute, strategy).types
    w, given, shape = check_weights(w)
    job = check_job(x, shape, given, row_experts, offsets, types)

    def multiply(connection: Connection, job: Job) -> Array:
        def expert(index: int) -> DeviceWeight:
            return DeviceWeight(connection, apply_compute(take(w, index), given, compute, "w"))

        connection.require_route(job.signature.request)
        if len(job.x) and (native := load_experts(connection, job.signature, w, job.routing)):
            with closing(native):
                y: Array = native.multiply(job.x, job.routing.offsets)
                return y
        return by_expert(job, shape[1], expert)

    y = ranking_for(choice, job.work(shape, kept=False)).choose(multiply, job)[0]
    return job.routing.scatter(y, job.rows)


def by_expert(job: Job, n: int, expert: Callable[[int], DeviceWeight]) -> Array:
    y, call = np.empty((len(job.x), n), job.signature.dtype), Call(job.signature)
    for index, rows in job.routing.groups():
        run(expert(index), job.x[rows], call, NO_EPILOGUE, y[rows])
    return y
