"""Streams, events, and copies. Queued work does not run until something waits for it."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from emu._cann import _status as status
from emu._cann._contexts import Contexts, Stream, Task
from emu._cann._memory import Span
from emu._cann._platform import V8_5
from emu._cann._status import need
from emu._runtime import Misuse
from npumat._dtypes import Array

#: A full queue runs its oldest task, so that memory is bounded in a program that never waits.
QUEUE_DEPTH = 2048
CARD_MEMORY = 32 * 2**30

#: Whether the source and the destination are on the device, by aclrtMemcpyKind.
_DIRECTIONS = {0: (False, False), 1: (False, True), 2: (True, False), 3: (True, True)}
_DIRECTIONS |= {5: _DIRECTIONS[1], 6: _DIRECTIONS[3], 7: _DIRECTIONS[3]}
_BY_ADDRESS = 4


@dataclass
class Event:
    stream: Stream | None = None
    #: The task that the event waits for, and when that ran.
    task: Task | None = None
    time: float | None = None


class Streams(Contexts):
    def _stream(self, handle: Any) -> Stream:
        context = self._current()
        stream = self._get(Stream, handle) if handle else context.stream
        need(stream.context is context, "the stream is of another context", status.STREAM_CONTEXT)
        return stream

    def _enqueue(self, stream: Stream, run: Callable[[], None], spans: list[Span]) -> None:
        for span in spans:
            span.check_idle(stream)
        if len(stream.tasks) >= QUEUE_DEPTH:
            self._run_next(stream)
        for span in spans:
            span.block.pending[stream, span.start, span.stop, span.writes] += 1
        stream.tasks.append(Task(run, spans))

    def _pop(self, stream: Stream) -> Task:
        task = stream.tasks.popleft()
        for span in task.spans:
            key, pending = (stream, span.start, span.stop, span.writes), span.block.pending
            pending[key] -= 1
            if not pending[key]:
                del pending[key]
        return task

    def _run_next(self, stream: Stream) -> None:
        """Garbage collection is paused: a finalizer could call in, and run later tasks first."""
        collecting = gc.isenabled()
        try:
            gc.disable()
            if stream.tasks:
                self._pop(stream).run()
        finally:
            if collecting:
                gc.enable()

    def _drain(self, stream: Stream) -> int:
        """Run the queue. What follows a failure is dropped."""
        try:
            while stream.tasks and self._fault is None:
                self._run_next(stream)
        finally:
            while stream.tasks:
                self._pop(stream)
        return 0

    def aclrtCreateStream(self, handle: Any) -> int:
        self._check_not_null(handle)
        stream = Stream(self._current())
        stream.context.streams.append(stream)
        return self._write_output(handle, self._new(stream))

    def aclrtDestroyStream(self, handle: Any) -> int:
        self._check_not_null(handle)
        stream = self._stream(handle)
        stream.context.streams.remove(self._remove(Stream, handle))
        if stream.tasks:
            self._drain(stream)
            raise Misuse("the stream still has queued work; synchronize it first")
        return 0

    def aclrtSynchronizeStream(self, stream: Any) -> int:
        return self._drain(self._stream(stream))

    def aclrtSynchronizeStreamWithTimeout(self, handle: Any, timeout: int) -> int:
        stream = self._stream(handle)
        need(timeout > 0 or timeout == -1, "timeout must be -1 or > 0", status.RT_PARAM_INVALID)
        gave_up = self._fault == self.timeout_code and timeout != -1  # the work goes on
        return 0 if gave_up else self._drain(stream)

    def aclrtSynchronizeDevice(self) -> int:
        for stream in self._current().streams:
            self._drain(stream)
        return 0

    def aclrtCreateEvent(self, handle: Any) -> int:
        self._check_not_null(handle)
        self._current()
        return self._write_output(handle, self._new(Event()))

    def aclrtDestroyEvent(self, handle: Any) -> int:
        self._remove(Event, handle)
        return 0

    def aclrtRecordEvent(self, handle: Any, stream_handle: Any) -> int:
        event, stream = self._get(Event, handle), self._stream(stream_handle)

        def complete() -> None:
            if event.task is not None and event.task.run is complete:
                event.task, event.time = None, time.perf_counter()

        self._enqueue(stream, complete, [])
        event.stream, event.task, event.time = stream, stream.tasks[-1], None
        return 0

    def aclrtSynchronizeEvent(self, handle: Any) -> int:
        event = self._get(Event, handle)
        while event.task and event.stream and event.stream.tasks:
            self._run_next(event.stream)
        return 0

    def aclrtEventElapsedTime(self, milliseconds: Any, first: Any, second: Any) -> int:
        """The host's time to emulate the work, which says nothing of a card's."""
        start, end = (self._get(Event, handle).time or 0.0 for handle in (first, second))
        need(start and end, "an event has not been reached", status.EVENT_NOT_COMPLETE)
        return self._write_output(milliseconds, (end - start) * 1000)

    def _capacity(self) -> tuple[int, int]:
        """The free and the total bytes of the current device."""
        total = CARD_MEMORY if self.faults.memory is None else self.faults.memory
        return max(0, total - self._memory.used[self._current().device]), total

    def _allocate(self, pointer: Any, size: int, on_device: bool) -> int:
        self._check_not_null(pointer)
        need(size, "size must not be 0", status.INVALID_PARAM)
        free = self._capacity()[0]
        limit = free if on_device else CARD_MEMORY
        need(size <= limit, f"out of memory: {size} bytes, {limit} free", status.OUT_OF_MEMORY)
        address = self._memory.allocate(size, self._current().device if on_device else None)
        return self._write_output(pointer, self.ffi.cast("void *", address))

    def _free(self, pointer: Any, on_device: bool) -> int:
        self._check_not_null(pointer)
        self._current()
        self._memory.free(self._address(pointer), on_device)
        return 0

    def aclrtMalloc(self, pointer: Any, size: int, policy: int) -> int:
        need(policy & 0xFF <= 7, f"there is no policy {policy}", status.INVALID_PARAM)
        return self._allocate(pointer, size, on_device=True)

    def aclrtFree(self, pointer: Any) -> int:
        return self._free(pointer, on_device=True)

    def aclrtMallocHost(self, pointer: Any, size: int) -> int:
        return self._allocate(pointer, size, on_device=False)

    def aclrtFreeHost(self, pointer: Any) -> int:
        return self._free(pointer, on_device=False)

    def aclrtGetMemInfo(self, _attribute: int, free: Any, total: Any) -> int:
        self._check_not_null(free, total)
        free[0], total[0] = self._capacity()
        return 0

    def _bytes(self, pointer: Any, count: int, writes: bool) -> tuple[Array, list[Span]]:
        """One end of a copy. Ordinary host memory has no span."""
        self._check_not_null(pointer)
        what = "the destination" if writes else "the source"
        span = self._memory.span(self._address(pointer), count, writes, what)
        if span is None:
            return np.frombuffer(self.ffi.buffer(pointer, count), np.uint8), []
        return span.data, [span]

    def aclrtMemcpy(
        self, to: Any, room: int, source: Any, count: int, kind: int, stream: Stream | None = None
    ) -> int:
        self._current()
        need(count <= room, f"count {count} exceeds destMax {room}", status.RT_PARAM_INVALID)
        known = kind in _DIRECTIONS or kind == _BY_ADDRESS
        need(known, f"there is no kind {kind}", status.INVALID_PARAM)
        if not count:
            return 0
        old, read = self._bytes(source, count, writes=False)
        new, written = self._bytes(to, count, writes=True)
        ends = tuple(any(s.block.device is not None for s in end) for end in (read, written))
        if ends != _DIRECTIONS.get(kind, ends):
            origin, target = ("device" if end else "host" for end in ends)
            raise Misuse(f"kind {kind} does not copy from {origin} to {target} memory")
        # Catch a host that changes page-locked memory before its queued copy has run. Other
        # queued work may legally change it, so only memory with none pending is compared.
        watched = stream and read and not ends[0] and not read[0].block.pending
        snapshot = old.copy() if watched else old

        def run() -> None:
            if snapshot is not old and not np.array_equal(old, snapshot):
                raise Misuse("the source of a queued copy was changed before the copy ran")
            new[...] = old

        return self._submit(run, read + written, stream, pageable=not (read and written))

    def _submit(
        self,
        run: Callable[[], None],
        spans: list[Span],
        stream: Stream | None,
        pageable: bool = False,
    ) -> int:
        """Queue `run` on the stream, or run it now if there is none or its memory is pageable."""
        if stream and not pageable:
            self._enqueue(stream, run, spans)
            return 0
        if stream:
            if self.platform.version < V8_5:
                raise Misuse("asynchronous calls need host memory from aclrtMallocHost")
            self._drain(stream)
        for span in spans:
            span.check_idle()
        run()
        return 0

    def aclrtMemset(
        self, pointer: Any, room: int, value: int, count: int, stream: Stream | None = None
    ) -> int:
        self._current()
        need(count <= room, f"count {count} exceeds maxCount {room}", status.RT_PARAM_INVALID)
        if not count:
            return 0
        data, spans = self._bytes(pointer, count, writes=True)
        need(spans, "the memory must come from the runtime", status.RT_PARAM_INVALID)
        return self._submit(lambda: data.fill(value & 0xFF), spans, stream)

    def aclrtMemcpyAsync(
        self, to: Any, room: int, source: Any, count: int, kind: int, stream: Any
    ) -> int:
        return self.aclrtMemcpy(to, room, source, count, kind, self._stream(stream))

    def aclrtMemsetAsync(self, pointer: Any, room: int, value: int, count: int, stream: Any) -> int:
        return self.aclrtMemset(pointer, room, value, count, self._stream(stream))
