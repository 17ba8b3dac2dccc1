"""Tensors, the jobs that operations plan over them, and what a running job can do."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emu._cann._elements import F16, NIBBLES, pack_nibbles, storage_type, unpack_nibbles
from emu._cann._status import NN_INVALID, need
from emu._runtime import Refusal
from npumat._dtypes import Array

#: ACL_FORMAT_ND.
ND = 2

Shape = tuple[int, ...]


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    sizes = [set(column) - {1} for column in columns]
    need(all(len(size) <= 1 for size in sizes), f"the shapes {shapes} do not broadcast")
    return tuple(size.pop() if size else 1 for size in sizes)


@dataclass(eq=False, slots=True)
class Tensor:
    """An aclTensor. Shape, strides and offset count elements, also for 4-bit types."""

    dtype: str
    shape: Shape
    strides: Shape
    offset: int
    format: int
    address: int
    destroyed: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The elements of storage from the first to the last, gaps included."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if self.size else 0

    @property
    def contiguous(self) -> bool:
        return self.dense_as(*range(self.rank))

    @property
    def transposed(self) -> bool:
        """CANN's test, by which (n, 1) with strides (1, n) is transposed, and (1, 1) never is."""
        if self.rank < 2 or self.shape[-2:] == (1, 1):
            return False
        return self.strides == (*dense_strides(self.shape)[:-2], 1, self.shape[-2])

    def dense_as(self, *axes: int) -> bool:
        """Whether the tensor is contiguous once its axes are put in this order."""
        wanted = zip(axes, dense_strides(tuple(self.shape[axis] for axis in axes)), strict=True)
        return not self.size or all(self.shape[a] == 1 or self.strides[a] == s for a, s in wanted)


@dataclass(eq=False, slots=True)
class TensorList:
    members: list[Tensor]
    handles: list[int]


@dataclass(eq=False, slots=True)
class Scalar:
    value: complex


@dataclass(eq=False, slots=True)
class IntArray:
    values: Shape


def check(
    name: str,
    tensor: Tensor | None,
    *types: str,
    ranks: Collection[int] = (),
    shapes: Collection[Shape] = (),
    dense: bool = False,
    or_transposed: bool = False,
) -> None:
    """Refuse a tensor that has none of the `types`, `ranks` or `shapes` given. None passes.

    With `shapes` or `dense`, it must also be contiguous, or with `or_transposed` transposed.
    """
    if tensor is None:
        return
    if types and tensor.dtype not in types:
        reason = f"be {' or '.join(types)}, not {tensor.dtype}"
    elif ranks and tensor.rank not in ranks:
        reason = f"have a rank in {list(ranks)}, not {tensor.rank}"
    elif shapes and tensor.shape not in shapes:
        reason = f"have shape {' or '.join(map(str, shapes))}, not {tensor.shape}"
    elif (shapes or dense) and not (tensor.contiguous or (or_transposed and tensor.transposed)):
        wanted = "contiguous or transposed" if or_transposed else "contiguous"
        reason = f"be {wanted}, but has strides {tensor.strides}"
    else:
        return
    raise Refusal(NN_INVALID, f"{name} must {reason}")


def check_inner(name: str, tensor: Tensor) -> None:
    """The limit on the axis that is innermost in memory."""
    inner = tensor.shape[-2 if tensor.transposed else -1]
    need(inner <= 65535, f"the inner axis of {name} is {inner} long, above 65535")


@dataclass(slots=True)
class Kernel:
    """A running job's view of the card."""

    #: Each tensor's bytes, from that of its first element on.
    memory: dict[Tensor, Array]
    multiply: Callable[[Array, Array], Array]
    saturating: bool

    def read(self, tensor: Tensor) -> Array:
        """A view, or for 4-bit types a copy with one code a byte."""
        dtype = storage_type(tensor.dtype)
        if not tensor.size:
            return np.empty(tensor.shape, dtype)
        data = self.memory[tensor]
        if tensor.dtype in NIBBLES:
            data = unpack_nibbles(data)[tensor.offset % 2 :]
        strides = [stride * dtype.itemsize for stride in tensor.strides]
        return np.ndarray(tensor.shape, dtype, data.data, strides=strides)

    def floats(self, tensor: Tensor) -> Array:
        return self.read(tensor).astype(np.float32)

    def write(self, tensor: Tensor, values: Array) -> None:
        if tensor.dtype in NIBBLES:
            self.memory[tensor][...] = pack_nibbles(values.reshape(-1))
        else:
            self.read(tensor)[...] = self.rounded(values, tensor.dtype)

    def rounded(self, values: Array, dtype: str) -> Array:
        """In saturation mode, float16 has neither infinities nor NaN."""
        result = values.astype(storage_type(dtype), copy=False)
        return np.nan_to_num(result) if self.saturating and dtype == F16 else result

    def product(self, a: Array, b: Array) -> Array:
        """The float32 or int32 sums of matrices whose batch axes broadcast."""
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        dtype = np.int32 if a.dtype == np.int8 else np.float32
        sums = np.zeros((*batch, a.shape[-2], b.shape[-1]), dtype)
        if sums.size and a.shape[-1]:
            a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
            for index in np.ndindex(batch):
                sums[index] = self.multiply(a[index], b[index])
        return sums


class Job(NamedTuple):
    """An operation's plan: the tensors that it writes, and the function that computes them."""

    outputs: list[Tensor]
    run: Callable[[Kernel], None]
