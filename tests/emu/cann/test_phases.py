"""Tensors, workspaces and executors."""

import gc
import sys

import numpy as np
import pytest

from tests.emu.cann.card import Card, numbers

A, B, C = numbers((3, 5), "f4"), numbers((5, 4), "f4", 1), np.zeros((3, 4), "f4")


def test_nothing_may_be_touched_until_the_stream_is_synchronized(a2):
    workspace = a2.launch("Mm", A, B, C, 0)
    for early in (
        lambda: a2.result(C),
        lambda: a2.upload(A, a2.addresses[id(A)]),
        lambda: a2.aclrtFree(a2.addresses[id(B)]),
        lambda: a2.aclrtFree(workspace),
    ):
        with a2.reports("synchronize that stream"):
            early()
    np.testing.assert_array_equal(a2.result(A), A)
    a2.sync()
    np.testing.assert_array_equal(a2.result(C), A @ B)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda card, size: (card.malloc(size), size - 1), "asked for"),
        (lambda card, size: (card.malloc(size - 1), size), "needs 512 bytes"),
        (lambda card, size: (None, size), "NULL"),
        (lambda card, size: (card.malloc(2 * size) + 8, size), "aligned"),
    ],
)
def test_the_workspace_is_checked(a2, change, text):
    size, executor = a2.plan("Mm", A, B, C, 0)
    with a2.reports(text):
        a2.aclnnMm(*change(a2, size), executor, a2.stream)


def test_the_second_phase_frees_the_executor_even_if_it_fails(a2):
    size, executor = a2.plan("Mm", A, B, C, 0)
    workspace = a2.malloc(size)
    assert a2.runtime.live()["executor"] == 1
    a2.faults.fail = 1
    with a2.refuses(507000):
        a2.aclnnMm(workspace, size, executor, a2.stream)
    np.testing.assert_array_equal(a2.result(C), C)
    with a2.reports("executor was destroyed"):
        a2.aclnnMm(workspace, size, executor, a2.stream)
    with a2.reports("made for aclnnMm"):
        a2.aclnnMatmul(workspace, *a2.plan("Mm", A, B, C, 0), a2.stream)


def test_a_repeatable_executor_follows_new_addresses(a2):
    a, c, other = a2.tensor(A), a2.tensor(C), a2.malloc(C.nbytes)
    size, executor = a2.plan("Mm", a, B, c, 0)
    workspace, doubled = a2.malloc(size), a2.upload(2 * A)
    with a2.reports("repeatable"):
        a2.aclSetInputTensorAddr(executor, 0, a, doubled)
    a2.aclSetAclOpExecutorRepeatable(executor)
    a2.aclnnMm(workspace, size, executor, a2.stream)
    with a2.reports("another tensor"):
        a2.aclSetInputTensorAddr(executor, 1, a, doubled)
    a2.aclSetInputTensorAddr(executor, 0, a, doubled)
    a2.aclSetTensorAddr(executor, 2, c, other)
    a2.aclnnMm(workspace, size, executor, a2.stream)
    a2.aclDestroyAclOpExecutor(executor)
    a2.sync()
    np.testing.assert_array_equal(a2.result(C), A @ B)
    np.testing.assert_array_equal(a2.download(other, C.shape, "f4"), 2 * A @ B)


def test_only_the_latest_executor_can_be_made_repeatable(a2):
    first, second = (a2.plan("Mm", A, B, C, 0)[1] for _ in range(2))
    with a2.reports("at once"):
        a2.aclSetAclOpExecutorRepeatable(first)
    a2.aclSetAclOpExecutorRepeatable(second)
    for executor in (first, second):
        a2.aclDestroyAclOpExecutor(executor)


def test_memory_holds_garbage_and_costs_the_host_only_what_is_used(a2):
    address = a2.malloc(2**20)
    a2.upload(np.zeros(2, "f4"), address + 64)
    values = a2.download(address, (32,), "f4")
    assert np.flatnonzero(~np.isnan(values)).tolist() == [16, 17]
    assert max(block.touched for block in a2.runtime._memory.blocks.values()) == 128


