"""The kernel driver's part: buffers behind a non-coherent cache, and their limits."""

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
# Garbage costs host memory, so a large buffer, or one of very many, has it only at its start.
_LEAST_GARBAGE, _MOST_GARBAGE, _TOTAL_GARBAGE = 2**16, 2**24, 2**27
_NOTHING = np.empty(0, np.uint8)


class Claim:
    """Room in a domain, and real descriptors. `release` or garbage collection returns them."""

    def __init__(self, domain: int, size: int, fds: int) -> None:
        self.domain, self.size, self.fds = domain, size, fds
        self.cleanup = ExitStack()
        weakref.finalize(self, self.cleanup.close).atexit = False

    def open(self, size: int = 0) -> int:
        fd = pages.new_descriptor(size)
        self.cleanup.callback(_close, fd, pages.identity(fd))
        return fd


def _close(fd: int, identity: tuple[int, ...]) -> None:
    """The program may have closed it, and the number may be another file's by now."""
    with suppress(OSError):
        if pages.identity(fd) == identity:
            os.close(fd)


class Buffer:
    """`cpu` is what the program sees and `device` what the NPU sees. A sync connects them."""

    def __init__(self, claim: Claim, fd: int, size: int, cacheable: bool, physical: int) -> None:
        self.claim, self.fd, self.size = claim, fd, size
        self.cacheable, self.physical = cacheable, physical
        self.identity = pages.identity(fd)
        self.cpu, unmap = pages.shared_pages(fd, size)
        claim.cleanup.callback(unmap)
        self.device = pages.private_pages(size) if cacheable else self.cpu
        self.address: int = self.cpu.ctypes.data
        self.alive = True
        self.garbage = 0
        #: For a descriptor from outside, the rknn_tensor_mems that keep it imported.
        self.importers = 0


class Place(NamedTuple):
    """What an rknn_tensor_mem stands for."""

    buffer: Buffer
    offset: int
    size: int

    def cpu(self, size: int) -> Array:
        return self.buffer.cpu[self.offset : self.offset + size]

    def device(self, size: int) -> Array:
        return self.buffer.device[self.offset : self.offset + size]

    def holds(self, size: int) -> bool:
        """Whether so many bytes lie in the buffer's pages, whatever `size` claims."""
        return 0 <= self.offset <= self.buffer.size - size


class Driver:
    def __init__(self, faults: Callable[[], Faults], counters: Counter[str]) -> None:
        self._faults, self._counters = faults, counters
        self._used: Counter[int] = Counter()
        self._fds = 1  # the device node
        self._garbage = 0
        self._next_physical = 2**28
        self._files: dict[tuple[int, ...], Buffer] = {}

    def reserve(self, domain: int, size: int, fds: int) -> Claim:
        """Memory and descriptors that only the library uses."""
        claim = self._claim(domain, size, fds)
        try:
            for _ in range(fds):
                claim.open()
        except OSError as error:
            raise self._abandon(claim, error) from None
        return claim

    def allocate(self, domain: int, size: int, cacheable: bool) -> Buffer:
        claim = self._claim(domain, size, 1)
        try:
            buffer = self._map(claim, claim.open(claim.size), claim.size, cacheable)
        except OSError as error:
            raise self._abandon(claim, error) from None
        allowed = max(_LEAST_GARBAGE, min(_MOST_GARBAGE, _TOTAL_GARBAGE - self._garbage))
        buffer.garbage = min(buffer.size, allowed)
        self._garbage += buffer.garbage
        pages.spoil(buffer.cpu[: buffer.garbage])
        if cacheable:
            pages.spoil(buffer.device[: buffer.garbage])
            self._counters.update(flushed=size, invalidated=size)
        return buffer

    def attach(self, domain: int, fd: int) -> Buffer | None:
        """The buffer behind a descriptor, imported if it is not ours. None if it has no memory."""
        try:
            buffer, size = self._files.get(pages.identity(fd)), os.fstat(fd).st_size
        except OSError:
            return None
        if buffer is not None:
            buffer.importers += buffer.importers > 0
            return buffer
        if not size:
            return None
        claim = self._claim(domain, size, 0)
        try:
            # The library never syncs it, and what its owner does about that cannot be seen.
            buffer = self._map(claim, fd, size, cacheable=False)
        except OSError:
            self.release(claim)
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
        del self._files[buffer.identity]
        self.release(buffer.claim)

    def release(self, claim: Claim) -> None:
        self._used[claim.domain] -= claim.size
        self._fds -= claim.fds
        claim.cleanup.close()

    def flush(self, place: Place, size: int) -> None:
        if place.buffer.cacheable:
            place.device(size)[...] = place.cpu(size)
            self.count_flush(size)

    def count_flush(self, size: int) -> None:
        self._counters["flushed"] += size

    def invalidate(self, place: Place, size: int) -> None:
        if place.buffer.cacheable:
            place.cpu(size)[...] = place.device(size)
            self._counters["invalidated"] += size

    def _claim(self, domain: int, size: int, fds: int) -> Claim:
        faults, size = self._faults(), round_up(size, pages.PAGE)
        if self._used[domain] + size >= DOMAIN_BYTES:
            raise Refusal(MALLOC_FAIL, f"{size} more bytes exceed the 4 GB of domain {domain}")
        if faults.memory is not None and self._used.total() + size > faults.memory:
            raise Refusal(MALLOC_FAIL, f"{size} more bytes exceed the board's {faults.memory}")
        if fds and faults.fds is not None and self._fds + fds > faults.fds:
            raise Refusal(MALLOC_FAIL, f"the limit of {faults.fds} file descriptors is reached")
        self._used[domain] += size
        self._fds += fds
        return Claim(domain, size, fds)

    def _abandon(self, claim: Claim, error: OSError) -> Refusal:
        self.release(claim)
        return Refusal(MALLOC_FAIL, f"cannot allocate {claim.size} bytes: {error.strerror}")

    def _map(self, claim: Claim, fd: int, size: int, cacheable: bool) -> Buffer:
        buffer = Buffer(claim, fd, size, cacheable, self._next_physical)
        self._next_physical += claim.size + pages.PAGE
        self._files[buffer.identity] = buffer
        return buffer
