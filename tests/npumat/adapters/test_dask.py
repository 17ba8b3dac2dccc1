from importlib.util import find_spec

import numpy as np
import pytest

import npumat as nm
from npumat.testing import assert_product
from tests.operands import random
from tests.support import require

ON = {"device": "emu:rk3588"}
pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),  # distributed's own sockets
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.filterwarnings("ignore:Port 8787"),
]


@pytest.fixture(scope="module")
def client():
    require(find_spec("distributed"), "dask[distributed] is not installed")
    from distributed import Client, LocalCluster

    import npumat.dask  # noqa: F401

    local = LocalCluster(
        n_workers=3, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
    )
    with local, Client(local) as client:
        yield client


def counts(client, name):
    return sorted(client.run(lambda: nm.device("emu:rk3588").stats()[name]).values())


@pytest.mark.parametrize("split", ["columns", "rows"])
def test_it_equals_one_device_and_prepares_each_part_once(client, split):
    b, bias = random((70, 100), "int8", 1), np.arange(100)
    with nm.dask.prepare(b, split=split, bias=bias, **ON) as layer:
        assert len(set(layer.workers)) == 3
        assert counts(client, "weights") == [1, 1, 1]
        packed = counts(client, "weights_packed")
        for shape in [(70,), (2, 5, 70), (0, 70), (4100, 70)]:
            a = random(shape, "int8")
            assert np.array_equal(a @ layer, nm.matmul(a, b, bias=bias, **ON))
        assert counts(client, "weights_packed") == packed
    assert counts(client, "weights") == [0, 0, 0]
    with pytest.raises(ValueError, match="closed"):
        layer(a)


@pytest.mark.parametrize("split", ["columns", "rows"])
def test_topk_and_numpys_calls_equal_one_devices(client, split):
    b, options = random((8, 20), "int8", 1) >> 6, {"activation": "relu", **ON}
    alone = nm.prepare(b, **options)
    with nm.dask.prepare(b, split=split, **options) as layer:
        for shape, k in [((8,), 1), ((2, 5, 8), 9), ((0, 8), 3), ((4100, 8), 20)]:
            a = random(shape, "int8") >> 6
            assert np.array_equal(layer.topk(a, k), alone.topk(a, k))
            assert np.array_equal(np.dot(a, layer), nm.matmul(a, alone))
        with pytest.raises(ValueError, match="from 1 to the weight's 20 columns"):
            layer.topk(a, 21)


def test_quantised_weights_and_errors(client):
    a, w = random((5, 64), "float16"), nm.quantize(random((64, 2), "float16"), "int4", axis=0)
    with nm.dask.prepare(w, client=client, **ON) as layer:
        assert_product(layer(a), a, w)
        with pytest.raises(ValueError, match="summed axis"):
            layer(a.T)
        with pytest.raises(nm.UnsupportedError, match='compute="float16"'):
            layer(a.astype(np.float32))
    with pytest.raises(nm.UnsupportedError, match='compute="float16"'):
        nm.dask.prepare(random((8, 8), "float32"), **ON)


def die_in_the_next_run():
    import emu

    faults = emu.runtime_of(nm.device("emu:rk3588")).faults
    faults.function, faults.crash = "rknn_matmul_run", 1


@pytest.mark.parametrize(("dtype", "split"), [("int8", "columns"), ("float16", "rows")])
@pytest.mark.slow
def test_a_worker_that_dies_in_the_middle_of_a_call(client, dtype, split):
    client.wait_for_workers(3, timeout=120)
    a, b = random((40, 64), dtype), random((64, 96), dtype, 1)
    with nm.dask.prepare(b, split=split, **ON) as layer:
        assert_product(layer(a), a, b)
        victim = layer.workers[1]
        client.run(die_in_the_next_run, workers=[victim])
        assert_product(layer(a), a, b)
        assert victim not in layer.workers
        assert_product(layer(a), a, b)


@pytest.mark.parametrize("zero_point", [3, [3], [3, -2, 0, 1]])
def test_requantising(client, zero_point):
    b = np.ones((4, 4), np.int8)
    with nm.dask.prepare(b, out_scale=[0.5], out_zero_point=zero_point, **ON) as layer:
        assert (layer(b) == 8 + np.array(zero_point)).all()
