"""A weight that grows is written in place, and only the tiles that changed are flushed."""

import numpy as np
import pytest

import npumat as nm
from npumat.testing import assert_product
from tests.rknpu.board import Board, assert_exact, changes, small


@pytest.mark.rig
@pytest.mark.parametrize("grow", ["columns", "rows"])
def test_a_token_costs_its_tiles(rk3588, grow):
    device, tokens = rk3588.device(), small((3, 64, 1064), "float16")
    flipped = (lambda x: x) if grow == "columns" else (lambda x: x.swapaxes(1, 2))
    tiles = 3 * 1024 * (2 if grow == "columns" else 4)

    def decode():
        for length in range(1001, 1065):
            layer.append(tokens[..., length - 1])
            a = small((3, 1, layer.shape[1]), "float16")
            assert_exact(layer(a), a, flipped(tokens[..., :length]))

    with nm.prepare(flipped(tokens[..., :1000]), grow=grow, device=device) as layer:
        added = changes(device, decode)
    assert added["packed_bytes"] == 64 * tiles
    assert added["flushed_bytes"] <= 1.2 * 64 * tiles
    assert added["contexts_created"] <= 6
    assert added["weights_packed"] == 0


@pytest.mark.rig
def test_changes_across_blocks(board):
    a, b = small((2, 3000)), small((3000, 200), seed=1)
    for grow, cut in (("rows", np.s_[2900:]), ("columns", np.s_[:, 150:])):
        with nm.prepare(b, grow=grow, device=board.device()) as layer:
            layer(a)
            layer[...] = b = -b
            assert_exact(layer(a), a, b)
            layer.truncate(2900 if grow == "rows" else 150)
            layer.append(b[cut])
            assert_exact(layer(a), a, b)


@pytest.mark.parametrize("version", ["1.5.2", "1.6.0"])
def test_older_runtimes_see_what_was_written(version):
    a, b = small((2, 64)), small((64, 100), seed=1)
    with Board("emu:rk3588", version=version) as board:
        layer = nm.prepare(b[:, :90], grow="columns", device=board.device())
        layer(a)
        layer.append(b[:, 90:])
        assert_exact(layer(a), a, b)


@pytest.mark.rig
def test_int4_that_is_written_later_cannot_saturate_the_sums(rk3588):
    def int4(codes, axis):
        return nm.AffineArray(codes, np.ones((1, 1), np.float32), format="int4", axis=axis)

    low = np.full((2048, 1), -8, np.int8)
    a = int4(low.T, 1)
    with nm.prepare(int4(0 * low, 0), grow="columns", device=rk3588.device()) as layer:
        assert nm.explain(a, layer).route.startswith("int4 x int4")
        layer(a)
        layer.append(int4(low, 0))
        assert layer(a).tolist() == [[0, 64 * 2048]]


def test_a_write_that_the_npu_does_not_see_is_caught_at_first_use(monkeypatch):
    monkeypatch.setattr("rknpu._backend.weight.NpuWeight.write", lambda *_: None)
    a, b = small((2, 64), "float16"), small((64, 40), "float16", 1)
    with Board("emu:rk3588") as board:
        with pytest.warns(RuntimeWarning, match="writing in place gave wrong numbers"):
            layer = nm.prepare(b[:, :30], grow="columns", device=board.device())
        layer(a)
        layer.append(b[:, 30:])
        assert_product(layer(a), a, b)
