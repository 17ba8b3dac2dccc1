"""Running npumat inside torch: its tensors, autograd, compiler and threads."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

from npumat._dtypes import Array, by_name
from npumat._ffi.fork import after_fork
from npumat._kernels.loader import native

T = TypeVar("T")
_forked = False


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == by_name("bfloat16"):
        return torch.from_numpy(array.view(by_name("int16"))).view(torch.bfloat16)
    return torch.from_numpy(array)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Inference(torch.autograd.Function):  # type: ignore[misc]
    """Runs with gradients on, as plain `model(x)` does, but never gives a silently wrong one."""

    @staticmethod
    def forward(_context: Any, call: Callable[..., torch.Tensor], *inputs: Any) -> torch.Tensor:
        trace = torch._C._get_tracing_state()  # which records this function as one step
        torch._C._set_tracing_state(None)
        try:
            return call(*inputs).detach()  # autograd would forbid changing a view in place
        finally:
            torch._C._set_tracing_state(trace)

    @staticmethod
    def backward(_context: Any, _grad: torch.Tensor) -> None:
        raise RuntimeError("an offloaded layer is for inference, and has no gradient")


def is_differentiated(tensors: list[torch.Tensor]) -> bool:
    backward = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return bool(backward or torch.autograd.forward_ad._current_level >= 0)


def uncompiled(function: Callable[..., T]) -> Callable[..., T]:
    """As `torch.compiler.disable`, without the seconds that importing the compiler takes."""
    disabled = torch._disable_dynamo(function)

    def call(*args: Any) -> T:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args)

    return call


def on_torch_threads(call: Callable[..., T], *args: Any) -> T:
    """Its kernels run on torch's OpenMP threads, which spin after a job and so hold the cores."""
    pool = native("pool")
    if pool is None or _forked:  # OpenMP's threads do not survive a fork
        return call(*args)
    try:
        pool.use_team(_start_team(), torch.get_num_threads())
        return call(*args)
    finally:
        pool.use_team(0, 0)


@cache
def _start_team() -> int:
    """The address of GOMP_parallel in the library that torch links, or 0 if that has none."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(function or 0, ctypes.c_void_p).value or 0


def _note_fork() -> None:
    global _forked
    _forked = True


after_fork(_note_fork)
