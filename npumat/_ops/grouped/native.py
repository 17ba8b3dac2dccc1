"""A backend's own grouped operations: when they can serve, and their first-use checks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from npumat._devices.connection import Connection
from npumat._devices.first_use import check_backward, check_experts
from npumat._devices.guard import Guard
from npumat._devices.weight_handle import WeightHandle
from npumat._dtypes import Array, DType, name_of
from npumat._engine.plan import Signature
from npumat._ops.grouped.job import Job
from npumat._ops.grouped.routing import Routing


def is_native(signature: Signature) -> bool:
    """Whether a backend's own operation could serve. Autotune chooses among plain products."""
    a, b = signature.request[:2]
    plain = signature.compute is None and not signature.autotune
    return plain and a.name == b.name == name_of(signature.dtype)


def load_experts(
    connection: Connection, signature: Signature, w: Any, routing: Routing | None = None
) -> WeightHandle | None:
    """The experts that `routing` uses, for one call; or all of them, to keep."""
    if not _offers(connection, signature, "the grouped product", check_experts):
        return None
    load, strategy = connection.backend.load_experts, signature.request.strategy
    used = _used(w, routing) if routing else w
    return connection.load(partial(load, used, strategy, keep=routing is None))


def native_backward(
    connection: Connection, job: Job, w: Any, grad: Array
) -> tuple[Array, Array] | None:
    if not _offers(connection, job.signature, "the grouped backward pass", check_backward):
        return None
    arguments = job.x, _used(w, job.routing), grad, job.routing.offsets
    strategy = job.signature.request.strategy
    return connection.call(connection.backend.grouped_backward, *arguments, strategy)


def _offers(
    connection: Connection, signature: Signature, what: str, check: Callable[[Guard, DType], bool]
) -> bool:
    what = f"{what} in {name_of(signature.dtype)}"
    return is_native(signature) and not connection.check_once(what, check, signature.dtype)


def _used(w: Array, routing: Routing) -> Array:
    return w if len(routing.experts) == len(w) else w[routing.experts]
