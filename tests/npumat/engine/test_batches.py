"""A batch goes to a backend whole if it can, and a product with few columns as its transpose."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npumat as nm
from emu._cpu.backend import CpuBackend
from npumat._dtypes import by_name
from npumat.testing import assert_product
from tests.npumat.kernels.conftest import isa  # noqa: F401
from tests.operands import laid_out, layouts, random, seeds
from tests.toy import Toy


class Batched(Toy):
    def load_batch(self, mode, b, *, keep):
        return None if len(b) == 7 else self.load(mode, b, keep=keep)


def loads(toy, call):
    call()  # first-use checks
    before = toy.loads
    call()
    return toy.loads - before


@pytest.mark.parametrize(
    ("kind", "count", "expected"), [(Toy, 5, 5), (Batched, 5, 1), (Batched, 7, 7)]
)
def test_a_batch_is_loaded_whole_or_matrix_by_matrix(kind, count, expected):
    toy, a, b = kind(), random((2, 1, 3, 8), "float16"), random((count, 8, 4), "float16", 1)
    with nm.device(toy) as device:
        assert loads(toy, lambda: nm.matmul(a, b, device=device)) == expected
        assert_product(nm.matmul(a, b, bias=b[0, 0], device=device), a, b, bias=b[0, 0])
        with nm.prepare(b, device=device) as layer:
            assert (toy.live, loads(toy, lambda: layer(a))) == (expected, 0)
            assert_product(layer(a), a, b)
        assert toy.live == 0


def test_a_wrong_batched_product_is_noticed_and_the_loop_takes_over():
    class Wrong(Toy):
        def load_batch(self, mode, b, *, keep):
            return self.load(mode, b[::-1], keep=keep)

    a, b = random((3, 2, 8), "float16"), random((3, 8, 4), "float16", 1)
    with nm.device(Wrong()) as device, pytest.warns(RuntimeWarning, match="a batch of float16"):
        assert_product(nm.matmul(a, b, device=device), a, b)


def weight(shape, kind, seed):
    if kind in ("int4", "affine", "mxfp4_e2m1"):
        values, axis = random(shape, "float32", seed), len(shape) - 2
        return nm.quantize(values, kind.replace("affine", "int8"), axis=axis)
    return random(shape, kind, seed)


PAIRS = [(name, name) for name in ("float32", "float16", "bfloat16", "float64", "int8", "int32")]
PAIRS += [("uint8", "uint8"), ("complex64", "float32"), ("float16", "int8")]
PAIRS += [("float32", name) for name in ("int4", "affine", "mxfp4_e2m1")]


@settings(max_examples=120)
@given(
    batch=st.sampled_from(
        [((3,), (3,)), ((1,), (2,)), ((2, 1), (2, 3)), ((2, 3), (3,)), ((3, 2), (3, 2))]
    ),
    m=st.sampled_from([1, 3, 4, 9, 33]),
    k=st.sampled_from([3, 32, 70, 257, 1100]),
    n=st.sampled_from([1, 5, 16, 48, 56, 144]),
    types=st.sampled_from(PAIRS),
    a_layout=layouts,
    by_rows=st.booleans(),
    seed=seeds,
)
def test_batches_on_the_cpu(isa, batch, m, k, n, types, a_layout, by_rows, seed):  # noqa: F811
    a = laid_out(random((*batch[0], m, k), types[0], seed), a_layout)
    b = weight((*batch[1], k, n), types[1], seed + 1)
    if by_rows and isinstance(b, np.ndarray):
        b = b.swapaxes(-1, -2).copy().swapaxes(-1, -2)
    assert_product(nm.matmul(a, b, device="emu"), a, b)
    with nm.prepare(b, device="emu") as layer, pickle.loads(pickle.dumps(layer)) as copy:
        assert_product(layer(a), a, b)
        assert_product(copy(a), a, b)


@pytest.mark.parametrize("types", PAIRS, ids="-".join)
@pytest.mark.parametrize("n", [1, 3])
def test_few_columns_run_as_the_transpose(types, n):
    a, b = random((2, 300, 256), types[0]), weight((256, n), types[1], 1)
    bias = random(n, "int8" if "int" in types[0] else "float32", 2)
    assert "b.T @ a.T" in nm.explain(a, b, device="emu").route
    assert "b.T @ a.T" not in nm.explain(a[0, :4], b, device="emu").route
    result = nm.matmul(a, b, bias=bias, device="emu")
    assert result.flags.c_contiguous
    assert_product(result, a, b, bias=bias)
    with nm.prepare(b, bias=bias, device="emu") as layer:
        assert_product(layer(a, out=np.empty_like(result)), a, b, bias=bias)


def test_a_device_that_packs_its_weight_is_not_given_the_transpose():
    a, b = random((600, 256), "float16"), random((256, 1), "float16")
    assert "b.T" not in nm.explain(a, b, device="emu:rk3588").route


def test_short_rows_are_not_transposed():
    points, rotation = np.ones((200_000, 3), "f4"), np.eye(3, dtype="f4")
    assert "b.T" not in nm.explain(points, rotation, device="emu").route


def test_a_refused_transpose_leaves_the_product_as_it_is():
    class Narrow(Toy):
        reads_in_place = True

        def check(self, mode, b):
            if b.shape[1] > 100:
                raise nm.UnsupportedError("N is over 100")

    a, b = random((600, 256), "float16"), random((256, 2), "float16")
    with nm.device(Narrow()) as device:
        assert "b.T" not in nm.explain(a, b, device=device).route
        assert_product(nm.matmul(a, b, device=device), a, b)


def test_a_batch_of_small_int4_matrices_is_one_weight():
    a, b = random((9, 2, 8), "int8"), (random((9, 8, 4), "int8") >> 4).astype(by_name("int4"))
    with nm.device(CpuBackend()) as device, nm.prepare(b, device=device) as layer:
        assert_product(layer(a), a, b)
        assert layer.device.stats()["weights"] == 1
