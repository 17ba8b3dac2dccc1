"""The backend's contexts: one for each shape of block and core, never one for each weight."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from npumat import DeviceError, UnsupportedError
from npumat._dtypes import Array, by_name
from npumat._ffi.handles import Handle, close_all
from rknpu._backend.memory import NO_BYTES, Extent, Memory, drop_traceback_views
from rknpu._backend.tiling import Part, Tiling
from rknpu._calls import FROM_DEVICE, NATIVE, NORMAL, Info, Shape
from rknpu._capi import check
from rknpu._discovery import Connection
from rknpu._host.dispatch import Step


class Key(NamedTuple):
    core: int
    info: Info
    a_scratch: int
    c_scratch: int

    @staticmethod
    @lru_cache(maxsize=256)
    def of(tiling: Tiling, part: Part, rows: tuple[int, ...]) -> Key:
        shapes = tuple(Shape(m, tiling.k, part.n) for m in rows)
        info = Info(tiling.type.code, shapes, NATIVE, NATIVE if tiling.native else NORMAL)
        sizes = tiling.scratch
        return Key(part.core, info, sizes[None], sizes[part.core])

    @property
    def fds(self) -> int:
        return 1 + len(self.info.shapes)


@dataclass(frozen=True, slots=True)
class ShapeBinding:
    """All that one M of one context needs at a call, worked out beforehand."""

    a: Array
    a_group: int
    a_window: Any
    c: Array
    c_group: int
    select: list[Step]
    run: list[Step]
    c_bytes: int


class Block:
    """One chunk of one part of a weight, and the call that binds it to each context."""

    def __init__(self, part: Part, extent: Extent, size: int) -> None:
        self.part = part
        self.core, self.column, self.n = part
        #: The columns of it that the weight fills.
        self.width = part.n
        self.extent = extent
        self.bytes = extent.memory.bytes[extent.offset : extent.offset + size]
        self.binds: dict[CoreContext, Step] = {}
        #: The context for each M, until that context is evicted.
        self.contexts: dict[int, CoreContext] = {}

    def forget(self, context: CoreContext) -> None:
        del self.binds[context]
        self.contexts = {m: other for m, other in self.contexts.items() if other is not context}

    def close(self) -> None:
        self.bytes = NO_BYTES
        try:
            close_all(context.detach(self) for context in list(self.binds))
        finally:
            self.extent.close()


class CoreContext:
    """A context on one core, with scratch memory bound as its A and C."""

    def __init__(self, npu: Connection, key: Key, tiling: Tiling, a: Memory, c: Memory) -> None:
        self.key = key
        self.bindings: dict[int, ShapeBinding] = {}
        #: What the context has selected and bound, or None where that is not certain.
        self.m: int | None = None
        self.bound: Block | None = None
        #: The number of the job that used it last.
        self.used = 0
        self.blocks: dict[Block, Handle[Any]] = {}
        self.scratch = a, c
        self._calls = calls = npu.calls
        self._windows: list[Handle[Any]] = []
        self._shapes = calls.ffi.new("rknn_matmul_shape[]", list(key.info.shapes))
        self._handle, self._attrs = calls.context(key.info)
        #: Its `rknn_matmul_ctx`.
        self.value = self._handle.value
        try:
            self._check_tiles(tiling)
            if npu.chip.cores > 1:
                code = calls.lib.rknn_matmul_set_core_mask(self.value, 1 << key.core)
                check("rknn_matmul_set_core_mask", code, f"core {key.core}")
            # Largest first: a context remembers the size that it first saw at an address.
            for index, shape in reversed(list(enumerate(key.info.shapes))):
                self.bindings[shape.m] = self._set_up(index, shape, tiling)
        except BaseException as error:
            drop_traceback_views(error)
            with suppress(DeviceError):
                self.close()
            raise

    def attach(self, block: Block) -> None:
        extent, calls = block.extent, self._calls
        window = calls.window(self._handle, extent.memory.handle, extent.offset, block.bytes.size)
        self.blocks[block] = window
        attr = calls.ffi.addressof(self._attrs[0], "B")
        block.binds[self] = self._step("rknn_matmul_set_io_mem", window.value, attr)

    def detach(self, block: Block) -> Handle[Any]:
        """Forget the block, and hand over its window to be closed."""
        block.forget(self)
        if self.bound is block:
            self.bound = None
        return self.blocks.pop(block)

    def close(self) -> None:
        self.bindings.clear()
        close_all([*map(self.detach, list(self.blocks)), *self._windows, self._handle])

    def _check_tiles(self, tiling: Tiling) -> None:
        tile = tuple(self._attrs[0].B.dims[2:4])
        if tile != tiling.tile:
            raise UnsupportedError(
                f"this librknnrt tiles {tiling.type.b} weights as {tile}, "
                f"not as {tuple(tiling.tile)}; install runtime 2.3.2"
            )

    def _set_up(self, index: int, shape: Shape, tiling: Tiling) -> ShapeBinding:
        """Bind A and C for one shape. The library keeps these bindings across shape changes."""
        lib, attrs, select = self._calls.lib, self._attrs[index], []
        if len(self._shapes) > 1:
            code = lib.rknn_matmul_set_dynamic_shape(self.value, self._shapes + index)
            check("rknn_matmul_set_dynamic_shape", code)
            select = [self._step("rknn_matmul_set_dynamic_shape", self._shapes + index)]
        sizes = tiling.type.sizes(*shape)
        a, a_window = self._bind(attrs, "A", self.scratch[0], sizes["A"])
        c, c_window = self._bind(attrs, "C", self.scratch[1], sizes["C"])
        run = [self._step("rknn_matmul_run")]
        if self._calls.has_sync:
            run.append(self._step("rknn_mem_sync", c_window, FROM_DEVICE))
        groups = (attrs.A.dims[2], attrs.C.dims[2]) if tiling.native else (shape.k, shape.n)
        return ShapeBinding(
            a, groups[0], a_window, c.view(by_name(tiling.type.c)), groups[1], select, run, c.nbytes
        )

    def _bind(self, attrs: Any, name: str, memory: Memory, size: int) -> tuple[Array, Any]:
        calls, attr = self._calls, self._calls.ffi.addressof(attrs, name)
        if attr.size != size:
            raise UnsupportedError(
                f"this librknnrt wants {attr.size} bytes for {name}, not {size}; "
                "install runtime 2.3.2"
            )
        self._windows.append(calls.window(self._handle, memory.handle, 0, size))
        window = self._windows[-1].value
        code = calls.lock.shared(calls.lib.rknn_matmul_set_io_mem, self.value, window, attr)
        check("rknn_matmul_set_io_mem", code)
        return memory.bytes[:size], window

    def _step(self, function: str, *arguments: Any) -> Step:
        address = self._calls.address
        return address(getattr(self._calls.lib, function)), self.value, *map(address, arguments)
