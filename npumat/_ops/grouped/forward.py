"""`grouped_matmul`: a backend's own operation if it has one, else a plain product an expert."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import numpy as np

from npumat import _arguments as arguments
from npumat._devices.connection import Connection
from npumat._devices.names import DeviceLike, parse
from npumat._dtypes import Array
from npumat._engine.observation import observed
from npumat._engine.plan import Call, Signature
from npumat._engine.ranking import ranking_for
from npumat._engine.run import run
from npumat._engine.weight import DeviceWeight
from npumat._lowering.epilogue import NO_EPILOGUE
from npumat._ops.grouped.job import Job, check_job
from npumat._ops.grouped.native import load_experts
from npumat._ops.grouped.weights import check_weights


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
    [E+1] does the same for rows that are sorted by expert. `w` may be quantised along K, and
    may be a list of matrices [N,K], each plain or quantised in its own way. If those with
    rows are floats of x's type, they are stacked for a device that has a grouped product.
    """
    choice = parse(device)
    types = arguments.options(None, out_dtype, compute, strategy).types
    weights = check_weights(w)
    shape = weights.shape
    job = check_job(x, shape, weights.type, row_experts, offsets, types)

    def multiply(connection: Connection, job: Job) -> Array:
        def expert(index: int) -> DeviceWeight:
            return DeviceWeight(connection, weights.matrix(index, types.compute))

        require_routes(connection, job.signatures)
        if len(job.x) and (
            native := load_experts(connection, job.signatures, weights, job.routing)
        ):
            with closing(native):
                y: Array = native.multiply(job.x, job.routing.offsets)
                return y
        return by_expert(job, shape[1], expert)

    work = job.work(shape, kept=False)
    y = observed(ranking_for(choice, work).choose(multiply, job), choice, work)
    return job.routing.scatter(y, job.rows)


def require_routes(connection: Connection, signatures: Iterable[Signature]) -> None:
    """A device that cannot take one of the experts refuses before any is multiplied."""
    for signature in dict.fromkeys(signatures):
        connection.require_route(signature.request)


def by_expert(job: Job, n: int, expert: Callable[[int], DeviceWeight]) -> Array:
    y = np.empty((len(job.x), n), job.signature.dtype)
    calls = {signature: Call(signature) for signature in set(job.signatures)}
    for (index, rows), signature in zip(job.routing.groups(), job.signatures, strict=False):
        run(expert(index), job.x[rows], calls[signature], NO_EPILOGUE, y[rows])
    return y
