"""`Freed`: a parameter whose only copy is on a device, for `keep_weights=False`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import npumat
from npumat.torch._layout import Geometry, Layout
from npumat.torch._runtime import as_tensor

#: A view of a parameter, and what was prepared from it.
Part = tuple[Geometry, Layout, npumat.Prepared]
_MOST_READS = 4


class Contents:
    """A parameter's values: in prepared parts, or else in `held` until it is prepared again."""

    def __init__(self, like: torch.Tensor, parts: Sequence[Part], rounded: bool) -> None:
        self.meta = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
        self.parts, self.rounded = parts, rounded
        self.held: torch.Tensor | None = None
        #: How many times it has been changed.
        self.version = 0
        #: False for a converted copy of one.
        self.is_parameter = True
        self._reads = 0

    def read(self) -> torch.Tensor:
        parts, whole = self.parts, self.held
        if whole is None:
            with torch.inference_mode(False):  # so that it can be changed outside that mode too
                whole = torch.empty_like(self.meta, device="cpu")
            for place, layout, prepared in parts:
                layout.store(_values_of(prepared), whole.as_strided(*place))
        return whole

    def read_for_torch(self) -> torch.Tensor:
        """A model whose own code keeps reading the weight gets torch's copy back."""
        whole, self._reads = self.read(), self._reads + 1
        if self._reads > _MOST_READS:
            self.held = whole
        return whole

    def open_for_writing(self) -> None:
        self.held = self.read()
        self.parts, self.version = (), self.version + 1


def _values_of(prepared: npumat.Prepared) -> torch.Tensor:
    b = prepared.__getstate__()["weight"]
    return as_tensor(np.require(b if isinstance(b, np.ndarray) else b.dequantize(), None, "W"))


class Freed(torch.Tensor):  # type: ignore[misc]
    """It has a shape and a type, and no memory. Its views are Freed too.

    Any other operation reads the values back from the device.
    """

    contents: Contents
    #: Where it lies in the parameter.
    meta: torch.Tensor
    device, is_cpu = torch.device("cpu"), True
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, contents: Contents, meta: torch.Tensor | None = None) -> Freed:
        meta = contents.meta if meta is None else meta
        place = {"strides": meta.stride(), "storage_offset": meta.storage_offset()}
        # torch's C++ would read the absent memory of a true CPU tensor, as after x.data = freed.
        kind = {"dtype": meta.dtype, "device": "meta", "dispatch_device": True}
        with torch.inference_mode(False):
            self: Freed = cls._make_wrapper_subclass(cls, meta.shape, **place, **kind)
        self.contents, self.meta = contents, meta
        self._is_param = meta is contents.meta  # which makes it an instance of nn.Parameter
        return self

    def read(self) -> torch.Tensor:
        return self._view_of(self.contents.read())

    def _view_of(self, whole: torch.Tensor) -> torch.Tensor:
        meta = self.meta
        return whole.as_strided(meta.shape, meta.stride(), meta.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return cls.device
        first: Any = args[0] if args else None
        kwargs = kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError("a weight that keep_weights=False has freed cannot change its shape")
        if func.is_view and isinstance(first, Freed) and func is not torch.ops.aten.view.dtype:
            views = func(first.meta, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda meta: Freed(first.contents, meta), views)
        written: list[Freed] = []
        tree_map_only(Freed, written.append, _written(func, args, kwargs))
        args, kwargs = tree_map_only(Freed, lambda x: _operand(x, written), (args, kwargs))
        result = func(*args, **kwargs)
        if func is torch.ops.aten.copy_.default and written and written[0]._is_param:
            written[0].contents.rounded = False
        converts = func is torch.ops.aten._to_copy.default and first._is_param and result.is_cpu
        if converts and first.contents.rounded:  # after model.half(), it still may not be saved
            result = holding(result, rounded=True)
            result.contents.is_parameter = False
        return written[0] if written and isinstance(result, torch.Tensor) else result

    @property
    def data(self) -> torch.Tensor:
        """An ordinary tensor. It may be written to, so the weight is prepared again."""
        self.contents.open_for_writing()
        return self.read()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values is not self:  # as after model.to("cpu")
            other = holding(dense(values), self.contents.rounded)
            torch.Tensor.data.__set__(self, other)
            self.contents, self.meta = other.contents, other.meta

    def untyped_storage(self) -> torch.UntypedStorage:
        """An empty one. torch's would claim the bytes of all the values."""
        return torch.UntypedStorage()

    def numpy(self, **options: Any) -> Any:
        return self.read().numpy(**options)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __repr__(self) -> str:
        return f"<a weight of shape {tuple(self.shape)} that keep_weights=False has freed>"

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        return holding, (self.read(), self.contents.rounded)

    def __deepcopy__(self, _memo: Any) -> Freed:
        return holding(self.read(), self.contents.rounded)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator changes."""
    declared = func._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]


def _operand(x: Freed, written: list[Freed]) -> torch.Tensor:
    if any(x is each for each in written):
        x.contents.open_for_writing()
    return x._view_of(x.contents.read_for_torch())


def holding(values: torch.Tensor, rounded: bool) -> Freed:
    """One with a copy of the values, which it gives up when it is next prepared."""
    with torch.inference_mode(False):
        held = values.detach().clone()
    contents = Contents(held, (), rounded)
    contents.held = held
    return Freed(contents)


def dense(x: torch.Tensor) -> torch.Tensor:
    return x.read() if isinstance(x, Freed) else x


def save_values(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A hook of `state_dict`, which then holds ordinary tensors."""
    for name, parameter in module._parameters.items():
        if isinstance(parameter, Freed):
            if parameter.contents.rounded:
                raise RuntimeError(
                    f"{prefix}{name} cannot be saved: compute= rounded it, and keep_weights=False "
                    "freed the original. Save the model before offload, or keep its weights"
                )
            state[prefix + name] = parameter.read()
