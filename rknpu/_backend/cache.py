"""What the backend keeps between calls, and the bounds on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from npumat._errors import DeviceError, UnsupportedError
from rknpu._backend.core_context import Block, Key, Station
from rknpu._backend.memory import Arenas, Closable, Heap, Memory, close_all
from rknpu._backend.tiling import PAGE, Part, Plan, round_up
from rknpu._discovery import Connection
from rknpu._system import spare_fds

T = TypeVar("T")
#: Bounds on the places that one-shot weights leave behind for the next of their shape.
_SPARE_PLACES = 16
_SPARE_BYTES = 128 << 20
#: The most descriptors in all contexts, and in those that no prepared weight uses.
_MOST_FDS = 8192
_IDLE_FDS = 256
_SHORTAGES = (None, -4, -12)


class Place:
    """The device memory of one weight: `chunks[i][j]` is rows i and part j of its plan."""

    def __init__(self, plan: Plan, keep: bool) -> None:
        self.plan = plan
        self.keep = keep
        self.chunks: list[list[Block]] = []

    @property
    def blocks(self) -> list[Block]:
        return [block for chunk in self.chunks for block in chunk]

    def close(self) -> None:
        blocks, self.chunks = self.blocks, []
        close_all(blocks)


class Resources:
    def __init__(self, npu: Connection, heap: Heap) -> None:
        self.npu = npu
        #: Counts loads and products. What the present one has used is never evicted.
        self.job = 0
        self._heap = heap
        # Binding B flushes it unless it is non-cacheable. A one-shot weight is bound only once,
        # and cacheable memory is quicker to write.
        self.arenas = {True: Arenas(heap, not npu.calls.has_flags), False: Arenas(heap, True)}
        self._stations: dict[Key, Station] = {}
        self._scratch: dict[tuple[int | None, int], Memory] = {}
        self._places: set[Place] = set()
        self._spare: dict[Plan, Place] = {}
        self._kept: set[Block] = set()

    def place(self, plan: Plan, keep: bool) -> Place:
        """Memory for a weight, and contexts that are ready to multiply by it."""
        self.job += 1
        place = None if keep else self._spare.pop(plan, None)
        if place is not None:
            self._places.add(place)
            return place
        place = Place(plan, keep)
        self._places.add(place)
        try:
            for slot in plan.scratch.items():
                self._scratch_for(slot)
            self._fill(place)
            for block in place.blocks:
                self.station(plan, block, plan.rows[0])
        except BaseException:
            with suppress(DeviceError):
                self._free(place)
            raise
        return place

    def vacate(self, place: Place) -> None:
        if place.keep or place.plan in self._spare or place.plan.weight_bytes > _SPARE_BYTES:
            self._free(place)
            return
        self._places.remove(place)
        self._spare[place.plan] = place
        while (
            len(self._spare) > _SPARE_PLACES
            or sum(plan.weight_bytes for plan in self._spare) > _SPARE_BYTES
        ):
            self._spare.pop(next(iter(self._spare))).close()

    def station(self, plan: Plan, block: Block, m: int) -> Station:
        """The station that multiplies `m` rows by the block, with the block attached."""
        key = Key.of(plan, block.part, plan.rows if self.npu.calls.create_dynamic else (m,))
        station = self._stations.get(key)
        if station is None:
            self._make_room(key.fds)
            a = self._scratch_for((None, key.a_scratch))
            c = self._scratch_for((key.core, key.c_scratch))
            station = self._insist(lambda: Station(self.npu, key, plan, a, c))
            self._stations[key] = station
        station.used = self.job
        if block not in station.blocks:
            station.attach(block)
        block.stations.update(dict.fromkeys(station.settings, station))
        return station

    def forget_bindings(self) -> None:
        """After a failure nothing is certain about what a context has selected or bound."""
        for station in self._stations.values():
            station.m = station.bound = None

    def close(self) -> None:
        things: list[Closable] = [*self._stations.values(), *self._places, *self._spare.values()]
        things += [*self.arenas.values(), *self._scratch.values()]
        for held in (self._stations, self._places, self._spare, self._scratch, self._kept):
            held.clear()
        close_all(things)

    def _fill(self, place: Place) -> None:
        plan, arenas = place.plan, self.arenas[place.keep]
        wanted = plan.weight_bytes
        for _ in range(plan.chunks):
            place.chunks.append([])
            for part in plan.parts:
                size = plan.block_bytes(part)
                block = self._block(arenas, part, size, wanted)
                place.chunks[-1].append(block)
                wanted -= block.extent.size
                if place.keep:
                    self._kept.add(block)

    def _block(self, arenas: Arenas, part: Part, size: int, wanted: int) -> Block:
        pages = round_up(size, PAGE)
        return Block(part, self._insist(lambda: arenas.take(pages, wanted)), size)

    def _free(self, place: Place) -> None:
        self._places.discard(place)
        self._kept.difference_update(place.blocks)
        place.close()

    def _scratch_for(self, slot: tuple[int | None, int]) -> Memory:
        if slot not in self._scratch:
            self._scratch[slot] = self._insist(lambda: self._heap.allocate(slot[1], True))
        return self._scratch[slot]

    def _insist(self, create: Callable[[], T]) -> T:
        """`create`, again after giving up caches if memory or descriptors have run short."""
        reliefs = [self._drop_unused, self._drop_contexts]
        while True:
            try:
                return create()
            except DeviceError as error:
                short = error.code in _SHORTAGES and error.function != "rknn_create_mem_from_fd"
                if not (short and any(relief() for relief in reliefs)):
                    raise
            except UnsupportedError:
                if not self._drop_unused():
                    raise

    def _drop_unused(self) -> bool:
        """Free all that no weight needs."""
        things: list[Closable] = [*self._spare.values()]
        self._spare.clear()
        things += self._remove(s for s in self._evictable() if self._is_idle(s))
        needed = {slot for place in self._places for slot in place.plan.scratch.items()}
        bound = {memory for station in self._stations.values() for memory in station.scratch}
        unused = [slot for slot, memory in self._scratch.items() if memory not in bound]
        things += [self._scratch.pop(slot) for slot in unused if slot not in needed]
        close_all(things)
        return bool(things)

    def _drop_contexts(self) -> bool:
        stations = self._remove(self._evictable()[-self.npu.chip.cores :])
        close_all(stations)
        return bool(stations)

    def _make_room(self, fds: int) -> None:
        """Idle contexts go first, the stalest of them first. Of the others the latest go first:
        a model uses its layers in rotation, so the stalest is the next one needed."""
        evictable = self._evictable()
        idle = [station for station in evictable if self._is_idle(station)]
        busy = [station for station in reversed(evictable) if station not in idle]
        excess = fds - min(spare_fds(), _MOST_FDS - sum(key.fds for key in self._stations))
        excess_idle = sum(station.key.fds for station in idle) - _IDLE_FDS
        evicted = []
        for station in idle + busy:
            if excess <= 0 and excess_idle <= 0:
                break
            excess, excess_idle = excess - station.key.fds, excess_idle - station.key.fds
            evicted.append(station)
        close_all(self._remove(evicted))

    def _evictable(self) -> list[Station]:
        stations = (station for station in self._stations.values() if station.used != self.job)
        return sorted(stations, key=lambda station: station.used)

    def _is_idle(self, station: Station) -> bool:
        return self._kept.isdisjoint(station.blocks)

    def _remove(self, stations: Iterable[Station]) -> list[Station]:
        return [self._stations.pop(station.key) for station in stations]
