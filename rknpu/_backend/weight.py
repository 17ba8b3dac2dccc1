"""A weight on the NPU, and the product with it."""

from __future__ import annotations

from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from npumat._dtypes import Array
from npumat.backend import Weight
from rknpu._backend.cache import Place, Resources
from rknpu._backend.core_context import Block, Station
from rknpu._backend.memory import forget_views
from rknpu._backend.tiling import Plan, row_tiles
from rknpu._calls import TO_DEVICE
from rknpu._capi import failure
from rknpu._host import layout
from rknpu._host.dispatch import Crew, Outcome, Step

_LANE_CALLS = (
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
        self, resources: Resources, crew: Crew, totals: Totals, plan: Plan, b: Array, keep: bool
    ) -> None:
        self._resources, self._crew, self._totals, self._plan = resources, crew, totals, plan
        self._shape, self._dtype = b.shape, b.dtype
        self._flushes = resources.arenas[keep].cacheable
        self.nbytes = plan.weight_bytes
        self._place: Place | None = resources.place(plan, keep)
        try:
            self._pack(b)
        except BaseException as error:
            forget_views(error)
            self.close()
            raise

    def multiply(self, a: Array, out: Array) -> None:
        plan, resources = self._plan, self._resources
        try:
            for start, stop, m in row_tiles(len(a), plan.rows):
                resources.job += 1
                for index, blocks in enumerate(self._chunks()):
                    rows = a[start:stop, index * plan.k : (index + 1) * plan.k]
                    self._run(rows, blocks, m, out[start:stop], add=index > 0)
        except BaseException as error:
            forget_views(error)
            resources.forget_bindings()
            raise

    def read(self) -> Array:
        """Each block is copied first: non-cacheable memory is slow at any other reading."""
        plan, b = self._plan, np.empty(self._shape, self._dtype)
        for block, piece in self._pieces(b):
            whole = layout.unpack_b(
                block.bytes.copy(), plan.k, block.part.n, plan.tile, b.dtype, plan.type.b == "int4"
            )
            piece[...] = whole[: piece.shape[0], : piece.shape[1]]
        return b

    def close(self) -> None:
        place, self._place = self._place, None
        if place is not None:
            self._resources.vacate(place)

    def _chunks(self) -> list[list[Block]]:
        if self._place is None or not self._place.chunks:
            raise ValueError("the prepared weight is closed")
        return self._place.chunks

    def _pieces(self, b: Array) -> list[tuple[Block, Array]]:
        k = self._plan.k
        return [
            (block, b[index * k : (index + 1) * k, block.part.column :][:, : block.part.n])
            for index, blocks in enumerate(self._chunks())
            for block in blocks
        ]

    def _pack(self, b: Array) -> None:
        plan, start = self._plan, perf_counter()
        for block, piece in self._pieces(b):
            layout.pack_b(
                piece, block.bytes, plan.k, block.part.n, plan.tile, plan.type.b == "int4"
            )
            for station in block.binds:  # so that it is bound again, which flushes it
                station.bound = None if station.bound is block else station.bound
        self._totals.weights_packed += 1
        self._totals.pack_seconds += perf_counter() - start

    def _run(self, a: Array, blocks: list[Block], m: int, out: Array, add: bool) -> None:
        """One tile of A against one chunk of B, on all of its cores at once."""
        plan, resources, totals = self._plan, self._resources, self._totals
        lanes: dict[int, list[Step]] = {}
        for block in blocks:
            station = block.stations.get(m) or resources.station(plan, block, m)
            station.used = resources.job
            lanes.setdefault(block.part.core, []).extend(self._steps(station, block, m))
        setting = station.settings[m]  # A is the same for all of them
        began = perf_counter()
        layout.pack_a(a, setting.a, m, plan.k, setting.a_group, plan.type.a == "int4")
        packed, calls = perf_counter(), resources.npu.calls
        function, status, unpacking = calls.turnstile.run(
            self._submit, station.context, setting.a_window, list(lanes.values()), out, add
        )
        totals.run_seconds += perf_counter() - packed - unpacking
        totals.pack_seconds += packed - began
        totals.unpack_seconds += unpacking
        totals.synced_bytes += setting.a.nbytes
        if status:
            name = next(n for n in _LANE_CALLS if calls.address(getattr(calls.lib, n)) == function)
            raise failure(name, status, f"{plan.type.a} x {plan.type.b}, M={m}, K={plan.k}")

    def _submit(
        self, context: int, a_window: Any, lanes: list[list[Step]], out: Array, add: bool
    ) -> Outcome:
        self._resources.npu.calls.sync(context, a_window, TO_DEVICE)
        return self._crew.run(lanes, out, add)

    def _steps(self, station: Station, block: Block, m: int) -> list[Step]:
        """The calls that multiply by the block, less those that would change nothing."""
        setting, totals, (core, column, n) = station.settings[m], self._totals, block.part
        steps = [] if station.m == m else [*setting.select]
        if station.bound is not block:
            steps.append(block.binds[station])
            if self._flushes:
                totals.flushed_bytes += block.bytes.size
        station.m, station.bound = m, block
        steps += setting.run
        steps.append((setting.c, setting.c_group, m, column, min(n, self._shape[1] - column)))
        totals.runs[core] += 1
        totals.synced_bytes += setting.c.nbytes
        return steps
