"""`Linear`: what takes the place of a plain `nn.Linear`."""

from __future__ import annotations

from copy import copy
from typing import Any

import torch

import npumat
from npumat._devices.names import DeviceLike
from npumat.torch._layers import HOOKS, attachment, follow_state_dict
from npumat.torch._layout import NK
from npumat.torch._runtime import Inference, is_differentiated, uncompiled
from npumat.torch._target import Target
from npumat.torch._weights import Product, Use, Weights, set_state, weights_of


class Linear(torch.nn.Module):  # type: ignore[misc]
    """An `nn.Linear` for inference, as a prepared weight. No gradient passes through it.

    It shares the original's `weight` and `bias`, and prepares them again when they change.
    """

    __module__ = "npumat.torch"

    def __init__(
        self, linear: torch.nn.Linear, *, device: DeviceLike = None, compute: str | None = None
    ) -> None:
        if reason := attachment(linear, ("_forward_hooks", "_forward_pre_hooks")):
            raise ValueError(f'linear {reason}; offload(linear, layers="all") keeps that working')
        self._take_over(linear, Weights(Target(device, compute)))
        self._product()

    @classmethod
    def _replacing(cls, linear: torch.nn.Linear, weights: Weights) -> Linear:
        self: Linear = cls.__new__(cls)
        self._take_over(linear, weights)
        return self

    def _take_over(self, linear: torch.nn.Linear, weights: Weights) -> None:
        super().__init__()
        own = set(vars(self))  # torch's tables of parameters, buffers and so on
        for name, value in vars(linear).items():
            if not name.endswith(HOOKS) and name not in ("forward", "_compiled_call_impl"):
                self.__dict__[name] = copy(value) if name in own else value
        self.weight, self.bias = linear.weight, linear.bias
        set_state(self, weights)
        follow_state_dict(self)

    @property
    def prepared(self) -> npumat.Prepared:
        return self._product().prepared

    @prepared.setter
    def prepared(self, prepared: npumat.Prepared) -> None:
        self._weights().adopt(self._use(), prepared)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _forward(self, input)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features} on {self.prepared.device}"

    def _weights(self) -> Weights:
        weights = weights_of(self)
        assert weights
        return weights

    def _use(self) -> Use:
        weight = self.weight
        return Use("weight", weight, weight, NK, self.bias)

    def _product(self) -> Product:
        weights, weight = self._weights(), getattr(self, "weight", None)
        removed = weight is None or not (weight.is_cpu and weight.numel())  # by hand, for memory
        product = weights.latest("weight") if removed else None
        product = product or weights.product(self, self._use())
        assert product
        return product

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        return self._product()(x).to(x.dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        prepared = state.pop("prepared", None)
        super().__setstate__(state)
        if prepared is not None:  # a pickle of format 1
            made = prepared.__getstate__()
            with npumat.defaults(device=None, compute=None):
                set_state(self, Weights(Target(made["device"], made["compute"])))
            self.prepared = prepared
            follow_state_dict(self)


@uncompiled
def _forward(layer: Linear, x: torch.Tensor) -> torch.Tensor:
    if is_differentiated([x]) or torch.jit.is_tracing():  # or its result would be a constant
        return Inference.apply(layer._multiply, x)
    return layer._multiply(x)
