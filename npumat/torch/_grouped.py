"""`grouped_matmul` with gradients."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

import npumat
from npumat._arguments import default_compute
from npumat._devices.names import DeviceLike, default_device
from npumat.torch._runtime import as_tensor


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
        return as_tensor(npumat.grouped_matmul(x, w, **options))

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, grad: torch.Tensor) -> Any:
        x, w = context.saved_tensors
        dinput, dweights = npumat.grouped_matmul_backward(x, w, grad, **context.options)
        return as_tensor(dinput), as_tensor(dweights).to(w.dtype), None
