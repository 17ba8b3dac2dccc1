"""What is known of torch's own layers: their weights, and what may be attached to them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from npumat.torch._freed import Freed, save_values
from npumat.torch._layout import KN, NK, Layout
from npumat.torch._weights import Use, weights_of

#: The ending of the name of each of a module's tables of hooks.
HOOKS = "_hooks"
CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_ORDINARY = torch.Tensor, nn.Parameter, Freed
#: The smallest K and N of a convolution's group that repay a product of its own.
_GROUP_K, _GROUP_N = 16, 8


def is_ordinary(x: torch.Tensor) -> bool:
    """Whether it is a dense array on the CPU, and no subclass that gives it another meaning."""
    return type(x) in _ORDINARY and x.is_cpu and x.layout == torch.strided and not x.is_nested


def is_torchs_own(module: nn.Module) -> bool:
    kind = nn.utils.parametrize.type_before_parametrizations(module)
    return kind.__module__.startswith("torch.nn.") and "forward" not in vars(module)


def matrices(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its own parameters that a product may take."""
    named = module.named_parameters(recurse=False)
    return {name: x for name, x in named if is_ordinary(x) and x.ndim > 1}


def groups_repay(weight: torch.Tensor, groups: int) -> bool:
    n, k = len(weight) // groups, math.prod(weight.shape[1:])
    return groups == 1 or (k >= _GROUP_K and n >= _GROUP_N)


def attachment(module: nn.Module, hooks: str | tuple[str, ...] = HOOKS) -> str | None:
    """What another module in its place would lose, in words. `hooks` names the tables to check."""
    for name, value in vars(module).items():
        if name.endswith(hooks) and set(value.values()) - {save_values, prepare_again}:
            return "has hooks"
        if callable(value) and callable(getattr(type(module), name, None)):
            return f"has its own {name}"
    return None


def obstacle(linear: nn.Linear) -> str | None:
    """Why a `Linear` cannot take its place."""
    if reason := attachment(linear):
        return f'it {reason}, which only layers="all" keeps'
    if not all(x is None or is_ordinary(x) for x in (linear.weight, linear.bias)):
        return "its weight is no ordinary CPU tensor"
    return None


def known_uses(module: nn.Module) -> list[Use]:
    """The products that it will ask for, if its class tells. Others are found as they come."""
    parameters, forward = module._parameters, type(module).forward
    weight, bias = parameters.get("weight"), parameters.get("bias")
    if not all(x is None or is_ordinary(x) for x in parameters.values()):
        return []
    if forward is nn.MultiheadAttention.forward:
        return _projections(parameters)
    if weight is None or weight.ndim < 2:
        return []
    if forward is nn.Linear.forward or type(module).__module__ == "npumat.torch":
        return [Use("weight", weight, weight, NK, bias)]
    if type(module).__name__ == "Conv1D" and weight.ndim == 2:  # that of transformers' GPT-2
        return [Use("weight", weight, weight, KN, bias)]
    if any(forward is x.forward for x in CONVOLUTIONS) and groups_repay(weight, module.groups):
        return [Use("weight", weight, weight, Layout(groups=module.groups), bias)]
    return []


def _projections(parameters: dict[str, Any]) -> list[Use]:
    """Those of attention's query, key and value, whose weights may be thirds of one."""
    packed, bias = parameters.get("in_proj_weight"), parameters.get("in_proj_bias")
    biases = [None] * 3 if bias is None else bias.chunk(3)
    if packed is not None:
        pairs = zip(packed.chunk(3), biases, strict=True)
        return [Use("in_proj_weight", packed, view, NK, bias) for view, bias in pairs]
    named = zip((f"{letter}_proj_weight" for letter in "qkv"), biases, strict=True)
    return [
        Use(name, weight, weight, NK, bias)
        for name, bias in named
        if (weight := parameters.get(name)) is not None
    ]


def follow_state_dict(module: nn.Module) -> None:
    """Makes `state_dict` read freed weights back, and `load_state_dict` prepare the new ones."""
    if save_values not in module._state_dict_hooks.values():
        module._register_state_dict_hook(save_values)
        module.register_load_state_dict_post_hook(prepare_again)


def prepare_again(module: nn.Module, _keys: Any) -> None:
    if weights := weights_of(module):
        parameters = dict(module.named_parameters(recurse=False))
        if any(x.is_inference() for x in parameters.values()):  # torch counts no changes to those
            for name in parameters:
                weights.forget(name)
        for use in known_uses(module):
            weights.product(module, use)
