"""The layout kernels, against index formulas."""

import itertools

import numpy as np
import pytest

from npumat._kernels.loader import native
from rknpu._host import layout
from tests.operands import laid_out
from tests.support import require

pytestmark = pytest.mark.rig

GUARD = 64
TILES = [
    ("int8", (32, 32), False),
    ("int8", (16, 32), False),
    ("int8", (64, 32), True),
    ("int8", (16, 32), True),
    ("int8", (8, 32), True),
    ("uint16", (16, 32), False),
    ("uint16", (8, 32), False),
    ("uint16", (8, 16), False),
]


def values(rows, columns, dtype, nibbles=False):
    low, high = (-8, 8) if nibbles else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng([rows, columns]).integers(low, high, (rows, columns), dtype)


def scattered(x, index, count, nibbles):
    """The bytes of `count` elements, all zero but for `x` at `index`."""
    flat = np.zeros(count, x.dtype)
    flat[index] = x
    raw = flat.view(np.uint8)
    return raw[::2] % 16 + raw[1::2] % 16 * 16 if nibbles else raw


def assert_writes(expected, write):
    memory = np.full(expected.size + 2 * GUARD, 0xA5, np.uint8)
    write(memory[GUARD:-GUARD])
    assert np.array_equal(memory[GUARD:-GUARD], expected)
    assert set(memory[:GUARD]) == set(memory[-GUARD:]) == {0xA5}


def arrangements(x):
    yield from (laid_out(x, name) for name in ("c", "fortran", "stepped", "reversed"))
    yield np.pad(x, 3)[3:-3, 3:-3]
    yield np.pad(x.T, 3)[3:-3, 3:-3].T


@pytest.mark.parametrize(("dtype", "tile", "nibbles"), TILES)
def test_pack_b(isa, dtype, tile, nibbles):
    tile_n, tile_k = tile
    for rows, columns in (1, 1), (1, 5), (7, 1), (64, 64), (33, 530), (530, 70):
        b = values(rows, columns, dtype, nibbles)
        k, n = (-(-rows // tile_k) + rows % 2) * tile_k, (-(-columns // tile_n) + rows % 2) * tile_n
        i, j = np.indices(b.shape)
        index = (j // tile_n * (k // tile_k) + i // tile_k) * tile_n * tile_k
        expected = scattered(b, index + j % tile_n * tile_k + i % tile_k, k * n, nibbles)
        for given in arrangements(b):
            assert_writes(expected, lambda out: layout.pack_b(given, out, k, n, tile, nibbles))  # noqa: B023
        whole = layout.unpack_b(expected, k, n, tile, b.dtype, nibbles)
        assert np.array_equal(whole, np.pad(b, [(0, k - rows), (0, n - columns)]))


@pytest.mark.parametrize(
    ("dtype", "group", "nibbles"),
    [
        *((dtype, group, False) for dtype in ("int8", "uint16") for group in (4, 8, 16, 96)),
        ("int8", 32, True),
        ("int8", 96, True),
    ],
)
def test_pack_a(isa, dtype, group, nibbles):
    for (rows, m), columns in itertools.product([(1, 1), (3, 4), (70, 128)], [1, 37, 64, 96]):
        a = values(rows, columns, dtype, nibbles)
        i, j = np.indices(a.shape)
        expected = scattered(a, (j // group * m + i) * group + j % group, m * 96, nibbles)
        for given in arrangements(a):
            assert_writes(expected, lambda out: layout.pack_a(given, out, m, 96, group, nibbles))  # noqa: B023


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("group", [2, 4, 8, 64])
@pytest.mark.parametrize("dtype", ["float32", "int32", "int16"])
def test_unpack_c(isa, dtype, group, add):
    for (rows, m), columns in itertools.product([(1, 1), (3, 4), (70, 128)], [1, 37, 64]):
        c = values(1, m * 64, "int16")[0].astype(dtype)
        i, j = np.indices((rows, columns))
        out = np.full((rows + 2, columns + 2), 5, dtype.replace("16", "32"))
        expected = out.copy()
        expected[1:-1, 1:-1] *= add
        expected[1:-1, 1:-1] += c[(j // group * m + i) * group + j % group]
        layout.unpack_c(c, group, m, out[1:-1, 1:-1], add)
        assert np.array_equal(out, expected)


@pytest.mark.parametrize("misalignment", [0, 16])
@pytest.mark.parametrize(("dtype", "tile"), [("int8", (32, 32)), ("uint16", (16, 32))])
def test_a_b_large_enough_for_threads_and_streaming(isa, dtype, tile, misalignment):
    b = values(2048, 1056, dtype)
    expected = b.reshape(-1, tile[1], 1056 // tile[0], tile[0]).transpose(2, 0, 3, 1).ravel()
    for given in b, np.asfortranarray(b):
        memory = np.zeros(b.nbytes + 128, np.uint8)
        out = memory[-memory.ctypes.data % 64 + misalignment :][: b.nbytes]
        layout.pack_b(given, out, *b.shape, tile, False)
        assert np.array_equal(out.view(dtype), expected)


def test_opposite_infinities_add_without_a_warning(isa):
    out = np.full((1, 4), np.inf, np.float32)
    layout.unpack_c(-out[0], 4, 1, out, True)
    assert np.isnan(out).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 65504])
def test_packing_finds_nan_and_inf(isa, value):
    for place in (0, 0), (69, 299), (33, 130):
        x = np.ones((70, 300), np.float16)
        x[place] = value
        for given in arrangements(x):
            raw = np.empty(96 * 320 * 2, np.uint8)
            assert layout.pack_b(given, raw, 96, 320, (16, 32), False) is (value != 65504)
            assert layout.pack_a(given, raw, 96, 320, 8, False) is (value != 65504)


def test_the_c_kernels_refuse_what_would_overrun():
    require(native("layout", "rknpu._host"), "the C kernels are not built")
    x, raw, out = np.zeros((32, 32), np.int8), np.zeros(1024, np.uint8), np.zeros((4, 8), np.int32)
    for message, call in [
        ("wrong size", lambda: layout.pack_b(x, raw[1:], 32, 32, (32, 32), False)),
        ("cover b", lambda: layout.pack_b(x, raw, 64, 16, (16, 32), False)),
        ("tile", lambda: layout.pack_b(x, raw, 32, 32, (0, 32), False)),
        ("cover a", lambda: layout.pack_a(x, raw, 16, 64, 16, False)),
        ("cover a", lambda: layout.pack_a(x, raw, 32, 32, 0, False)),
        ("smaller", lambda: layout.unpack_c(out[0], 4, 4, out, False)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
