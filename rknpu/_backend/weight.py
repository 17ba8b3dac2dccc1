"""Matrices on the NPU, and the products with them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
from rknpu._backend.non_finite import restore
from rknpu._backend.programs import Product, build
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
#: A weight keeps its programs for this many M, if each has no more than this many runs.
_KEPT_PROGRAMS, _KEPT_RUNS = 4, 128


@dataclass(slots=True)
class Totals:
    #: By core.
    runs: list[int]
    weights_packed: int = 0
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
        #: Which columns have NaN or inf, for each matrix in which some do.
        self._non_finite: dict[int, Array] = {}
        self.nbytes = allocation.nbytes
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
            for block, piece in self._pieces(index, matrix):
                whole = layout.unpack_b(block.bytes, shape.k, shape.n, shape.tile, b.dtype, nibbles)
                piece[...] = whole[: piece.shape[0], : piece.shape[1]]
        return b

    def close(self) -> None:
        allocation, self._allocation = self._allocation, None
        if allocation is not None:
            self._cache.release(allocation)

    def _open(self) -> Allocation:
        if self._allocation is None or not self._allocation.blocks:
            raise ValueError("the prepared weight is closed")
        return self._allocation

    def _pieces(self, index: int, b: Array) -> Iterator[tuple[Block, Array]]:
        allocation = self._open()
        tiling, k, n = allocation.tiling, allocation.tiling.block.k, allocation.tiling.block.n
        for part in range(tiling.parts):
            for chunk in range(tiling.chunks):
                piece = b[chunk * k : (chunk + 1) * k, part * n : (part + 1) * n]
                yield allocation.block(index, part, chunk), piece

    def _pack(self, matrices: Sequence[Array]) -> None:
        shape, totals, start = self._open().tiling.block, self._totals, perf_counter()
        nibbles = shape.type.b == "int4"
        for index, b in enumerate(matrices):
            non_finite = False
            for block, piece in self._pieces(index, b):
                non_finite |= layout.pack_b(
                    piece, block.bytes, shape.k, shape.n, shape.tile, nibbles
                )
            if non_finite:
                self._non_finite[index] = np.flatnonzero(~np.isfinite(b).all(axis=0))
        totals.flushed_bytes += self._open().flush(self._cache.npu)
        totals.weights_packed += len(matrices)
        totals.pack_seconds += perf_counter() - start

    def _pairs(self, a: Array) -> list[Rows]:
        return [Rows(index, index, 0, a.shape[-2]) for index in range(self._open().count)]

    def _product(self, products: Sequence[Rows] | None, a: Array) -> Product:
        allocation, cache, m = self._open(), self._cache, a.shape[-2]
        cache.job += 1
        if products is not None:
            return build(cache, allocation, products)
        product: Product | None = allocation.programs.get(m)
        if product is None:
            product = build(cache, allocation, self._pairs(a))
            if sum(count for _, count in product.runs) <= _KEPT_RUNS:
                if len(allocation.programs) == _KEPT_PROGRAMS:
                    del allocation.programs[next(iter(allocation.programs))]
                allocation.programs[m] = product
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
