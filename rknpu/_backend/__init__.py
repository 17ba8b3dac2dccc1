"""The `rknpu` device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from math import prod
from typing import Any

from npumat._dtypes import Array
from npumat._ffi.handles import close_all
from npumat.backend import Backend, Cpu, Experts, Mode, Weight
from rknpu._backend import measure
from rknpu._backend.cost import host_seconds
from rknpu._backend.domains import Domains
from rknpu._backend.memory import largest_weight
from rknpu._backend.planner import plan
from rknpu._backend.schedule import row_tiles
from rknpu._backend.stacks import BorrowedStack, NpuExperts, matrices_of
from rknpu._backend.tiling import Tiling
from rknpu._backend.variants import Variant, alternatives, variants
from rknpu._backend.weight import NpuWeight, Totals
from rknpu._chips import KNOWN_RUNTIME
from rknpu._discovery import Connection
from rknpu._host.dispatch import CoreDispatcher

#: The most matrices of a borrowed stack that are in the NPU's memory at once, for each core.
_GROUP_PER_CORE = 16


class RknpuBackend(Backend):
    # Ragged both ways. The first gets normal A and C. The second gets native ones, and has rows
    # enough for three cores.
    check_shapes = ((5, 530, 40), (1030, 30, 20))
    writes_in_place = True

    def __init__(
        self, npu: Connection, cores: tuple[int, ...], memory_limit: int | None, spread: bool
    ) -> None:
        self._npu, self._cores, self._spread = npu, cores, spread
        self.cpu, self.emulated = npu.chip.cpu, npu.calls.lib.emulated
        self._limit = largest_weight(memory_limit)
        self._variants = dict(_modes(variants(npu.chip, npu.version, len(cores), self._limit)))
        self._domains = Domains(npu, cores, memory_limit, spread)
        self._dispatcher = CoreDispatcher()
        self._totals = Totals([0] * npu.chip.cores)

    def modes(self) -> Sequence[Mode]:
        return list(self._variants)

    def check(self, mode: Mode, b: Array) -> None:
        self._tiling(self._domains.bounded(self._variants[mode]), b)

    def load(self, mode: Mode, b: Array, *, keep: bool) -> Weight:
        return self._load(self._variants[mode], [b], (), keep, b if keep else None)

    def load_batch(self, mode: Mode, b: Array, *, keep: bool) -> NpuWeight | BorrowedStack | None:
        """None if the matrices are too large to go together. Each of those fills every core."""
        variant, count = self._variants[mode], prod(b.shape[:-2])
        if keep:
            return self._keep_batch(variant, b, b)
        bounded = self._domains.bounded(variant)
        each = self._tiling(bounded, b, count).weight_bytes
        group = min(_GROUP_PER_CORE, bounded.buffer // each) * variant.cores
        if not group:
            return None
        return BorrowedStack(b, group, lambda some: self._load(variant, some, (len(some),)))

    def load_writable(self, mode: Mode, b: Array) -> Weight | None:
        variant = self._variants[mode]
        return self._load(variant, [b], (), True) if b.ndim == 2 else self._keep_batch(variant, b)

    def estimate(self, mode: Mode, shape: tuple[int, int, int, int], keep: bool, cpu: Cpu) -> float:
        count, m, k, n = shape
        tiling = plan(self._variants[mode], k, n, count)
        loaded = 0 if keep else count * tiling.weight_bytes
        host = host_seconds(self._npu.chip, count * m * (k + n), loaded, cpu)
        return row_tiles(tiling, m, count).seconds + host

    def load_experts(self, w: Array, strategy: str, *, keep: bool) -> Experts | None:
        for mode in self._variants:
            if mode.a == mode.b == w.dtype.name and strategy in mode.strategies:
                stack = self.load_batch(mode, w.swapaxes(1, 2), keep=keep)
                return None if stack is None else NpuExperts(stack, w.shape[1])
        return None

    def describe(self) -> dict[str, Any]:
        npu = self._npu
        return {
            "name": npu.chip.name.upper(),
            "chip": npu.chip.name,
            "cores": list(self._cores),
            "iommu_domain": "auto" if self._spread else npu.calls.domain,
            "library": npu.calls.lib.path,
            "runtime_version": npu.runtime,
            "driver_version": npu.driver,
            "safe_subset": npu.version != KNOWN_RUNTIME,
            "modes": [str(mode) for mode in self._variants if not mode.variant],
        }

    def stats(self) -> Mapping[str, float]:
        counts, totals = self._npu.calls.counts, asdict(self._totals)
        runs = totals.pop("runs")
        kinds = ("contexts", "buffers", "windows")
        return {
            "handles": sum(counts[kind] for kind in kinds),
            "bytes": counts["bytes"],
            **{name: counts[name] for kind in kinds for name in (kind, f"{kind}_created")},
            "domains": len(self._domains.caches),
            "runs": sum(runs),
            **{f"core{core}_runs": count for core, count in enumerate(runs)},
            **totals,
        }

    def measure_non_finite(self) -> dict[str, str]:
        """For `npumat selftest`."""
        return measure.non_finite(self._npu, self._cores[0])

    def measure_runs(self, types: Sequence[str], size: int) -> dict[str, Any]:
        """For `npumat bench`: all that is needed to fit the cost model again."""
        npu, core = self._npu, self._cores[0]
        offered = {x.a: v for x, v in self._variants.items() if x.a == x.b and not x.variant}
        asked = [offered[name] for name in types if name in offered]
        runs = [row for variant in asked for row in measure.run_times(npu, core, variant, size)]
        return {**self.describe(), "constants": npu.chip.speed._asdict(), "runs": runs}

    def close(self) -> None:
        close_all([self._dispatcher, self._domains])

    def _keep_batch(
        self, variant: Variant, b: Array, values: Array | None = None
    ) -> NpuWeight | None:
        count = prod(b.shape[:-2])
        each = self._tiling(self._domains.bounded(variant), b, count).weight_bytes
        if self._spread and count * each > self._limit // 2:
            return None
        return self._load(variant, matrices_of(b), b.shape[:-2], True, values)

    def _load(
        self,
        variant: Variant,
        matrices: list[Array],
        batch: tuple[int, ...],
        keep: bool = False,
        values: Array | None = None,
    ) -> NpuWeight:
        """`values` is the whole weight, if it will stay as it is and so is worth a look."""
        count = len(matrices)
        tiling = partial(self._tiling, b=matrices[0], count=count, values=values, resident=count)
        cache, allocation = self._domains.allocate(variant, tiling, count, keep)
        return NpuWeight(cache, allocation, self._dispatcher, self._totals, matrices, batch)

    def _tiling(
        self,
        variant: Variant,
        b: Array,
        count: int = 1,
        values: Array | None = None,
        resident: int = 1,
    ) -> Tiling:
        """For `count` matrices like `b`; UnsupportedError if `resident` of them could never fit."""
        heap, (k, n) = self._domains.caches[0].heap, b.shape[-2:]
        heap.check(resident * k * n * b.itemsize // (2 if variant.type.b == "int4" else 1))
        tiling = plan(variant, k, n, count, values)
        heap.check(resident * tiling.weight_bytes + tiling.cores * tiling.scratch_bytes)
        return tiling


def _modes(defaults: Sequence[Variant]) -> Iterator[tuple[Mode, Variant]]:
    for variant in defaults:
        a, b, c = variant.type.a, variant.type.b, variant.type.c.replace("int16", "int32")
        yield Mode(a, b, c, ("auto", "tensor_core") if a == b != "int4" else ("auto",)), variant
        for label, other in alternatives(variant):
            yield Mode(a, b, c, ("autotune",), label), other
