"""The `rknpu` device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from npumat._dtypes import Array
from npumat._ffi.handles import close_all
from npumat.backend import Backend, Mode, Weight
from rknpu._backend.cache import Cache
from rknpu._backend.memory import Heap
from rknpu._backend.tiling import Tiling, Variant, alternatives, tile_matrix, variants
from rknpu._backend.weight import NpuWeight, Totals
from rknpu._chips import DOMAIN_BYTES, KNOWN_RUNTIME
from rknpu._discovery import Connection
from rknpu._host.dispatch import CoreDispatcher

#: What weights leave of a domain, for the contexts' command lists.
_DOMAIN_RESERVE = 64 << 20


class RknpuBackend(Backend):
    # Ragged both ways and wide enough for three cores. The first gets normal A and C, the second
    # native ones.
    check_shapes = ((5, 150, 90), (2, 30, 410))

    def __init__(self, npu: Connection, cores: tuple[int, ...], memory_limit: int | None) -> None:
        self._npu, self._cores = npu, cores
        limit, name = DOMAIN_BYTES - _DOMAIN_RESERVE, f"IOMMU domain {npu.calls.domain} (4 GiB)"
        if memory_limit is not None and memory_limit < limit:
            limit, name = memory_limit, f"memory_limit={memory_limit}"
        self._heap = Heap(npu, limit, name)
        self._variants = dict(_modes(variants(npu.chip, npu.version, cores, limit)))
        self._cache = Cache(npu, self._heap)
        self._dispatcher = CoreDispatcher()
        self._totals = Totals([0] * npu.chip.cores)

    def modes(self) -> Sequence[Mode]:
        return list(self._variants)

    def check(self, mode: Mode, b: Array) -> None:
        self._tiling(mode, b)

    def load(self, mode: Mode, b: Array, *, keep: bool) -> Weight:
        return NpuWeight(
            self._cache, self._dispatcher, self._totals, self._tiling(mode, b), b, keep
        )

    def describe(self) -> dict[str, Any]:
        npu = self._npu
        return {
            "name": npu.chip.name.upper(),
            "chip": npu.chip.name,
            "cores": list(self._cores),
            "iommu_domain": npu.calls.domain,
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
            "runs": sum(runs),
            **{f"core{core}_runs": count for core, count in enumerate(runs)},
            **totals,
        }

    def close(self) -> None:
        close_all([self._dispatcher, self._cache, self._npu.owner])

    def _tiling(self, mode: Mode, b: Array) -> Tiling:
        variant, (k, n) = self._variants[mode], b.shape
        # Checked first, because planning takes time in proportion to N.
        needed = k * n * b.itemsize // (2 if mode.b == "int4" else 1)
        if needed <= self._heap.limit:
            found = tile_matrix(variant, k, n)
            needed = found.total_bytes
            if needed <= self._heap.limit:
                return found
        raise self._heap.refusal(needed, f"allows {self._heap.limit}")


def _modes(defaults: Sequence[Variant]) -> Iterator[tuple[Mode, Variant]]:
    for variant in defaults:
        a, b, c = variant.type.a, variant.type.b, variant.type.c.replace("int16", "int32")
        yield Mode(a, b, c, ("auto", "tensor_core") if a == b != "int4" else ("auto",)), variant
        for label, other in alternatives(variant):
            yield Mode(a, b, c, ("autotune",), label), other
