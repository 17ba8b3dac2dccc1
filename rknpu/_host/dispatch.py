"""Runs lists of blocking C calls at once, one list for each core of an NPU.

A step is a call, `(address, *arguments)`, of a C function that takes one to three arguments no
wider than a pointer and returns a status; or it is `(c, group, m, column, width)`, which does
`unpack_c` into those columns of the result. A queue is a list of steps, and ends at its first
failure. The calling thread runs queues too, so this works even where no thread can start.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from contextlib import suppress
from functools import lru_cache, partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any, TypeAlias

from npumat._dtypes import Array
from npumat._ffi.fork import Origin
from npumat._ffi.signals import SignalsHeld
from npumat._kernels.loader import native
from rknpu._host.layout import unpack_c

Step: TypeAlias = "tuple[Any, ...]"
#: The address and status of a call that failed (or 0 and 0), and the most seconds that a queue
#: spent unpacking.
Outcome: TypeAlias = "tuple[int, int, float]"


class CoreDispatcher:
    """Worker threads, started when first needed. One thread at a time may use it."""

    def __init__(self) -> None:
        self._native: Any = None
        self._workers: list[SimpleQueue[Any]] = []
        self._origin = Origin()
        self._stop = weakref.finalize(self, _stop, self._workers)
        self._stop.atexit = False

    def run(self, queues: list[list[Step]], out: Array, add: bool) -> Outcome:
        """Returns when every queue has ended."""
        kernels = native("layout", "rknpu._host")
        if kernels is None:
            with SignalsHeld():  # or the caller might free what the workers still use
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
        done: SimpleQueue[Outcome | BaseException] = SimpleQueue()
        jobs = [partial(_report, done, queue, out, add) for queue in queues]
        for inbox in self._start_workers(len(jobs) - 1):
            inbox.put(jobs.pop())
        for job in jobs:
            job()
        failed, seconds = (0, 0), 0.0
        for result in [done.get() for _ in queues]:
            if isinstance(result, BaseException):
                raise result
            failed, seconds = result[:2] if result[1] else failed, max(seconds, result[2])
        return *failed, seconds

    def _start_workers(self, wanted: int) -> list[SimpleQueue[Any]]:
        """The inboxes of up to that many workers."""
        if self._origin.inherited:
            return []
        with suppress(RuntimeError):  # out of threads, or the interpreter is exiting
            while len(self._workers) < wanted:
                inbox: SimpleQueue[Any] = SimpleQueue()
                threading.Thread(None, _work, "npumat-core", [inbox], daemon=True).start()
                self._workers.append(inbox)
        return self._workers[: max(wanted, 0)]


def _work(inbox: SimpleQueue[Any]) -> None:
    while job := inbox.get():
        job()
        del job  # its views would keep device memory allocated


def _stop(workers: list[SimpleQueue[Any]]) -> None:
    while workers:
        workers.pop().put(None)


def _report(done: SimpleQueue[Any], queue: list[Step], out: Array, add: bool) -> None:
    try:
        done.put(_run_queue(queue, out, add))
    except BaseException as error:
        done.put(error)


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
