"""The device memory of one weight."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from npumat._dtypes import Array
from npumat._ffi.handles import Handle, close_all
from rknpu._backend.core_context import Block
from rknpu._backend.memory import Extent
from rknpu._backend.tiling import Tiling
from rknpu._calls import TO_DEVICE
from rknpu._discovery import Connection


class Allocation:
    """The blocks of `count` matrices, by matrix, then part, then chunk."""

    def __init__(self, tiling: Tiling, count: int, keep: bool) -> None:
        self.tiling, self.count, self.keep = tiling, count, keep
        self.nbytes = count * tiling.weight_bytes
        self.blocks: list[Block] = []
        #: The weight's own cache, by M and Span. It is cleared when any context is closed.
        self.programs: dict[Any, Any] = {}
        #: For each block that was written to since it was flushed, which of its tiles were.
        self.written: dict[Block, Array] = {}
        self._windows: list[Handle[Any]] = []

    def block(self, matrix: int, part: int, chunk: int) -> Block:
        return self.blocks[(matrix * self.tiling.parts + part) * self.tiling.chunks + chunk]

    def blocks_for(self, index: int) -> list[Block]:
        """Those that some M may give to the core with that index."""
        if self.count > 1 or self.tiling.parts % self.tiling.cores:
            return self.blocks
        share = len(self.blocks) // self.tiling.cores  # every core has its own columns
        return self.blocks[index * share : (index + 1) * share]

    def flush(self, npu: Connection) -> int:
        """Let the NPU see what was written to the blocks. Returns how many bytes that flushed."""
        calls = npu.calls
        for block in self.blocks:
            for context in block.binds:
                context.unbind(block)
        if not calls.has_sync:  # binding them again does that
            return 0
        for extent, size in list(self._stretches())[len(self._windows) :]:
            self._windows.append(extent.window(calls, npu.owner, 0, size))
        for window in self._windows:
            calls.lock.shared(calls.sync, npu.owner.value, window.value, TO_DEVICE)
        return self.nbytes

    def flush_written(self, npu: Connection) -> int:
        """As `flush`, for those tiles alone. After a failure, the rest are still to do."""
        calls, flushed = npu.calls, 0
        for block, tiles in list(self.written.items()):
            if calls.has_sync:
                tile_bytes = block.bytes.size // tiles.size
                edges = np.flatnonzero(np.diff(tiles.ravel(), prepend=False, append=False))
                for start, stop in (edges * tile_bytes).reshape(-1, 2).tolist():
                    window = block.extent.window(calls, npu.owner, start, stop - start)
                    with closing(window):
                        calls.lock.shared(calls.sync, npu.owner.value, window.value, TO_DEVICE)
                    flushed += stop - start
            else:
                for context in block.binds:
                    context.unbind(block)
            del self.written[block]
        return flushed

    def close(self) -> None:
        things: list[Any] = [*self._windows, *self.blocks]
        self._windows, self.blocks = [], []
        self.programs.clear()
        self.written.clear()
        close_all(things)

    def _stretches(self) -> Iterator[tuple[Extent, int]]:
        """The first extent, and the size, of each series of blocks that lie side by side."""
        first, size = self.blocks[0].extent, 0
        for extent in (block.extent for block in self.blocks):
            if extent.memory is not first.memory or extent.offset != first.offset + size:
                yield first, size
                first, size = extent, 0
            size += extent.size
        yield first, size
