import pickle
import tracemalloc

import numpy as np
import pytest

import npumat as nm
from emu._cpu.backend import CpuBackend
from emu._cpu.virtual_product import product
from npumat import _kernels
from npumat._dtypes import by_name
from npumat._kernels import loader
from tests.emu.cpu.test_products import integers
from tests.npumat.kernels.test_elementwise import VIEWS
from tests.operands import coded

MODES = CpuBackend().modes()


def operand(name, shape):
    """Small whole numbers as a mode takes them, summed over axis 0, and their values."""
    values = integers(shape, np.float32, -4, 5)
    if name.startswith(("offset_", "nvfp4")):
        q = coded(name.removeprefix("offset_"), shape[::-1]).T
        return q, q.dequantize()
    if name.startswith(("affine_", "mx")):
        options = {} if name.startswith("mx") else {"group_size": 32, "symmetric": False}
        q = nm.quantize(values, name.removeprefix("affine_"), axis=0, **options)
        return q, q.dequantize()
    return values.astype(by_name("int8" if name == "int4" else name)), values


def values_of(b):
    return b if isinstance(b, np.ndarray) else b.dequantize()


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("keep", [False, True])
def test_every_mode_multiplies_and_reads_back(isa, mode, keep):
    for m, k, n in ((1, 1, 1), (2, 32, 9), (3, 77, 70), (25, 161, 67)):
        (a, a_values), (b, b_values) = operand(mode.a, (m, k)), operand(mode.b, (k, n))
        if "fast" in mode.strategies:  # so that rounding loses nothing
            a[:, ::32] = a_values[:, ::32] = 127
        weight = CpuBackend().load(mode, b, keep=keep)
        out = np.full((m, n), 77, mode.c)
        weight.multiply(a, out)
        inexact = mode.b.startswith(("affine_", "offset_", "nvfp4")) * np.abs(a_values).max() / 4
        np.testing.assert_allclose(out, a_values @ b_values, rtol=0, atol=1e-3 * inexact)
        weight.close()
        assert np.array_equal(values_of(weight.read()), values_of(b))


@pytest.mark.parametrize(
    "mode", [m for m in MODES if not {"auto", "fast"} & {*m.strategies}], ids=str
)
def test_the_reference_modes_use_none_of_our_c(mode):
    (a, _), (b, _) = operand(mode.a, (40, 100)), operand(mode.b, (100, 50))
    weight = CpuBackend().load(mode, b, keep=True)
    loader.native.cache_clear()
    weight.multiply(a, np.empty((40, 50), mode.c))
    assert loader.native.cache_info().misses == 0


@pytest.mark.parametrize("order", "CF")
def test_only_a_kept_weight_is_a_copy(order):
    b = np.ones((100, 100), np.float16, order=order)
    mode = next(mode for mode in MODES if mode.b == "float16")
    assert np.shares_memory(CpuBackend().load(mode, b, keep=False).read(), b)
    assert not np.shares_memory(CpuBackend().load(mode, b, keep=True).read(), b)


@pytest.mark.parametrize("name", ["float16", "int8", "int4", "affine_int4", "mxfp4_e2m1"])
def test_a_kept_weight_stays_packed(name):
    mode = next(mode for mode in MODES if mode.b == name)
    b, _ = operand(name, (1024, 512))
    packed = {"float16": 2, "int8": 1}.get(name, 0.5) * 1024 * 512
    if not isinstance(b, np.ndarray):
        packed += b.scales.nbytes
    tracemalloc.start()
    weight = CpuBackend().load(mode, b, keep=True)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert packed <= weight.nbytes <= held <= 1.15 * packed


@pytest.mark.parametrize("regular", [True, False])
@pytest.mark.parametrize("m", [1, 30])
def test_scattered_groups(isa, regular, m):
    rng, k, n = np.random.default_rng(0), 128, 16
    groups = rng.permutation(k) // 32 if regular else rng.integers(0, 4, k)
    w = nm.AffineArray.from_gptq(
        integers((k // 8, n), np.int32, -(2**31), 2**31),
        integers((4, n // 8), np.int32, 0, 2**31) & 0x77777777,
        (2.0 ** rng.integers(-2, 3, (4, n))).astype(np.float16),
        groups.astype(np.int32),
    )
    a = integers((m, k), np.float32)
    expected = a @ w.dequantize().T
    assert np.array_equal(nm.matmul(a, w.T, device="emu"), expected)
    with nm.prepare(w.T, device="emu") as layer, pickle.loads(pickle.dumps(layer)) as copy:
        assert np.array_equal(layer(a), expected)
        assert np.array_equal(copy(a), expected)


@pytest.mark.parametrize("axis", [None, 0])
def test_one_scale_for_a_layer_or_a_channel(isa, axis):
    w = nm.quantize(integers((70, 20), np.float32), "int8", axis=axis, symmetric=False)
    a = integers((1, 70), np.float32)
    np.testing.assert_allclose(nm.matmul(a, w, device="emu"), a @ w.dequantize(), atol=0.1)


def test_residue_first_sums_the_partial_tile_apart():
    a = np.array([2**15, 2**15, *[1] * 32], np.float16)
    b = np.array([2**15, -(2**15), *[1] * 32], np.float16)  # 2^30 would swallow any 1 added to it
    assert nm.matmul(a, b, strategy="residue_first", device="emu") == 32


def test_it_describes_its_kernels_and_takes_no_options():
    assert CpuBackend().describe()["kernels"] == _kernels.describe()
    assert not any("tensor_core" in mode.strategies for mode in MODES)
    with pytest.raises(TypeError, match="cores"):
        nm.device("emu", cores=[0])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("int8", "int8"),
        ("uint8", "uint8"),
        ("uint8", "int8"),
        ("float16", "float16"),
        ("bfloat16", "bfloat16"),
        ("float32", "int8"),
        ("float16", ">f2"),
    ],
)
def test_the_product_for_virtual_runtimes(isa, left, right):
    a = integers((14, 600), np.int16, 100, 128 if left == "int8" else 256).astype(by_name(left))
    b = integers((600, 9), np.int16, 100, 256 if right == "uint8" else 128).astype(by_name(right))
    expected = a.astype(np.float64) @ b.astype(np.float64)
    for view in VIEWS.values():
        found = product(view(a), view(b))
        assert found.dtype == (np.int32 if "int" in left else np.float32)
        assert np.array_equal(found, expected)
    assert product(a[:0], b).shape == (0, 9)
    assert np.array_equal(product(a[:, :0], b[:0]), np.zeros((14, 9)))
    with pytest.raises(ValueError, match="do not multiply"):
        product(a, a)
