"""The backend's contexts: one for each shape of block and core, never one for each weight."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from npumat import DeviceError, UnsupportedError
from npumat._dtypes import Array, by_name
from npumat._ffi.handles import Handle, close_all
from rknpu._backend.cost import BlockShape
from rknpu._backend.memory import NO_BYTES, Extent, drop_traceback_views
from rknpu._calls import FROM_DEVICE, NATIVE, NORMAL, TO_DEVICE, Info, Shape
from rknpu._capi import check
from rknpu._discovery import Connection
from rknpu._host.dispatch import Buffers, Call

#: Binding B flushes as many bytes as its window has. REBINDING_RUNTIMES read on past its end.
_SHORT_WINDOW = 64
#: From this many bytes of A and C, a run's packing and unpacking are worth another thread.
_OVERLAPPED_BYTES = 128 << 10
#: The memos of a context: its shape, its B, and then each shape's A and C.
_SHAPE, _B, _SHAPES_OWN = 0, 1, 2


class Key(NamedTuple):
    core: int
    block: BlockShape
    rows: tuple[int, ...]

    @property
    def info(self) -> Info:
        _, type_, k, n, native = self.block
        shapes = tuple(Shape(m, k, n) for m in self.rows)
        return Info(type_.code, shapes, NATIVE, NATIVE if native else NORMAL)

    @property
    def fds(self) -> int:
        return 1 + len(self.rows)


class Slot(NamedTuple):
    """One A and C of one M of one context, and the calls around a run that uses them."""

    buffers: Buffers
    before: tuple[Call, ...]
    after: tuple[Call, ...]


def overlaps(block: BlockShape, m: int) -> bool:
    """Whether runs of `m` rows should take turns with two slots."""
    return m * sum(block.row_bytes) >= _OVERLAPPED_BYTES


class Block:
    """One block of a weight in device memory, and the call that binds it to each context."""

    def __init__(self, extent: Extent, size: int) -> None:
        self.extent = extent
        self.bytes = extent.view(0, size)
        self.binds: dict[CoreContext, Call] = {}

    def close(self) -> None:
        self.bytes = NO_BYTES
        close_all([*(context.detach(self) for context in list(self.binds)), self.extent])


class CoreContext:
    """A context on one core. Its A and C are in `scratch`, which has an extent for each slot.

    The extents must be in different buffers: asked to go back to an earlier place in the buffer
    that it has bound, the library reports success and stays where it is.
    """

    def __init__(self, npu: Connection, key: Key, scratch: Sequence[Extent]) -> None:
        self.key, self.scratch = key, scratch
        #: By M.
        self.slots: dict[int, list[Slot]] = {}
        #: The number of the job that used it last.
        self.used = 0
        self.blocks: dict[Block, Handle[Any]] = {}
        self._calls = calls = npu.calls
        self._short_windows = npu.rebinds
        self._windows: list[Handle[Any]] = []
        #: What the context has selected and bound, or 0 where that is not certain.
        self._memos = np.zeros(_SHAPES_OWN + 2 * len(key.rows), np.uintp)
        self._first_memo: int = self._memos.ctypes.data
        self._shapes = calls.ffi.new("rknn_matmul_shape[]", list(key.info.shapes))
        self._handle, self._attrs = calls.context(key.info)
        try:
            self._check_tiles()
            if npu.chip.cores > 1:
                code = calls.lib.rknn_matmul_set_core_mask(self._handle.value, 1 << key.core)
                check("rknn_matmul_set_core_mask", code, f"core {key.core}")
            # Largest first: a context remembers the size that it first saw at an address.
            for index, m in reversed(list(enumerate(key.rows))):
                self.slots[m] = [self._slot(index, extent) for extent in scratch[::-1]][::-1]
        except BaseException as error:
            drop_traceback_views(error)
            with suppress(DeviceError):
                self.close()
            raise

    def attach(self, block: Block) -> None:
        size = min(_SHORT_WINDOW, block.bytes.size) if self._short_windows else block.bytes.size
        self.blocks[block] = window = block.extent.window(self._calls, self._handle, 0, size)
        attr = self._calls.ffi.addressof(self._attrs[0], "B")
        call = self._call("rknn_matmul_set_io_mem", window.value, attr, memo=_B, flushes=size)
        block.binds[self] = call

    def unbind(self, block: Block) -> None:
        """Make the next run on the block bind it again."""
        if self._memos[_B] == self._calls.address(self.blocks[block].value):
            self._memos[_B] = 0

    def detach(self, block: Block) -> Handle[Any]:
        """Forget the block, and hand over its window to be closed."""
        self.unbind(block)
        del block.binds[self]
        return self.blocks.pop(block)

    def forget_bindings(self) -> None:
        self._memos[:] = 0

    def close(self) -> None:
        self.slots.clear()
        close_all([*map(self.detach, list(self.blocks)), *self._windows, self._handle])

    def _check_tiles(self) -> None:
        block, tile = self.key.block, tuple(self._attrs[0].B.dims[2:4])
        if tile != block.tile:
            raise UnsupportedError(
                f"this librknnrt tiles {block.type.b} weights as {tile}, "
                f"not as {tuple(block.tile)}; install runtime 2.3.2"
            )

    def _slot(self, index: int, extent: Extent) -> Slot:
        """Bind A and C for one shape. The library keeps these bindings across shape changes."""
        _, type_, k, n, native = self.key.block
        m, attrs, before = self.key.rows[index], self._attrs[index], []
        if len(self._shapes) > 1:
            shape = self._shapes + index
            before.append(self._make_call("rknn_matmul_set_dynamic_shape", shape, memo=_SHAPE))
        views: list[Array] = []
        windows = []
        for half, (name, row) in enumerate(zip("AC", self.key.block.row_bytes, strict=True)):
            attr, size, offset = self._attr(attrs, name, m * row), m * row, half * extent.size // 2
            self._windows.append(extent.window(self._calls, self._handle, offset, size))
            windows.append(self._windows[-1].value)
            views.append(extent.view(offset, size))
            memo = _SHAPES_OWN + 2 * index + half
            before.append(self._make_call("rknn_matmul_set_io_mem", windows[-1], attr, memo=memo))
        after = [self._call("rknn_matmul_run")]
        if self._calls.has_sync:
            before.append(self._call("rknn_mem_sync", windows[0], TO_DEVICE))
            after.append(self._call("rknn_mem_sync", windows[1], FROM_DEVICE))
        a_group, c_group = (attrs.A.dims[2], attrs.C.dims[2]) if native else (k, n)
        a, c = views[0], views[1].view(by_name(type_.c))
        itemsize, nibbles = 2 if type_.a == "float16" else 1, type_.a == "int4"
        buffers = Buffers(a, a_group, c, c_group, m, k, itemsize, nibbles, c.dtype.kind == "f")
        return Slot(buffers, tuple(before), tuple(after))

    def _attr(self, attrs: Any, name: str, size: int) -> Any:
        attr = self._calls.ffi.addressof(attrs, name)
        if attr.size != size:
            raise UnsupportedError(
                f"this librknnrt wants {attr.size} bytes for {name}, not {size}; "
                "install runtime 2.3.2"
            )
        return attr

    def _make_call(self, function: str, *arguments: Any, memo: int) -> Call:
        """Call the function now, and return the Call that does so again."""
        calls = self._calls
        if self._memos[memo] != (address := calls.address(arguments[0])):
            target = getattr(calls.lib, function)
            check(function, calls.lock.shared(target, self._handle.value, *arguments))
            self._memos[memo] = address
        return self._call(function, *arguments, memo=memo)

    def _call(self, function: str, *rest: Any, memo: int | None = None, flushes: int = 0) -> Call:
        address = self._calls.address
        place = 0 if memo is None else self._first_memo + memo * self._memos.itemsize
        target = address(getattr(self._calls.lib, function))
        return place, flushes, target, self._handle.value, *map(address, rest)
