import numpy as np
import pytest

from emu._cpu import blas, products
from npumat import _kernels
from npumat._dtypes import by_name
from npumat._kernels.loader import native
from npumat._quant import QuantizedRows, decode_rows
from npumat._quant.packing import pack_codes, unpack
from tests.npumat.kernels.test_elementwise import FLOATS, VIEWS
from tests.operands import CODED

# Each side of every tile, step and block; the last has more groups than a window.
SHAPES = [
    (1, 1, 1),
    (1, 256, 8),
    (2, 33, 5),
    (3, 200, 131),
    (5, 129, 7),
    (8, 64, 16),
    (13, 31, 25),
    (21, 300, 13),
    (33, 1100, 14),
    (163, 70, 101),
    (1, 2247, 6),
]
MX = ("mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4_e2m1", "mxint8")
rig = pytest.mark.rig


def multiply(product, a, b, n):
    """The product, computed inside a frame that must stay as it was."""
    frame = np.full((len(a) + 2, n + 3), 77, np.int32 if a.dtype == np.int8 else np.float32)
    out = frame[1:-1, 1:-2]
    product(a, b, out)
    result = out.copy()
    out[...] = 77
    assert (frame == 77).all()
    return result


def integers(shape, dtype, low=-128, high=128):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64).T


def assert_close(found, a, b):
    bound = exact(np.abs(a), np.abs(b)) * 2.0**-23 * (4 + a.shape[1] ** 0.5)
    assert (np.abs(found - exact(a, b)) <= bound).all()


