"""A weight on the NPU, and the product with it."""

from __future__ import annotations

from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from npumat._dtypes import Array
from npumat.backend import Weight
from rknpu._backend.cache import Cache, WeightAllocation
from rknpu._backend.core_context import Block
from rknpu._backend.memory import drop_traceback_views
from rknpu._backend.tiling import Tiling, row_tiles
from rknpu._calls import TO_DEVICE
from rknpu._capi import failure
from rknpu._host import layout
from rknpu._host.dispatch import CoreDispatcher, Outcome, Step

_QUEUED_CALLS = (
    "rknn_matmul_run",
    "rknn_matmul_set_io_mem",
    "rknn_mem_sync",
    "rknn_matmul_set_dynamic_shape",
)


@dataclass(slots=True)
class Totals:
    #: By core.
    runs: list[int]
    weights_packed: int = 0
    #: Bytes of B flushed from the CPU's caches by binding it.
    flushed_bytes: int = 0
    #: Bytes of A and C that were synced.
    synced_bytes: int = 0
    pack_seconds: float = 0
    run_seconds: float = 0
    unpack_seconds: float = 0


class NpuWeight(Weight):
    def __init__(
        self,
        cache: Cache,
        dispatcher: CoreDispatcher,
        totals: Totals,
        tiling: Tiling,
        b: Array,
        keep: bool,
    ) -> None:
        self._cache = cache
        self._dispatcher = dispatcher
        self._totals = totals
        self._tiling = tiling
        self._shape, self._dtype = b.shape, b.dtype
        self._flushes = cache.arenas[keep].cacheable
        self.nbytes = tiling.weight_bytes
        self._allocation: WeightAllocation | None = cache.allocate(tiling, keep)
        try:
            self._pack(b)
        except BaseException as error:
            drop_traceback_views(error)
            self.close()
            raise

    def multiply(self, a: Array, out: Array) -> None:
        k, cache, chunks = self._tiling.k, self._cache, self._chunks()
        tiles = row_tiles(len(a), self._tiling.rows)
        try:
            for start, stop, m in tiles:
                cache.job += 1
                rows, sums = (a, out) if len(tiles) == 1 else (a[start:stop], out[start:stop])
                for index, blocks in enumerate(chunks):
                    run = rows if len(chunks) == 1 else rows[:, index * k : (index + 1) * k]
                    self._run(run, blocks, m, sums, index > 0)
        except BaseException as error:
            drop_traceback_views(error)
            cache.forget_bindings()
            raise

    def read(self) -> Array:
        """Each block is copied first: non-cacheable memory is slow to read in any other way."""
        tiling, b = self._tiling, np.empty(self._shape, self._dtype)
        nibbles = tiling.type.b == "int4"
        for block, piece in self._pieces(b):
            raw = block.bytes.copy()
            whole = layout.unpack_b(raw, tiling.k, block.n, tiling.tile, b.dtype, nibbles)
            piece[...] = whole[: piece.shape[0], : piece.shape[1]]
        return b

    def close(self) -> None:
        allocation, self._allocation = self._allocation, None
        if allocation is not None:
            self._cache.release(allocation)

    def _chunks(self) -> list[list[Block]]:
        if self._allocation is None or not self._allocation.chunks:
            raise ValueError("the prepared weight is closed")
        return self._allocation.chunks

    def _pieces(self, b: Array) -> list[tuple[Block, Array]]:
        k = self._tiling.k
        return [
            (block, b[index * k : (index + 1) * k, block.column :][:, : block.n])
            for index, blocks in enumerate(self._chunks())
            for block in blocks
        ]

    def _pack(self, b: Array) -> None:
        tiling, start = self._tiling, perf_counter()
        for block, piece in self._pieces(b):
            layout.pack_b(
                piece, block.bytes, tiling.k, block.n, tiling.tile, tiling.type.b == "int4"
            )
            block.width = piece.shape[1]
            for context in block.binds:  # so that it is bound again, which flushes it
                context.bound = None if context.bound is block else context.bound
        self._totals.weights_packed += 1
        self._totals.pack_seconds += perf_counter() - start

    def _run(self, a: Array, blocks: list[Block], m: int, out: Array, add: bool) -> None:
        """One tile of A against one chunk of B, on all of its cores at once."""
        tiling, cache, totals = self._tiling, self._cache, self._totals
        queues: dict[int, list[Step]] = {}
        for block in blocks:  # its calls, less those that would change nothing
            context = block.contexts.get(m) or cache.context(tiling, block, m)
            binding, steps = context.bindings[m], queues.setdefault(block.core, [])
            if context.m != m:
                steps += binding.select
            if context.bound is not block:
                steps.append(block.binds[context])
                if self._flushes:
                    totals.flushed_bytes += block.bytes.size
            context.used, context.m, context.bound = cache.job, m, block
            steps += binding.run
            steps.append((binding.c, binding.c_group, m, block.column, block.width))
            totals.runs[block.core] += 1
            totals.synced_bytes += binding.c_bytes
        began = perf_counter()  # A is the same for all blocks, so the last binding serves
        layout.pack_a(a, binding.a, m, tiling.k, binding.a_group, tiling.type.a == "int4")
        packed, calls = perf_counter(), cache.npu.calls
        function, status, unpacking = calls.lock.shared(
            self._submit, context.value, binding.a_window, list(queues.values()), out, add
        )
        totals.run_seconds += perf_counter() - packed - unpacking
        totals.pack_seconds += packed - began
        totals.unpack_seconds += unpacking
        totals.synced_bytes += binding.a.nbytes
        if status:
            name = next(
                n for n in _QUEUED_CALLS if calls.address(getattr(calls.lib, n)) == function
            )
            raise failure(name, status, f"{tiling.type.a} x {tiling.type.b}, M={m}, K={tiling.k}")

    def _submit(
        self, context: int, a_window: Any, queues: list[list[Step]], out: Array, add: bool
    ) -> Outcome:
        self._cache.npu.calls.sync(context, a_window, TO_DEVICE)
        return self._dispatcher.run(queues, out, add)
