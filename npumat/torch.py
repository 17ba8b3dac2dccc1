"""PyTorch models on npumat's devices. Needs the `torch` extra."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

import npumat
from npumat._arguments import default_compute
from npumat._devices.names import DeviceLike, default_device
from npumat._dtypes import Array, by_name

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "npumat.torch needs PyTorch; install npumat's `torch` extra", name="torch"
    ) from error

__all__ = ["Linear", "grouped_matmul", "offload"]


class Linear(torch.nn.Module):  # type: ignore[misc]
    """An `nn.Linear` for inference, as a prepared weight. No gradient passes through it.

    The original `weight` and `bias` stay, because models read their dtypes, tie them and save
    them; changing them afterwards has no effect.
    """

    def __init__(
        self, linear: torch.nn.Linear, *, device: DeviceLike = None, compute: str | None = None
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight, self.bias = linear.weight, linear.bias
        self.prepared = npumat.prepare(
            linear.weight.T, bias=linear.bias, compute=compute, device=device
        )
        self.train(linear.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _Inference.apply(input, self.prepared)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features} on {self.prepared.device}"


class _Inference(torch.autograd.Function):  # type: ignore[misc]
    """Runs with gradients on, as plain `model(x)` does, but never gives a silently wrong one."""

    @staticmethod
    def forward(_context: Any, x: torch.Tensor, prepared: npumat.Prepared) -> torch.Tensor:
        return _tensor(prepared(x)).to(x.dtype)

    @staticmethod
    def backward(_context: Any, _grad: torch.Tensor) -> None:
        raise RuntimeError("an offloaded layer is for inference, and has no gradient")


def offload(
    model: torch.nn.Module,
    *,
    device: DeviceLike = None,
    compute: str | None = None,
    skip: Collection[str] = (),
) -> torch.nn.Module:
    """Replace the `nn.Linear` layers of `model` by prepared weights, in place, and return it.

    `skip` names modules to leave alone, with all that is inside them. Subclasses of `nn.Linear`
    stay too. If a layer is refused, the model is left as it was.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if type(model) is torch.nn.Linear:
        return Linear(model, device=device, compute=compute)
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := sorted(skipped - set(modules)):
        raise ValueError(f"skip names no module of the model: {', '.join(unknown)}")
    chosen = {
        name: module
        for name, module in modules.items()
        if type(module) is torch.nn.Linear
        and not any(f"{name}.".startswith(f"{each}.") for each in skipped)
    }
    made: dict[torch.nn.Module, Linear] = {}
    try:
        for module in dict.fromkeys(chosen.values()):  # a shared layer is prepared once
            made[module] = Linear(module, device=device, compute=compute)
    except BaseException:
        for layer in made.values():
            layer.prepared.close()
        raise
    for name, module in chosen.items():
        parent, _, child = name.rpartition(".")
        setattr(modules[parent], child, made[module])
        # TransformerEncoderLayer's fused path would read the weights and bypass the layers.
        if isinstance(modules[parent], torch.nn.TransformerEncoderLayer):
            modules[parent].activation_relu_or_gelu = 0
    for module in modules.values():
        if isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False
    return model


def grouped_matmul(
    x: torch.Tensor,
    w: torch.Tensor,
    row_experts: Any = None,
    *,
    offsets: Any = None,
    compute: str | None = None,
    strategy: str = "auto",
    device: DeviceLike = None,
) -> torch.Tensor:
    """`npumat.grouped_matmul` on CPU tensors, with gradients for `x` and `w`."""
    routing = {"row_experts": row_experts, "offsets": offsets}
    # Copies, since the caller may reuse its routing buffers before the backward pass.
    options = {name: None if v is None else np.asarray(v).copy() for name, v in routing.items()}
    # And the defaults of now, since that pass may come after their block has ended.
    compute = default_compute.get() if compute is None else compute
    device = default_device.get() if device is None else device
    return _Grouped.apply(
        x, w, {**options, "compute": compute, "strategy": strategy, "device": device}
    )


class _Grouped(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: torch.Tensor, w: torch.Tensor, options: dict[str, Any]) -> Any:
        context.save_for_backward(x, w)
        context.options = options
        return _tensor(npumat.grouped_matmul(x, w, **options))

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, grad: torch.Tensor) -> Any:
        x, w = context.saved_tensors
        dinput, dweights = npumat.grouped_matmul_backward(x, w, grad, **context.options)
        return _tensor(dinput), _tensor(dweights).to(w.dtype), None


def _tensor(array: Array) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(by_name("int16"))).view(torch.bfloat16)
    return torch.from_numpy(array)
