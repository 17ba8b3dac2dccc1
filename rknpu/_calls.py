"""The calls that create and destroy things, each returning a Handle.

The backend is built on these, and not on the public objects, as it prepares its C calls in advance.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npumat import DeviceError, UnavailableError
from npumat._dtypes import Array
from npumat._ffi.fork import Origin
from npumat._ffi.handles import Handle
from npumat._ffi.library import Library
from rknpu._capi import InstalledLibrary, check, failure
from rknpu._library_lock import LOCK
from rknpu._system import priority_kept

NORMAL, NATIVE, TRANSPOSED = 0, 1, 2
AC_LAYOUTS = {"normal": NORMAL, "native": NATIVE}
B_LAYOUTS = AC_LAYOUTS | {"transposed": TRANSPOSED}
PER_LAYER, PER_CHANNEL, PER_GROUP = 0, 2, 4
QUANTS = {"layer": PER_LAYER, "channel": PER_CHANNEL, "group": PER_GROUP}
TO_DEVICE, FROM_DEVICE = 1, 2
#: A window's offset is an int32.
MAX_BUFFER = 2**31 - 1
_NO_MEMORY = "out of NPU memory, or of file descriptors (each buffer holds one)"


class Shape(NamedTuple):
    m: int
    k: int
    n: int


class Info(NamedTuple):
    """What a context computes. With several shapes it is dynamic."""

    type: int
    shapes: tuple[Shape, ...]
    b_layout: int = NATIVE
    ac_layout: int = NORMAL
    b_quant: int = PER_LAYER
    group_size: int = 0


#: The process that made each live context of the installed library.
_makers: dict[tuple[str, int], Origin] = {}


def check_not_forked() -> None:
    """A child has the library's table of buffers, but not their pages, so its own would collide."""
    if any(maker.inherited for maker in list(_makers.values())):
        raise UnavailableError(
            "this process was forked while its parent had the NPU open, and librknnrt would give "
            "wrong numbers here; use the 'spawn' start method, or fork before opening the NPU"
        )


