"""A prepared weight in NumPy's own calls, and in `matmul` and `explain`; and `defaults`."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npumat as nm
from tests.operands import random

A, B = random((2, 3, 4), "int8").astype("f4"), random((4, 5), "int8", 1).astype("f4")
BATCH = random((2, 4, 5), "int8", 2).astype("f4")


@pytest.mark.parametrize("b", [B, BATCH, B[:, 0]], ids=["matrix", "batch", "vector"])
@pytest.mark.parametrize("a", [A, A[0, 0], A[0].tolist()], ids=["batch", "vector", "list"])
@pytest.mark.parametrize("call", [np.matmul, np.dot, nm.matmul, lambda a, b: a @ b])
@pytest.mark.filterwarnings("ignore:numpy.dot received arrays")  # from the reference, in NumPy 2.6
def test_the_plain_products(call, a, b):
    assert np.array_equal(call(a, nm.prepare(b)), call(a, b))


@pytest.mark.parametrize(
    ("call", "b"),
    [
        (lambda b: np.tensordot(A, b, 1), B),
        (lambda b: np.tensordot(A.T, b, axes=(0, 0)), B),
        (lambda b: np.tensordot(b, A, ([-2], [2])), B),
        (lambda b: np.tensordot(A, b, (2, 1)), BATCH),
        (lambda b: np.einsum("bmk,kn->bmn", A, b), B),
        (lambda b: np.einsum("...k, kn", A, b, optimize=True), B),
        (lambda b: np.einsum("zkA,kB", A.swapaxes(1, 2), b), B),
        (lambda b: np.einsum("kn,bmk->nmb", b, A), B),
        (lambda b: np.einsum("...k,k", A, b), B[:, 0]),
        (lambda b: np.einsum("k,k", A[0, 0], b), B[:, 0]),
        (lambda b: np.einsum("...mk,...kn->...mn", A[None], b), BATCH),
        (lambda b: np.einsum("mhk,hkn->hmn", A.swapaxes(0, 1), b), BATCH),
        (lambda b: np.einsum("bmk,hkn->bhmn", A, b), BATCH),
        (lambda b: np.einsum(A, [..., 0], b, [0, 1], [1, ...]), B),
        (lambda b: np.einsum("bmk,kn", A, b, dtype="f8"), B),
        (lambda b: np.einsum("bmk,kn", A, b, out=np.empty((2, 3, 5))), B),
        (lambda b: np.matmul(A, b, dtype="f8"), B),
        (lambda b: np.matmul(A, b, out=np.empty((2, 3, 5))), B),
        (lambda b: np.dot(A[0], b, np.empty((3, 5), "f4")), B),
        (lambda b: np.array([np.ndim(b), *np.shape(b), b.ndim, b.dtype.itemsize]), B),
    ],
)
def test_it_stands_for_the_array(call, b):
    result, expected = call(nm.prepare(b)), call(b)
    assert (result.dtype, result.tolist()) == (expected.dtype, expected.tolist())


def test_in_place():
    a = same = A.copy()
    a @= nm.prepare(B[:, :4])
    assert a is same
    assert np.array_equal(a, A @ B[:, :4])


@pytest.mark.parametrize(
    "call",
    [
        np.asarray,
        np.sum,
        np.negative,
        np.transpose,
        lambda b: A + b,
        lambda b: np.concatenate([B, b]),
        lambda b: np.matmul(b, B.T),
        lambda b: b @ B.T,
        lambda b: np.dot(b, B.T),
        lambda b: nm.matmul(b, B.T),
        lambda b: np.matmul(A, b, axes=[(0, 1)] * 3),
        lambda b: np.tensordot(B, b),
        lambda b: np.tensordot(B, b, (1, 1)),
        lambda b: np.einsum("kn->nk", b),
        lambda b: np.einsum("mn,kn->mk", B, b),
        lambda b: np.einsum("mk,kn->m", A[0], b),
        lambda b: np.einsum("kn,kn->n", B, b),
        lambda b: np.einsum("kn,nj", b, b),
    ],
)
def test_all_else_is_a_type_error(call):
    with pytest.raises(TypeError, match="cannot take a prepared weight"):
        call(nm.prepare(B))


@pytest.mark.parametrize("b", [B, BATCH], ids=["matrix", "batch"])
def test_out_must_be_an_array(b):
    with pytest.raises(TypeError, match="out must be a NumPy array, not list"):
        np.dot(A, nm.prepare(b), out=[])


def test_layers_may_still_be_held_in_an_array_of_objects():
    layers = [nm.prepare(B), nm.prepare(BATCH)]
    assert [x is y for x, y in zip(np.array(layers, dtype=object), layers, strict=True)] == [
        True
    ] * 2


def test_a_call_may_add_options_but_not_change_them():
    layer = nm.prepare(B, out_dtype="float64", device="emu")
    result = nm.matmul(A, layer, bias=1, activation="relu", out_dtype=float, device="cpu")
    assert np.array_equal(result, np.maximum(A @ B + 1, 0))
    for options in ({"out_dtype": "f4"}, {"compute": "fast"}, {"device": "emu:rk3588"}):
        with pytest.raises(TypeError, match=f"{next(iter(options))}= was settled"):
            nm.matmul(A, layer, **options)
    with pytest.raises(TypeError, match="bias= was settled"):
        nm.explain(A, nm.prepare(B, bias=1), bias=1)


def test_explain_describes_the_prepared_weight_and_loads_nothing():
    a, b = random((1, 256), "float32"), random((256, 256), "float16")
    layer = nm.prepare(b, compute="fast", device="emu")
    plan, size = nm.explain(a, layer), layer.nbytes
    assert "b rounded to int8" in plan.route
    assert "too small" in nm.explain(a, b, compute="fast", device="emu").route
    assert (plan.device, plan.weight_bytes, plan.seconds) == ("emu", size, None)
    exact = nm.prepare(b, device="emu")
    assert nm.explain(a.astype(float), exact).weight_bytes == 4 * b.nbytes
    assert exact.nbytes == b.nbytes


def test_dtype_and_nbytes():
    b = random((64, 32), "float32")
    layer = nm.prepare(b, compute=np.float16, device="emu")
    for each in (layer, pickle.loads(pickle.dumps(layer))):
        assert (each.dtype, each.nbytes) == (np.float32, b.nbytes // 2)
    q = nm.quantize(b, "int4", axis=0, group_size=32)
    assert (nm.prepare(q).dtype, nm.prepare(q, device="emu").nbytes) == (np.float32, q.nbytes)
    assert nm.prepare_grouped(b[None], device="emu").nbytes == b.nbytes


def test_two_float16_layers_on_rockchip_name_both_remedies():
    a, b, on = np.ones((1, 8), np.float16), np.ones((8, 8), np.float16), {"device": "emu:rk3588"}
    layer = nm.prepare(b, **on)
    with pytest.raises(nm.UnsupportedError, match=r'compute="float16".*out_dtype=np.float16'):
        (a @ layer) @ layer
    assert ((a @ nm.prepare(b, out_dtype=np.float16, **on)) @ layer == 64).all()
    assert ((a @ layer) @ nm.prepare(b, compute="float16", **on) == 64).all()


@pytest.mark.parametrize(
    ("a", "options", "error", "message"),
    [
        (A, {"activation": "tanh"}, ValueError, 'one of "relu", "gelu", "gelu_tanh", "silu"'),
        (A.astype("i1"), {"activation": "gelu"}, TypeError, "fractions.*out_dtype=np.float32"),
        (A.astype("c8"), {"activation": "relu"}, TypeError, "complex64, so activation"),
        (A, {"compute": np.float32}, ValueError, "compute must be"),
        (A, {"compute": str}, ValueError, "compute must be"),
    ],
)
def test_wrong_options(a, options, error, message):
    with pytest.raises(error, match=message):
        nm.matmul(a, B.astype("i1"), **options)


def where():
    plan = nm.explain(A, B)
    return plan.device.name, "float16" in plan.route


def test_defaults_rank_between_arguments_and_the_environment(monkeypatch):
    monkeypatch.setenv("NPUMAT_DEVICE", "emu:bmg")
    with nm.defaults(device="emu:rk3588", compute=np.float16):
        assert where() == ("emu:rk3588", True)
        assert nm.device() == nm.prepare(B).device == "emu:rk3588"
        assert 'compute="int8"' in nm.explain(A, B, compute="int8").route
        assert nm.explain(A, B, device="cpu").device == "emu"
        with nm.defaults(device="cpu"):
            assert where() == ("emu", True)
        with nm.defaults(device=None, compute=None):
            assert where() == ("emu:bmg", False)
        with pytest.raises(ValueError, match="unknown"), nm.defaults(device="npu"):
            pass
        assert where() == ("emu:rk3588", True)
    assert where() == ("emu:bmg", False)


def test_defaults_hold_for_their_own_thread_or_task(monkeypatch):
    async def task(name):
        with nm.defaults(device=name):
            await asyncio.sleep(0)
            return where()[0]

    async def both():
        return await asyncio.gather(task("emu:bmg"), task("emu:mtl"))

    monkeypatch.setenv("NPUMAT_DEVICE", "emu")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with nm.defaults(device="emu:bmg"):
            assert pool.submit(where).result()[0] == "emu"
    assert asyncio.run(both()) == ["emu:bmg", "emu:mtl"]


def test_defaults_do_not_round_for_a_weight_that_was_prepared_without_them():
    a, layer = np.float32([0.1, 0, 0, 0]), nm.prepare(B, device="emu")
    with nm.defaults(compute="float16"):
        results = [layer(a), nm.matmul(a, layer, bias=0), pickle.loads(pickle.dumps(layer))(a)]
    assert np.array_equal(results, [a @ B] * 3)
