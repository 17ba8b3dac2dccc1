"""Prepared weights: snapshots, lifetime, pickles and threads."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npumat as nm
from npumat.testing import assert_product
from tests.operands import random


def weights():
    b = random((64, 24), "float32", 1)
    return {
        "float16": (b.astype(np.float16), None),
        "int8": (random((64, 24), "int8", 1), None),
        "uint8": (random((64, 24), "uint8", 1), None),
        "vector": (b[:, 0].astype(np.float16), None),
        "batch": (random((2, 64, 5), "float16", 1), None),
        "compute=float16": (b, "float16"),
        "compute=int8": (b, "int8"),
        "int4 groups": (nm.quantize(b, "int4", axis=0, group_size=32, symmetric=False), None),
        "int8 channels": (nm.quantize(b, "int8", axis=0, symmetric=False), None),
        "mxfp4": (nm.quantize(b, "mxfp4_e2m1", axis=0), None),
    }


@pytest.mark.rig
def test_it_is_a_snapshot_and_results_are_the_callers(device):
    a, b, bias = random((3, 40), "int8"), random((40, 8), "int8", 1), np.arange(8)
    expected = a.astype(int) @ b + bias
    with nm.prepare(b, bias=bias, device=device) as layer:
        b[:], bias[:] = 0, 0
        first = layer(a)
        layer(np.zeros_like(a))
        assert layer.device is device
    assert (first == expected).all()


@pytest.mark.rig
def test_one_weight_serves_any_number_of_rows(device):
    b = random((96, 100), "float16", 1)
    with nm.prepare(b, device=device) as layer:
        for m in (1, 300, 2, 17, 1, 0, 64):
            a = random((m, 96), "float16", m)
            assert_product(a @ layer, a, b)


@pytest.mark.rig
def test_one_weight_serves_several_types(device):
    b = random((40, 24), "uint8", 1)
    with nm.prepare(b, device=device) as layer:
        for dtype in ("float16", "uint8", "int8", "float16"):
            a = random((3, 40), dtype)
            assert_product(layer(a), a, b)


@pytest.mark.parametrize("kind", weights())
def test_a_pickle_prepares_again(device, kind):
    b, compute = weights()[kind]
    a = random((3, 64), "float16")
    with nm.prepare(b, compute=compute, bias=1.5, device=device) as layer:
        expected, stored = layer(a), pickle.dumps(layer)
    assert_product(expected, a, b, bias=1.5, compute=compute)
    with pickle.loads(stored) as copy:
        assert copy.device.name == device.name
        assert np.array_equal(copy(a), expected)


@pytest.mark.rig
def test_closing_and_dropping_free_the_weight(device):
    b = random((64, 64), "int8")
    layer = nm.prepare(b, device=device)
    assert device.stats()["weights"] == 1
    layer.close()
    layer.close()
    with pytest.raises(ValueError, match="closed"):
        layer(b)
    nm.prepare(b, device=device)
    assert device.stats()["weights"] == 0


@pytest.mark.rig
def test_eight_threads_share_a_weight_and_a_device(device):
    b = random((64, 100), "int8", 99)

    def work(seed):
        for m in (1 + seed, 20):
            a, other = random((m, 64), "int8", seed), random((64, 40), "int8", seed)
            assert_product(layer(a), a, b)
            assert_product(nm.matmul(a, other, device=device), a, other)

    with nm.prepare(b, device=device) as layer, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_closing_during_calls_is_safe(device):
    a, b = random((30, 64), "int8"), random((64, 100), "int8", 1)
    layer, started = nm.prepare(b, device=device), threading.Event()

    def work():
        while True:
            assert_product(layer(a), a, b)
            started.set()

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(work) for _ in range(3)]
        started.wait(60)
        layer.close()
    for future in futures:
        with pytest.raises(ValueError, match="closed"):
            future.result()


@pytest.mark.parametrize("kind", [kind for kind in weights() if kind not in ("vector", "batch")])
def test_a_repeated_call_gives_the_bits_of_a_first_one(device, kind):
    b, compute = weights()[kind]
    a = random((2, 3, 64), "float16")
    for options in ({}, {"bias": np.arange(24), "out_dtype": "float16"}, {"out_scale": 0.5}):
        with nm.prepare(b, compute=compute, device=device, **options) as layer:
            first = layer(a)
            outs = np.zeros((2, *first.shape), first.dtype, order="F")
            assert all(layer(a, out=out) is out for out in outs)
            assert all(np.array_equal(y, first) for y in (*outs, layer(a)))
            assert np.array_equal(layer(a[1, 2]), layer(memoryview(a[1, 2])))
            with pytest.raises(ValueError, match="out has shape"):
                layer(a[0], out=outs[0])


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (0, 3, 2), (10**6, 0, 2)])
def test_an_empty_weight_is_prepared_and_pickled(device, shape):
    b, a = np.ones(shape, np.float16), np.ones((0, *shape[-2:][:1]), np.float16)
    for weight in (b, nm.quantize(b, "int4", axis=max(len(shape) - 2, 0))):
        with pickle.loads(pickle.dumps(nm.prepare(weight, device=device))) as layer:
            assert layer(a).shape == (a @ b).shape


def test_first_calls_of_several_types_may_race(device):
    b = random((40, 24), "uint8", 1)

    def work(dtype):
        a = random((3, 40), dtype)
        together.wait()
        assert_product(layer(a), a, b)
        with pickle.loads(pickle.dumps(layer)) as copy:
            assert_product(copy(a), a, b)

    together = threading.Barrier(4, timeout=60)
    for _ in range(3):
        with nm.prepare(b, device=device) as layer, ThreadPoolExecutor(4) as pool:
            list(pool.map(work, ["float16", "int8", "float16", "uint8"]))
        assert device.stats()["weights"] == 0
