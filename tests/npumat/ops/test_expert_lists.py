"""Grouped products of a list of experts: its checks, its costs and its pickles."""

import pickle
import tracemalloc

import numpy as np
import pytest

import npumat as nm
from npumat.testing import assert_product
from tests.conformance.test_grouped import unlike_experts
from tests.operands import laid_out, random

X, W = random((3, 64), "float16"), random((3, 8, 64), "float16", 1)
IDS = [2, 0, 2]


def int4(w, **options):
    return nm.quantize(w, "int4", **{"axis": -1, "group_size": 32} | options)


@pytest.mark.parametrize(
    ("w", "error", "words"),
    [
        ([], ValueError, r"w is empty.*w\[0\]"),
        ([W[0], W[1, :7]], ValueError, r"w\[1\] has shape \(7, 64\), but w\[0\] has .*\(8, 64\)"),
        ([W[0], W[1], int4(W)], ValueError, r"w\[2\] must have shape \[N,K\]"),
        ([W[0, 0]], ValueError, r"w\[0\] must have shape \[N,K\]"),
        ([W[0, :0]], ValueError, r"w\[0\] must .* no empty axis"),
        ([W[0], int4(W[1], axis=0)], ValueError, r"w\[1\] .* along axis 0.*w\[1\]\.T"),
        ([int4(W[0]), W[1].astype(np.int8)], TypeError, r"w\[1\] must be floats.*not int8"),
        ([W[0], None], TypeError, r"w\[1\] must be an array of numbers"),
    ],
)
def test_an_error_names_the_expert_even_if_it_has_no_rows(w, error, words):
    with pytest.raises(error, match=words):
        nm.grouped_matmul(X, w, [0, 0, 0])
    with pytest.raises(error, match=words):
        nm.grouped_matmul_backward(X, w, X[:, :8], [0, 0, 0])
    with pytest.raises(error, match=words):
        nm.prepare_grouped(w)


def test_an_expert_that_compute_cannot_round_is_named():
    with pytest.raises(ValueError, match=r"w\[1\] has a finite value"):
        nm.prepare_grouped([W[0], np.full((8, 64), 1e9)], compute="float16", device="emu")


def test_nested_lists_are_one_array():
    y = nm.grouped_matmul([[3.0, 0], [3, 0]], [[[1.0, 0]], [[2, 0]]], [0, 1], device="emu")
    assert y.tolist() == [[3], [6]]


@pytest.mark.parametrize("w", [W, list(W)], ids=["array", "list"])
def test_the_default_compute_reaches_the_experts(w):
    expected = nm.grouped_matmul(X, w, IDS, compute="int8", device="emu")
    with nm.defaults(compute="int8"):
        np.testing.assert_array_equal(nm.grouped_matmul(X, w, IDS, device="emu"), expected)


@pytest.mark.parametrize("device", ["emu", "emu:ascend950"])
@pytest.mark.parametrize(
    "store",
    [
        int4,
        lambda w: w,
        lambda w: laid_out(w, "unaligned"),
        lambda w: nm.quantize(w.T, "int8", axis=None).T,
    ],
    ids=["int4", "plain", "unaligned", "packed along N"],
)
def test_a_call_copies_only_the_experts_that_it_uses(device, store):
    w = [store(random((128, 64), "float16"))] * 2000
    nm.grouped_matmul(X, w, IDS, device=device)
    tracemalloc.start()
    try:
        nm.grouped_matmul(X, w, IDS, device=device)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(w) * w[0].nbytes / 8


def test_plain_experts_of_one_type_reach_the_native_product(monkeypatch):
    def spy(name, position):
        def method(*arguments, original=getattr(backend, name), **keywords):  # noqa: B008
            seen.append((name, len(arguments[position])))
            return original(*arguments, **keywords)

        monkeypatch.setattr(backend, name, method)

    device, seen = nm.device("emu:ascend950"), []
    backend, on = device._connection.backend, {"device": device}
    y = nm.grouped_matmul(X, W, IDS, **on)
    gradients = nm.grouped_matmul_backward(X, W, y, IDS, **on)
    spy("load_experts", 0)
    spy("grouped_backward", 1)
    np.testing.assert_array_equal(nm.grouped_matmul(X, list(W), IDS, **on), y)
    np.testing.assert_equal(nm.grouped_matmul_backward(X, list(W), y, IDS, **on), gradients)
    with nm.prepare_grouped(list(W), **on) as experts:
        np.testing.assert_array_equal(experts(X, IDS), y)
    nm.grouped_matmul(X, [W[0], W[1], W[2].astype(np.float32)], IDS, **on)
    assert seen == [("load_experts", 2), ("grouped_backward", 2), ("load_experts", 3)]


def test_a_device_that_cannot_take_one_expert_is_passed_over():
    w = [W[0], W[1].astype(np.float64)]
    with nm.prepare_grouped(w, device="emu:rk3588,emu") as experts:
        assert experts.device.name == "emu"
    with pytest.raises(nm.UnsupportedError, match="float64"):
        nm.grouped_matmul(X, w, [0, 1, 0], device="emu:rk3588")


@pytest.mark.parametrize("device", ["emu", "emu:rk3588", "emu:bmg", "emu:ascend950"])
def test_prepared_experts_are_snapshots_of_the_size_they_have_alone(device):
    w = unlike_experts()
    alone = [nm.prepare(expert.T, out_dtype="float16", device=device).nbytes for expert in w]
    with nm.prepare_grouped(w, device=device) as experts:
        assert experts.nbytes == sum(alone)
        before = experts(X, [6, 0, 7])
        w[6][:] = w[0].rows(1).data[:] = w[7].rows(1).scales[:] = 0
        w.clear()
        np.testing.assert_array_equal(experts(X, [6, 0, 7]), before)


def test_a_list_moves_to_the_other_device():
    w, x = unlike_experts(), random((9, 64), "float32")
    with nm.prepare_grouped(w, device="emu:rk3588|emu:bmg") as experts:
        experts(X, IDS)
        assert experts.device.name == "emu:rk3588"
        y = experts(x, range(9))  # in float32, which Rockchip refuses
        assert experts.device.name == "emu:bmg"
    for row, expert in enumerate(w):
        assert_product(y[row], x[row], expert.T)


@pytest.mark.parametrize(
    ("w", "version"),
    [
        (list(W), 1),
        (list(int4(W)), 1),
        (unlike_experts()[-1:] * 3, 1),
        (unlike_experts()[-3:], 3),
        (unlike_experts()[-2:] * 2, 3),
        ([int4(W[0]), int4(W[1]), int4(W[2], symmetric=False)], 3),
        ([int4(W[0]), int4(W[1]), int4(W[2].astype(np.float32))], 3),
        ([int4(W[0]), int4(W[1]), int4(W[2], group_size=48)], 3),
    ],
    ids=["plain", "int4", "one g_idx", "mixed", "g_idx", "zero points", "scales", "groups"],
)
def test_a_pickle_has_the_oldest_format_that_holds_the_experts(w, version):
    with nm.prepare_grouped(w, device="emu") as experts:
        state = experts.__getstate__()
        assert (state["version"], isinstance(state["weight"], list)) == (version, version == 3)
        with pickle.loads(pickle.dumps(experts)) as copy:
            np.testing.assert_array_equal(copy(X, IDS), experts(X, IDS))
            assert (copy.nbytes, repr(copy)) == (experts.nbytes, repr(experts))
