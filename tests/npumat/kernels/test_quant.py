"""The C that quantises and decodes gives the bits of its NumPy twins."""

import numpy as np
import pytest

import npumat as nm
from npumat import _kernels
from npumat._dtypes import by_name
from npumat._kernels.loader import native
from npumat._quant import decode_rows
from npumat._quant.formats import MX_FORMATS, SCALE_MODES, SCALE_TYPES
from tests.npumat.quant.helpers import assert_same, assert_same_array
from tests.operands import CODED, coded
from tests.support import require

pytestmark = pytest.mark.rig
#: Shorter than a block, ragged, longer than the kernels' span, and enough for several threads.
SHAPES = [(3, 1), (2, 3, 33), (5, 2051), (70, 1024)]


def hard_floats(shape, dtype):
    """Rows of every magnitude, with ties, zeros of both signs, and a few NaN and inf."""
    rng = np.random.default_rng(0)
    reach = 20 if dtype == "float16" else 140
    x = rng.standard_normal(shape)
    x = np.where(rng.random(shape) < 0.5, np.round(x * 16) / 16, x)
    x *= 2.0 ** rng.integers(-reach, reach - 12, (*shape[:-1], 1))
    x.flat[5::3001], x.flat[70::4001] = np.nan, -np.inf
    with np.errstate(all="ignore"):
        return x.astype(by_name(dtype))


def check_against_twin(x, format, **options):
    q = nm.quantize(x, format, axis=-1, **options)
    values = q.dequantize()
    with _kernels.forced("numpy"):
        twin = nm.quantize(x, format, axis=-1, **options)
        assert_same_array(q, twin)
        assert_same(q._rows.data, twin._rows.data)
        assert_same(values, twin.dequantize())


@pytest.mark.parametrize("format", MX_FORMATS)
def test_mx(isa, format):
    for index, shape in enumerate(SHAPES):
        for dtype in SCALE_TYPES:
            check_against_twin(hard_floats(shape, dtype), format, scale_mode=SCALE_MODES[index])


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_affine(isa, format, symmetric):
    for shape, size in [*zip(SHAPES, [None, 3, 100, 32], strict=True), (SHAPES[2], None)]:
        for dtype in SCALE_TYPES:
            x = hard_floats(shape, dtype)
            check_against_twin(x, format, group_size=size, symmetric=symmetric)


@pytest.mark.parametrize("format", CODED)
def test_decoding_what_quantize_does_not_make(isa, format):
    for shape, size in zip(SHAPES, [None, 3, 100, 32], strict=True):
        for dtype in SCALE_TYPES:
            q = coded(format, shape, size, dtype)
            values = q.dequantize()
            with _kernels.forced("numpy"):
                assert_same(values, q.dequantize())


@pytest.mark.parametrize("format", MX_FORMATS)
def test_every_code_under_every_scale(isa, format):
    codes = np.broadcast_to(np.arange(256) % 2 ** MX_FORMATS[format].bits, (256, 256))
    scales = np.broadcast_to(np.arange(256)[:, None], (256, 8))
    q = nm.MXArray(codes, scales, format=format, axis=1)
    with np.errstate(over="ignore"):
        assert_same(q.dequantize(), q.dequantize(np.float64).astype(np.float32))


@pytest.mark.parametrize("dtype", [*SCALE_TYPES, "float64"])
def test_decoding_into_any_strides(isa, dtype):
    x = np.random.default_rng(0).standard_normal((2, 9, 40))
    rows = nm.quantize(x.astype(np.float16), "int4", axis=2, group_size=8, symmetric=False)._rows
    rows = rows._replace(group_index=np.arange(40, dtype=np.int32) % 5)
    with _kernels.forced("numpy"):
        expected = decode_rows(rows, by_name(dtype))
    for index, view in [(..., np.s_[:, :, :40]), (1, np.s_[1, :, 3:43]), (0, np.s_[0, ::-1, ::2])]:
        room = np.zeros((2, 9, 80), by_name(dtype))
        assert_same(decode_rows(rows.select(index), out=room[view]), expected[index])
        room[view] = 0
        assert not room.any()


def test_groups_in_activation_order_across_spans(isa):
    rng = np.random.default_rng(0)
    q = nm.quantize(rng.standard_normal((3, 1030)), "int4", axis=1, group_size=10, symmetric=False)
    groups = rng.permutation(1030).astype(np.int32) // 10
    expected = (q.codes - q.zero_points[:, groups]) * q.scales[:, groups]
    assert_same(decode_rows(q._rows._replace(group_index=groups)), expected)


@pytest.mark.parametrize(
    "changes",
    [
        {1: np.zeros((2, 3), np.uint8)},
        {2: "float64"},
        {3: np.ones((2, 1), np.float32)},
        {4: np.zeros((1, 2), np.int8)},
        {5: 0},
        {6: np.full(8, 2, np.int32)},
        {6: np.full(8, -1, np.int32)},
        {7: np.zeros((2, 16), np.float32)[:, ::2]},
    ],
)
def test_c_checks_what_it_is_given(changes):
    if _kernels.describe() == "numpy":
        pytest.skip("the C kernels are switched off or not built")
    require(native("quant"), "the quant kernels are not built")
    data, scales, out = np.zeros((2, 4), np.uint8), np.ones((2, 2), "f4"), np.ones((2, 8), "f4")
    sound = dict(enumerate([True, data, "float32", scales, None, 4, None, out]))
    with pytest.raises(ValueError, match=r"data|float32|scales|zero_points|group_|values"):
        native("quant").decode_affine(*(sound | changes).values())
    assert out.all()
    native("quant").decode_affine(*sound.values())
    assert not out.any()
