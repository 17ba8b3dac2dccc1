"""The card's memory, and the queued accesses to it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from typing import NamedTuple

import numpy as np

from emu._runtime import Misuse
from npumat._arrays import round_up
from npumat._dtypes import Array

#: No process can map these addresses, so reading one from the host crashes, as with a card.
DEVICE_BASE = 0x00C0_0000_0000_0000
#: NaN in every float type, E8M0 included.
GARBAGE = 0xFF


class Block:
    """One allocation. `device` is None for page-locked host memory."""

    def __init__(self, address: int, data: Array, device: int | None) -> None:
        self.address = address
        self.data = data
        self.device = device
        #: Whether its device was released while it was allocated.
        self.lost = False
        #: The bytes from here on have never been used, and cost the host nothing.
        self.touched = data.size if device is None else 0
        #: Queued accesses, as (stream, start, stop, whether it writes).
        self.pending: Counter[tuple[object, int, int, bool]] = Counter()


class Span(NamedTuple):
    """Bytes of a block that something reads or writes."""

    block: Block
    start: int
    stop: int
    writes: bool
    what: str

    @property
    def data(self) -> Array:
        return self.block.data[self.start : self.stop]

    def overlaps(self, other: Span) -> bool:
        return self.block is other.block and self.start < other.stop and other.start < self.stop

    def check_idle(self, stream: object = None) -> None:
        """Misuse if this access races with work queued anywhere but on `stream`."""
        for owner, start, stop, writes in tuple(self.block.pending):
            clash = (writes or self.writes) and start < self.stop and self.start < stop
            if clash and owner is not stream:
                raise Misuse(
                    f"{self.what} is still to be {'written' if writes else 'read'} by queued "
                    "work; synchronize that stream first"
                )


class Memory:
    """Addresses are never reused, so a stale pointer is always detected."""

    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        self.used: Counter[int | None] = Counter()
        self._starts: list[int] = []
        self._next = DEVICE_BASE

    def allocate(self, size: int, device: int | None) -> int:
        if device is None:
            raw = np.full(size + 63, GARBAGE, np.uint8)
            data = raw[-raw.ctypes.data % 64 :][:size]
            address = int(data.ctypes.data)
        else:
            data, address = np.empty(size, np.uint8), self._next
            self._next += round_up(size, 512) + 512
        self.blocks[address] = Block(address, data, device)
        self.used[device] += size
        insort(self._starts, address)
        return address

    def free(self, address: int, on_device: bool) -> None:
        block = self.blocks.get(address)
        if block is None or (block.device is not None) != on_device:
            maker = "aclrtMalloc" if on_device else "aclrtMallocHost"
            raise Misuse(f"{address:#x} was freed already, or does not come from {maker}")
        Span(block, 0, block.data.size, True, "the memory being freed").check_idle()
        del self.blocks[address], self._starts[bisect_left(self._starts, address)]
        self.used[block.device] -= block.data.size
        if block.lost:
            raise Misuse("the memory went away when its device was released; free it before that")

    def span(self, address: int, size: int, writes: bool, what: str) -> Span | None:
        """The bytes at `address`, or None if they are the host's ordinary memory."""
        index = bisect_right(self._starts, address) - 1
        block = self.blocks[self._starts[index]] if index >= 0 else None
        if block is None or address - block.address >= block.data.size:
            if address >= DEVICE_BASE:
                raise Misuse(f"{what} points to device memory that is freed or was never allocated")
            return None
        start = address - block.address
        if block.lost:
            raise Misuse(f"{what} went away when its device was released")
        if start + size > block.data.size:
            raise Misuse(f"{what} needs {size} bytes, but its memory has {block.data.size - start}")
        block.data[block.touched : start + size] = GARBAGE
        block.touched = max(block.touched, start + size)
        return Span(block, start, start + size, writes, what)

    def on_device(self, address: int, size: int, writes: bool, what: str, device: int) -> Span:
        """The bytes that a kernel running on `device` would touch."""
        span = self.span(address, size, writes, what)
        if span is None or span.block.device is None:
            raise Misuse(f"{what} is {'in host' if address else 'NULL, and not in device'} memory")
        if span.block.device != device:
            raise Misuse(f"{what} is on device {span.block.device}, not on device {device}")
        return span
