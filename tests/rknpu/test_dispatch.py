"""The dispatcher, over Python functions that stand for the library's."""

import ctypes
import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest

from npumat._kernels.loader import native
from rknpu._host.dispatch import Buffers, CoreDispatcher, Job, Program
from tests.support import require

pytestmark = pytest.mark.rig


def call(function, *arguments, memo=0, flushes=0):
    pointer = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * len(arguments))(function)
    call.alive.append(pointer)
    return memo, flushes, ctypes.cast(pointer, ctypes.c_void_p).value, *arguments


call.alive = []


def slot():
    """For one row of four."""
    return Buffers(np.zeros(4, np.uint8), 4, np.zeros(4, np.int32), 4, 1, 4, 1, False, False)


def job(buffers, *calls, top=0, start=0, column=0, add=False, aside=False):
    """Its last call copies A to C."""
    copy = call(lambda _: buffers.c.__setitem__(..., buffers.a) or 0, 0)
    return Job(0, top, 1, start, column, add, aside, True, buffers, (*calls, copy))


def run(queues, a=None, columns=4, slots=1, dispatcher=None):
    a = np.ones((1, 4), np.int8) if a is None else a
    out = np.full((len(a), columns), 77, np.int32)
    return out, (dispatcher or CoreDispatcher()).run(Program(queues, slots), a, out)


def test_queues_run_at_once(isa):
    barrier, a = threading.Barrier(3), np.arange(12, dtype=np.int8)[None]
    meet = call(lambda _: barrier.wait(60) * 0, 0)
    out, outcome = run([[job(slot(), meet, start=i, column=i)] for i in (0, 4, 8)], a, 11)
    assert (out.tolist(), outcome[:2]) == ([list(range(11))], (0, 0))
    assert not barrier.broken


def test_queues_that_share_a_tile_add_up(isa):
    a, buffers = np.arange(20, dtype=np.int8)[None], slot()
    middle = [job(buffers, start=i, add=i > 4, aside=True) for i in (4, 8, 12)]
    out, _ = run([[job(slot())], middle, [job(slot(), start=16, aside=True)]], a)
    assert out.tolist() == [a.reshape(5, 4).sum(axis=0).tolist()]


def test_the_next_job_is_packed_and_the_last_unpacked_during_a_call():
    require(native("layout", "rknpu._host"), "the C kernels are not built")
    a, out = np.repeat(np.arange(1, 7, dtype=np.int8), 4).reshape(6, 4), np.zeros((6, 4), np.int32)
    slots, seen = [slot(), slot()], []

    def wait_for_the_host(top):
        def done():
            return (top == 5 or slots[~top % 2].a[0] == top + 2) and (not top or out[top - 1, 0])

        end = time.monotonic() + 20
        while not done() and time.monotonic() < end:
            time.sleep(0.001)
        seen.append(bool(done()))
        return 0

    queue = [job(slots[top % 2], call(wait_for_the_host, top), top=top) for top in range(6)]
    CoreDispatcher().run(Program([queue], 2), a, out)
    assert seen == [True] * 6
    assert np.array_equal(out, a)


@pytest.mark.parametrize("slots", [1, 2])
def test_a_failure_ends_only_its_own_queue(isa, slots):
    seen, fail = [], call(lambda *_: -7, 0, 0)
    note = call(lambda *x: seen.append(x) or 0, 1, 2, 2**31)
    queues = [[job(slot(), fail, note), job(slot(), note)], [job(slot(), note, column=4)]]
    out, outcome = run(queues, columns=8, slots=slots)
    assert (outcome[:2], seen) == ((fail[2], -7), [(1, 2, 2**31)])
    assert out.tolist() == [[77] * 4 + [1] * 4]


def test_a_call_is_left_out_while_it_would_change_nothing(isa):
    memo, seen = np.zeros(1, np.uintp), []

    def bind(value):
        def function(_, value):
            seen.append(value)
            return -1 if value == 9 else 0

        return call(function, 0, value, memo=memo.ctypes.data, flushes=10)

    assert run([[job(slot(), *map(bind, (5, 5, 6, 6, 5)))]])[1][3] == 30
    for values in (5, 9), (5,):
        run([[job(slot(), *map(bind, values))]])
    assert seen == [5, 6, 5, 9, 5]


@pytest.mark.parametrize("outside", [{"top": 1}, {"start": 4}, {"column": 4}, {"start": -1}])
def test_the_c_kernels_refuse_a_job_that_would_overrun(outside):
    require(native("layout", "rknpu._host"), "the C kernels are not built")
    with pytest.raises(ValueError, match="outside"):
        run([[job(slot(), **outside)]])


def test_an_exception_from_a_signal_handler_waits_for_every_queue(isa):
    barrier, caller, ended = threading.Barrier(2), threading.get_ident(), []

    def queue(_):
        barrier.wait(60)
        if threading.get_ident() != caller:
            time.sleep(0.1)  # until the caller waits
            signal.pthread_kill(caller, signal.SIGUSR1)
            time.sleep(0.1)
            ended.append(True)
        return 0

    def interrupted():
        run([[job(slot(), call(queue, 0))] for _ in range(2)])
        time.sleep(60)

    before = signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError):
            interrupted()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert ended


def test_a_forked_child_does_without_the_threads(isa):
    dispatcher, queues = CoreDispatcher(), [[job(slot(), column=column)] for column in (0, 4)]
    run(queues, columns=8, dispatcher=dispatcher)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        status = 0
        try:
            status = int(run(queues, columns=8, dispatcher=dispatcher)[0].sum())
            dispatcher.close()
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 8
