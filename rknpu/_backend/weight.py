"""Matrices on the NPU, and the products with them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import numpy as np

from npumat._dtypes import Array
from npumat._kernels.elementwise import convert
from npumat.backend import Weight
from rknpu._backend.allocation import Allocation
from rknpu._backend.cache import Cache
from rknpu._backend.core_context import Block
from rknpu._backend.memory import drop_traceback_views
from rknpu._backend.non_finite import count_non_finite, restore
from rknpu._backend.programs import Product, Span, build
from rknpu._backend.schedule import Rows
from rknpu._capi import failure
from rknpu._host import layout
from rknpu._host.dispatch import CoreDispatcher, Scales

_QUEUED_CALLS = (
    "rknn_matmul_run",
    "rknn_matmul_set_io_mem",
    "rknn_mem_sync",
    "rknn_matmul_set_dynamic_shape",
)
#: A weight keeps its latest programs, as far as they have this many runs, each and in all.
_KEPT_RUNS, _KEPT_RUNS_IN_ALL = 128, 512


@dataclass(slots=True)
class Totals:
    #: By core.
    runs: list[int]
    weights_packed: int = 0
    #: Bytes of B written in the NPU's layout.
    packed_bytes: int = 0
    #: Bytes of B flushed from the CPU's caches, by packing and by binding it.
    flushed_bytes: int = 0
    #: Bytes of A and C that were synced.
    synced_bytes: int = 0
    pack_seconds: float = 0
    run_seconds: float = 0
    unpack_seconds: float = 0


class NpuWeight(Weight):
    """A matrix, or a `batch` of them. It owns `allocation`, and packs `matrices` into it."""

    scaled_types = ("float32", "float16", "bfloat16")

    def __init__(
        self,
        cache: Cache,
        allocation: Allocation,
        dispatcher: CoreDispatcher,
        totals: Totals,
        matrices: Sequence[Array],
        batch: tuple[int, ...],
    ) -> None:
        self._cache, self._dispatcher, self._totals = cache, dispatcher, totals
        self._allocation: Allocation | None = allocation
        self._shape, self._dtype = (*batch, *matrices[0].shape), matrices[0].dtype
        #: How often each column has NaN or inf, for each matrix in which some do.
        self._non_finite: dict[int, Array] = {}
        tiling = allocation.tiling
        self._span = Span(tiling.chunks, 0, tiling.parts)
        self.nbytes, self.column_step = allocation.nbytes, tiling.block.n * tiling.cores
        try:
            self._pack(matrices)
        except BaseException as error:
            drop_traceback_views(error)
            self.close()
            raise

    def multiply(self, a: Array, out: Array, products: Sequence[Rows] | None = None) -> None:
        """`products` says which rows of `a` meet which matrix, if they do not simply pair up."""
        if a.ndim > 3:
            a, out = (x.reshape(-1, *x.shape[-2:]) for x in (a, out))
        self._multiply(products, a, out, ())

    def multiply_scaled(
        self, a: Array, rows: Array | None, columns: Array | None, bias: Array | None, out: Array
    ) -> bool:
        if out.itemsize == 4:
            return self._multiply(None, a, out, (rows, columns, bias))
        return self._multiply(None, a, np.empty(out.shape, np.float32), (rows, columns, bias), out)

    def read(self) -> Array:
        b, shape = np.empty(self._shape, self._dtype), self._open().tiling.block
        nibbles = shape.type.b == "int4"
        for index, matrix in enumerate(b.reshape(-1, *b.shape[-2:])):
            for block, piece, *_ in self._pieces(index, matrix):
                whole = layout.unpack_b(block.bytes, shape.k, shape.n, shape.tile, b.dtype, nibbles)
                piece[...] = whole[: piece.shape[0], : piece.shape[1]]
        return b

    def window(self, rows: int, columns: slice) -> NpuWeight:
        _, _, k, n, _ = self._open().tiling.block
        window, first = copy(self), columns.start // n
        window._span = Span(-(-rows // k), first, -(-columns.stop // n) - first)
        counts = {index: each[columns] for index, each in self._non_finite.items()}
        window._non_finite = {index: each for index, each in counts.items() if each.any()}
        return window

    def write(self, b: Array, row: int, column: int) -> None:
        """Only on the CPU's side. The next product flushes it."""
        allocation, totals, start = self._open(), self._totals, perf_counter()
        _, type_, k, n, _ = shape = allocation.tiling.block
        tile, nibbles = shape.tile, type_.b == "int4"
        grid = n // tile.n, k // tile.k
        for index, matrix in enumerate(b.reshape(-1, *b.shape[-2:])):
            for block, piece, top, left in self._pieces(index, matrix, row, column):
                before, touched = layout.exchange_b(
                    block.bytes, k, tile, nibbles, top % k, left % n, piece
                )
                written = allocation.written.setdefault(block, np.zeros(grid, bool))
                written[touched] = True
                totals.packed_bytes += written[touched].size * shape.nbytes // written.size
                if b.dtype.kind == "f":
                    self._recount(index, left, before, piece)
        totals.pack_seconds += perf_counter() - start

    def close(self) -> None:
        allocation, self._allocation = self._allocation, None
        if allocation is not None:
            self._cache.release(allocation)

    def _open(self) -> Allocation:
        if self._allocation is None or not self._allocation.blocks:
            raise ValueError("the prepared weight is closed")
        return self._allocation

    def _pieces(
        self, index: int, b: Array, row: int = 0, column: int = 0
    ) -> Iterator[tuple[Block, Array, int, int]]:
        """For `b` at that place in a matrix: each block, its piece of `b`, and where that is."""
        allocation = self._open()
        (_, _, k, n, _), (height, width) = allocation.tiling.block, b.shape
        for part in range(column // n, -(-(column + width) // n)):
            for chunk in range(row // k, -(-(row + height) // k)):
                top, left = max(row, chunk * k), max(column, part * n)
                bottom, right = (chunk + 1) * k, (part + 1) * n
                piece = b[top - row : bottom - row, left - column : right - column]
                yield allocation.block(index, part, chunk), piece, top, left

    def _recount(self, index: int, column: int, before: Array, after: Array) -> None:
        counts = self._non_finite.get(index)
        if counts is None:
            if np.isfinite(after).all():
                return
            counts = self._non_finite[index] = np.zeros(self._shape[-1], np.int32)
        change = count_non_finite(after) - count_non_finite(before)
        counts[column : column + len(change)] += change

    def _pack(self, matrices: Sequence[Array]) -> None:
        shape, totals, start = self._open().tiling.block, self._totals, perf_counter()
        nibbles = shape.type.b == "int4"
        for index, b in enumerate(matrices):
            non_finite = False
            for block, piece, *_ in self._pieces(index, b):
                non_finite |= layout.pack_b(
                    piece, block.bytes, shape.k, shape.n, shape.tile, nibbles
                )
            if non_finite:
                self._non_finite[index] = count_non_finite(b)
        totals.flushed_bytes += self._open().flush(self._cache.npu)
        totals.packed_bytes += self.nbytes
        totals.weights_packed += len(matrices)
        totals.pack_seconds += perf_counter() - start

    def _pairs(self, a: Array) -> list[Rows]:
        return [Rows(index, index, 0, a.shape[-2]) for index in range(self._open().count)]

    def _product(self, products: Sequence[Rows] | None, a: Array) -> Product:
        allocation, cache, m = self._open(), self._cache, a.shape[-2]
        if allocation.written:
            self._totals.flushed_bytes += allocation.flush_written(cache.npu)
        cache.job += 1
        if products is not None:
            return build(cache, allocation, self._span, products)
        programs: dict[tuple[int, Span], Product] = allocation.programs
        product = programs.get((m, self._span))
        if product is None:
            product = build(cache, allocation, self._span, self._pairs(a))
            if product.size <= _KEPT_RUNS:
                programs[m, self._span] = product
                while sum(each.size for each in programs.values()) > _KEPT_RUNS_IN_ALL:
                    del programs[next(iter(programs))]
        for context in product.contexts:
            context.used = cache.job
        return product

    def _multiply(
        self,
        products: Sequence[Rows] | None,
        a: Array,
        out: Array,
        scales: Scales,
        rounded: Array | None = None,
    ) -> bool:
        """`rounded` gets `out` in a 16-bit type."""
        if rounded is not None:
            scales = (*scales, rounded, rounded.dtype != np.float16)
        try:
            non_finite = self._run(products, a, out, scales)
            if non_finite is not None and (non_finite or self._non_finite):
                rerun = partial(self._run, products, out=out, scales=scales)
                restore(products or self._pairs(a), a, self._non_finite, out, rerun)
                if rounded is not None:
                    convert(out, rounded.dtype, rounded)
        except BaseException as error:
            drop_traceback_views(error)
            self._cache.forget_bindings()
            raise
        return non_finite is not None

    def _run(
        self, products: Sequence[Rows] | None, a: Array, out: Array, scales: Scales
    ) -> bool | None:
        """All of the runs, in one dispatch. Whether `a` has NaN or inf, or None if declined."""
        program, _, runs, synced = self._product(products, a)
        calls, totals = self._cache.npu.calls, self._totals
        outcome = calls.lock.shared(self._dispatcher.run, program, a, out, scales)
        if outcome is None:
            return None
        function, status, non_finite, flushed, pack, run, unpack = outcome
        for core, count in runs:
            totals.runs[core] += count
        totals.flushed_bytes += flushed
        totals.synced_bytes += synced
        totals.pack_seconds += pack
        totals.run_seconds += run
        totals.unpack_seconds += unpack
        if status:
            names = {calls.address(getattr(calls.lib, x, 0)): x for x in _QUEUED_CALLS}
            _, type_, k, n, _ = self._open().tiling.block
            raise failure(names[function], status, f"{type_.a} x {type_.b}, blocks of {k}x{n}")
        return non_finite
