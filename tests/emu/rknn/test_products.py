"""The numbers that the virtual librknnrt gives, in sound modes and in broken ones."""

import itertools

import numpy as np
import pytest

from tests.emu.rknn.api import NATIVE, NORMAL, TRANSPOSED, Matmul, virtual

TYPES = {
    "rk3588": (1, 2, 3, 4, 9, 10),
    "rk3576": (1, 2, 4, 5, 7, 8, 11, 12),
    "rk3562": (1, 2, 4, 8, 15),
    "rk3566": (1, 2),
    "rk3568": (1, 2),
}


def complaint(runtime):
    (text,) = runtime.misuse
    return text


@pytest.mark.parametrize(("chip", "type_"), [(c, t) for c, types in TYPES.items() for t in types])
def test_every_type_in_every_sound_layout(chip, type_):
    runtime = virtual(chip)
    b_layouts = (
        [NATIVE] + [NORMAL] * (type_ in (1, 2, 3, 4, 7)) + [TRANSPOSED] * (type_ in (1, 2, 4))
    )
    for b, ac, m in itertools.product(b_layouts, (NORMAL, NATIVE), (1, 19)):
        matmul = Matmul(runtime, (m, 96, 128), type=type_, B_layout=b, AC_layout=ac)
        assert matmul.load().is_right(), (b, ac, m)
        matmul.close()
    assert runtime.report() == []


@pytest.mark.parametrize("chip", TYPES)
def test_k_segments_and_pieces_of_b(chip):
    runtime = virtual(chip)
    for type_, b in (1, NATIVE), (2, NORMAL), (2, TRANSPOSED):
        matmul = Matmul(runtime, (2, 8192 + 96, 96), type=type_, B_layout=b, AC_layout=NATIVE)
        assert matmul.load().is_right()
        matmul.close()
    assert runtime.report() == []


@pytest.mark.parametrize(("type_", "value", "limit"), [(3, 127, 127), (10, -8, 32767)])
def test_narrow_sums_saturate(type_, value, limit):
    matmul = Matmul(virtual(), (1, 512, 64), type=type_)
    matmul.load(A=np.full((1, 512), value), B=np.full((512, 64), value))
    assert (matmul.result() == limit).all()


def test_float16_output_with_normal_rows_loses_later_segments():
    runtime = virtual()
    matmul = Matmul(runtime, (2, 8224, 16), type=4)
    matmul.load(A=np.full((2, 8224), 0.25), B=np.ones((8224, 16)))
    assert matmul.result()[:, 0].tolist() == [2056, 2048]
    assert "row 0 only" in complaint(runtime)


@pytest.mark.parametrize(
    ("chip", "shape", "fields", "words"),
    [
        ("rk3588", (2048, 64, 16), {"type": 1}, "overflows a register"),
        ("rk3576", (16384, 32, 16), {"type": 1, "AC_layout": NATIVE}, "overflow a register"),
        ("rk3588", (1, 8224, 64), {"type": 10}, "narrow partial sums"),
        ("rk3576", (4, 64, 64), {"type": 5, "B_layout": NORMAL}, "wrong tiles"),
        ("rk3588", (4, 64, 64), {"AC_layout": 2}, "uses them as normal"),
    ],
)
def test_broken_modes_succeed_with_wrong_numbers_and_one_warning(chip, shape, fields, words):
    runtime = virtual(chip)
    matmul = Matmul(runtime, shape, **fields).load()
    assert not matmul.is_right()
    assert not matmul.is_right()
    assert words in complaint(runtime)


@pytest.mark.parametrize(
    "fields", [{"type": 2, "B_quant_type": 2}, {"type": 9, "B_quant_type": 4, "group_size": 64}]
)
def test_int8_with_scales_gives_zeros(fields):
    runtime = virtual()
    matmul = Matmul(runtime, AC_layout=NATIVE, **fields).load()
    assert matmul.set_scales([1.0] * 64) == 0
    assert not matmul.result().any()
    assert "all zeros" in complaint(runtime)


