"""Batches and experts give whole matrices to the cores."""

import numpy as np
import pytest

import npumat as nm
from rknpu._host.dispatch import CoreDispatcher
from tests.rknpu.board import Board, assert_exact, changes, small


@pytest.fixture
def dispatches(monkeypatch):
    seen, run = [], CoreDispatcher.run
    monkeypatch.setattr(CoreDispatcher, "run", lambda *x: seen.append(1) or run(*x))
    return seen


@pytest.mark.rig
@pytest.mark.parametrize("m", [1, 77])
@pytest.mark.parametrize("prepared", [False, True])
def test_12_heads_are_12_runs_in_one_dispatch(rk3588, dispatches, prepared, m):
    device = rk3588.device()
    q, k = (small((2, rows, 6, 64), "float16", rows).transpose(0, 2, 1, 3) for rows in (m, 100))
    b = k.swapaxes(2, 3)
    layer = nm.prepare(b, device=device) if prepared else lambda a: nm.matmul(a, b, device=device)
    assert_exact(layer(q), q, b)
    dispatches.clear()
    used = changes(device, lambda: layer(q))
    assert [used[f"core{core}_runs"] for core in range(3)] == [4, 4, 4]
    assert (len(dispatches), used["contexts_created"], used["windows_created"]) == (1, 0, 0)


@pytest.mark.rig
@pytest.mark.parametrize("prepared", [False, True])
def test_each_expert_with_rows_is_one_run(rk3588, dispatches, prepared):
    device, w, x = rk3588.device(), small((8, 200, 130), "float16"), small((30, 130), "float16")
    ids = np.array([0, 2, 3, 5, 6, 7] * 5)
    experts = nm.prepare_grouped(w, device=device) if prepared else None

    def multiply():
        return experts(x, ids) if experts else nm.grouped_matmul(x, w, ids, device=device)

    expected = np.einsum("mk,mnk->mn", x.astype(float), w[ids].astype(float)).astype(np.float16)
    assert np.array_equal(multiply(), expected)
    dispatches.clear()
    used = changes(device, multiply)
    assert ([used[f"core{core}_runs"] for core in range(3)], len(dispatches)) == ([2, 2, 2], 1)


def test_a_long_batch_passes_through_bounded_memory():
    with Board("emu:rk3588") as board:
        device, a, b = board.device(memory_limit=1 << 20), small((400, 3, 70)), small((400, 70, 90))
        assert_exact(nm.matmul(a, b, device=device), a, b)
        assert_exact(nm.matmul(a[0], b, device=device), a[0], b)
        w, ids = b.astype(np.float16), np.arange(400)[::-1]
        y = nm.grouped_matmul(np.ones((400, 90), np.float16), w, ids, device=device)
        assert np.array_equal(y, w[ids].sum(axis=2))


@pytest.mark.parametrize("limit", ["board", "option"])
def test_a_batch_goes_in_smaller_groups_when_memory_is_short(limit):
    with Board("emu:rk3588", memory=12_000_000 if limit == "board" else None) as board:
        device = board.device(memory_limit=16 << 20 if limit == "option" else None)
        a, b = small((48, 1, 512)), small((48, 512, 256))
        with nm.prepare(small((2048, 5500 if limit == "option" else 2048)), device=device):
            assert_exact(nm.matmul(a, b, device=device), a, b)


def test_large_matrices_go_one_at_a_time():
    with Board("emu:rk3588") as board:
        device, a, b = board.device(memory_limit=1 << 20), small((4, 2, 600)), small((4, 600, 700))
        assert_exact(nm.matmul(a, b, device=device), a, b)
