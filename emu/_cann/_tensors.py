"""Tensors, the jobs that operations plan over them, and what a running job can do."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emu._cann._elements import (
    E1M2,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FP4,
    ceil_div,
    pack_nibbles,
    unpack_nibbles,
)
from emu._cann._status import need
from npumat._dtypes import Array, DType, by_name

F16, BF16, F32 = "float16", "bfloat16", "float32"
FLOATS = (F16, BF16, F32)
INTEGERS = ("int8", "int16", "int32", "int64", "uint8")
COMPLEX = ("complex64", "complex128")
ND = 2

#: By aclDataType: the types that NumPy holds as they are, and those that it holds as codes.
_PLAIN = {0: F32, 1: F16, 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16", 8: "uint32"}
_PLAIN |= {9: "int64", 10: "uint64", 11: "float64", 12: "bool", 27: BF16}
_PLAIN |= {16: "complex64", 17: "complex128"}
_CODED = {29: "int4", 34: "hifloat8", 35: E5M2, 36: E4M3, 37: E8M0, 40: E2M1, 41: E1M2}
_CODED |= {38: "float6_e3m2fn", 39: "float6_e2m3fn"}
TYPES = _PLAIN | _CODED
PLAIN_TYPES = frozenset(_PLAIN.values())
_NIBBLES = ("int4", *FP4)

Shape = tuple[int, ...]


def storage_type(dtype: str) -> DType:
    return by_name(dtype if dtype in PLAIN_TYPES else "uint8")


def bytes_of(dtype: str, count: int) -> int:
    if dtype in _NIBBLES:
        return ceil_div(count, 2)
    return count * (2 if dtype == BF16 else storage_type(dtype).itemsize)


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
    """An aclTensor. Shape, strides and offset count elements, be they nibbles."""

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
    def reach(self) -> int:
        """How many elements lie from the first to the last."""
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


def check_type(name: str, tensor: Tensor | None, *types: str) -> None:
    """Like the other checks, this passes an optional tensor that is absent."""
    if tensor:
        need(tensor.dtype in types, f"{name} must be {' or '.join(types)}, not {tensor.dtype}")


def check_rank(name: str, tensor: Tensor, ranks: Collection[int]) -> None:
    need(tensor.rank in ranks, f"{name} must have a rank in {list(ranks)}, not {tensor.rank}")


def check_dense(
    name: str, tensor: Tensor | None, *shapes: Shape, or_transposed: bool = False
) -> None:
    """The tensor has no gaps, and one of `shapes` if any is given."""
    if tensor is None:
        return
    if shapes and tensor.shape not in shapes:
        need(False, f"{name} must have shape {' or '.join(map(str, shapes))}, not {tensor.shape}")
    if not (tensor.contiguous or (or_transposed and tensor.transposed)):
        wanted = "contiguous or transposed" if or_transposed else "contiguous"
        need(False, f"{name} must be {wanted}, but has strides {tensor.strides}")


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
        if tensor.dtype in _NIBBLES:
            data = unpack_nibbles(data)[tensor.offset % 2 :]
        strides = [stride * dtype.itemsize for stride in tensor.strides]
        return np.ndarray(tensor.shape, dtype, data.data, strides=strides)

    def floats(self, tensor: Tensor) -> Array:
        return self.read(tensor).astype(np.float32)

    def write(self, tensor: Tensor, values: Array) -> None:
        if tensor.dtype in _NIBBLES:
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
    """What the first phase of an operation decides."""

    outputs: list[Tensor]
    run: Callable[[Kernel], None]