def test_per_layer_scales_and_zero_points_change_nothing():
    runtime = virtual()
    matmul = Matmul(runtime, type=3).load()
    assert matmul.set_scales([0.5], zero_point=3) == 0
    assert matmul.is_right()
    assert ["no effect" in text for text in runtime.misuse] == [True, True]


def test_per_channel_int8_output_keeps_only_the_ratios_of_scales():
    matmul = Matmul(virtual(), type=3, B_quant_type=2).load()
    assert matmul.set_scales([8.0, 2.0] * 32) == 0
    assert np.array_equal(matmul.result(), matmul.exact() // ([1, 4] * 32))
    scale = matmul.ffi.new("float *")
    assert matmul.lib.rknn_matmul_get_quant_params(matmul.ctx, matmul.params, scale) == 0
    assert scale[0] == 8 / 16384
    matmul.params.zp[5] = 1
    assert matmul.lib.rknn_matmul_get_quant_params(matmul.ctx, matmul.params, scale) == -5


@pytest.mark.parametrize(("quant", "group_size"), [(2, 0), (4, 32)])
def test_int4_weights_take_float16_scales(quant, group_size):
    runtime = virtual("rk3576")
    fields = {"B_quant_type": quant, "group_size": group_size, "AC_layout": NATIVE}
    matmul = Matmul(runtime, type=7, **fields).load()
    scales = matmul.rng.uniform(0.1, 1, (2 if group_size else 1, 64))
    assert matmul.set_scales(scales.ravel()) == 0
    weights = matmul.values["B"] * scales.astype(np.float16).repeat(64 // len(scales), axis=0)
    np.testing.assert_allclose(matmul.result(), matmul.values["A"] @ weights, atol=1e-5)
    assert not runtime.misuse
    assert matmul.set_scales([1.0] * (scales.size + 1)) == -1
    assert "overrun" in complaint(runtime)


@pytest.mark.parametrize("fault", ["zeros", "flush_subnormals"])
def test_faults_that_change_numbers(fault):
    runtime = virtual()
    matmul = Matmul(runtime, type=1).load(A=np.full((4, 64), 2.0**-20), B=np.ones((64, 64)))
    assert matmul.is_right()
    setattr(runtime.faults, fault, True)
    assert not matmul.result().any()


def test_each_shape_has_its_own_a_and_c_but_one_native_b():
    runtime, shapes = virtual(), [(1, 64, 32), (7, 64, 32)]
    matmul = Matmul(runtime, shapes).load("B")
    assert matmul.bind("A") == -1
    assert "no shape is selected" in runtime.misuse.pop()
    assert matmul.select(shapes[0]) == 0
    assert matmul.load("AC").is_right()
    assert matmul.select(shapes[1]) == 0
    assert matmul.run() == -1
    assert "A is not bound for the shape 7x64x32" in runtime.misuse.pop()
    assert matmul.load("AC").is_right()
    assert matmul.select(shapes[0]) == 0
    matmul.write("A")
    assert matmul.is_right()


def test_shapes_may_shrink_only_with_a_transposed_b():
    runtime, shapes = virtual(), [(2, 128, 128), (2, 96, 64)]
    assert Matmul(runtime, shapes, B_layout=NATIVE).status == -5
    matmul = Matmul(runtime, shapes, B_layout=TRANSPOSED)
    for shape in shapes:
        assert matmul.select(shape) == 0
        assert matmul.load().is_right()


@pytest.mark.parametrize("b_layout", [NORMAL, NATIVE, TRANSPOSED])
def test_shapes_may_grow_in_k_and_n(b_layout):
    runtime, shapes = virtual(), [(1, 64, 32), (4, 128, 64)]
    matmul = Matmul(runtime, shapes, B_layout=b_layout)
    for shape in shapes + shapes:
        assert matmul.select(shape) == 0
        assert matmul.load().is_right()
    assert not runtime.misuse
