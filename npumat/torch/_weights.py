"""`Weights`: what one module has prepared. It follows the changes to that module's parameters."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch

import npumat
from npumat._arrays import as_array
from npumat._dtypes import Array
from npumat.torch import _journal as journal
from npumat.torch._freed import Contents, Freed, dense
from npumat.torch._layout import Geometry, Layout, geometry
from npumat.torch._runtime import as_tensor, on_torch_threads
from npumat.torch._target import Target

#: The attribute of a module that holds its Weights, or else the reason why it was skipped.
_STATE = "_npumat"
#: How many elements of a parameter are watched.
_SAMPLES = 61
#: The views of a parameter that are prepared have at most this many times its size.
_MOST_COPIES = 2


class Use(NamedTuple):
    """A parameter as a product takes it."""

    name: str
    parameter: torch.Tensor
    #: The parameter, or a view of it.
    weight: torch.Tensor
    layout: Layout
    bias: torch.Tensor | None


class _Stamp:
    """Tells whether a tensor has changed.

    torch counts no change that is made through `.data`, by a fused optimiser, or to a tensor of
    inference mode. So it also watches a few elements. It holds their memory, which keeps any other
    tensor from getting the same address.
    """

    __slots__ = ("_mark", "_samples", "_seen")

    def __init__(self, x: torch.Tensor | None) -> None:
        self._mark, self._samples = _mark(x), _samples(x)
        self._seen = self._samples.tobytes()

    def fits(self, x: torch.Tensor | None) -> bool:
        return self._mark == _mark(x) and self._seen == self._samples.tobytes()


def _mark(x: torch.Tensor | None) -> tuple[Any, ...]:
    if isinstance(x, Freed):
        return x.contents, x.contents.version
    return () if x is None else (x.data_ptr(), x.dtype, None if x.is_inference() else x._version)


def _samples(x: torch.Tensor | None) -> Array:
    """A view of elements that lie evenly over its memory."""
    if x is None or isinstance(x, Freed) or not x.numel():
        return np.empty(0)
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    step = max(last // _SAMPLES, 1)
    return as_array(x.detach().as_strided([last // step + 1], [step]), "a parameter")


class Product:
    """`a @ b + bias`, for a prepared b."""

    def __init__(self, prepared: npumat.Prepared, use: Use, adds_bias: bool) -> None:
        self.prepared, self.bias_stamp = prepared, _Stamp(use.bias)
        self._bias = None if adds_bias or use.bias is None else use.layout.bias(use.bias.detach())

    def __call__(self, a: torch.Tensor) -> torch.Tensor:
        y = as_tensor(on_torch_threads(self.prepared, a))
        if recording := journal.current():
            recording.add(npumat.explain(a, self.prepared), y.numel() * a.shape[-1], self.prepared)
        return y if self._bias is None else y + self._bias


class _Held(NamedTuple):
    stamp: _Stamp
    #: By the view, its layout, and where its bias lies.
    products: dict[tuple[Geometry, Layout, Any], Product]


class Weights:
    """There are no locks: threads that race prepare twice, and the spare copy is dropped."""

    def __init__(self, target: Target) -> None:
        self.target = target
        #: The parameters whose copies in torch go once they are prepared.
        self.freeable: Collection[str] = ()
        self._held: dict[str, _Held] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": {}}  # a copy prepares its own at their first use

    def product(self, module: torch.nn.Module, use: Use) -> Product | None:
        """None if too many other views of the parameter are prepared."""
        name, parameter, weight, layout, bias = use
        products = self._products(name, parameter)
        product = products.get(key := _key(use))
        if product is None or not product.bias_stamp.fits(bias):
            views = [place for place, _, _ in {*products, key}]
            if _size(views) > _MOST_COPIES * parameter.numel():
                return None
            adds_bias = bias is not None and not self.target.gives_float16(weight.dtype)
            b = layout.matrix(dense(weight).detach())
            prepared = self.target.prepare(b, layout.bias(bias) if adds_bias else None)
            product = products[key] = Product(prepared, use, adds_bias)
            if name in self.freeable and module._parameters.get(name) is parameter:
                self.free(module, name)
        return product

    def adopt(self, use: Use, prepared: npumat.Prepared) -> None:
        """Takes one that was prepared elsewhere, with its bias."""
        self._products(use.name, use.parameter)[_key(use)] = Product(prepared, use, True)

    def latest(self, name: str) -> Product | None:
        """For a parameter that its owner has emptied or removed. Its memory is let go."""
        if held := self._held.get(name):
            self._held[name] = _Held(_Stamp(None), held.products)
        return next(reversed(held.products.values()), None) if held else None

    def forget(self, name: str) -> None:
        self._held.pop(name, None)

    def close(self) -> None:
        for held in self._held.values():
            for product in held.products.values():
                product.prepared.close()

    def free(self, module: torch.nn.Module, name: str) -> None:
        """Drops torch's copy of a parameter, if all of it is prepared."""
        parameter = module._parameters[name]
        products = self._products(name, parameter)
        parts = [(place, layout, x.prepared) for (place, layout, _), x in [*products.items()]]
        if not _covers([place for place, _, _ in parts], parameter):
            return
        rounded = self.target.rounds(parameter.dtype)
        if isinstance(parameter, Freed):
            contents = parameter.contents
            contents.parts, contents.rounded = parts, rounded or contents.rounded
            contents.held = None
        elif isinstance(parameter, torch.nn.Parameter):
            freed = module._parameters[name] = Freed(Contents(parameter, parts, rounded))
            self._held[name] = _Held(_Stamp(freed), products)

    def _products(self, name: str, parameter: torch.Tensor) -> dict[Any, Product]:
        held = self._held.get(name)
        if held is None or not held.stamp.fits(parameter):
            held = self._held[name] = _Held(_Stamp(parameter), {})
        return held.products


def set_state(module: torch.nn.Module, state: Weights | str) -> None:
    vars(module)[_STATE] = state  # not setattr, which a compiled module passes on


def weights_of(module: torch.nn.Module) -> Weights | None:
    state = vars(module).get(_STATE)
    return state if isinstance(state, Weights) else None


def why_skipped(module: torch.nn.Module) -> str | None:
    state = vars(module).get(_STATE)
    return state if isinstance(state, str) else None


def _key(use: Use) -> tuple[Geometry, Layout, Any]:
    bias = None if use.bias is None else (use.bias.shape, use.bias.storage_offset())
    return geometry(use.weight, use.parameter), use.layout, bias


def _size(views: list[Geometry]) -> int:
    return sum(math.prod(shape) for shape, _, _ in views)


def _covers(views: list[Geometry], parameter: torch.Tensor) -> bool:
    """Whether every element is in one of the views, and the parameter has no gaps."""
    seen = torch.zeros_like(parameter, dtype=torch.bool, device="meta")
    if _size(views) < seen.numel() or seen.stride() != parameter.stride():
        return False
    seen = torch.zeros_like(seen, device="cpu")
    for view in views:
        seen.as_strided(*view).fill_(True)
    return bool(seen.all())
