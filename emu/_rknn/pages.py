"""Host memory that stands in for a dma-buf: a real descriptor, and pages that map it."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace

import numpy as np

from npumat._dtypes import Array

PAGE = 4096
# NaN as float16, bfloat16 and float32, and far from zero as any integer.
_GARBAGE = 0x7FC5
_LINUX = sys.platform == "linux"
_MS_ASYNC = 1


def fill_garbage(memory: Array) -> None:
    memory.view(np.uint16)[...] = _GARBAGE


def equal(first: Array, second: Array) -> bool:
    """Compare two byte arrays of the same length."""
    if _LINUX:
        return not _libc().memcmp(first.ctypes.data, second.ctypes.data, first.size)
    return np.array_equal(first, second)


def new_descriptor(size: int = 0) -> int:
    """On Linux, a file of that size. Elsewhere it only takes up a descriptor."""
    if not hasattr(os, "memfd_create"):
        return os.open(os.devnull, os.O_RDONLY)
    fd = os.memfd_create("npumat-rknn")
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def file_id(fd: int) -> tuple[int, ...]:
    """Identifies the file behind a descriptor: its duplicates give the same value."""
    status = os.fstat(fd)
    return (status.st_dev, status.st_ino) if status.st_size else (fd,)


def private_pages(size: int) -> Array:
    """Zeros that cost nothing until they are touched."""
    options = {"flags": mmap.MAP_PRIVATE} if os.name == "posix" else {}
    return np.frombuffer(mmap.mmap(-1, size, **options), np.uint8)


def shared_pages(fd: int, size: int) -> tuple[Array, Callable[[], object]]:
    """A file's pages, and the function that unmaps them. Python's mmap would cost a descriptor."""
    if not os.fstat(fd).st_size:
        return private_pages(size), lambda: None
    if not _LINUX:
        return np.frombuffer(mmap.mmap(fd, size), np.uint8), lambda: None
    address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return at(address, size), partial(_libc().munmap, address, size)


def at(address: int, size: int) -> Array:
    """The bytes at an address."""
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def is_mapped(address: int, size: int) -> bool:
    """False where touching these bytes would certainly crash."""
    if not address or not _LINUX:
        return bool(address)
    slack = address % mmap.PAGESIZE
    return not _libc().msync(address - slack, size + slack, _MS_ASYNC)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = pointer
    libc.mmap.argtypes = pointer, size, integer, integer, integer, ctypes.c_long
    libc.munmap.argtypes = pointer, size
    libc.msync.argtypes = pointer, size, integer
    libc.memcmp.argtypes = pointer, pointer, size
    return libc
