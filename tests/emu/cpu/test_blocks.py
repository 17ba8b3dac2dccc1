"""The kernel of compute="fast" against its twin, and the epilogue of every kernel."""

import numpy as np
import pytest

from emu._cpu import blocks, products
from emu._cpu.backend import CpuBackend
from npumat import _kernels
from npumat._dtypes import by_name
from npumat._kernels.loader import native
from npumat._quant import decode_rows, wrap_rows
from npumat._quant.formats import FORMATS
from tests.emu.cpu.test_products import assert_close, integers, multiply, quantized
from tests.npumat.kernels.test_elementwise import FLOATS, assert_same
from tests.operands import random, with_outliers

pytestmark = pytest.mark.rig
in_c = pytest.mark.skipif(_kernels.describe() == "numpy", reason="the C kernels are not in use")

# Each side of a block, a panel, a tile of rows and a chunk of blocks.
SHAPES = [(1, 1, 1), (1, 257, 33), (2, 31, 5), (7, 200, 64), (16, 1100, 31), (35, 70, 97)]
WEIGHTS = [
    ("int4", 32, "float16", False),
    ("int4", 96, "bfloat16", True),
    ("int4", 2048, "float32", True),
    ("int8", 32, "float16", True),
    ("int8", 64, "float32", False),
    ("int8", 2048, "bfloat16", False),
    ("mxfp4_e2m1",),
    ("mxint8",),
    ("uint4", 32, "float32"),
    ("uint4", 64, "bfloat16"),
    ("uint8", 32, "float16"),
    ("int8", 16, "float32", False),
    ("nvfp4",),
]


def loaded(b):
    operand = FORMATS[b.format].operand
    [mode] = (x for x in CpuBackend().modes() if x.b == operand and "fast" in x.strategies)
    return CpuBackend().load(mode, wrap_rows(b).T, keep=True)


def fast_product(a, b):
    return multiply(lambda a, b, out: loaded(b).multiply(a, out), a, b, len(b.data))


def check(a, b):
    """Only the order of the float sums may differ from the twin's."""
    values, factors = blocks.round_blocks(a)
    found, weights = fast_product(a, b), decode_rows(b, np.float64)
    if b.zero_points is None:
        assert_close(found, values * factors.astype(np.float64), weights)
    else:  # their share is summed apart
        bound = np.abs(a) @ np.full_like(weights, 512).T * 2.0**-21
        assert (np.abs(found - values @ weights.T * factors) <= bound).all()


@pytest.mark.parametrize("weight", WEIGHTS, ids=str)
def test_it_agrees_with_the_twin_and_reads_back(isa, weight):
    for m, k, n in SHAPES:
        b = quantized(weight[0], n, k, *weight[1:])
        check(with_outliers((m, k)), b)
        assert np.array_equal(loaded(b).read().dequantize().T, decode_rows(b))


def test_more_rows_than_a_slab(isa):
    check(with_outliers((50, 8200)), quantized("int4", 3, 8200, zeros=False))


@pytest.mark.parametrize(
    ("format", "byte"),
    [
        *[("int8", 0x80), ("int8", 0x7F), ("int4", 0x88), ("int4", 0x77), ("mxfp4_e2m1", 0x77)],
        *[("uint8", 0xFF), ("uint8", 0), ("uint4", 0xFF), ("nvfp4", 0x77)],
    ],
)
@pytest.mark.parametrize("m", [1, 18])
def test_the_largest_codes_saturate_nothing(isa, format, byte, m):
    b = quantized(format, 8, 64, zeros=False)
    b.data[:] = byte
    for sign in (1, -1):
        check(np.full((m, 64), sign * 127, np.float32), b)


