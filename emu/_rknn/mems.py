"""The rknn_tensor_mem structs that the library hands out, and what a pointer to one means."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from emu._rknn import pages
from emu._rknn.driver import Buffer, Driver, Region
from emu._rknn.tables import MALLOC_FAIL, PARAM_INVALID
from emu._runtime import Misuse, Refusal

_ALLOC_INSIDE = 1  # what the real library puts in `flags`, wherever the memory came from
_KEPT_AFTER_DESTROY = 1024  # so many destroyed structs stay allocated, to catch use after free


class _Mem(NamedTuple):
    struct: Any
    buffer: Buffer | None
    owns: bool


class Mems:
    def __init__(self, ffi: Any, driver: Driver, address: Callable[[Any], int]) -> None:
        self._ffi, self._driver, self._address = ffi, driver, address
        self._live: dict[int, _Mem] = {}
        self._destroyed: dict[int, Any] = {}
        #: How many "buffer"s, which own memory, and "window"s, which do not, are alive.
        self.counts: Counter[str] = Counter()

    def allocate(self, domain: int, size: int, cacheable: bool) -> Any:
        if not size:
            raise Refusal(PARAM_INVALID, "size is 0")
        buffer = self._driver.allocate(domain, size, cacheable)
        virtual = self._ffi.cast("void *", buffer.address)
        struct = self._add(buffer, (virtual, buffer.physical, buffer.fd, 0, size), owns=True)
        struct.priv_data = struct
        return struct

    def from_fd(self, domain: int, fd: int, virtual: Any, size: int, offset: int) -> Any:
        """Nothing is checked until the result is used."""
        return self._add(self._driver.attach(domain, fd), (virtual, 2**64 - 1, fd, offset, size))

    def from_physical(self, physical: int, virtual: Any, size: int) -> Any:
        return self._add(self._driver.at_physical(physical), (virtual, physical, -1, 0, size))

    def destroy(self, struct: Any) -> None:
        address = self._checked_address(struct)
        if address not in self._live:
            raise Misuse("mem did not come from this library")
        mem = self._live.pop(address)
        self.counts["buffer" if mem.owns else "window"] -= 1
        self._destroyed[address] = mem.struct
        if len(self._destroyed) > _KEPT_AFTER_DESTROY:
            del self._destroyed[next(iter(self._destroyed))]
        if mem.buffer is not None and mem.owns:
            self._driver.free(mem.buffer)
        elif mem.buffer is not None and struct.fd >= 0:
            self._driver.detach(mem.buffer)

    def key(self, struct: Any) -> tuple[int, int]:
        """The virtual address and offset, by which a context identifies memory."""
        return self._address(struct.virt_addr), struct.offset

    def region(self, struct: Any) -> Region:
        """The struct's fields are read anew each time: programs edit them, and copy the struct."""
        mem = self._live.get(self._checked_address(struct)) or self._original(struct)
        buffer, (virtual, offset) = mem.buffer, self.key(struct)
        if not virtual:
            raise Refusal(MALLOC_FAIL, "mem has no virt_addr")
        if buffer is None and struct.fd >= 0:
            raise Refusal(MALLOC_FAIL, f"descriptor {struct.fd} is no buffer")
        if buffer is None:
            raise Misuse(f"no buffer has the physical address {struct.phys_addr:#x}")
        if not buffer.alive:
            raise Misuse("use after free: the buffer under this window was destroyed")
        if struct.fd < 0:
            offset += struct.phys_addr - buffer.physical
        elif 0 < virtual - buffer.address < buffer.size:
            raise Misuse("virt_addr must be the start of the buffer; the offset goes in `offset`")
        return Region(buffer, offset, struct.size)

    def _add(self, buffer: Buffer | None, fields: tuple[Any, ...], owns: bool = False) -> Any:
        struct = self._ffi.new("rknn_tensor_mem *", (*fields, _ALLOC_INSIDE))
        self._live[self._address(struct)] = _Mem(struct, buffer, owns)
        self.counts["buffer" if owns else "window"] += 1
        return struct

    def _checked_address(self, struct: Any) -> int:
        address = self._address(struct)
        if not address:
            raise Refusal(PARAM_INVALID, "mem is NULL")
        if address in self._destroyed:
            raise Misuse("use after free: this mem was destroyed")
        return address

    def _original(self, copy: Any) -> _Mem:
        """The live struct that the program made this copy of."""
        if pages.is_mapped(self._address(copy), self._ffi.sizeof("rknn_tensor_mem")):
            for mem in self._live.values():
                if (mem.struct.virt_addr, mem.struct.fd) == (copy.virt_addr, copy.fd):
                    return mem
        raise Misuse("mem was destroyed, or did not come from this library")
