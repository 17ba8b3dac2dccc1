"""Memory on the card, and arrays in it."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ascend._capi import call
from ascend._objects.context import Context
from npumat._arrays import expect, whole_number
from npumat._dtypes import Array, as_dtype, by_name, name_of
from npumat._ffi.handles import Closing
from npumat._ffi.library import Library
from npumat._ffi.owners import Owner, on_error

#: By the name that NumPy or ml_dtypes gives a type: its aclDataType and its bits.
TYPES = {
    "bool": ("ACL_BOOL", 8),
    "int4": ("ACL_INT4", 4),
    **{f"int{bits}": (f"ACL_INT{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"ACL_UINT{bits}", bits) for bits in (8, 16, 32, 64)},
    "float4_e2m1fn": ("ACL_FLOAT4_E2M1", 4),
    "float8_e4m3fn": ("ACL_FLOAT8_E4M3FN", 8),
    "float8_e5m2": ("ACL_FLOAT8_E5M2", 8),
    "float8_e8m0fnu": ("ACL_FLOAT8_E8M0", 8),
    "float16": ("ACL_FLOAT16", 16),
    "bfloat16": ("ACL_BF16", 16),
    "float32": ("ACL_FLOAT", 32),
    "float64": ("ACL_DOUBLE", 64),
    "complex64": ("ACL_COMPLEX64", 64),
    "complex128": ("ACL_COMPLEX128", 128),
}
_MOST_AXES = 8


class Buffer(Owner):
    """`nbytes` of the card's memory, not cleared. Copies wait for the context's launched work.

    It is freed once it is closed, and no executor or launched work needs it.
    """

    __module__ = "ascend"

    def __init__(self, context: Context, nbytes: int) -> None:
        expect(context, Context, "context")
        self._nbytes = nbytes = whole_number(nbytes, "nbytes")
        self._session = session = context._session
        create = partial(_allocate, session.lib, nbytes)
        release = partial(call, session.lib, "aclrtFree")
        self._handle = session.own("Ascend buffer", create, release, context, nbytes)

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def write(self, array: Array) -> None:
        """Copy an array's bytes, in C order, to the start of the buffer."""
        self._copy(np.ascontiguousarray(array), "ACL_MEMCPY_HOST_TO_DEVICE")

    def read(self, out: Array) -> Array:
        """Fill `out` from the start of the buffer, and return it."""
        if not (isinstance(out, np.ndarray) and out.flags.c_contiguous and out.flags.writeable):
            raise ValueError("out must be a writeable, C-contiguous ndarray")
        self._copy(out, "ACL_MEMCPY_DEVICE_TO_HOST")
        return out

    def clear(self) -> None:
        """Set every byte to zero."""
        with self._synchronized() as (lib, pointer):
            if self._nbytes:
                call(lib, "aclrtMemset", pointer, self._nbytes, 0, self._nbytes)

    def _copy(self, array: Array, kind: str) -> None:
        if array.dtype.hasobject:
            raise TypeError("an array of Python objects cannot be copied to or from the card")
        count = array.nbytes
        if count > self._nbytes:
            raise ValueError(f"the array has {count} bytes, but the buffer only {self._nbytes}")
        with self._synchronized() as (lib, card):
            if count:
                host = lib.ffi.from_buffer(array.reshape(-1).view(np.uint8))
                target, source = (host, card) if kind.endswith("HOST") else (card, host)
                call(lib, "aclrtMemcpy", target, count, source, count, getattr(lib, kind))

    @contextmanager
    def _synchronized(self) -> Iterator[tuple[Library, Any]]:
        with self._handle.borrow() as pointer, self._session.current():
            self._session.synchronize()
            yield self._session.lib, pointer


def _allocate(lib: Library, nbytes: int) -> Any:
    pointer = lib.ffi.new("void **")
    call(lib, "aclrtMalloc", pointer, max(nbytes, 1), lib.ACL_MEM_MALLOC_HUGE_FIRST)
    return pointer[0]


