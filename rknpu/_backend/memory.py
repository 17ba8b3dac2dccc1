"""Device memory for the backend: under a limit, and many weights to one file descriptor."""

from __future__ import annotations

import traceback
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npumat import DeviceError, UnsupportedError
from npumat._dtypes import Array
from npumat._ffi.handles import Handle, close_all
from rknpu._discovery import Connection

NO_BYTES: Array = np.empty(0, np.uint8)
_SMALLEST_ARENA = 1 << 20
_LARGEST_ARENA = 1 << 30


def drop_traceback_views(error: BaseException) -> None:
    """Clear the locals of a traceback: views among them would keep device memory allocated."""
    traceback.clear_frames(error.__traceback__)


class Memory:
    """One buffer. Views of `bytes` keep it allocated, so holders drop them on close."""

    def __init__(self, npu: Connection, size: int, cacheable: bool) -> None:
        self.handle: Handle[Any] = npu.calls.buffer(npu.owner, size, cacheable)
        self.size = size
        self.bytes = npu.calls.bytes_of(self.handle)

    def close(self) -> None:
        self.bytes = NO_BYTES
        self.handle.close()


class Heap:
    """Allocates buffers up to a limit."""

    def __init__(self, npu: Connection, limit: int, limit_name: str) -> None:
        self.npu = npu
        self.limit = limit
        self.limit_name = limit_name

    @property
    def room(self) -> int:
        self.npu.calls.lock.wait_for_releases()
        return self.limit - self.npu.calls.counts["bytes"]

    def allocate(self, size: int, cacheable: bool) -> Memory:
        if size > self.room:
            raise self.refusal(size, f"has {self.room} left")
        return Memory(self.npu, size, cacheable)

    def refusal(self, size: int, state: str) -> UnsupportedError:
        return UnsupportedError(
            f"it needs {size} bytes of NPU memory, and {self.limit_name} {state}; close other "
            "weights, use a smaller type, or open a device with another limit or iommu_domain"
        )


class FreeList:
    """The free ranges in a buffer of `size` bytes, sorted and merged."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._gaps = [(0, size)]

    @property
    def unused(self) -> bool:
        return self._gaps == [(0, self._size)]

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                self._gaps[index : index + 1] = [(start + size, end)] if end > start + size else []
                return start
        return None

    def give(self, start: int, size: int) -> None:
        end, first = start + size, bisect(self._gaps, (start, start))
        last = first
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]


class Extent(NamedTuple):
    memory: Memory
    offset: int
    size: int
    close: Callable[[], None]


class Arenas:
    """Hands out whole pages of a few large buffers. A buffer with nothing in it is freed."""

    def __init__(self, heap: Heap, cacheable: bool) -> None:
        self._heap = heap
        self.cacheable = cacheable
        self._arenas: dict[Memory, FreeList] = {}

    def take(self, size: int, wanted: int) -> Extent:
        """Allocate `size` bytes. A new arena is sized for the `wanted` bytes of a whole weight."""
        for memory, free in self._arenas.items():
            if (offset := free.take(size)) is not None:
                return Extent(memory, offset, size, partial(self._give, memory, offset, size))
        memory = self._grow(max(size, min(wanted, _LARGEST_ARENA)))
        self._arenas[memory] = FreeList(memory.size)
        return self.take(size, wanted)

    def _grow(self, wanted: int) -> Memory:
        """Growing by an eighth keeps both the waste and the number of buffers small."""
        heap, held = self._heap, sum(memory.size for memory in self._arenas)
        growth = max(held // 8, min(_SMALLEST_ARENA, heap.limit // 16))
        with_spare = min(growth, heap.room // 2) // wanted * wanted
        if with_spare > max(wanted, _SMALLEST_ARENA):
            with suppress(DeviceError):  # the device may still have room for this weight alone
                return heap.allocate(with_spare, self.cacheable)
            return heap.allocate(wanted, self.cacheable)
        return heap.allocate(max(with_spare, wanted), self.cacheable)

    def close(self) -> None:
        arenas, self._arenas = self._arenas, {}
        close_all(arenas)

    def _give(self, memory: Memory, offset: int, size: int) -> None:
        free = self._arenas[memory]
        free.give(offset, size)
        if free.unused:
            del self._arenas[memory]
            memory.close()
