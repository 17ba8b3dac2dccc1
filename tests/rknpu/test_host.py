"""The layout kernels and the dispatcher, against index formulas."""

import ctypes
import itertools
import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest

from npumat._kernels.loader import native
from rknpu._host import layout
from rknpu._host.dispatch import CoreDispatcher
from tests.operands import laid_out
from tests.support import require

pytestmark = pytest.mark.rig

GUARD = 64
TILES = [
    ("int8", (32, 32), False),
    ("int8", (16, 32), False),
    ("int8", (64, 32), True),
    ("int8", (16, 32), True),
    ("int8", (8, 32), True),
    ("uint16", (16, 32), False),
    ("uint16", (8, 32), False),
    ("uint16", (8, 16), False),
]


def values(rows, columns, dtype, nibbles=False):
    low, high = (-8, 8) if nibbles else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng([rows, columns]).integers(low, high, (rows, columns), dtype)


def scattered(x, index, count, nibbles):
    """The bytes of `count` elements, all zero but for `x` at `index`."""
    flat = np.zeros(count, x.dtype)
    flat[index] = x
    raw = flat.view(np.uint8)
    return raw[::2] % 16 + raw[1::2] % 16 * 16 if nibbles else raw


def assert_writes(expected, write):
    memory = np.full(expected.size + 2 * GUARD, 0xA5, np.uint8)
    write(memory[GUARD:-GUARD])
    assert np.array_equal(memory[GUARD:-GUARD], expected)
    assert set(memory[:GUARD]) == set(memory[-GUARD:]) == {0xA5}


def arrangements(x):
    yield from (laid_out(x, name) for name in ("c", "fortran", "stepped", "reversed"))
    yield np.pad(x, 3)[3:-3, 3:-3]
    yield np.pad(x.T, 3)[3:-3, 3:-3].T


