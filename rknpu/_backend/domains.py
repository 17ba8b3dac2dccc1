"""Finds room for a weight: in another IOMMU domain if one is full, or in smaller buffers."""

from __future__ import annotations

from collections.abc import Callable

from npumat import DeviceError
from npumat._ffi.handles import close_all
from npumat._ffi.log import log
from rknpu._backend.allocation import Allocation
from rknpu._backend.cache import Cache
from rknpu._backend.memory import DomainFullError, is_shortage
from rknpu._backend.tiling import Tiling
from rknpu._backend.variants import Variant
from rknpu._chips import DOMAINS
from rknpu._discovery import Connection

#: With smaller buffers than this, a board would run out of descriptors instead.
_LEAST_BUFFER = 128 << 10


class Domains:
    def __init__(
        self, npu: Connection, cores: tuple[int, ...], memory_limit: int | None, spread: bool
    ) -> None:
        self._npu, self._cores, self._memory_limit = npu, cores, memory_limit
        self._most = DOMAINS if spread and npu.has_domains else 1
        self.caches = [Cache(npu, cores, memory_limit)]
        #: The size of buffer that served after a larger one failed, and `_freed` at that time.
        self._fallback: tuple[int, int] | None = None

    def bounded(self, variant: Variant) -> Variant:
        """`variant`, within the buffers that the board has given since a weight was last freed."""
        if self._fallback is None or self._fallback[1] != self._freed():
            return variant
        return variant._replace(buffer=min(variant.buffer, self._fallback[0]))

    def allocate(
        self, variant: Variant, plan: Callable[[Variant], Tiling], count: int, keep: bool
    ) -> tuple[Cache, Allocation]:
        """Memory for `count` matrices, in the tiling that `plan` gives."""
        first = variant = self.bounded(variant)
        while True:
            try:
                found = self._in_any_domain(plan(variant), count, keep)
            except DeviceError as error:
                if not is_shortage(error):
                    raise
                if variant.buffer <= _LEAST_BUFFER:
                    raise _with_causes(error) from None
                variant = variant._replace(buffer=variant.buffer // 4)
                continue
            if variant is not first:
                self._fallback = variant.buffer, self._freed()
                log("info", "rknpu: a large buffer failed; using %d bytes at most", variant.buffer)
            return found

    def close(self) -> None:
        close_all(self.caches)

    def _freed(self) -> int:
        return sum(cache.freed for cache in self.caches)

    def _in_any_domain(self, tiling: Tiling, count: int, keep: bool) -> tuple[Cache, Allocation]:
        """The newest comes first: switching is slow, so neighbouring layers stay together."""
        for cache in reversed(self.caches):
            try:
                return cache, cache.allocate(tiling, count, keep)
            except DomainFullError:
                if cache is self.caches[0] and len(self.caches) == self._most:
                    raise
        npu = self._npu.in_domain(len(self.caches))
        self.caches.append(cache := Cache(npu, self._cores, self._memory_limit))
        return cache, cache.allocate(tiling, count, keep)


def _with_causes(error: DeviceError) -> DeviceError:
    return DeviceError(
        error.function,
        error.code,
        "out of NPU memory, or of file descriptors (each buffer holds one), even in small buffers. "
        "Close other weights, or raise `ulimit -n`. If the NPU's IOMMU is off, all of its memory "
        "comes from the CMA pool: enable the IOMMU in the device tree, or boot with a larger cma=",
    )
