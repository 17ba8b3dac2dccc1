"""The kernel driver: buffers behind a non-coherent cache, and memory and descriptor limits."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np

from emu._faults import Faults
from emu._rknn import pages
from emu._rknn.tables import MALLOC_FAIL
from emu._runtime import Refusal
from npumat._arrays import round_up
from npumat._dtypes import Array

DOMAIN_BYTES = 2**32
# New buffers are filled with garbage. That commits host memory, so these limits apply, in bytes:
# the least and the most for one buffer, from its start, and the total for all.
_LEAST_GARBAGE, _MOST_GARBAGE, _TOTAL_GARBAGE = 2**16, 2**24, 2**27
_NOTHING = np.empty(0, np.uint8)


class Reservation:
    """Bytes of an IOMMU domain, and open descriptors, until `release` or garbage collection."""

    def __init__(self, domain: int, size: int, fds: int) -> None:
        self.domain, self.size, self.fds = domain, size, fds
        self.cleanup = ExitStack()
        weakref.finalize(self, self.cleanup.close).atexit = False

    def open(self, size: int = 0) -> int:
        fd = pages.new_descriptor(size)
        self.cleanup.callback(_close, fd, pages.file_id(fd))
        return fd


def _close(fd: int, file_id: tuple[int, ...]) -> None:
    """The program may have closed it, and the number may be another file's by now."""
    with suppress(OSError):
        if pages.file_id(fd) == file_id:
            os.close(fd)


class Buffer:
    """`cpu` is what the program sees and `device` what the NPU sees. A sync connects them."""

    def __init__(
        self, reservation: Reservation, fd: int, size: int, cacheable: bool, physical: int
    ) -> None:
        self.reservation, self.fd, self.size = reservation, fd, size
        self.cacheable, self.physical = cacheable, physical
        self.file_id = pages.file_id(fd)
        self.cpu, unmap = pages.shared_pages(fd, size)
        reservation.cleanup.callback(unmap)
        self.device = pages.private_pages(size) if cacheable else self.cpu
        self.address: int = self.cpu.ctypes.data
        self.alive = True
        #: Whether the program has called rknn_mem_sync to flush any of it.
        self.synced = False
        self.garbage = 0
        #: For a descriptor from outside, the rknn_tensor_mems that keep it imported.
        self.importers = 0


class Region(NamedTuple):
    """The part of a buffer that an rknn_tensor_mem describes."""

    buffer: Buffer
    offset: int
    size: int

    def cpu(self, size: int) -> Array:
        return self.buffer.cpu[self.offset : self.offset + size]

    def device(self, size: int) -> Array:
        return self.buffer.device[self.offset : self.offset + size]

    def holds(self, size: int) -> bool:
        """Whether `size` bytes from the offset lie in the buffer, regardless of `self.size`."""
        return 0 <= self.offset <= self.buffer.size - size


class Driver:
    def __init__(self, faults: Callable[[], Faults], counters: Counter[str]) -> None:
        self._faults, self._counters = faults, counters
        self._used: Counter[int] = Counter()
        self._fds = 1  # the device node
        self._garbage = 0
        self._next_physical = 2**28
        self._files: dict[tuple[int, ...], Buffer] = {}

    def reserve(self, domain: int, size: int, fds: int) -> Reservation:
        """Memory and descriptors that only the library uses."""
        reservation = self._reserve_quota(domain, size, fds)
        try:
            for _ in range(fds):
                reservation.open()
        except OSError as error:
            raise self._roll_back(reservation, error) from None
        return reservation

    def allocate(self, domain: int, size: int, cacheable: bool) -> Buffer:
        largest = self._faults().max_buffer
        if largest is not None and size > largest:
            raise Refusal(
                MALLOC_FAIL, f"there are no {size} contiguous bytes; the most is {largest}"
            )
        reservation = self._reserve_quota(domain, size, 1)
        try:
            buffer = self._map(
                reservation, reservation.open(reservation.size), reservation.size, cacheable
            )
        except OSError as error:
            raise self._roll_back(reservation, error) from None
        allowed = max(_LEAST_GARBAGE, min(_MOST_GARBAGE, _TOTAL_GARBAGE - self._garbage))
        buffer.garbage = min(buffer.size, allowed)
        self._garbage += buffer.garbage
        pages.fill_garbage(buffer.cpu[: buffer.garbage])
        if cacheable:
            pages.fill_garbage(buffer.device[: buffer.garbage])
            self._counters.update(flushed=size, invalidated=size)
        return buffer

    def attach(self, domain: int, fd: int) -> Buffer | None:
        """The buffer behind a descriptor, imported if it is not ours. None if it has no memory."""
        try:
            buffer, size = self._files.get(pages.file_id(fd)), os.fstat(fd).st_size
        except OSError:
            return None
        if buffer is not None:
            buffer.importers += buffer.importers > 0
            return buffer
        if not size:
            return None
        reservation = self._reserve_quota(domain, size, 0)
        try:
            # The library never syncs imported memory, and we cannot see its owner's syncs.
            buffer = self._map(reservation, fd, size, cacheable=False)
        except OSError:
            self.release(reservation)
            return None
        buffer.importers = 1
        return buffer

    def detach(self, buffer: Buffer) -> None:
        if buffer.importers == 1:
            self.free(buffer)
        buffer.importers -= buffer.importers > 0

    def at_physical(self, address: int) -> Buffer | None:
        return next((b for b in self._files.values() if 0 <= address - b.physical < b.size), None)

    def free(self, buffer: Buffer) -> None:
        buffer.alive = False
        buffer.cpu = buffer.device = _NOTHING
        self._garbage -= buffer.garbage
        del self._files[buffer.file_id]
        self.release(buffer.reservation)

    def release(self, reservation: Reservation) -> None:
        self._used[reservation.domain] -= reservation.size
        self._fds -= reservation.fds
        reservation.cleanup.close()

    def flush(self, region: Region, size: int) -> None:
        if region.buffer.cacheable:
            region.device(size)[...] = region.cpu(size)
            self.count_flush(size)

    def count_flush(self, size: int) -> None:
        self._counters["flushed"] += size

    def invalidate(self, region: Region, size: int) -> None:
        if region.buffer.cacheable:
            region.cpu(size)[...] = region.device(size)
            self._counters["invalidated"] += size

    def _reserve_quota(self, domain: int, size: int, fds: int) -> Reservation:
        faults, size = self._faults(), round_up(size, pages.PAGE)
        if self._used[domain] + size >= DOMAIN_BYTES:
            raise Refusal(MALLOC_FAIL, f"{size} more bytes exceed the 4 GB of domain {domain}")
        if faults.memory is not None and self._used.total() + size > faults.memory:
            raise Refusal(MALLOC_FAIL, f"{size} more bytes exceed the board's {faults.memory}")
        if fds and faults.fds is not None and self._fds + fds > faults.fds:
            raise Refusal(MALLOC_FAIL, f"the limit of {faults.fds} file descriptors is reached")
        self._used[domain] += size
        self._fds += fds
        return Reservation(domain, size, fds)

    def _roll_back(self, reservation: Reservation, error: OSError) -> Refusal:
        self.release(reservation)
        return Refusal(MALLOC_FAIL, f"cannot allocate {reservation.size} bytes: {error.strerror}")

    def _map(self, reservation: Reservation, fd: int, size: int, cacheable: bool) -> Buffer:
        buffer = Buffer(reservation, fd, size, cacheable, self._next_physical)
        self._next_physical += reservation.size + pages.PAGE
        self._files[buffer.file_id] = buffer
        return buffer
