"""`offload`: chooses the layers, prepares all their weights, and only then changes the model."""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from collections.abc import Collection, Iterator

import torch
from torch import nn
from torch.hub import tqdm

from npumat._arrays import expect
from npumat._devices.names import DeviceLike
from npumat.torch._freed import Freed
from npumat.torch._interception import intercept, is_torchs_own
from npumat.torch._layers import follow_state_dict, is_ordinary, known_uses, obstacle
from npumat.torch._linear import Linear
from npumat.torch._runtime import type_name
from npumat.torch._target import Target
from npumat.torch._weights import STATE, Use, Weights, weights_of

#: Preparing this many bytes of weights takes long enough for a progress bar.
_LARGE_BYTES = 2**25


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
    skipped = _skipped(modules, skip)
    replaced = {}
    if layers == "linear":
        replaced = {name: x for name, x in modules.items() if name not in skipped and _is_plain(x)}
    alone = {modules[name] for name in skipped}
    chosen = [x for x in modules.values() if x not in alone and (layers == "all" or weights_of(x))]
    plan = {module: Weights(target) for module in (*chosen, *replaced.values())}
    try:
        _prepare(plan, target)
    except BaseException:
        for weights in plan.values():
            weights.close()
        raise

    tied = _tied(modules.values(), alone)
    made = {x: Linear._replacing(x, plan.pop(x)) for x in dict.fromkeys(replaced.values())}
    for module in alone:
        vars(module).setdefault(STATE, None)
    for module, weights in plan.items():
        vars(module)[STATE] = weights
        if _matrices(module):
            follow_state_dict(module)
    for module in (*plan, *alone) if layers == "all" else ():
        if not isinstance(module, Linear):
            intercept(module)
    for module in (*plan, *made.values()):
        _free(module, keep_weights, tied)
    for name, module in replaced.items():
        _replace(modules, name, made[module])
    return made.get(model, model)


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _skipped(modules: dict[str, nn.Module], skip: Collection[str]) -> set[str]:
    """The names in `skip` and of parametrisations, which compute weights, and all inside them."""
    names = {skip} if isinstance(skip, str) else set(skip)
    if unknown := sorted(names - set(modules)):
        raise ValueError(f"skip names no module of the model: {', '.join(unknown)}")
    for name, module in modules.items():  # a parent comes before its children
        inside = "." in name and name.rpartition(".")[0] in names
        if inside or isinstance(module, nn.utils.parametrize.ParametrizationList):
            names.add(name)
    return names


def _is_plain(module: nn.Module) -> bool:
    return type(module) is nn.Linear and not weights_of(module) and not obstacle(module)


def _matrices(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its own parameters that a product may take."""
    named = module.named_parameters(recurse=False)
    return {name: x for name, x in named if is_ordinary(x) and x.ndim > 1}


def _prepare(plan: dict[nn.Module, Weights], target: Target) -> None:
    uses = [(module, use) for module in plan for use in known_uses(module)]
    uses.sort(key=lambda pair: -pair[1].weight.nbytes)  # the rest share its scratch, and fill gaps
    types = {use.weight.dtype for _, use in uses}
    if not uses:  # products may yet come from classes that are not known
        weights = (x for module in plan for x in _matrices(module).values())
        types = {x.dtype for x in weights if x.is_floating_point()}
        for dtype in types:
            target.check(dtype)
    large = sum(use.weight.nbytes for _, use in uses) >= _LARGE_BYTES
    for module, use in (
        _with_progress(uses) if large and sys.stderr and sys.stderr.isatty() else uses
    ):
        plan[module].product(module, use)
    if not uses and not any(map(_may_multiply, plan)):
        message = "offload moved nothing; npumat.torch.report(model, inputs) gives the reasons"
        warnings.warn(message, stacklevel=3)
    for name in sorted({"float32", "bfloat16"} & set(map(type_name, types))):
        if not target.compute and (passed := target.passed_by(name)):
            warnings.warn(
                f"offload passed {', '.join(map(str, passed))} by, which cannot multiply {name}; "
                'compute="float16" or compute="fast" lets it',
                stacklevel=3,
            )


def _with_progress(uses: list[tuple[nn.Module, Use]]) -> Iterator[tuple[nn.Module, Use]]:
    style = {"desc": "Preparing weights", "unit": "B", "unit_scale": True, "leave": False}
    with tqdm(total=sum(use.weight.nbytes for _, use in uses), **style) as bar:
        for module, use in uses:
            yield module, use
            bar.update(use.weight.nbytes)


def _may_multiply(module: nn.Module) -> bool:
    """Whether it may ask for products that `known_uses` does not list."""
    computed = isinstance(module, (nn.Linear, nn.modules.conv._ConvNd)) and not _matrices(module)
    return computed or not is_torchs_own(module)


def _tied(modules: Collection[nn.Module], alone: set[nn.Module]) -> set[int]:
    """The ids of the parameters that have several users, or one that needs them in torch."""
    users = Counter(id(x) for module in set(modules) for x in module._parameters.values())
    tables = (x for x in modules if x in alone or isinstance(x, (nn.Embedding, nn.EmbeddingBag)))
    needed = {id(x) for module in tables for x in module._parameters.values()}
    return needed | {key for key, count in users.items() if count > 1}


def _free(module: nn.Module, keep_weights: bool, tied: set[int]) -> None:
    """Frees what is prepared already. The rest follows as it is prepared."""
    weights = vars(module)[STATE]
    weights.freeable = [
        name
        for name, x in _matrices(module).items()
        if isinstance(x, Freed) or not (keep_weights or id(x) in tied)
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
