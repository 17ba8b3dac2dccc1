"""The contexts, scratch memory and weight memory of one IOMMU domain, reused within bounds.

Each core has two scratch slots of up to 4 MiB, which smaller weights share. The second ones are
given up if memory runs out. A one-shot weight reuses the memory of the last one of its shape.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from npumat import DeviceError, UnsupportedError
from npumat._arrays import round_up
from npumat._ffi.handles import Closable, close_all
from npumat._ffi.owners import on_error
from rknpu._backend.allocation import Allocation
from rknpu._backend.core_context import Block, CoreContext, Key, overlaps
from rknpu._backend.memory import Arenas, Extent, Heap, is_shortage
from rknpu._backend.tiling import Tiling
from rknpu._backend.variants import PAGE
from rknpu._discovery import Connection
from rknpu._system import spare_fds

T = TypeVar("T")
#: Limits on the freed allocations of one-shot weights that are cached for reuse.
_SPARE_ALLOCATIONS = 16
_SPARE_BYTES = 128 << 20
#: The most descriptors in all contexts.
_MOST_FDS = 8192
#: The most contexts that no prepared weight uses: those with every M, or else those with one.
_IDLE_DYNAMIC, _IDLE_STATIC = 28, 128
#: A warning comes when a context has to be made again after so many evictions.
_EVICTIONS_TO_WARN = 2


class Cache:
    def __init__(self, npu: Connection, cores: tuple[int, ...], memory_limit: int | None) -> None:
        self.npu, self.cores = npu, cores
        self.heap = Heap(npu, memory_limit)
        #: Numbers each load and product. Contexts that the current one uses are never evicted.
        self.job = 0
        #: How many prepared weights have been freed.
        self.freed = 0
        # One-shot weights have arenas of their own, so that none keeps a large one allocated.
        self._weight_arenas = {keep: Arenas(self.heap) for keep in (False, True)}
        self._slot_arenas = [Arenas(self.heap) for _ in range(2)]
        self._contexts: dict[Key, CoreContext] = {}
        #: By size, slot and core.
        self._scratch: dict[tuple[int, int, int], Extent] = {}
        self._allocations: set[Allocation] = set()
        self._spare: dict[tuple[Tiling, int], Allocation] = {}
        self._prepared: set[Block] = set()
        #: How often each context of a prepared weight was evicted; None after the warning.
        self._evictions: Counter[Key] | None = Counter()

    def allocate(self, tiling: Tiling, count: int, keep: bool) -> Allocation:
        """Memory for a weight. If it is to be kept, every core is made ready for it."""
        self.job += 1
        allocation = None if keep else self._spare.pop((tiling, count), None)
        if allocation is not None:
            self._allocations.add(allocation)
            return allocation
        if keep and self._slot_key(tiling, 0, self.cores[0]) not in self._scratch:
            self._drop_unused()  # the new slots serve in place of smaller ones
        allocation = Allocation(tiling, count, keep)
        self._allocations.add(allocation)
        with on_error(lambda: self._free(allocation)):
            cores = self.cores[: tiling.cores]
            for core in cores:
                self._first_slot(tiling, core)
            self._fill(allocation)
            for core in cores:  # a larger slot may have made way for the weight
                self._first_slot(tiling, core)
            for index, core in enumerate(cores if keep else ()):
                context = self.context(tiling, core, tiling.rows[0])
                for block in allocation.blocks_for(index):
                    context.attach(block)
        return allocation

    def release(self, allocation: Allocation) -> None:
        key = allocation.tiling, allocation.count
        self.freed += allocation.keep
        if allocation.keep or key in self._spare or allocation.nbytes > _SPARE_BYTES:
            self._free(allocation)
            return
        self._allocations.remove(allocation)
        self._spare[key] = allocation
        while (
            len(self._spare) > _SPARE_ALLOCATIONS
            or sum(spare.nbytes for spare in self._spare.values()) > _SPARE_BYTES
        ):
            self._spare.pop(next(iter(self._spare))).close()

    def context(self, tiling: Tiling, core: int, m: int) -> CoreContext:
        """The context that multiplies `m` rows by the tiling's blocks on that core.

        One serves every M, and every weight of that shape. Before runtime 2.0 each M has its own.
        """
        key = Key(core, tiling.block, tiling.rows if self.npu.calls.create_dynamic else (m,))
        context = self._contexts.get(key)
        if context is None:
            self._warn_if_thrashing(key)
            self._make_room(key.fds)
            scratch = [self._first_slot(tiling, core), *self._second_slot(tiling, core)]
            context = self._retry_after_eviction(CoreContext, self.npu, key, scratch)
            self._contexts[key] = context
        context.used = self.job
        return context

    def forget_bindings(self) -> None:
        """After a failure nothing is certain about what a context has selected or bound."""
        for context in self._contexts.values():
            context.forget_bindings()

    def close(self) -> None:
        things: list[Closable] = [*self._contexts.values(), *self._allocations]
        things += [*self._spare.values(), *self._weight_arenas.values(), *self._slot_arenas]
        for held in (self._contexts, self._allocations, self._spare, self._scratch, self._prepared):
            held.clear()
        close_all([*things, self.npu.owner])

    def _fill(self, allocation: Allocation) -> None:
        tiling, take = allocation.tiling, self._weight_arenas[allocation.keep].take
        size = tiling.block.nbytes
        for due in range(allocation.count * tiling.parts * tiling.chunks, 0, -1):
            extent = self._retry_after_eviction(take, round_up(size, PAGE), due)
            allocation.blocks.append(Block(extent, size))
            if allocation.keep:
                self._prepared.add(allocation.blocks[-1])

    def _free(self, allocation: Allocation) -> None:
        self._allocations.discard(allocation)
        self._prepared.difference_update(allocation.blocks)
        allocation.close()

    def _slot_key(self, tiling: Tiling, slot: int, core: int) -> tuple[int, int, int]:
        """That of the smallest slot that is large enough, or else of the one to make."""
        size = tiling.scratch_bytes
        large_enough = (key for key in self._scratch if key[0] >= size and key[1:] == (slot, core))
        return min(large_enough, default=(size, slot, core))

    def _first_slot(self, tiling: Tiling, core: int) -> Extent:
        key = size, _, _ = self._slot_key(tiling, 0, core)
        if key not in self._scratch:
            take = self._slot_arenas[0].take
            self._scratch[key] = self._retry_after_eviction(take, size, tiling.cores)
        return self._scratch[key]

    def _second_slot(self, tiling: Tiling, core: int) -> list[Extent]:
        """Empty if it would not be used, or if there is no room: it only saves time."""
        if not (self.npu.rebinds and overlaps(tiling.block, tiling.rows[-1])):
            return []
        key = size, _, _ = self._slot_key(tiling, 1, core)
        if key not in self._scratch:
            try:
                self._scratch[key] = self._slot_arenas[1].take(size, tiling.cores)
            except (DeviceError, UnsupportedError):
                return []
        return [self._scratch[key]]

    def _retry_after_eviction(self, create: Callable[..., T], *arguments: Any) -> T:
        """`create`, again after evicting what is cached if memory or descriptors have run short."""
        while True:
            try:
                return create(*arguments)
            except DeviceError as error:
                if not (is_shortage(error) and (self._drop_unused() or self._drop_useful(error))):
                    raise
            except UnsupportedError:
                if not self._drop_unused():
                    raise

    def _drop_unused(self) -> bool:
        """Free all that no weight needs."""
        things: list[Closable] = [*self._spare.values()]
        self._spare.clear()
        things += self._remove(each for each in self._evictable() if self._is_idle(each))
        needed = {allocation.tiling.scratch_bytes for allocation in self._allocations}
        needed.update(slot.size for context in self._contexts.values() for slot in context.scratch)
        things += [self._scratch.pop(key) for key in list(self._scratch) if key[0] not in needed]
        close_all(things)
        return bool(things)

    def _drop_useful(self, error: DeviceError) -> bool:
        """Give up the second slots if memory is short, and else contexts, for their descriptors."""
        if error.function == "rknn_create_mem" and self._can_allocate_a_page():
            things: list[Closable] = [
                *self._remove(each for each in self._evictable() if len(each.scratch) > 1)
            ]
            bound = [extent for context in self._contexts.values() for extent in context.scratch]
            unbound = [key for key, extent in self._scratch.items() if extent not in bound]
            things += [self._scratch.pop(key) for key in unbound if key[1]]
        else:
            things = [*self._evict(self._evictable()[-len(self.cores) :])]
        close_all(things)
        return bool(things)

    def _can_allocate_a_page(self) -> bool:
        try:
            self.npu.calls.buffer(self.npu.owner, PAGE, cacheable=True).close()
        except DeviceError:
            return False
        return True

    def _make_room(self, fds: int) -> None:
        """Close contexts until `fds` more file descriptors fit.

        Those that no prepared weight uses go first, the least recently used first. The others go
        most recently used first: a model runs its layers in a cycle, so the oldest is needed next.
        """
        evictable = self._evictable()
        idle = [context for context in evictable if self._is_idle(context)]
        busy = [context for context in reversed(evictable) if context not in idle]
        excess = fds - min(spare_fds(), _MOST_FDS - sum(key.fds for key in self._contexts))
        excess_idle = len(idle) - (_IDLE_DYNAMIC if self.npu.calls.create_dynamic else _IDLE_STATIC)
        evicted = []
        for context in idle + busy:
            if excess <= 0 and excess_idle <= 0:
                break
            excess, excess_idle = excess - context.key.fds, excess_idle - 1
            evicted.append(context)
        close_all(self._evict(evicted))

    def _evictable(self) -> list[CoreContext]:
        contexts = (context for context in self._contexts.values() if context.used != self.job)
        return sorted(contexts, key=lambda context: context.used)

    def _is_idle(self, context: CoreContext) -> bool:
        return self._prepared.isdisjoint(context.blocks)

    def _remove(self, contexts: Iterable[CoreContext]) -> list[CoreContext]:
        removed = [self._contexts.pop(context.key) for context in contexts]
        for allocation in (*self._allocations, *self._spare.values()) if removed else ():
            allocation.programs.clear()
        return removed

    def _evict(self, contexts: list[CoreContext]) -> list[CoreContext]:
        """Remove them for want of descriptors."""
        if self._evictions is not None:
            self._evictions.update(each.key for each in contexts if not self._is_idle(each))
        return self._remove(contexts)

    def _warn_if_thrashing(self, key: Key) -> None:
        if self._evictions is not None and self._evictions[key] >= _EVICTIONS_TO_WARN:
            self._evictions = None
            warnings.warn(
                "the NPU's contexts are being made again and again, which is slow: the weights' "
                "shapes need more file descriptors than are free; raise `ulimit -n`",
                RuntimeWarning,
                stacklevel=2,
            )
