"""Device memory for the backend: under its limits, and many weights to one file descriptor."""

from __future__ import annotations

import traceback
from bisect import bisect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npumat import DeviceError, UnsupportedError
from npumat._dtypes import Array
from npumat._ffi.handles import Handle, close_all
from rknpu._calls import Calls
from rknpu._chips import DOMAIN_BYTES
from rknpu._discovery import Connection
from rknpu._system import spare_memory

NO_BYTES: Array = np.empty(0, np.uint8)
#: What weights leave of a domain, for the contexts' command lists.
_DOMAIN_LIMIT = DOMAIN_BYTES - (64 << 20)
_SMALLEST_ARENA = 1 << 20
_LARGEST_ARENA = 1 << 30
_SMALL_HEAP = 64 << 20
#: The codes that mean no memory or descriptors: NULL, RKNN_ERR_MALLOC_FAIL and -ENOMEM.
_SHORTAGES = (None, -4, -12)


class DomainFullError(UnsupportedError):
    """Another IOMMU domain might have room."""


def is_shortage(error: DeviceError) -> bool:
    """Whether memory or descriptors ran out. A window needs neither."""
    return error.code in _SHORTAGES and error.function != "rknn_create_mem_from_fd"


def drop_traceback_views(error: BaseException) -> None:
    """Clear the locals of a traceback: views among them would keep device memory allocated."""
    traceback.clear_frames(error.__traceback__)


def largest_weight(memory_limit: int | None) -> int:
    return min(_DOMAIN_LIMIT, memory_limit or _DOMAIN_LIMIT)


class Memory:
    """One buffer. Views of `bytes` keep it allocated, so holders drop them on close.

    It is always cacheable. The kernel clears new pages through its caches, and the driver never
    flushes those of a non-cacheable buffer, so the zeros could later land on a weight.
    """

    def __init__(self, npu: Connection, size: int) -> None:
        self.handle: Handle[Any] = npu.calls.buffer(npu.owner, size, cacheable=True)
        self.size = size
        self.bytes = npu.calls.bytes_of(self.handle)

    def close(self) -> None:
        self.bytes = NO_BYTES
        self.handle.close()


class Heap:
    """Allocates the buffers of one IOMMU domain. `memory_limit` is for all domains together."""

    def __init__(self, npu: Connection, memory_limit: int | None) -> None:
        self._npu = npu
        self._memory_limit = memory_limit

    def allocate(self, size: int, rooms: dict[str, int]) -> Memory:
        """A buffer, if it is within what `rooms` gave."""
        for limit, room in rooms.items():
            if size > room:
                raise self._refusal(size, limit, f"has {max(room, 0)} left")
        return Memory(self._npu, size)

    def check(self, size: int) -> None:
        """Refuse what would not fit even if nothing else were there."""
        if size > (limit := largest_weight(self._memory_limit)):
            name = self._domain() if limit == _DOMAIN_LIMIT else f"memory_limit={limit}"
            raise self._refusal(size, name, f"allows {limit}")

    def rooms(self) -> dict[str, int]:
        """The bytes left under each limit. The domain is last, since another one may serve."""
        calls, limit = self._npu.calls, self._memory_limit
        calls.lock.wait_for_releases()
        if limit is None:  # the pages are pinned, so the OOM killer would come before any error
            rooms = {"the board's free RAM": spare_memory(calls.counts["bytes"])}
        else:
            rooms = {f"memory_limit={limit}": limit - calls.counts["bytes"]}
        return rooms | {self._domain(): _DOMAIN_LIMIT - calls.domain_bytes}

    def _domain(self) -> str:
        return f"IOMMU domain {self._npu.calls.domain} (4 GiB)"

    def _refusal(self, size: int, limit: str, state: str) -> UnsupportedError:
        kind, option = UnsupportedError, "a memory_limit that allows it"
        if limit == self._domain():
            kind, option = DomainFullError, 'iommu_domain="auto", if each weight fits a domain'
        return kind(
            f"it needs {size} bytes of NPU memory, and {limit} {state}; close other weights, "
            f"use a smaller type, or open a device with {option}"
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

    def view(self, start: int, size: int) -> Array:
        return self.memory.bytes[self.offset + start :][:size]

    def window(self, calls: Calls, context: Handle[int], start: int, size: int) -> Handle[Any]:
        return calls.window(context, self.memory.handle, self.offset + start, size)


class Arenas:
    """Hands out whole pages of a few large buffers. A buffer with nothing in it is freed."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._arenas: dict[Memory, FreeList] = {}
        #: No larger buffer is asked for. A failure lowers it, until some memory is freed.
        self._ceiling = _LARGEST_ARENA

    def take(self, size: int, count: int) -> Extent:
        """Allocate `size` bytes. A new arena is sized for the `count` such extents that are due."""
        for memory, free in self._arenas.items():
            if (offset := free.take(size)) is not None:
                return Extent(memory, offset, size, partial(self._give, memory, offset, size))
        memory = self._grow(size, count)
        self._arenas[memory] = FreeList(memory.size)
        return self.take(size, count)

    def _grow(self, size: int, count: int) -> Memory:
        """Growing by a share of what is held keeps the waste small, and the buffers few."""
        rooms = self._heap.rooms()
        held, room = sum(memory.size for memory in self._arenas), min(rooms.values())
        share = held // (8 if held < _SMALL_HEAP else 16)
        growth = min(max(share, min(_SMALLEST_ARENA, room // 16)), room // 2)
        extents = max(1, min(max(1, growth // (size * count)) * count, self._ceiling // size))
        failed = False
        while True:
            try:
                memory = self._heap.allocate(extents * size, rooms)
            except DeviceError:  # without an IOMMU, a buffer must be one stretch of RAM
                if extents == 1:
                    raise
                extents, failed = extents // 2, True
            else:
                self._ceiling = memory.size if failed else self._ceiling
                return memory

    def close(self) -> None:
        arenas, self._arenas = self._arenas, {}
        close_all(arenas)

    def _give(self, memory: Memory, offset: int, size: int) -> None:
        free = self._arenas[memory]
        free.give(offset, size)
        if free.unused:
            del self._arenas[memory]
            self._ceiling = _LARGEST_ARENA
            memory.close()
