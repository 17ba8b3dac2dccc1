"""Runs lists of blocking C calls at once, one list for each core of an NPU.

A step is a call, `(address, *arguments)`, of a C function that takes one to three arguments no
wider than a pointer and returns a status; or it is `(c, group, m, column, width)`, which does
`unpack_c` into those columns of the result. A queue is a list of steps, and ends at its first
failure. The caller takes queues too, so the work gets done even where no thread can start.
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections import deque
from contextlib import suppress
from functools import lru_cache
from queue import SimpleQueue
from time import perf_counter
from typing import Any, TypeAlias

from npumat._dtypes import Array
from npumat._kernels.loader import native
from rknpu._host.layout import unpack_c

Step: TypeAlias = "tuple[Any, ...]"
#: The address and status of a call that failed (or 0 and 0), and the most seconds that a queue
#: spent unpacking.
Outcome: TypeAlias = "tuple[int, int, float]"


class CoreDispatcher:
    """Helper threads, started when first needed. One thread at a time may use it."""

    def __init__(self) -> None:
        self._native: Any = None
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._pid = os.getpid()
        self._stop = weakref.finalize(self, self._jobs.put, None)
        self._stop.atexit = False

    def run(self, queues: list[list[Step]], out: Array, add: bool) -> Outcome:
        """Returns when every queue has ended."""
        kernels = native("layout", "rknpu._host")
        if kernels is None:
            return self._run_in_python(queues, out, add)
        if self._native is None:
            self._native = kernels.dispatcher()
        outcome: Outcome = kernels.run(self._native, queues, out, add, out.dtype.kind == "f")
        return outcome

    def close(self) -> None:
        """End the threads."""
        self._native = None
        self._stop()

    def _run_in_python(self, queues: list[list[Step]], out: Array, add: bool) -> Outcome:
        left = deque(queues)
        results: list[Outcome | BaseException] = []
        job = left, out, add, results
        shifts = [threading.Lock() for _ in range(self._workers(len(queues) - 1))]
        try:
            for shift in shifts:
                self._jobs.put((shift, job))
            _take_queues(*job)
            _wait(shifts)
        except BaseException:  # from a signal handler; the caller may free what the queues use
            left.clear()
            _wait(shifts)
            raise
        failed, seconds = (0, 0), 0.0
        for result in results:
            if isinstance(result, BaseException):
                raise result
            failed, seconds = result[:2] if result[1] else failed, max(seconds, result[2])
        return *failed, seconds

    def _workers(self, wanted: int) -> int:
        if self._pid != os.getpid():
            return 0
        with suppress(RuntimeError):  # out of threads, or the interpreter is exiting
            while len(self._threads) < wanted:
                thread = threading.Thread(
                    None, _work, "npumat-dispatcher", [self._jobs], daemon=True
                )
                thread.start()
                self._threads.append(thread)
        return min(wanted, len(self._threads))


def _work(jobs: SimpleQueue[Any]) -> None:
    while (work := jobs.get()) is not None:
        with work[0]:
            _take_queues(*work[1])
        del work
    jobs.put(None)


def _wait(shifts: list[threading.Lock]) -> None:
    """A helper holds its lock while it works. One that has yet to take it will find no queue."""
    for shift in shifts:
        with shift:
            pass


def _take_queues(queues: deque[Any], out: Array, add: bool, results: list[Any]) -> None:
    while True:
        try:
            queue = queues.popleft()
        except IndexError:
            return
        try:
            results.append(_run_queue(queue, out, add))
        except BaseException as error:
            results.append(error)


def _run_queue(queue: list[Step], out: Array, add: bool) -> Outcome:
    seconds = 0.0
    for first, *rest in queue:
        if isinstance(first, int):
            if status := _function(first, len(rest))(*rest):
                return first, status, seconds
        else:
            group, m, column, width = rest
            start = perf_counter()
            unpack_c(first, group, m, out[:, column : column + width], add)
            seconds += perf_counter() - start
    return 0, 0, seconds


@lru_cache(maxsize=64)
def _function(address: int, arguments: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * arguments)(address)
