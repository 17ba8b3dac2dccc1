"""The step of `offload` that may fail, and so changes no module: preparing the weights."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection, Iterator

import torch
from torch import nn
from torch.hub import tqdm

from npumat.torch._layers import is_torchs_own, known_uses, matrices
from npumat.torch._runtime import type_name
from npumat.torch._target import Target
from npumat.torch._weights import Use, Weights

#: Preparing this many bytes of weights takes long enough for a progress bar.
_LARGE_BYTES = 2**25
_CALLER_OF_OFFLOAD = 4


def prepare(
    model: nn.Module, modules: Collection[nn.Module], target: Target
) -> dict[nn.Module, Weights]:
    """The weights of all those modules of the model, or none."""
    weights = {module: Weights(target) for module in modules}
    uses = [(module, use) for module in weights for use in known_uses(module)]
    uses.sort(key=lambda pair: -pair[1].weight.nbytes)  # the rest share its scratch, and fill gaps
    types = {use.weight.dtype for _, use in uses}
    if not uses:  # products may yet come from classes that are not known
        types = {x.dtype for module in weights for x in matrices(module).values()}
        for dtype in (dtype for dtype in types if dtype.is_floating_point):
            target.check(dtype)
    try:
        for module, use in _with_progress(uses):
            weights[module].product(module, use)
        _warn(target, types, bool(uses) or _may_multiply(model, weights))
    except BaseException:
        for each in weights.values():
            each.close()
        raise
    return weights


def _with_progress(uses: list[tuple[nn.Module, Use]]) -> Iterator[tuple[nn.Module, Use]]:
    total = sum(use.weight.nbytes for _, use in uses)
    if total < _LARGE_BYTES or not (sys.stderr and sys.stderr.isatty()):
        yield from uses  # even a bar that is disabled would start a thread
        return
    with tqdm(total=total, desc="Preparing weights", unit="B", unit_scale=True, leave=False) as bar:
        for module, use in uses:
            yield module, use
            bar.update(use.weight.nbytes)


def _may_multiply(model: nn.Module, modules: Collection[nn.Module]) -> bool:
    """Whether they may ask for products that `known_uses` does not list."""
    weightless = all(x.ndim < 2 for x in model.parameters())
    for module in modules:
        if isinstance(module, (nn.Linear, nn.modules.conv._ConvNd)):
            if "weight" not in module._parameters:  # it is computed
                return True
        elif isinstance(module, (nn.ParameterList, nn.ParameterDict)) and matrices(module):
            return True
        parametrized = nn.utils.parametrize.is_parametrized(module)
        if not is_torchs_own(module) and (weightless or parametrized or matrices(module)):
            return True
    return False


def _warn(target: Target, types: set[torch.dtype], moves: bool) -> None:
    if not moves:
        message = "offload moved nothing; npumat.torch.report(model, inputs) gives the reasons"
        warnings.warn(message, stacklevel=_CALLER_OF_OFFLOAD)
    for name in sorted({"float32", "bfloat16"} & set(map(type_name, types))):
        if moves and not target.compute and (passed := target.passed_by(name)):
            warnings.warn(
                f"offload passed {', '.join(map(str, passed))} by, which cannot multiply {name}; "
                'compute="float16" or compute="fast" lets it',
                stacklevel=_CALLER_OF_OFFLOAD,
            )
