"""`offload`: chooses the layers, prepares all their weights, and only then changes the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

import torch
from torch import nn

from npumat._arrays import expect
from npumat._devices.names import DeviceLike
from npumat.torch._freed import Freed
from npumat.torch._interception import intercept, is_intercepted
from npumat.torch._layers import follow_state_dict, matrices, obstacle
from npumat.torch._linear import Linear
from npumat.torch._preparing import prepare
from npumat.torch._target import Target
from npumat.torch._weights import Weights, set_state, weights_of


def offload(
    model: nn.Module,
    *,
    device: DeviceLike = None,
    compute: str | None = None,
    skip: Collection[str] = (),
    layers: str = "linear",
    keep_weights: bool = True,
) -> nn.Module:
    """Move the products of `model` to a device, for inference. It works in place, and returns it.

    `layers="linear"` replaces each plain `nn.Linear` by a `Linear`. `"all"` replaces no module, and
    takes linear layers of any class, convolutions and attention. `skip` names modules to leave
    alone, with all that is inside them. `keep_weights=False` frees torch's copies of the weights.
    If a layer is refused, the model is left as it was.
    """
    check_model(model)
    if layers not in ("linear", "all"):
        raise ValueError(f'layers must be "linear" or "all", not {layers!r}')
    expect(keep_weights, bool, "keep_weights")
    target, modules = Target(device, compute), dict(model.named_modules(remove_duplicate=False))
    reasons = _skipped(modules, skip)
    left = {modules[name]: reason for name, reason in reasons.items()}
    others = {name: module for name, module in modules.items() if name not in reasons}
    # A Linear takes the places of the first. The second stay, and are or become offloaded.
    replaced = {name: x for name, x in others.items() if layers == "linear" and _is_plain(x)}
    kept = [x for x in others.values() if x not in left and (layers == "all" or _is_offloaded(x))]
    weights = prepare(model, [*kept, *replaced.values()], target)

    pinned = None if keep_weights else _needed_in_torch(set(modules.values()), left)
    for module, reason in left.items():
        set_state(module, weights_of(module) or reason)
    for module in dict.fromkeys(kept):
        _install(module, weights[module], pinned)
    for module in (*kept, *left) if layers == "all" else ():
        if not isinstance(module, Linear):
            intercept(module)
    made = {x: Linear._replacing(x, weights[x]) for x in dict.fromkeys(replaced.values())}
    for module, layer in made.items():
        _install(layer, weights[module], pinned)
    for name, module in replaced.items():
        _replace(modules, name, made[module])
    return made.get(model, model)


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _skipped(modules: dict[str, nn.Module], skip: Collection[str]) -> dict[str, str]:
    """The names of the modules to leave as they are, each with the reason."""
    reasons = dict.fromkeys([skip] if isinstance(skip, str) else skip, "skip= names it")
    if unknown := sorted(reasons.keys() - modules.keys()):
        raise ValueError(f"skip names no module of the model: {', '.join(unknown)}")
    for name, module in modules.items():  # a parent comes before its children
        if name and (parent := name.rpartition(".")[0]) in reasons:
            reasons[name] = reasons[parent]
        elif isinstance(module, nn.utils.parametrize.ParametrizationList):
            reasons[name] = "it computes a weight"
        elif isinstance(module, torch.jit.ScriptModule):
            reasons[name] = "it is TorchScript"
    return reasons


def _is_offloaded(module: nn.Module) -> bool:
    return weights_of(module) is not None or is_intercepted(module)


def _is_plain(module: nn.Module) -> bool:
    return type(module) is nn.Linear and not _is_offloaded(module) and not obstacle(module)


def _needed_in_torch(modules: set[nn.Module], left: Collection[nn.Module]) -> set[int]:
    """The ids of the parameters that several modules share, or that serve no product of ours."""
    users = Counter(id(x) for module in modules for x in module._parameters.values())
    needy = (x for x in modules if x in left or isinstance(x, (nn.Embedding, nn.EmbeddingBag)))
    needed = {id(x) for module in needy for x in module._parameters.values()}
    return needed | {key for key, count in users.items() if count > 1}


def _install(module: nn.Module, weights: Weights, pinned: set[int] | None) -> None:
    """Frees each parameter, now or once it is prepared, unless `pinned` is None or has it."""
    set_state(module, weights)
    if matrices(module):
        follow_state_dict(module)
    weights.freeable = [
        name
        for name, x in matrices(module).items()
        if isinstance(x, Freed) or (pinned is not None and id(x) not in pinned)
    ]
    for name in weights.freeable:
        weights.free(module, name)


def _replace(modules: dict[str, nn.Module], name: str, layer: Linear) -> None:
    path = name.split(".") if name else []
    parents = [modules[".".join(path[:depth])] for depth in range(len(path))]
    if parents:
        setattr(parents[-1], path[-1], layer)
    for parent in parents:  # their fused paths would read the weights, and bypass the layers
        if isinstance(parent, nn.TransformerEncoderLayer):
            parent.activation_relu_or_gelu = 0
        if isinstance(parent, nn.TransformerEncoder):
            parent.use_nested_tensor = False