class Tensor(Closing):
    """A C-ordered array at the start of a buffer. Closing it closes the buffer.

    Four-bit types are packed along the last axis, the even index in the low nibble.
    """

    __module__ = "ascend"

    def __init__(self, buffer: Buffer, shape: Sequence[int], dtype: Any) -> None:
        expect(buffer, Buffer, "buffer")
        self._buffer = buffer
        self._stored, self._type, nbytes = layout(shape, dtype)
        self._swapped = False
        if nbytes > buffer.nbytes:
            raise ValueError(
                f"{self._type} of shape {self._stored} needs {nbytes} bytes, "
                f"but the buffer has {buffer.nbytes}"
            )

    @classmethod
    def empty(cls, context: Context, shape: Sequence[int], dtype: Any) -> Tensor:
        return cls(Buffer(context, layout(shape, dtype)[2]), shape, dtype)

    @classmethod
    def from_numpy(cls, context: Context, array: Array) -> Tensor:
        """A copy on the card."""
        array = np.asarray(array)
        array = array.astype(as_dtype(array.dtype, "array"), copy=False)
        tensor = cls.empty(context, array.shape, array.dtype)
        with on_error(tensor.close):
            tensor.buffer.write(_packed(array) if tensor._nibbles else array)
        return tensor

    def numpy(self) -> Array:
        """A copy on the host."""
        array = np.empty(self._stored, by_name(self._type))
        if self._nibbles:
            pairs = self._buffer.read(np.empty(array.size // 2, np.uint8))
            codes = array.reshape(-1).view(np.uint8)
            codes[0::2], codes[1::2] = pairs & 15, pairs >> 4
        else:
            self._buffer.read(array)
        return array.swapaxes(-1, -2) if self._swapped else array

    @property
    def buffer(self) -> Buffer:
        return self._buffer

    @property
    def shape(self) -> tuple[int, ...]:
        return self._viewed(self._stored)

    @property
    def dtype(self) -> np.dtype[Any]:
        return by_name(self._type)

    @property
    def mT(self) -> Tensor:
        """The same memory, with the last two axes exchanged by their strides."""
        if len(self._stored) < 2:
            raise ValueError(f"a tensor of shape {self._stored} has no two axes to exchange")
        view = copy.copy(self)
        view._swapped = not self._swapped
        return view

    def close(self) -> None:
        self._buffer.close()

    @property
    def _nibbles(self) -> bool:
        return TYPES[self._type][1] == 4

    def _viewed(self, values: tuple[int, ...]) -> tuple[int, ...]:
        return (*values[:-2], values[-1], values[-2]) if self._swapped else values

    def _description(self, lib: Library, pointer: Any) -> tuple[Any, ...]:
        """The arguments of aclCreateTensor."""
        stored, rank = self._stored, len(self._stored)
        strides = self._viewed(tuple(math.prod(stored[axis + 1 :]) for axis in range(rank)))
        kind = acl_type(lib, self._type)
        return self.shape, rank, kind, strides, 0, lib.ACL_FORMAT_ND, stored, rank, pointer


def layout(shape: Sequence[int], dtype: Any) -> tuple[tuple[int, ...], str, int]:
    """The checked shape, the name of the type, and the bytes that they take."""
    known = isinstance(dtype, str) and dtype in TYPES  # spares the import of ml_dtypes
    name = dtype if known else name_of(as_dtype(dtype, "dtype"))
    if name not in TYPES:
        raise TypeError(f"dtype must be one of {', '.join(TYPES)}, not {name}")
    sizes = tuple(
        whole_number(size, "each size in shape")
        for size in (shape if isinstance(shape, Iterable) else [shape])
    )
    if math.prod(filter(None, sizes)) >= 2**59:  # CANN counts strides and bytes in int64
        raise ValueError(f"shape {sizes} is too large")
    if len(sizes) > _MOST_AXES:
        raise ValueError(f"shape may have {_MOST_AXES} axes, not {len(sizes)}")
    bits = TYPES[name][1]
    if bits == 4 and (not sizes or sizes[-1] % 2):
        raise ValueError(f"{name} needs an even last axis, but shape is {sizes}")
    return sizes, name, math.prod(sizes) * bits // 8


def acl_type(lib: Library, name: str) -> int:
    return int(getattr(lib, TYPES[name][0]))


def _packed(array: Array) -> Array:
    codes = np.ascontiguousarray(array).view(np.uint8)
    pairs: Array = (codes[..., 0::2] & 15) | (codes[..., 1::2] << 4)
    return pairs
