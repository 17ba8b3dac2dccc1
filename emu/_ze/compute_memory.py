"""The virtual GPU's address space. Device addresses are not the host's, and cannot be read."""

from __future__ import annotations

from bisect import bisect_right, insort
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from emu._runtime import Misuse
from npumat._dtypes import Array

# Real device pointers may have their top bits set too.
_DEVICE_BASE = 0xFFFF_8000_0000_0000
_GAP = 2**16


@dataclass(eq=False)
class Allocation:
    #: "device memory", "host memory", or "pageable" for what Level Zero did not allocate.
    kind: str
    #: The context that allocated it.
    parent: object
    address: int
    data: Array
    #: For device memory: the byte ranges written so far, sorted and disjoint.
    written: list[tuple[int, int]] = field(default_factory=list)


class Span(NamedTuple):
    allocation: Allocation
    start: int
    stop: int

    @property
    def data(self) -> Array:
        return self.allocation.data[self.start : self.stop]

    def overlaps(self, other: Span) -> bool:
        shift = other.allocation.address - self.allocation.address
        return self.start < other.stop + shift and other.start + shift < self.stop

    def check_written(self, name: str) -> None:
        if self.allocation.kind == "device memory" and not any(
            start <= self.start and self.stop <= stop for start, stop in self.allocation.written
        ):
            raise Misuse(f"{name} is device memory that has not all been written")

    def mark_written(self) -> None:
        low, high, apart = self.start, self.stop, []
        for start, stop in self.allocation.written:
            if stop < self.start or self.stop < start:
                apart.append((start, stop))
            else:
                low, high = min(low, start), max(high, stop)
        self.allocation.written = sorted([*apart, (low, high)])


class AddressSpace:
    def __init__(self) -> None:
        self.allocations: dict[int, Allocation] = {}
        self._starts: list[int] = []
        self._next = _DEVICE_BASE
        self.used = {"device memory": 0, "host memory": 0}

    def allocate(self, kind: str, context: object, size: int, alignment: int) -> int:
        alignment = max(alignment, 64)
        if kind == "device memory":
            address, data = self._next + -self._next % alignment, np.empty(size, np.uint8)
            self._next = address + size + _GAP
        else:  # all bits set is NaN in every float type
            block = np.full(size + alignment, 0xFF, np.uint8)
            data = block[-block.ctypes.data % alignment :][:size]
            address = data.ctypes.data
        self.allocations[address] = Allocation(kind, context, address, data)
        insort(self._starts, address)
        self.used[kind] += size
        return address

    def free(self, allocation: Allocation) -> None:
        del self.allocations[allocation.address]
        del self._starts[bisect_right(self._starts, allocation.address) - 1]
        self.used[allocation.kind] -= allocation.data.size

    def span(self, address: int, size: int, context: object, name: str) -> Span | None:
        """The allocated bytes at an address, or None if that is the host's ordinary memory."""
        if not address:
            raise Misuse(f"{name} is NULL")
        index = bisect_right(self._starts, address) - 1
        found = self.allocations[self._starts[index]] if index >= 0 else None
        if found is None or address >= found.address + found.data.size:
            if address >= _DEVICE_BASE:
                raise Misuse(f"{name} is {address:#x}, device memory that is freed or never was")
            return None
        start = address - found.address
        if found.parent is not context:
            raise Misuse(f"{name} belongs to another context")
        if start + size > found.data.size:
            raise Misuse(f"{name} needs {size} bytes, but has {found.data.size - start}")
        return Span(found, start, start + size)
