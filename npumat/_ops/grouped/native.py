"""A backend's own grouped operations: when they can serve, and their first-use checks."""

from __future__ import annotations

from functools import partial
from typing import Any

from npumat._devices.device import Device
from npumat._devices.first_use import check_backward, check_experts
from npumat._devices.guard import WeightHandle
from npumat._dtypes import Array, name_of
from npumat._lowering.operand_types import OperandType
from npumat._ops.grouped.job import Job
from npumat._ops.grouped.routing import Routing
from npumat.backend import Backend


def is_native(job: Job, w: OperandType) -> bool:
    """Whether a backend's own grouped product could serve: one type throughout."""
    return job.compute is None and name_of(job.x.dtype) == name_of(job.epilogue.dtype) == w.type


def used_experts(w: Any, routing: Routing) -> Array:
    used: Array = w if len(routing.experts) == len(w) else w[routing.experts]
    return used


def load_experts(device: Device, w: Any, strategy: str, keep: bool) -> WeightHandle | None:
    return device._guard.load(partial(device._backend.load_experts, w, strategy, keep=keep))


def has_experts(device: Device, sample: Any, strategy: str) -> bool:
    check = partial(check_experts, device._guard, sample.dtype)
    what = f"the grouped product in {sample.dtype.name}"
    return _overrides(device, "load_experts", strategy) and not device._judge(what, check)


def native_backward(device: Device, job: Job, w: Any, grad: Array) -> tuple[Array, Array] | None:
    strategy, what = job.need.strategy, f"the grouped backward pass in {w.dtype.name}"
    check = partial(check_backward, device._guard, job.x.dtype)
    if not _overrides(device, "grouped_backward", strategy) or device._judge(what, check):
        return None
    backward, used = device._backend.grouped_backward, used_experts(w, job.routing)
    return device._guard.call(backward, job.x, used, grad, job.routing.offsets, strategy)


def _overrides(device: Device, method: str, strategy: str) -> bool:
    """Whether to ask the backend at all. Autotune chooses among plain products."""
    own = getattr(type(device._backend), method) is not getattr(Backend, method)
    return own and strategy != "autotune"
