"""A backend's own grouped operations: when they can serve, and their first-use checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from npumat._devices.connection import Connection
from npumat._devices.first_use import check_backward, check_experts
from npumat._devices.guard import Guard
from npumat._devices.weight_handle import WeightHandle
from npumat._dtypes import Array, DType, name_of
from npumat._engine.plan import Signature
from npumat._ops.grouped.job import Job
from npumat._ops.grouped.routing import Routing
from npumat._ops.grouped.weights import Weights


def is_native(signatures: Sequence[Signature]) -> bool:
    """Whether a backend's own operation could serve these experts, which must be of one type.

    Autotune chooses among plain products.
    """
    signature = signatures[0]
    a, b = signature.request[:2]
    plain = signature.compute is None and not signature.autotune
    return plain and a.name == b.name == name_of(signature.dtype) and len(set(signatures)) == 1


def load_experts(
    connection: Connection,
    signatures: Sequence[Signature],
    w: Weights,
    routing: Routing | None = None,
) -> WeightHandle | None:
    """The experts that `routing` uses, for one call; or all of them, to keep."""
    if not _offers(connection, signatures, "the grouped product", check_experts):
        return None
    load, strategy = connection.backend.load_experts, signatures[0].request.strategy
    used = w.stack(routing.experts.tolist() if routing else range(w.shape[0]))
    return connection.load(partial(load, used, strategy, keep=routing is None))


def native_backward(
    connection: Connection, job: Job, w: Weights, grad: Array
) -> tuple[Array, Array] | None:
    if not _offers(connection, job.signatures, "the grouped backward pass", check_backward):
        return None
    arguments = job.x, w.stack(job.routing.experts.tolist()), grad, job.routing.offsets
    strategy = job.signature.request.strategy
    return connection.call(connection.backend.grouped_backward, *arguments, strategy)


def _offers(
    connection: Connection,
    signatures: Sequence[Signature],
    what: str,
    check: Callable[[Guard, DType], bool],
) -> bool:
    dtype = signatures[0].dtype
    what = f"{what} in {name_of(dtype)}"
    return is_native(signatures) and not connection.check_once(what, check, dtype)
