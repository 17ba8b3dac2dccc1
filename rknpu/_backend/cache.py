"""The contexts, scratch buffers and weight memory that are reused between calls, within bounds."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from npumat import DeviceError, UnsupportedError
from npumat._arrays import round_up
from npumat._ffi.handles import Closable, close_all
from npumat._ffi.owners import on_error
from rknpu._backend.core_context import Block, CoreContext, Key
from rknpu._backend.memory import Arenas, Heap, Memory
from rknpu._backend.tiling import PAGE, Tiling
from rknpu._discovery import Connection
from rknpu._system import spare_fds

T = TypeVar("T")
#: Limits on the freed allocations of one-shot weights that are cached for reuse.
_SPARE_ALLOCATIONS = 16
_SPARE_BYTES = 128 << 20
#: The most descriptors in all contexts, and in those that no prepared weight uses.
_MOST_FDS = 8192
_IDLE_FDS = 256
#: The codes that mean no memory or descriptors: NULL, RKNN_ERR_MALLOC_FAIL and -ENOMEM.
_SHORTAGES = (None, -4, -12)


class WeightAllocation:
    """The device memory of one weight: `chunks[i][j]` is rows i and part j of its tiling."""

    def __init__(self, tiling: Tiling, keep: bool) -> None:
        self.tiling = tiling
        self.keep = keep
        self.chunks: list[list[Block]] = []

    @property
    def blocks(self) -> list[Block]:
        return [block for chunk in self.chunks for block in chunk]

    def close(self) -> None:
        blocks, self.chunks = self.blocks, []
        close_all(blocks)


class Cache:
    def __init__(self, npu: Connection, heap: Heap) -> None:
        self.npu = npu
        #: Numbers each load and product. Contexts that the current one uses are never evicted.
        self.job = 0
        self._heap = heap
        # Binding B flushes it unless it is non-cacheable. A one-shot weight is bound only once,
        # and cacheable memory is quicker to write.
        self.arenas = {True: Arenas(heap, not npu.calls.has_flags), False: Arenas(heap, True)}
        self._contexts: dict[Key, CoreContext] = {}
        self._scratch: dict[tuple[int | None, int], Memory] = {}
        self._allocations: set[WeightAllocation] = set()
        self._spare: dict[Tiling, WeightAllocation] = {}
        self._prepared: set[Block] = set()

    def allocate(self, tiling: Tiling, keep: bool) -> WeightAllocation:
        """Memory for a weight, and contexts that are ready to multiply by it."""
        self.job += 1
        allocation = None if keep else self._spare.pop(tiling, None)
        if allocation is not None:
            self._allocations.add(allocation)
            return allocation
        allocation = WeightAllocation(tiling, keep)
        self._allocations.add(allocation)
        with on_error(lambda: self._free(allocation)):
            for slot in tiling.scratch.items():
                self._scratch_for(slot)
            self._fill(allocation)
            for block in allocation.blocks:
                self.context(tiling, block, tiling.rows[0])
        return allocation

    def release(self, allocation: WeightAllocation) -> None:
        if (
            allocation.keep
            or allocation.tiling in self._spare
            or allocation.tiling.weight_bytes > _SPARE_BYTES
        ):
            self._free(allocation)
            return
        self._allocations.remove(allocation)
        self._spare[allocation.tiling] = allocation
        while (
            len(self._spare) > _SPARE_ALLOCATIONS
            or sum(tiling.weight_bytes for tiling in self._spare) > _SPARE_BYTES
        ):
            self._spare.pop(next(iter(self._spare))).close()

    def context(self, tiling: Tiling, block: Block, m: int) -> CoreContext:
        """The context that multiplies `m` rows by the block, with the block attached."""
        key = Key.of(tiling, block.part, tiling.rows if self.npu.calls.create_dynamic else (m,))
        context = self._contexts.get(key)
        if context is None:
            self._make_room(key.fds)
            a = self._scratch_for((None, key.a_scratch))
            c = self._scratch_for((key.core, key.c_scratch))
            context = self._retry_after_eviction(CoreContext, self.npu, key, tiling, a, c)
            self._contexts[key] = context
        context.used = self.job
        if block not in context.blocks:
            context.attach(block)
        block.contexts.update(dict.fromkeys(context.bindings, context))
        return context

    def forget_bindings(self) -> None:
        """After a failure nothing is certain about what a context has selected or bound."""
        for context in self._contexts.values():
            context.m = context.bound = None

    def close(self) -> None:
        things: list[Closable] = [*self._contexts.values(), *self._allocations]
        things += [*self._spare.values(), *self.arenas.values(), *self._scratch.values()]
        for held in (self._contexts, self._allocations, self._spare, self._scratch, self._prepared):
            held.clear()
        close_all(things)

    def _fill(self, allocation: WeightAllocation) -> None:
        tiling, arenas = allocation.tiling, self.arenas[allocation.keep]
        wanted = tiling.weight_bytes
        for _ in range(tiling.chunks):
            allocation.chunks.append([])
            for part in tiling.parts:
                size = tiling.block_bytes(part)
                extent = self._retry_after_eviction(arenas.take, round_up(size, PAGE), wanted)
                block = Block(part, extent, size)
                allocation.chunks[-1].append(block)
                wanted -= extent.size
                if allocation.keep:
                    self._prepared.add(block)

    def _free(self, allocation: WeightAllocation) -> None:
        self._allocations.discard(allocation)
        self._prepared.difference_update(allocation.blocks)
        allocation.close()

    def _scratch_for(self, slot: tuple[int | None, int]) -> Memory:
        if slot not in self._scratch:
            self._scratch[slot] = self._retry_after_eviction(self._heap.allocate, slot[1], True)
        return self._scratch[slot]

    def _retry_after_eviction(self, create: Callable[..., T], *arguments: Any) -> T:
        """`create`, again after evicting what is cached if memory or descriptors have run short."""
        evictions = [self._drop_unused, self._drop_contexts]
        while True:
            try:
                return create(*arguments)
            except DeviceError as error:
                short = error.code in _SHORTAGES and error.function != "rknn_create_mem_from_fd"
                if not (short and any(evict() for evict in evictions)):
                    raise
            except UnsupportedError:
                if not self._drop_unused():
                    raise

    def _drop_unused(self) -> bool:
        """Free all that no weight needs."""
        things: list[Closable] = [*self._spare.values()]
        self._spare.clear()
        things += self._remove(s for s in self._evictable() if self._is_idle(s))
        needed = {
            slot for allocation in self._allocations for slot in allocation.tiling.scratch.items()
        }
        bound = {memory for context in self._contexts.values() for memory in context.scratch}
        unused = [slot for slot, memory in self._scratch.items() if memory not in bound]
        things += [self._scratch.pop(slot) for slot in unused if slot not in needed]
        close_all(things)
        return bool(things)

    def _drop_contexts(self) -> bool:
        contexts = self._remove(self._evictable()[-self.npu.chip.cores :])
        close_all(contexts)
        return bool(contexts)

    def _make_room(self, fds: int) -> None:
        """Close contexts until `fds` more file descriptors fit.

        Those that no prepared weight uses go first, the least recently used first. The others go
        most recently used first: a model runs its layers in a cycle, so the oldest is needed next.
        """
        evictable = self._evictable()
        idle = [context for context in evictable if self._is_idle(context)]
        busy = [context for context in reversed(evictable) if context not in idle]
        excess = fds - min(spare_fds(), _MOST_FDS - sum(key.fds for key in self._contexts))
        excess_idle = sum(context.key.fds for context in idle) - _IDLE_FDS
        evicted = []
        for context in idle + busy:
            if excess <= 0 and excess_idle <= 0:
                break
            excess, excess_idle = excess - context.key.fds, excess_idle - context.key.fds
            evicted.append(context)
        close_all(self._remove(evicted))

    def _evictable(self) -> list[CoreContext]:
        contexts = (context for context in self._contexts.values() if context.used != self.job)
        return sorted(contexts, key=lambda context: context.used)

    def _is_idle(self, context: CoreContext) -> bool:
        return self._prepared.isdisjoint(context.blocks)

    def _remove(self, contexts: Iterable[CoreContext]) -> list[CoreContext]:
        return [self._contexts.pop(context.key) for context in contexts]