@pytest.mark.parametrize(("dtype", "tile", "nibbles"), TILES)
def test_pack_b(isa, dtype, tile, nibbles):
    tile_n, tile_k = tile
    for rows, columns in (1, 1), (1, 5), (7, 1), (64, 64), (33, 530), (530, 70):
        b = values(rows, columns, dtype, nibbles)
        k, n = (-(-rows // tile_k) + rows % 2) * tile_k, (-(-columns // tile_n) + rows % 2) * tile_n
        i, j = np.indices(b.shape)
        index = (j // tile_n * (k // tile_k) + i // tile_k) * tile_n * tile_k
        expected = scattered(b, index + j % tile_n * tile_k + i % tile_k, k * n, nibbles)
        for given in arrangements(b):
            assert_writes(expected, lambda out: layout.pack_b(given, out, k, n, tile, nibbles))  # noqa: B023
        whole = layout.unpack_b(expected, k, n, tile, b.dtype, nibbles)
        assert np.array_equal(whole, np.pad(b, [(0, k - rows), (0, n - columns)]))


@pytest.mark.parametrize(
    ("dtype", "group", "nibbles"),
    [
        *((dtype, group, False) for dtype in ("int8", "uint16") for group in (4, 8, 16, 96)),
        ("int8", 32, True),
        ("int8", 96, True),
    ],
)
def test_pack_a(isa, dtype, group, nibbles):
    for (rows, m), columns in itertools.product([(1, 1), (3, 4), (70, 128)], [1, 37, 64, 96]):
        a = values(rows, columns, dtype, nibbles)
        i, j = np.indices(a.shape)
        expected = scattered(a, (j // group * m + i) * group + j % group, m * 96, nibbles)
        for given in arrangements(a):
            assert_writes(expected, lambda out: layout.pack_a(given, out, m, 96, group, nibbles))  # noqa: B023


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("group", [2, 4, 8, 64])
@pytest.mark.parametrize("dtype", ["float32", "int32", "int16"])
def test_unpack_c(isa, dtype, group, add):
    for (rows, m), columns in itertools.product([(1, 1), (3, 4), (70, 128)], [1, 37, 64]):
        c = values(1, m * 64, "int16")[0].astype(dtype)
        i, j = np.indices((rows, columns))
        out = np.full((rows + 2, columns + 2), 5, dtype.replace("16", "32"))
        expected = out.copy()
        expected[1:-1, 1:-1] *= add
        expected[1:-1, 1:-1] += c[(j // group * m + i) * group + j % group]
        layout.unpack_c(c, group, m, out[1:-1, 1:-1], add)
        assert np.array_equal(out, expected)


@pytest.mark.parametrize("misalignment", [0, 16])
@pytest.mark.parametrize(("dtype", "tile"), [("int8", (32, 32)), ("uint16", (16, 32))])
def test_a_b_large_enough_for_threads_and_streaming(isa, dtype, tile, misalignment):
    b = values(2048, 1056, dtype)
    expected = b.reshape(-1, tile[1], 1056 // tile[0], tile[0]).transpose(2, 0, 3, 1).ravel()
    for given in b, np.asfortranarray(b):
        memory = np.zeros(b.nbytes + 128, np.uint8)
        out = memory[-memory.ctypes.data % 64 + misalignment :][: b.nbytes]
        layout.pack_b(given, out, *b.shape, tile, False)
        assert np.array_equal(out.view(dtype), expected)


def test_opposite_infinities_add_without_a_warning(isa):
    out = np.full((1, 4), np.inf, np.float32)
    layout.unpack_c(-out[0], 4, 1, out, True)
    assert np.isnan(out).all()


def test_the_c_kernels_refuse_what_would_overrun():
    require(native("layout", "rknpu._host"), "the C kernels are not built")
    x, raw, out = np.zeros((32, 32), np.int8), np.zeros(1024, np.uint8), np.zeros((4, 8), np.int32)
    for message, call in [
        ("wrong size", lambda: layout.pack_b(x, raw[1:], 32, 32, (32, 32), False)),
        ("cover b", lambda: layout.pack_b(x, raw, 64, 16, (16, 32), False)),
        ("tile", lambda: layout.pack_b(x, raw, 32, 32, (0, 32), False)),
        ("cover a", lambda: layout.pack_a(x, raw, 16, 64, 16, False)),
        ("cover a", lambda: layout.pack_a(x, raw, 32, 32, 0, False)),
        ("smaller", lambda: layout.unpack_c(out[0], 4, 4, out, False)),
        ("outside", lambda: CoreDispatcher().run([[(out.ravel(), 8, 4, 1, 8)]], out, False)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


class Callee:
    """A Python function behind a C address."""

    def __init__(self, function, arguments=1):
        self.pointer = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * arguments)(function)
        self.address = ctypes.cast(self.pointer, ctypes.c_void_p).value


def test_a_dispatcher_runs_its_queues_at_once(isa):
    barrier, dispatcher, out = threading.Barrier(3), CoreDispatcher(), np.zeros((1, 6), np.int32)
    meet = Callee(lambda _: barrier.wait(60) * 0)
    c = np.arange(4, dtype=np.int32)
    queues = [[(meet.address, 0), (c + 10 * queue, 4, 1, 2 * queue, 2)] for queue in range(3)]
    for add in False, True:
        assert dispatcher.run(queues, out, add)[:2] == (0, 0)
    assert out.tolist() == [[0, 2, 20, 22, 40, 42]]
    assert not barrier.broken
    dispatcher.close()


def test_a_failure_ends_only_its_own_lane(isa):
    seen, out = [], np.zeros((1, 1), np.int32)
    note, fail = Callee(lambda *x: seen.append(x) or 0, 3), Callee(lambda *_: -7, 2)
    queues = [[(fail.address, 0, 0), (note.address, 0, 0, 0)], [(note.address, 1, 2, 2**31)]]
    assert CoreDispatcher().run(queues, out, False)[:2] == (fail.address, -7)
    assert seen == [(1, 2, 2**31)]


def test_an_exception_from_a_signal_handler_waits_for_every_lane(isa):
    barrier, caller, ended = threading.Barrier(2), threading.get_ident(), []

    def queue(_):
        barrier.wait(60)
        if threading.get_ident() != caller:
            time.sleep(0.1)  # until the caller waits
            signal.pthread_kill(caller, signal.SIGUSR1)
            time.sleep(0.1)
            ended.append(True)
        return 0

    def run():
        CoreDispatcher().run([[(callee.address, 0)]] * 2, np.zeros((1, 1), np.int32), False)
        time.sleep(60)

    callee, before = Callee(queue), signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError):
            run()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert ended


def test_a_forked_child_does_without_the_threads(isa):
    dispatcher, out = CoreDispatcher(), np.zeros((1, 2), np.int32)
    queues = [[(np.ones(4, np.int32), 4, 1, column, 1)] for column in range(2)]
    dispatcher.run(queues, out, True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        try:
            dispatcher.run(queues, out, True)
            dispatcher.close()
        finally:
            os._exit(int(out.sum()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
