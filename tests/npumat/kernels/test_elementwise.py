import numpy as np
import pytest

from npumat import _kernels
from npumat._dtypes import by_name
from npumat._kernels.elementwise import convert, quantize_rows, round_to_half, scale_sums

pytestmark = pytest.mark.rig

FLOATS = ("float32", "float16", "bfloat16")
VIEWS = {
    "dense": lambda x: x,
    "padded": lambda x: np.pad(x, ((0, 0), (1, 2)))[:, 1:-2],
    "columns": np.asfortranarray,
    "reversed": lambda x: x[::-1].copy()[::-1],
    "reversed columns": lambda x: np.asfortranarray(x[:, ::-1])[:, ::-1],
    "sparse": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
}


def assert_same(found, expected):
    """Equal bit for bit, but for the payloads of NaNs."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    with np.errstate(all="ignore"):
        nan = np.isnan(expected)
        assert np.array_equal(np.isnan(found), nan)
    bits = f"u{found.itemsize}"
    assert np.array_equal(found.view(bits)[~nan], expected.view(bits)[~nan])


def cast(x, name):
    with np.errstate(all="ignore"):
        return x.astype(np.float32).astype(by_name(name))


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", FLOATS[1:])
def test_every_16_bit_value_converts(isa, source, target):
    x = np.arange(2**16, dtype=np.uint16).view(by_name(source))
    assert_same(convert(x, by_name(target)), cast(x, target))


@pytest.mark.parametrize("target", FLOATS[1:])
def test_narrowing_rounds_ties_to_even(isa, target):
    values = cast(np.arange(2**16, dtype=np.uint16).view(by_name(target)), "float32")
    with np.errstate(all="ignore"):
        ties = (values[:-1] / 2 + values[1:] / 2).view(np.uint32)
    edges = np.array([65520, 2.0**-25, 3.4e38], np.float32).view(np.uint32)
    ties = np.concatenate([ties, edges, np.array([0x7F800001, 0x7FFFFFFF], np.uint32)])
    x = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    assert_same(convert(x, by_name(target)), cast(x, target))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("float16", "float32"),
        ("float32", "bfloat16"),
        *((name, name) for name in ("int8", "float16", "float32", "float64")),
    ],
)
def test_any_order_converts_to_any_other(isa, source, target):
    rng = np.random.default_rng(0)
    for shape in ((131, 150), (1, 700), (700, 1), (3, 200)):
        x = rng.integers(-128, 128, shape).astype(by_name(source))
        for view in VIEWS.values():
            for out_view in VIEWS.values():
                out = out_view(np.zeros(shape, by_name(target)))
                assert convert(view(x), out.dtype, out) is out
                assert_same(out, x.astype(out.dtype))


def test_convert_stays_inside_out(isa):
    for view in VIEWS.values():
        frame = np.zeros((70, 90), np.float16)
        convert(view(np.ones((67, 85), np.float32)), frame.dtype, frame[1:68, 2:87])
        assert frame.sum(dtype=np.float32) == frame[1:68, 2:87].sum(dtype=np.float32) == 67 * 85


def test_convert_takes_unusual_arrays(isa):
    x = np.arange(3 * 80 * 70, dtype=np.float32).reshape(3, 80, 70) % 1000
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    repeated = np.broadcast_to(x[0, 0], (40, 70)), np.broadcast_to(x[0, 0, :, None], (70, 40))
    views = x.transpose(0, 2, 1), x.T, x[:, 1:], x.ravel()[::3], x.astype(">f4"), x[:0]
    for view in (*views, *repeated, unaligned, x[0, 0, 1, ...]):
        assert_same(convert(view, np.dtype(np.float16)), view.astype(np.float16))
        out = np.empty(view.shape, np.float16)
        assert_same(convert(view, out.dtype, out), view.astype(np.float16))
    assert convert(x, x.dtype) is x
    square = x[0, :70].copy()
    assert_same(convert(square.T, square.dtype, square), x[0, :70].T)


def test_large_arrays_convert_on_every_thread(isa):
    x = np.random.default_rng(0).standard_normal((601, 555), np.float32)
    for view in (x, x.T, x[:, 1:]):
        out = np.empty(view.shape, np.float16)
        assert_same(convert(view, out.dtype, out), view.astype(np.float16))


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64])
def test_wide_values_round_to_bfloat16_once(dtype):
    tie = 2**30 + 2**22
    x = np.array([tie + 1, tie, -tie - 1, tie + 2**23 - 1, 0], dtype)
    up = 2**30 + 2**23
    assert convert(x, by_name("bfloat16")).astype(np.float64).tolist() == [up, 2**30, -up, up, 0]


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("place", [0, 700, -1])
def test_round_to_half_reports_only_new_infinities(isa, name, place):
    x = np.full((33, 37), 65280, by_name(name))
    for value, overflows in ((np.inf, False), (np.nan, False), (-65536, True), (1e38, True)):
        x.flat[place] = value
        for view in (x, x.T):
            half, overflowed = round_to_half(view)
            assert overflowed is overflows
            assert_same(half, cast(view, "float16"))


def test_float16_overflows_from_65520(isa):
    assert not round_to_half(np.full(600, 65519.996, np.float32))[1]
    assert round_to_half(np.full(600, 65520, np.float32))[1]


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("k", [1, 7, 64, 131])
def test_quantize_rows_matches_its_twin(isa, name, k):
    x = np.random.default_rng(k).standard_normal((70, k)) * 100
    x[0], x[1, -1], x[2, 0] = 0, np.nan, -np.inf
    x = x.astype(by_name(name))
    with _kernels.forced("numpy"):
        expected = quantize_rows(x)
    assert_same(expected[1][:3], np.array([1, np.nan, np.nan], np.float32))
    assert not expected[0][:3].any()
    assert (np.abs(expected[0][3:]).max(axis=1) == 127).all()
    for view in VIEWS.values():
        codes, scales = quantize_rows(view(x))
        assert codes.flags.c_contiguous
        assert np.array_equal(codes, expected[0])
        assert_same(scales, expected[1])


def test_quantize_rows_rounds_ties_to_even(isa):
    codes, scales = quantize_rows(np.array([[127, 0.5, 1.5, 2.5, -0.5, -1.5]], np.float32))
    assert (codes.tolist(), scales.tolist()) == ([[127, 0, 2, 2, 0, -2]], [1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_quantize_rows_is_within_half_a_step_at_any_size(isa, dtype):
    peaks = [1.4e-45, 190 * 2.0**-149, 1e-40, 1.4e-36, 1, 3.4e38]
    peaks += [1e-300, 4e40] if dtype is np.float64 else []
    x = np.outer(peaks, np.linspace(-1, 1, 41)).astype(dtype)
    codes, scales = quantize_rows(x)
    steps = scales.astype(np.float64)[:, None]
    assert (np.abs(codes * steps - x) <= steps * 0.5001).all()
    assert (steps[:, 0] <= np.array(peaks) / 126.99 + 2.0**-149).all()


def test_quantize_rows_refuses_a_scale_beyond_float32():
    with pytest.raises(ValueError, match=r"1e\+300 is too large"):
        quantize_rows(np.array([[1.0, 2.0], [1e300, 0]]))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
@pytest.mark.parametrize("present", range(8))
def test_scale_sums_applies_each_factor(isa, dtype, present):
    rng = np.random.default_rng(present)
    c = rng.integers(-(2**31), 2**31, (5, 43)).astype(dtype)
    rows = rng.standard_normal(5, np.float32) if present & 1 else None
    columns = rng.standard_normal(43, np.float32) if present & 2 else None
    bias = rng.standard_normal(43, np.float32) * 1e9 if present & 4 else None
    expected = c.astype(np.float32) * (1 if rows is None else rows[:, None])
    expected = expected * (1 if columns is None else columns) + (0 if bias is None else bias)
    for out in (np.empty(c.shape, np.float32), c.view(np.float32)):
        assert scale_sums(c, rows, columns, bias, out)
        assert_same(out, expected)


@pytest.mark.parametrize("scale", [2.0**41, 2.0**-42, -(2.0**100), 2.0**-149])
def test_scale_sums_declines_scales_that_could_overflow(isa, scale):
    c, out, scales = np.ones((2, 2), np.int32), np.zeros((2, 2), "f4"), np.float32([1, scale])
    assert not scale_sums(c, scales, None, None, out)
    assert not scale_sums(c, None, scales, None, out)
    assert not out.any()
