"""Device memory, for users of the C API."""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from npumat._dtypes import Array, as_dtype
from npumat._handles import Closing, Handle
from rknpu._calls import FROM_DEVICE, MAX_BUFFER, TO_DEVICE
from rknpu._discovery import Connection, integer


class Buffer(Closing):
    """Memory that the CPU and the NPU share. Get one from `Npu.allocate` or `Npu.import_fd`.

    It is freed once it is closed, and no view of it or context that binds it is left.
    """

    __module__ = "rknpu"

    def __init__(self, npu: Connection, handle: Handle[Any], size: int) -> None:
        self._npu = npu
        self._context = npu.owner.value  # alive for as long as `handle`, whose parent it is
        self._handle = handle
        self._size = size

    @property
    def size(self) -> int:
        """In bytes."""
        return self._size

    @property
    def fd(self) -> int:
        """Its dma-buf descriptor, which it keeps owning."""
        with self._handle.borrow() as memory:
            return int(memory.fd)

    def view(
        self, dtype: Any = np.uint8, shape: int | Sequence[int] | None = None, offset: int = 0
    ) -> Array:
        """A writable array over the memory from byte `offset` on, which keeps it allocated."""
        element = as_dtype(dtype, "dtype")
        if element.hasobject or not element.itemsize:
            raise TypeError(f"dtype must be a type of numbers, not {element}")
        offset = integer(offset, "offset", 0, self._size)
        room = (self._size - offset) // element.itemsize
        given = [room if shape is None else shape] if not isinstance(shape, Sequence) else shape
        lengths = [integer(length, "shape", 0, MAX_BUFFER) for length in given]
        if prod(lengths) > room:
            raise ValueError(f"shape {shape} does not fit in {self._size - offset} bytes")
        with self._handle.borrow() as memory:
            raw = self._npu.calls.ffi.buffer(memory.virt_addr, self._size)
            self._handle.keep_for(raw)
        data = np.frombuffer(raw, np.uint8)[offset : offset + prod(lengths) * element.itemsize]
        return data.view(element).reshape(lengths)

    def sync_to_device(self) -> None:
        """Let the NPU see what the CPU wrote."""
        self._sync(TO_DEVICE)

    def sync_from_device(self) -> None:
        """Let the CPU see what the NPU wrote."""
        self._sync(FROM_DEVICE)

    def close(self) -> None:
        self._handle.close()

    def _sync(self, direction: int) -> None:
        calls = self._npu.calls
        with self._handle.borrow() as memory, calls.turn():
            calls.sync(self._context, memory, direction)

    def __repr__(self) -> str:
        return f"<rknpu.Buffer of {self._size} bytes{', closed' if self._handle.closed else ''}>"


def import_buffer(npu: Connection, fd: int, size: int | None) -> Buffer:
    fd = integer(fd, "fd", 0, MAX_BUFFER)
    try:
        available = os.fstat(fd).st_size or os.lseek(fd, 0, os.SEEK_END)
    except OSError as error:
        raise ValueError(f"fd {fd} is not a dma-buf: {error.strerror}") from None
    length = integer(available if size is None else size, "size", 1, min(available, MAX_BUFFER))
    ffi = npu.calls.ffi

    def attach() -> tuple[int, Any]:
        try:
            mapped = mmap.mmap(fd, length)
        except OSError as error:
            raise ValueError(f"fd {fd} cannot be mapped for writing: {error.strerror}") from None
        return os.dup(fd), ffi.from_buffer(mapped)

    def detach(value: tuple[int, Any]) -> None:
        os.close(value[0])
        ffi.release(value[1])  # the last reference to the mapping

    with Handle("dma-buf mapping", attach, detach) as mapping:
        return Buffer(npu, npu.calls.imported(npu.owner, mapping, length), length)
