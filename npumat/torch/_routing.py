"""Decides how an intercepted product runs: by a prepared weight, unprepared, or in torch."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from npumat.torch._freed import Freed, dense
from npumat.torch._layout import Layout
from npumat.torch._target import Target
from npumat.torch._weights import Use, Weights, weights_of, why_skipped

_FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64
#: A shorter K is no work for a matrix unit, and is often that of positions, which need float32.
_LEAST_K = 4


class LeftInTorch(Exception):
    """torch is to run the call, and to raise its own error for a wrong one. The text says why."""


class _Running(threading.local):
    #: The offloaded modules that this thread is in, the innermost first.
    modules: tuple[nn.Module, ...] = ()


running = _Running()


def require(right: bool) -> None:
    if not right:
        raise LeftInTorch("its arguments have a form that npumat does not take")


def require_floats(*tensors: torch.Tensor | None) -> None:
    types = {x.dtype for x in tensors if x is not None}
    if len(types) > 1 or types.pop() not in _FLOATS:
        raise LeftInTorch("its operands are not floats of one type")


def state_of(module: nn.Module) -> Weights:
    if weights := weights_of(module):
        return weights
    raise LeftInTorch(why_skipped(module) or "it joined the model after offload")


def is_parameter(x: torch.Tensor) -> bool:
    """Or a view of one."""
    if type(x) is Freed:
        return x.contents.is_parameter
    return type(x) is nn.Parameter or type(x._base) is nn.Parameter


def by_weight(
    weight: torch.Tensor, layout: Layout, bias: torch.Tensor | None = None
) -> Callable[[torch.Tensor], torch.Tensor]:
    """The function `a @ layout.matrix(weight) + bias`, whose result may be of a wider type."""
    module, product = running.modules[0], None
    if is_parameter(weight):
        module, name, parameter = _owner(weight)
        own_bias = bias if bias is not None and _find(module, bias) else None
        product = state_of(module).product(module, Use(name, parameter, weight, layout, own_bias))
        if product and own_bias is bias:
            return product
    target = state_of(module).target
    b = None if product else layout.matrix(dense(weight))

    def multiply(a: torch.Tensor) -> torch.Tensor:
        y = product(a) if product else target.matmul(a, b)
        return y if bias is None else y + layout.bias(bias)

    return multiply


def for_activations(a: torch.Tensor, b: torch.Tensor) -> Target:
    """Where `a @ b` runs if neither is a weight."""
    target = state_of(running.modules[0]).target.for_activations
    count, (k, n) = math.prod(b.shape[:-2]), b.shape[-2:]
    if target.prefers_cpu(a.dtype, count, max(a.numel() // k // count, 1), k, n):
        raise LeftInTorch("the CPU should be quicker")
    return target


def require_long_k(k: int) -> None:
    if k < _LEAST_K:
        raise LeftInTorch(f"it has no weight, and a K of under {_LEAST_K}")


def _origin(x: torch.Tensor) -> Any:
    """What all views of a tensor have in common."""
    if isinstance(x, Freed):
        return x.contents
    return x if (base := x._base) is None else base


def _find(module: nn.Module, view: torch.Tensor) -> tuple[str, torch.Tensor] | None:
    for name, parameter in module._parameters.items():
        if parameter is view:
            return name, parameter
    for name, parameter in module._parameters.items():
        if parameter is not None and _origin(parameter) is _origin(view):
            return name, parameter
    return None


def _owner(view: torch.Tensor) -> tuple[nn.Module, str, torch.Tensor]:
    """The nearest module that holds the parameter, and its name there."""
    for outer in running.modules:
        if found := _find(outer, view):  # the usual case, without the cost of a walk
            return outer, *found
        for module in outer.modules():
            if found := _find(module, view):
                return module, *found
    raise LeftInTorch("its weight belongs to another model")
