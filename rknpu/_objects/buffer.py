"""Device memory, for users of the C API."""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any
from weakref import WeakSet

import numpy as np

from npumat import DeviceError, UnavailableError
from npumat._arrays import whole_number
from npumat._dtypes import Array, as_dtype
from npumat._ffi.handles import Handle
from npumat._ffi.owners import Owner
from rknpu._calls import FROM_DEVICE, MAX_BUFFER, TO_DEVICE
from rknpu._discovery import Connection

_DMA_BUF_IOCTL_SYNC = 0x40086200
#: DMA_BUF_SYNC_RW with DMA_BUF_SYNC_END, and with DMA_BUF_SYNC_START.
_DMA_BUF_FLAGS = {TO_DEVICE: struct.pack("Q", 3 | 4), FROM_DEVICE: struct.pack("Q", 3)}
_allocated: WeakSet[Buffer] = WeakSet()


class Buffer(Owner):
    """Memory that the CPU and the NPU share. Get one from `Npu.allocate` or `Npu.import_fd`.

    It is freed once it is closed, and no view of it or context that binds it is left.
    """

    __module__ = "rknpu"

    def __init__(self, npu: Connection, handle: Handle[Any], nbytes: int, foreign: bool) -> None:
        self._npu = npu
        self._foreign = foreign
        self._context = npu.owner.value  # alive for as long as `handle`, whose parent it is
        self._handle = handle
        self._nbytes = nbytes
        #: Shared by the buffers that are the same memory.
        self._address = npu.calls.address(handle.value.virt_addr)

    @property
    def nbytes(self) -> int:
        return self._nbytes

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
        offset = whole_number(offset, "offset", 0, self._nbytes)
        room = (self._nbytes - offset) // element.itemsize
        given = [room if shape is None else shape] if not isinstance(shape, Sequence) else shape
        lengths = [whole_number(length, "shape", 0, MAX_BUFFER) for length in given]
        if prod(lengths) > room:
            raise ValueError(f"shape {shape} does not fit in {self._nbytes - offset} bytes")
        data = self._npu.calls.bytes_of(self._handle)[offset:]
        return data[: prod(lengths) * element.itemsize].view(element).reshape(lengths)

    def sync_to_device(self) -> None:
        """Let the NPU see what the CPU wrote."""
        self._sync(TO_DEVICE)

    def sync_from_device(self) -> None:
        """Let the CPU see what the NPU wrote."""
        self._sync(FROM_DEVICE)

    def _sync(self, direction: int) -> None:
        with self._handle.borrow() as memory, self._npu.calls.lock.exclusive():
            self._sync_window(self._context, memory, direction)

    def _sync_window(self, context: int, memory: Any, direction: int) -> None:
        """On memory that it did not allocate, `rknn_mem_sync` succeeds and does nothing."""
        if not self._foreign:
            self._npu.calls.sync(context, memory, direction)
            return
        try:
            fcntl.ioctl(memory.fd, _DMA_BUF_IOCTL_SYNC, _DMA_BUF_FLAGS[direction])
        except OSError as error:
            if error.errno != errno.ENOTTY:  # not a dma-buf, which binding will tell
                raise DeviceError("DMA_BUF_IOCTL_SYNC", error.errno, str(error.strerror)) from None

    def __repr__(self) -> str:
        return f"<rknpu.Buffer of {self._nbytes} bytes{', closed' if self._handle.closed else ''}>"


def allocate(npu: Connection, nbytes: int, cacheable: bool = True) -> Buffer:
    buffer = Buffer(npu, npu.calls.buffer(npu.owner, nbytes, cacheable), nbytes, foreign=False)
    with npu.calls.lock.exclusive():
        _allocated.add(buffer)
    return buffer


def import_buffer(npu: Connection, fd: int, nbytes: int | None) -> Buffer:
    fd = whole_number(fd, "fd", 0, MAX_BUFFER)
    with npu.calls.lock.exclusive():
        candidates = list(_allocated)
    for own in candidates:
        # Given a second mapping of its own buffer, the library frees the first one's memory too.
        if _is_same_memory(own, fd):
            if own._npu is not npu:
                raise ValueError(f"fd {fd} is a buffer of another Npu; use that one for both")
            length = whole_number(own.nbytes if nbytes is None else nbytes, "nbytes", 1, own.nbytes)
            return Buffer(npu, npu.calls.window(npu.owner, own._handle, 0, length), length, False)
    return _import_foreign(npu, fd, nbytes)


def _is_same_memory(buffer: Buffer, fd: int) -> bool:
    with suppress(ValueError, OSError, UnavailableError):  # closed, or inherited through a fork
        # Before Linux 5.3 all dma-bufs share one inode, whose size is 0.
        return buffer.fd == fd or (os.fstat(fd).st_size > 0 and os.path.sameopenfile(buffer.fd, fd))
    return False


def _import_foreign(npu: Connection, fd: int, nbytes: int | None) -> Buffer:
    try:
        available = os.fstat(fd).st_size or os.lseek(fd, 0, os.SEEK_END)
    except OSError as error:
        raise ValueError(f"fd {fd} is not a dma-buf: {error.strerror}") from None
    length = whole_number(
        available if nbytes is None else nbytes, "nbytes", 1, min(available, MAX_BUFFER)
    )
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
        return Buffer(npu, npu.calls.imported(npu.owner, mapping, length), length, foreign=True)