def quantized(format, n, k, group=32, scale_type="float16", zeros=True):
    rng = np.random.default_rng([n, k])
    four = format in ("int4", "uint4", "mxfp4_e2m1", "nvfp4")
    data = rng.integers(0, 256, (n, (k + 1) // 2 if four else k), np.uint8)
    if format == "nvfp4":
        group, scale_type, zeros = 16, "float32", False
    shape = (n, -(-k // group))
    if format.startswith("mx"):
        data &= 0x3F if "fp6" in format else 0xBF if "fp8" in format else 0xFF  # finite
        return QuantizedRows(format, data, rng.integers(120, 130, shape, np.uint8), None, k, 32)
    scales = rng.uniform(-2, 2, shape).astype(by_name(scale_type))
    limit = 8 if four else 128
    zero_points = rng.integers(-limit, limit, shape, np.int8) if zeros else None
    if format.startswith("uint"):
        zero_points = rng.uniform(-limit, limit, shape).astype(scales.dtype)
    return QuantizedRows(format, data, scales, zero_points, k, group)


@rig
@pytest.mark.parametrize("name", [*FLOATS, "int8"])
@pytest.mark.parametrize("order", "CF")
def test_dense_products_of_whole_numbers_are_exact(isa, name, order):
    for m, k, n in SHAPES:
        a = integers((m, k), np.int8 if name == "int8" else np.float32)
        b = np.asarray(integers((n, k), by_name(name)), order=order)
        found = multiply(products.dense_product, a, b, n)
        assert np.array_equal(found, exact(a, b)), (m, k, n)


@pytest.mark.parametrize("name", ["float32", "float16", "int8"])
@pytest.mark.parametrize("m", [1, 6, 40])
def test_dense_products_take_any_strides(isa, name, m):
    a = integers((m, 150), np.int8 if name == "int8" else np.float32)
    b = integers((131, 150), name)
    views = [*VIEWS.values(), lambda x: np.broadcast_to(x[0], x.shape)]
    for x in (view(a) for view in views):
        for y in (view(b) for view in views):
            assert np.array_equal(multiply(products.dense_product, x, y, 131), exact(x, y))


@pytest.mark.parametrize("name", ["float16", "int8"])
@pytest.mark.parametrize("shape", [(2, 1030, 2100), (13, 2100, 2100), (700, 8200, 13)], ids=str)
def test_large_products_span_threads_panels_and_slabs(isa, name, shape):
    m, k, n = shape
    a = integers((m, k), np.int8 if name == "int8" else np.float32, -9, 9)
    b = integers((n, k), np.int8)
    expected = exact(a, b)
    for y in (b.astype(name), np.asfortranarray(b).astype(name)):
        assert np.array_equal(multiply(products.dense_product, a, y, n), expected)


@rig
@pytest.mark.parametrize("m", [1, 21])
@pytest.mark.parametrize(("x", "y"), [(-128, -128), (127, -128), (-128, 127), (127, 127)])
def test_int8_extremes_are_exact_at_the_longest_k(isa, m, x, y):
    k = 2**17 - 1
    for order in "CF":
        a, b = np.full((m, k), x, np.int8), np.full((2, k), y, np.int8, order=order)
        assert (multiply(products.dense_product, a, b, 2) == x * y * k).all()


@rig
def test_int4_products_are_exact(isa):
    for m, k, n in SHAPES:
        a, b = integers((m, k), np.int8), integers((n, k), np.int8, -8, 8)
        packed = pack_codes(b, "int4")
        assert np.array_equal(unpack(packed, "int4", k), b)
        assert np.array_equal(multiply(products.nibble_product, a, packed, n), exact(a, b))


@rig
@pytest.mark.parametrize("format", ["int4", "int8", *MX, *CODED])
def test_quantized_products(isa, format):
    for m, k, n in SHAPES:
        a = np.random.default_rng(k).standard_normal((m, k), np.float32)
        b = quantized(format, n, k)
        assert_close(multiply(products.quantized_product, a, b, n), a, decode_rows(b))


@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize("scale_type", FLOATS)
@pytest.mark.parametrize("zeros", [False, True])
def test_affine_groups_of_any_size(isa, format, scale_type, zeros):
    for group in (5, 16, 96, 128, 512, 1095):
        b = quantized(format, 9, 1095, group, scale_type, zeros)
        strided = b._replace(scales=np.asfortranarray(b.scales), data=VIEWS["padded"](b.data))
        for m in (1, 22):
            a = np.random.default_rng(m).standard_normal((m, 1095), np.float32)
            for rows, x in ((b, a), (strided, np.asfortranarray(a))):
                assert_close(multiply(products.quantized_product, x, rows, 9), a, decode_rows(b))


@rig
@pytest.mark.parametrize(("format", "scale_type"), [("uint4", "float16"), ("uint8", "bfloat16")])
@pytest.mark.parametrize("group", [5, 16, 64, 1095])
def test_each_weight_with_an_offset_has_its_decoded_value(isa, format, scale_type, group):
    b, picked = quantized(format, 9, 1095, group, scale_type), np.arange(0, 1095, 52)
    for rows in (picked[-1:], picked[:3], picked):
        found = multiply(products.quantized_product, np.eye(1095, dtype="f4")[rows], b, 9)
        np.testing.assert_array_equal(found, decode_rows(b).T[rows])


@rig
@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("scale", [0, 1, 127, 254, 255])
def test_every_mx_code_has_its_value(isa, format, scale):
    count = 16 if "fp4" in format else 64 if "fp6" in format else 256
    for k in (1, 32):
        data = np.zeros((count, (k + 1) // 2 if count == 16 else k), np.uint8)
        data[:, 0] = np.arange(count)
        b = QuantizedRows(format, data, np.full((count, 1), scale, np.uint8), None, k, 32)
        for m in (1, 21):
            found = multiply(products.quantized_product, np.ones((m, k), np.float32), b, count)
            np.testing.assert_array_equal(found[-1], decode_rows(b)[:, 0])


@rig
@pytest.mark.parametrize(("k", "group"), [(128, 128), (640, 256), (4352, 128), (512, 512)])
def test_one_row_by_int4_in_long_groups(isa, k, group):
    a = np.random.default_rng(k).standard_normal((1, k), np.float32)
    b = quantized("int4", 301, k, group)
    assert_close(multiply(products.quantized_product, a, b, 301), a, decode_rows(b))


@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize("m", [1, 5])
def test_huge_activations_by_tiny_scales_do_not_overflow(isa, format, m):
    a, b = np.full((m, 64), 3e38, np.float32), quantized(format, 5, 64, scale_type="float32")
    b = b._replace(scales=b.scales * np.float32(1e-30))
    assert_close(multiply(products.quantized_product, a, b, 5), a, decode_rows(b))


def test_the_padding_of_a_ragged_group_cannot_overflow(isa):
    data, scales = np.full((1, 3), 100, np.uint8), np.full((1, 1), 3e38, np.float32)
    b = QuantizedRows("int8", data, scales, np.full((1, 1), 100, np.int8), 3, 3)
    assert multiply(products.quantized_product, np.ones((1, 3), np.float32), b, 1) == 0


@rig
@pytest.mark.parametrize(("name", "tiny"), [("float16", 2.0**-24), ("bfloat16", 2.0**-133)])
@pytest.mark.parametrize("m", [1, 24])
def test_subnormals_are_kept(isa, name, tiny, m):
    for order in "CF":
        b = np.full((20, 70), tiny, by_name(name), order=order)
        assert (multiply(products.dense_product, np.ones((m, 70), "f4"), b, 20) == 70 * tiny).all()


@pytest.mark.parametrize(
    ("x", "y"),
    [(2.0**-130, 2.0**20), (2.0**20, 2.0**-130), (2.0**-64, 2.0**-64), (1 + 2.0**-20, 3)],
)
@pytest.mark.parametrize("place", [0, 600, -1])
def test_bfloat16_products_lose_no_small_value(isa, x, y, place):
    a, b = np.zeros((40, 700), np.float32), np.zeros((19, 700), by_name("bfloat16"))
    a[-1, place], b[-1, place] = x, y
    assert np.array_equal(multiply(products.dense_product, a, b, 19), exact(a, b))


@rig
@pytest.mark.parametrize("m", [3, 10, 40])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_value_spoils_only_its_row_or_column(isa, m, bad):
    a, b = np.ones((m, 77), np.float32), np.ones((19, 77), np.float16)
    a[1, -1] = b[17, -1] = bad
    expected = np.full((m, 19), 77.0)
    expected[1] = expected[:, 17] = bad
    for y in (b, np.asfortranarray(b)):
        np.testing.assert_array_equal(multiply(products.dense_product, a, y, 19), expected)
    found = multiply(products.quantized_product, a, quantized("int4", 19, 77), 19)
    assert np.array_equal(np.isfinite(found).sum(axis=1), np.where(np.arange(m) == 1, 0, 19))


@pytest.mark.parametrize(("a_bits", "b_bits"), [(1, 1), (20, 20), (28, 28), (55, 1), (2, 54)])
def test_int64_products_are_exact(a_bits, b_bits):
    a = integers((5, 100), np.int64, -(2**a_bits), 2**a_bits)
    b = integers((7, 100), np.int64, -(2**b_bits), 2**b_bits)
    out = np.empty((5, 7), np.int64)
    blas.int64_product(a, b, out)
    assert out.tolist() == (a.astype(object) @ b.astype(object).T).tolist()


@pytest.mark.skipif(_kernels.describe() == "numpy", reason="the C kernels are not in use")
def test_the_kernels_check_their_arguments():
    a, b, out = np.ones((2, 64), "f4"), np.ones((3, 64), "f2"), np.ones((2, 3), "f4")
    q, frozen = quantized("int4", 3, 64), np.broadcast_to(out, out.shape)
    unaligned = np.frombuffer(bytes(513), "f4", offset=1).reshape(2, 64)
    for message, name, x, y, place, *groups in [
        ("cannot take 'float8'", "float8", a, b, out),
        ("b has the wrong shape", "float16", a, b[:, 1:], out),
        ("b has the wrong item size", "float32", a, b, out),
        ("out has the wrong shape", "float16", a, b, out[:1]),
        ("a is not contiguous", "float16", a[:, ::-1], b, out),
        ("a is not aligned", "float16", unaligned, b, out),
        ("at most 2 axes", "float16", a[None], b, out),
        ("no size may be zero", "float16", a[:0], b, out[:0]),
        ("read-only", "float16", a, b, frozen),
        ("scales are missing", "affine_int4", a, q.data, out, None, "float16", None, 32),
        ("scales has the wrong", "affine_int4", a, q.data, out, q.scales, "float16", None, 64),
        ("offsets are missing", "offset_uint4", a, q.data, out, q.scales, "float16", None, 32),
        ("float32 scales", "nvfp4", a, q.data, out, q.scales, "float16", None, 16),
        ("group_size", "affine_int4", a, q.data, out, q.scales, "float16", None, 0),
    ]:
        with pytest.raises(ValueError, match=message):
            native("linear").multiply_rows(x, place, None, name, y, *groups)