def test_rows_at_the_ends_of_float32(isa):
    a = random((5, 70), "float32") * np.float32([0, 1e-42, 1e-36, 1e36, 1])[:, None]
    a[4, :32] *= 1e-30
    b = quantized("int4", 8, 70, zeros=False)
    expected = a.astype(np.float64) @ decode_rows(b, np.float64).T
    errors = np.linalg.norm(fast_product(a, b) - expected, axis=1)
    assert (errors <= 0.02 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("size", [1e-3, 1e-20])
def test_a_small_row_does_not_overflow_on_large_weights(isa, size):
    b = quantized("int8", 2, 512, 64, "float32", zeros=False)
    b.data[:], b.scales[:] = 100, 1e34
    np.testing.assert_allclose(fast_product(np.full((1, 512), size, "f4"), b), 512e36 * size, 1e-3)


def test_the_first_and_last_mx_scales(isa):
    b = quantized("mxfp4_e2m1", 3, 32)
    b.data[:], b.scales[:, 0] = 0x22, (0, 254, 255)
    found = fast_product(np.float32([[1] + [0] * 31]), b)
    np.testing.assert_allclose(found, [[2.0**-127, 2.0**127, np.nan]], rtol=1e-5)


@in_c
def test_panels_outlive_a_change_of_instruction_set():
    a, b = with_outliers((3, 70)), quantized("int4", 40, 70)
    weight, found = loaded(b), np.empty((2, 3, 40), np.float32)
    weight.multiply(a, found[0])
    with _kernels.forced("portable"):
        weight.multiply(a, found[1])
    np.testing.assert_allclose(found[1], found[0], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("result", FLOATS)
@pytest.mark.parametrize("kind", ["float16", "int8", "int4", "fast"])
@pytest.mark.parametrize("isa", _kernels.instruction_sets()[1:], indirect=True)
def test_an_epilogue_in_the_kernel_is_one_after_it(isa, kind, result):
    for m, k, n in ((1, 40, 7), (4, 64, 37), (37, 70, 101), (170, 33, 20)):
        a = integers((m, k), np.int8) if kind == "int8" else random((m, k), "float32")
        b = quantized("int4", n, k) if kind in ("int4", "fast") else integers((n, k), by_name(kind))
        rows, columns, bias = (random((size,), "float32", 3) for size in (m, n, n))
        sums = np.empty((m, n), np.int32 if kind == "int8" else np.float32)
        out = np.empty((m, n), by_name(result))
        if kind == "fast":
            loaded(b).multiply(a, sums)
            assert loaded(b).multiply_scaled(a, rows, columns, bias, out)
            assert not loaded(b).multiply_scaled(a, rows * 1e20, columns, bias, out)
        elif products.kernel_product(a, b, sums, None):
            assert products.kernel_product(a, b, out, (result, rows, columns, bias))
        else:
            assert m > 4
            continue
        with np.errstate(over="ignore"):
            expected = (sums.astype(np.float32) * rows[:, None] * columns + bias).astype(out.dtype)
        assert_same(out, expected)


@in_c
def test_the_kernel_checks_its_arguments():
    kernels, a, out = native("linear"), np.ones((2, 64), "f4"), np.empty((2, 40), "f4")
    b = blocks.pack(kernels, quantized("int4", 40, 64))
    for message, epilogue, change in [
        ("no integer codes", None, {"operand": "float16"}),
        ("panels has the wrong shape", None, {"operand": "affine_int8"}),
        ("panels has the wrong shape", None, {"data": b.data[:1]}),
        ("scales has the wrong shape", None, {"group_size": 64}),
        ("zero_points has the wrong shape", None, {"zero_points": b.zero_points[:, 1:]}),
        ("zero_points has the wrong item size", None, {"operand": "offset_uint4"}),
        ("no vectors of 5 lanes", None, {"lanes": 5}),
        ("out has the wrong item size", ("float16", None, None, None), {}),
        ("bias has the wrong shape", ("float32", None, None, a[0]), {}),
    ]:
        with pytest.raises(ValueError, match=message):
            kernels.multiply_blocks(a, out, epilogue, *b._replace(**change))