class Calls:
    """One library and one IOMMU domain, with a count of what is alive in them."""

    def __init__(self, lib: Library, domain: int, counts: Counter[str] | None = None) -> None:
        self.lib = lib
        self.ffi = lib.ffi
        self.domain = domain
        #: Shared by the domains of one device.
        self.counts: Counter[str] = Counter() if counts is None else counts
        self._own_bytes = f"domain{domain}_bytes"
        self.has_sync = hasattr(lib, "rknn_mem_sync")
        self.has_flags = hasattr(lib, "rknn_create_mem2")
        names = ("rknn_matmul_create_dynamic_shape", "rknn_matmul_create_dyn_shape")
        self.create_dynamic = next((name for name in names if hasattr(lib, name)), None)
        self.lock = LOCK

    @property
    def domain_bytes(self) -> int:
        return self.counts[self._own_bytes]

    def address(self, pointer: Any) -> int:
        return int(self.ffi.cast("uintptr_t", pointer))

    def context(self, info: Info) -> tuple[Handle[int], Any]:
        """A new context, and its `rknn_matmul_io_attr` for each shape."""
        count = len(info.shapes)
        attrs = self.ffi.new("rknn_matmul_io_attr[]", count)
        out, described = self.ffi.new("rknn_matmul_ctx *"), self._describe(info)
        name, shapes = "rknn_matmul_create", []
        if count > 1:
            assert self.create_dynamic
            name = self.create_dynamic
            shapes = [count, self.ffi.new("rknn_matmul_shape[]", list(info.shapes))]

        def create() -> int:
            with priority_kept():
                code = getattr(self.lib, name)(out, described, *shapes, attrs)
            if code:
                if out[0]:  # a create that cannot allocate still hands out a context
                    self.lib.rknn_matmul_destroy(out[0])
                raise failure(name, code, "type {}, {}x{}x{}".format(info.type, *info.shapes[-1]))
            if isinstance(self.lib, InstalledLibrary):
                _makers[self.lib.path, out[0]] = Origin()
            return int(out[0])

        return self._own("context", create, "rknn_matmul_destroy"), attrs

    def buffer(self, owner: Handle[int], size: int, cacheable: bool) -> Handle[Any]:
        """New memory. It holds one file descriptor."""
        if cacheable:
            return self._memory("buffer", [owner], size, "rknn_create_mem", size)
        flags = self.lib.RKNN_FLAG_MEMORY_NON_CACHEABLE
        return self._memory("buffer", [owner], size, "rknn_create_mem2", size, flags)

    def window(self, user: Handle[int], buffer: Handle[Any], offset: int, size: int) -> Handle[Any]:
        """Part of a buffer, for context `user` to bind. It costs no file descriptor.

        A context caches its bindings by address, and drops one only when the memory is destroyed
        through that same context. So contexts bind only their own windows, never whole buffers.
        """
        with buffer.borrow() as memory:
            place = memory.fd, memory.virt_addr, size, offset
            return self._memory("window", [user, buffer], 0, "rknn_create_mem_from_fd", *place)

    def imported(
        self, owner: Handle[int], mapping: Handle[tuple[int, Any]], size: int
    ) -> Handle[Any]:
        """A buffer over someone else's dma-buf, given as its descriptor and its CPU address."""
        place = *mapping.value, size, 0
        return self._memory("window", [owner, mapping], 0, "rknn_create_mem_from_fd", *place)

    def bytes_of(self, buffer: Handle[Any]) -> Array:
        """A view that keeps the buffer allocated, as every view of it does."""
        with buffer.borrow() as memory:
            raw = self.ffi.buffer(memory.virt_addr, memory.size)
            buffer.keep_for(raw)
        return np.frombuffer(raw, np.uint8)

    def sync(self, context: int, memory: Any, direction: int) -> None:
        """Before 1.6.0 there is no such call, and binding and running do all the syncing."""
        if self.has_sync:
            check("rknn_mem_sync", self.lib.rknn_mem_sync(context, memory, direction))

    def _describe(self, info: Info) -> Any:
        fields = dict(zip("MKN", info.shapes[0], strict=True))
        fields.update(type=info.type, B_layout=info.b_layout, AC_layout=info.ac_layout)
        fields.update(B_quant_type=info.b_quant, group_size=info.group_size)
        return self.ffi.new("rknn_matmul_info *", fields | {"iommu_domain_id": self.domain})

    def _memory(
        self, kind: str, parents: Sequence[Handle[Any]], size: int, name: str, *arguments: Any
    ) -> Handle[Any]:
        context = parents[0].value

        def create() -> Any:
            memory = getattr(self.lib, name)(context, *arguments)
            if memory == self.ffi.NULL:
                raise DeviceError(name, None, f"{size} bytes: {_NO_MEMORY}" if size else "")
            return memory

        return self._own(kind, create, "rknn_destroy_mem", (context,), parents, size)

    def _own(
        self,
        kind: str,
        create: Callable[[], Any],
        destroy: str,
        through: tuple[int, ...] = (),
        parents: Sequence[Handle[Any]] = (),
        size: int = 0,
    ) -> Handle[Any]:
        function, counts, live = getattr(self.lib, destroy), self.counts, f"{kind}s"
        own_bytes, path = self._own_bytes, self.lib.path

        def acquire() -> Any:
            with self.lock.exclusive():
                value = create()
                counts[live] += 1
                counts[f"{live}_created"] += 1
                counts["bytes"] += size
                counts[own_bytes] += size
            return value

        def free(value: Any) -> int:
            if kind == "context":
                _makers.pop((path, value), None)
            counts[live] -= 1
            counts["bytes"] -= size
            counts[own_bytes] -= size
            return int(function(*through, value))

        def release(value: Any) -> None:
            check(destroy, self.lock.release(lambda: free(value)))

        return Handle(f"RKNN {kind}", acquire, release, parents)
