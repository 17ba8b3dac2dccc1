"""`layers="all"`: catches torch's products while a thread is inside an offloaded module."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import npumat
from npumat._lowering.precision import HalfOverflowError
from npumat.torch import _journal as journal
from npumat.torch import _products as products
from npumat.torch._attention import scaled_dot_product_attention
from npumat.torch._convolution import convolution
from npumat.torch._einsum import einsum
from npumat.torch._layers import CONVOLUTIONS, is_ordinary, is_torchs_own
from npumat.torch._routing import LeftInTorch, running, state_of
from npumat.torch._runtime import Inference, is_differentiated, uncompiled

_HANDLERS: dict[Any, Callable[..., torch.Tensor]] = {
    functional.linear: products.linear,
    functional.scaled_dot_product_attention: scaled_dot_product_attention,
    torch.einsum: einsum,
    getattr(torch, "_grouped_mm", None): products.grouped_mm,  # from torch 2.8 on
    torch.linalg.matmul: products.matmul,
    torch.Tensor.__matmul__: products.matmul,
    **{getattr(torch, f"conv{n}d"): partial(convolution, dimensions=n) for n in (1, 2, 3)},
    **{
        getattr(owner, name): getattr(products, name)
        for name in ("matmul", "mm", "bmm", "addmm", "baddbmm")
        for owner in (torch, torch.Tensor)
    },
}
_MULTI_HEAD_ATTENTION = functional.multi_head_attention_forward
#: torch's own code, without its first step, which hands the whole call to the mode.
_multi_head_attention = FunctionType(
    _MULTI_HEAD_ATTENTION.__code__,
    vars(functional) | {"has_torch_function": lambda _: False},
    argdefs=_MULTI_HEAD_ATTENTION.__defaults__,
)
#: They have fused paths, which any mode turns off.
_FUSED = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder
_WITH_PRODUCTS = nn.Linear, *CONVOLUTIONS, *_FUSED


def is_intercepted(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), Forward)


def intercept(module: nn.Module) -> None:
    """Each module is wrapped, since any may be called alone, as an encoder is in generation."""
    compiled = isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules
    multiplies = isinstance(module, _WITH_PRODUCTS) or not is_torchs_own(module)
    if multiplies and not compiled and not is_intercepted(module):
        vars(module)["forward"] = Forward(module, vars(module).get("forward"))


class Forward:
    """A module's `forward`, run in the mode. Hooks could not leave that mode after a Ctrl-C."""

    def __init__(self, module: nn.Module, own: Callable[..., Any] | None) -> None:
        self.__self__, self._own = module, own

    @property
    def __wrapped__(self) -> Any:
        """Which `inspect.signature` follows."""
        module = self.__self__
        return self._own or type(module).forward.__get__(module, type(module))

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self, args, kwargs)


@uncompiled
def _run(forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
    outer = running.modules
    try:
        running.modules = (forward.__self__, *outer)
        if outer:
            return forward.__wrapped__(*args, **kwargs)
        with _Products():
            return forward.__wrapped__(*args, **kwargs)
    finally:
        running.modules = outer


class _Products(TorchFunctionMode):  # type: ignore[misc]
    """Like any mode, it holds for one thread, and is off while it handles a call."""

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _HANDLERS:
            return _product(func, args, kwargs)
        if func is _MULTI_HEAD_ATTENTION:
            with self:
                return _multi_head_attention(*args, **_unpacked(args[5], kwargs))
        return func(*args, **kwargs)


@uncompiled
def _product(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return _offloaded(_HANDLERS[func], args, kwargs)
    except (LeftInTorch, npumat.UnsupportedError, HalfOverflowError) as error:
        reason = str(error).partition("\n")[0]
    if not (recording := journal.current()):
        return func(*args, **kwargs)
    recording.add_torch()
    result = func(*args, **kwargs)
    recording.add_torch(reason)
    return result


def _unpacked(in_proj_weight: torch.Tensor | None, options: dict[str, Any]) -> dict[str, Any]:
    """Options that always cut the weight into thirds. torch cuts it to suit each call."""
    if options.get("use_separate_proj_weight") or in_proj_weight is None:
        return options
    names = "q_proj_weight", "k_proj_weight", "v_proj_weight"
    thirds = dict(zip(names, in_proj_weight.chunk(3), strict=True))
    return options | thirds | {"use_separate_proj_weight": True}


def _offloaded(handler: Callable[..., torch.Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
    state_of(running.modules[0])  # which raises for a module that is skipped
    if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        raise LeftInTorch("it is being traced or transformed")
    if torch._C._is_any_autocast_enabled():
        raise LeftInTorch("autocast is on")
    if kwargs.get("out") is not None or kwargs.get("out_dtype") is not None:
        raise LeftInTorch("it is called with out= or out_dtype=")
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    given = (*args, *kwargs.values())
    if handler is einsum and type(args[-1]) in (list, tuple):
        given = tuple(args[-1])
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    for x in tensors:
        if not (is_ordinary(x) and x.numel()):
            raise LeftInTorch("an operand is empty, or is no ordinary CPU tensor")
    if is_differentiated(tensors):
        return Inference.apply(lambda *_: handler(*args, **kwargs), *tensors)
    return handler(*args, **kwargs)