def test_an_executor_that_copies_cannot_repeat(a2):
    _, executor = a2.plan("Mm", np.zeros((3, 10), "f4")[:, ::2], B, C, 0)
    with a2.refuses(561000, "copies"):
        a2.aclSetAclOpExecutorRepeatable(executor)
    a2.aclDestroyAclOpExecutor(executor)


def test_offsets_count_elements(a2):
    a = a2.describe(a2.upload(np.append(np.ones(3, "f4"), A)), A.shape, 0, offset=3, storage=18)
    np.testing.assert_array_equal(a2.run("Mm", a, B, ..., 0, out=C), A @ B)
    a2.aclDestroyTensor(a)


@pytest.mark.parametrize(
    ("place", "text"),
    [
        (lambda card: card.malloc(64) + 4, "aligned"),
        (lambda card: card.malloc(59), "needs 60 bytes"),
        (lambda card: card.ffi.cast("void *", 4096), "in host memory"),
    ],
)
def test_tensor_memory_is_checked(a2, place, text):
    a = a2.describe(place(a2), A.shape, 0)
    with a2.reports(text):
        a2.launch("Mm", a, B, C, 0)
    a2.aclDestroyTensor(a)


def test_bad_tensors(a2):
    address = a2.malloc(64)
    assert not a2.describe(address, (2, 2), 0, [-2, 1])
    assert not a2.describe(address, (2, 2), 0, [3, 1])
    assert ["negative" in text for text in a2.runtime.misuse] == [True, False]
    a2.runtime.misuse.clear()
    with a2.refuses(161001, "mat2 is NULL"):
        a2.plan("Mm", A, None, C, 0)
    x, y = (a2.describe(address, (2, 2), 0) for _ in range(2))
    with a2.reports("overlaps"):
        a2.launch("Mm", x, x, y, 0)
    size, executor = a2.plan("Mm", x, x, np.zeros((2, 2), "f4"), 0)
    a2.aclDestroyTensorList(a2.lib.aclCreateTensorList([x, y], 2))
    with a2.reports("too early"):
        a2.aclnnMm(a2.malloc(size), size, executor, a2.stream)
    with a2.reports("destroyed already"):
        a2.aclDestroyTensor(y)


def test_leaks_are_reported():
    card = Card()
    card.plan("Mm", A, B, C, 0)
    counts = {"context": 1, "stream": 1, "tensor": 3, "executor": 1, "device memory": 3}
    assert card.runtime.live() == counts


def test_faults_change_the_numbers(a2):
    tiny, out = np.full((1, 1), 2.0**-20, "f2"), np.ones((1, 1), "f2")
    assert a2.run("Mm", tiny, np.ones((1, 1), "f2"), ..., 0, out=out) == tiny
    a2.faults.flush_subnormals = True
    assert a2.run("Mm", tiny, np.ones((1, 1), "f2"), ..., 0, out=out) == 0
    a2.faults.zeros = True
    assert not a2.run("Mm", A, B, ..., 0, out=C + 1).any()


def test_memory_stays_flat(a2):
    def held_after(rounds):
        for _ in range(rounds):
            a2.run("Mm", A, B, ..., 0, out=C)
            a2.undo.close()
        a2.runtime.trace.clear()
        gc.collect()
        return sys.getallocatedblocks()

    before = held_after(200)
    assert held_after(1000) - before < 500  # a leak takes at least one block a round


def test_a_finalizer_cannot_reorder_queued_work(a2):
    class Waits:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            a2.sync()

    def product(a, b):
        Waits()
        garbage = [[] for _ in range(5000)]  # enough to start a collection
        return a @ b if garbage else None

    a2.runtime._product = product
    middle, square, out = a2.tensor(C), numbers((4, 4), "f4"), C.copy()
    a2.launch("Mm", A, B, middle, 0)
    result = a2.run("Mm", middle, square, ..., 0, out=out)
    gc.collect()
    np.testing.assert_array_equal(result, A @ B @ square)
