"""GlobalTensor and LocalTensor: typed pointers into NumPy's memory."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import numpy as np

from emu._cann._elements import FP4
from emu.ascendc._rules import require
from emu.ascendc._types import FLOAT_TYPES, NUMPY_NAMES, TPosition, count, is_fp4, member, type_name
from npumat._arrays import expect
from npumat._dtypes import Array, by_name

T = TypeVar("T", bound="Tensor")


class Tensor:
    """Flat memory that it shares with `array`. The shape of `array` plays no part.

    `dtype` says how to read uint8 bytes, as a pointer cast does. fp4 has two elements a byte.
    """

    def __init__(self, array: Array, position: TPosition, dtype: Any) -> None:
        expect(array, np.ndarray, "array")
        if not (array.flags.c_contiguous and array.dtype.isnative):
            raise ValueError("array must be C-contiguous and in this machine's byte order")
        if array.dtype.name in FP4:
            raise TypeError("array must hold fp4 as uint8, two to a byte; lay_out_a packs them")
        own = type_name(array.dtype)
        self.position = position
        self.dtype = own if dtype is None else type_name(dtype)
        if own not in (self.dtype, "uint8_t"):
            raise TypeError(f"array must be uint8 to be read as {self.dtype}, not {array.dtype}")
        #: The elements from this tensor's start on; codes for the 8-bit types, bytes for fp4.
        self.data: Array = np.asarray(array).reshape(-1)
        if self.dtype in FLOAT_TYPES:
            self.data = self.data.view(by_name(NUMPY_NAMES[self.dtype]))
        elif self.dtype in NUMPY_NAMES:
            self.data = self.data.view(np.uint8)
        self._offset = 0

    def get_size(self) -> int:
        """The number of elements."""
        return self.data.size * (2 if is_fp4(self.dtype) else 1)

    def __getitem__(self: T, offset: int) -> T:
        """The tensor that starts `offset` elements in, as in C++."""
        offset, packed = count(offset, "offset", 0), is_fp4(self.dtype)
        if offset > self.get_size():
            raise IndexError(f"offset {offset} is beyond the tensor's {self.get_size()} elements")
        require(not (packed and offset % 2), "fp4-inner", f"Offset {offset} is in mid-byte")
        moved = copy.copy(self)
        moved.data, moved._offset = self.data[offset >> packed :], self._offset + offset
        return moved

    __iter__ = None  # indexing gives tensors, not elements

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.get_size()} x {self.dtype} in {self.position.name}>"


class GlobalTensor(Tensor):
    """A tensor in GM. It shares the memory of `array`; `dtype` says how to read uint8 bytes."""

    def __init__(self, array: Array, dtype: Any = None) -> None:
        super().__init__(array, TPosition.GM, dtype)


class LocalTensor(Tensor):
    """A tensor in one of the core's own buffers, otherwise like a GlobalTensor."""

    def __init__(self, array: Array, position: TPosition | str, dtype: Any = None) -> None:
        position = member(TPosition, position, "position")
        require(position != TPosition.GM, "position", "A LocalTensor cannot be in GM")
        super().__init__(array, position, dtype)


def capacity(tensor: Tensor) -> int:
    """The elements of the whole buffer that `tensor` points into."""
    return tensor._offset + tensor.get_size()


def byte_offset(tensor: Tensor) -> int:
    return tensor._offset // 2 if is_fp4(tensor.dtype) else tensor._offset * tensor.data.itemsize


def gather(tensor: Tensor, index: Array) -> Array:
    if is_fp4(tensor.dtype):
        codes: Array = tensor.data[index >> 1] >> (4 * (index & 1)).astype(np.uint8) & 15
        return codes
    return tensor.data[index]
