"""Runs a product's jobs, one queue of them for each core of an NPU, and all queues at once.

A job packs a tile of A, makes blocking C calls, and unpacks C. A queue keeps its jobs in order,
and ends at its first failure. The calling thread works too, so no other thread need start.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from contextlib import suppress
from functools import lru_cache, partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from npumat._dtypes import Array
from npumat._ffi.fork import Origin
from npumat._ffi.signals import SignalsHeld
from npumat._kernels.elementwise import convert
from npumat._kernels.loader import native
from rknpu._host import layout

#: (memo, flushes, function, *arguments), all integers. The C function takes one to three arguments
#: no wider than a pointer, and returns a status. `memo` is 0, or the address of a size_t that holds
#: the second argument of its last success; the call is left out if that would be the same.
#: `flushes` is what the call adds to the outcome's count of flushed bytes.
Call: TypeAlias = "tuple[int, ...]"
#: The address and status of a call that failed, or 0 and 0; whether A has NaN or inf; the flushed
#: bytes; and the most seconds that a queue spent in packing, in calls, and in unpacking.
Outcome: TypeAlias = "tuple[int, int, bool, int, float, float, float]"
#: Nothing, or the (rows, columns, bias) of `Weight.multiply_scaled`. After those may come a 16-bit
#: array that the scaled sums are rounded into, and whether it is bfloat16.
Scales: TypeAlias = "tuple[Any, ...]"


class Buffers(NamedTuple):
    """The device's A and C for one shape, as `layout.pack_a` and `layout.unpack_c` take them."""

    a: Array
    a_group: int
    c: Array
    c_group: int
    m: int
    k: int
    #: Of the host's A.
    itemsize: int
    nibbles: bool
    is_float: bool


class Job(NamedTuple):
    #: Which matrix and rows, of A and of the result.
    matrix: int
    top: int
    rows: int
    #: The first column of A, and of the result.
    start: int
    column: int
    #: Whether C is added to what is there.
    add: bool
    #: Whether another queue has the same tile of the result. These sums then go to the queue's
    #: own array, which is added when all queues have ended. It serves the queue's first tile only.
    aside: bool
    #: Whether it has the last of K.
    last: bool
    buffers: Buffers
    calls: tuple[Call, ...]


class Program:
    """Queues that may be run many times.

    With two `slots`, a queue's jobs take turns with two sets of buffers. The C kernels then pack
    the next job and unpack the last one during a job's calls.
    """

    __slots__ = ("compiled", "queues", "slots")

    def __init__(self, queues: list[list[Job]], slots: int) -> None:
        self.queues, self.slots = queues, slots
        self.compiled: Any = None


class CoreDispatcher:
    """Worker threads, started when first needed. One thread at a time may use it."""

    def __init__(self) -> None:
        self._native: Any = None
        self._workers: list[SimpleQueue[Any]] = []
        self._origin = Origin()
        self._stop = weakref.finalize(self, _stop, self._workers)
        self._stop.atexit = False

    def run(self, program: Program, a: Array, out: Array, scales: Scales = ()) -> Outcome | None:
        """For two matrices, or two stacks of them. Returns when every queue has ended.

        `scales` are applied to each tile once it is complete. None means that they are declined.
        """
        kernels = native("layout", "rknpu._host")
        if kernels is None:
            if scales:
                return None
            with SignalsHeld():  # or the caller might free what the workers still use
                return self._run_in_python(
                    program, *(x[None] if x.ndim == 2 else x for x in (a, out))
                )
        if self._native is None:
            self._native = kernels.dispatcher()
        if program.compiled is None:
            program.compiled = kernels.compile(program.queues, program.slots)
        if a.strides[-1] != a.itemsize:
            a = convert(a, a.dtype, np.empty(a.shape, a.dtype))
        outcome: Outcome | None = kernels.run(self._native, program.compiled, a, out, *scales)
        return outcome

    def close(self) -> None:
        """End the threads."""
        self._native = None
        self._stop()

    def _run_in_python(self, program: Program, a: Array, out: Array) -> Outcome:
        done: SimpleQueue[Outcome | BaseException] = SimpleQueue()
        firsts = [queue[0] for queue in program.queues]
        asides = [np.zeros_like(_target(job, out)) if job.aside else None for job in firsts]
        tasks = [
            partial(_report, done, queue, a, out, aside)
            for queue, aside in zip(program.queues, asides, strict=True)
        ]
        for inbox in self._start_workers(len(tasks) - 1):
            inbox.put(tasks.pop())
        for task in tasks:
            task()
        outcomes = []
        for result in [done.get() for _ in firsts]:
            if isinstance(result, BaseException):
                raise result
            outcomes.append(result)
        for job, aside in zip(firsts, asides, strict=True):
            if aside is not None:
                layout.unpack_c(aside.ravel(), aside.shape[1], job.rows, _target(job, out), True)
        function, status, *_ = max(outcomes, key=lambda outcome: outcome[1] != 0)
        _, _, non_finite, flushed, pack, run, unpack = zip(*outcomes, strict=True)
        return function, status, any(non_finite), sum(flushed), max(pack), max(run), max(unpack)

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
    while task := inbox.get():
        task()
        del task  # its views would keep device memory allocated


def _stop(workers: list[SimpleQueue[Any]]) -> None:
    while workers:
        workers.pop().put(None)


def _report(done: SimpleQueue[Any], *arguments: Any) -> None:
    try:
        done.put(_run_queue(*arguments))
    except BaseException as error:
        done.put(error)


def _run_queue(queue: list[Job], a: Array, out: Array, aside: Array | None) -> Outcome:
    non_finite, flushed, pack, run, unpack = False, 0, 0.0, 0.0, 0.0
    for job in queue:
        to, began = job.buffers, perf_counter()
        tile = a[job.matrix, job.top : job.top + job.rows, job.start : job.start + to.k]
        non_finite |= layout.pack_a(tile, to.a, to.m, to.k, to.a_group, to.nibbles)
        packed = perf_counter()
        for memo, flushes, function, *arguments in job.calls:
            if (status := _call(memo, function, arguments)) is not None:
                flushed += flushes
            if status:
                return function, status, non_finite, flushed, pack, run, unpack
        ran = perf_counter()
        target = aside if job.aside and aside is not None else _target(job, out)
        layout.unpack_c(to.c, to.c_group, to.m, target, job.add)
        pack, run = pack + packed - began, run + ran - packed
        unpack += perf_counter() - ran
    return 0, 0, non_finite, flushed, pack, run, unpack


def _target(job: Job, out: Array) -> Array:
    n = job.buffers.c.size // job.buffers.m
    return out[job.matrix, job.top : job.top + job.rows, job.column : job.column + n]


def _call(memo: int, function: int, arguments: list[int]) -> int | None:
    """The status, or None if the call was left out."""
    last = ctypes.c_size_t.from_address(memo) if memo else None
    if last is not None and last.value == arguments[1]:
        return None
    status: int = _function(function, len(arguments))(*arguments)
    if last is not None:
        last.value = 0 if status else arguments[1]
    return status


@lru_cache(maxsize=64)
def _function(address: int, arguments: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * arguments)(address)
