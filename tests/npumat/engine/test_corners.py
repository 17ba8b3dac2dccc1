"""Corners of the lowering and of prepared weights."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import npumat as nm
from npumat._dtypes import by_name
from npumat.backend import Mode
from tests.operands import random
from tests.toy import Toy, ToyWeight

ONE, HALF = np.ones((1, 1), np.int8), np.ones((1, 1), np.float16)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_a_float_call_does_not_round_a_prepared_integer_weight(dtype):
    b = np.array([[2**53 + 1]], dtype)
    with nm.prepare(b, device="emu") as layer:
        b[:] = 0
        assert layer(HALF).item() == 2.0**53
        assert copy.copy(layer)(ONE.view(np.uint8)).item() == 2**53 + 1
        assert layer(ONE.view(np.uint8)).item() == 2**53 + 1


@pytest.mark.parametrize("bias", [np.int64(2**63 - 1), np.uint64(2**63 + 5)])
def test_an_integer_bias_does_not_wrap_on_its_way_to_another_type(bias):
    assert nm.matmul(ONE, ONE, bias=bias, out_dtype="float32", device="emu").item() == 2.0**63
    assert nm.matmul(ONE, ONE, bias=bias, out_scale=1.0, device="emu").item() == 127


@pytest.mark.parametrize("bias", [1e300, 2.0**-40])
def test_a_float64_result_has_all_of_its_bias(bias):
    assert nm.matmul(HALF, HALF, bias=bias, out_dtype="float64", device="emu").item() == 1 + bias


def test_two_vectors_give_a_requantised_scalar():
    y = nm.matmul(HALF[0], HALF[0], bias=4, out_scale=2.0, out_zero_point=1, device="emu")
    assert (type(y), y) == (np.int8, 3)


def test_one_of_ml_dtypes_types_widens_to_another():
    a, b = ONE.astype(by_name("bfloat16")), (-7 * ONE).astype(by_name("int4"))
    with nm.prepare(b, device="emu:bmg") as layer:
        assert layer(a).item() == layer(ONE).item() == -7


def test_wide_integers_by_bool_are_judged_by_its_range():
    assert nm.matmul(np.array([2**60]), np.array([True]), device="emu") == 2**60


@pytest.mark.parametrize(
    ("b", "bias", "a", "expected"),
    [(ONE.astype(np.int32), 0.5, HALF, 1.5), (HALF, 1j, np.complex64([[1j]]), 2j)],
)
def test_prepare_expects_activations_that_suit_its_bias(b, bias, a, expected):
    assert nm.prepare(b, bias=bias, device="emu")(a).item() == expected


def test_prepare_grouped_takes_what_grouped_matmul_does():
    w = np.full((1, 1, 1), 2, by_name("float8_e4m3fn"))
    assert nm.prepare_grouped(w, device="emu")(HALF, [0]).item() == 2
    w = nm.AffineArray(np.full((1, 1, 1), 2), np.float32(1), format="int8", axis=None)
    options = {"strategy": "tensor_core", "compute": "int8", "device": "emu:rk3588"}
    with nm.prepare_grouped(w, **options) as experts:
        assert experts(HALF, [0]).item() == 2


def test_a_float64_gradient_meets_the_exact_quantised_weight():
    w, x = nm.quantize(np.full((1, 1, 1), 0.1, np.float32), "int8", axis=-1), np.ones((1, 1))
    dinput, _ = nm.grouped_matmul_backward(x, w, x, [0], device="emu")
    assert dinput.item() == w.dequantize(np.float64).item()


def test_short_runs_are_dequantised_rather_than_multiplied_one_by_one():
    a = nm.quantize(random((2, 66), "float32"), "int8", axis=1, group_size=32)
    b = nm.quantize(random((66, 2), "float32"), "int8", axis=0, group_size=33)
    assert nm.explain(a, b, device="emu:rk3588").route.startswith("float16 x float16")


class IntegerToy(Toy):
    def modes(self):
        return [Mode("int8", "int8", "int32")]

    def load(self, mode, b, *, keep):
        self.loads += 1
        return IntegerWeight(self, b)


class IntegerWeight(ToyWeight):
    def multiply(self, a, out):
        out[...] = a.astype(np.int32) @ self.b.astype(np.int32)


def test_a_group_too_long_for_int32_is_cut_in_few_pieces():
    size, toy = 131101, IntegerToy()  # a prime
    device = nm.device(toy)
    assert device.supports("int8", "int8")
    toy.loads = 0
    codes, scales, zeros = np.full((2 * size, 1), -128), np.float32([[1], [2]]), [[127], [127]]
    b = nm.AffineArray(codes, scales, zeros, format="int8", axis=0, group_size=size)
    y = nm.matmul(np.full((1, 2 * size), 255, np.uint8), b, device=device)
    assert y.item() == pytest.approx(-3 * size * 255**2, rel=1e-6)
    assert toy.loads == 4


class ForgetsZeroPoints(Toy):
    def modes(self):
        return [Mode("float16", "affine_int4", "float32")]

    def load(self, mode, b, *, keep):
        form = {"format": b.format, "axis": b.axis, "group_size": b.group_size}
        return ToyWeight(self, nm.AffineArray(b.codes, b.scales, **form).dequantize())


def test_the_first_use_check_reaches_groups_and_zero_points():
    with pytest.warns(RuntimeWarning, match="wrong numbers"):
        assert not nm.device(ForgetsZeroPoints()).supports("float16", "int4")


def test_a_device_that_rounds_its_sums_names_the_out_dtype_that_it_needs():
    toy = Toy()
    toy.modes = lambda: [Mode("float16", "float16", "float16")]
    device = nm.device(toy)
    with pytest.raises(nm.UnsupportedError, match='out_dtype="float16"'):
        nm.matmul(HALF, HALF, device=device)
    assert nm.matmul(HALF, HALF, out_dtype="float16", device=device).item() == 1


def test_explain_pairs_rows_with_matrices_as_matmul_does():
    with nm.device("emu:rk3588", cores=[0]) as device:
        a, b = random((4, 2, 32), "float16"), random((4, 32, 16), "float16")
        nm.matmul(a, b, strategy="autotune", device=device)
        runs = device.stats()["runs"]
        nm.explain(a, b, strategy="autotune", device=device)
        assert device.stats()["runs"] == runs


def test_requantising_experts_takes_little_more_memory_than_the_result():
    codes = np.ones((16, 1024, 1024), np.int8)
    w = nm.AffineArray(codes, np.ones((16, 1024, 2)), format="int4", axis=2, group_size=512)
    tracemalloc.start()
    try:
        nm.explain(np.ones(1024, np.float32), w.T, compute="int8", device="emu")
        assert tracemalloc.get_traced_memory()[1] < 2 * codes.size
    finally:
        tracemalloc.stop()


def test_a_device_closed_inside_its_own_call_closes_after_it():
    toy = Toy()
    device = nm.device(toy)
    layer = nm.prepare(HALF, device=device)
    toy.during_multiply = device.close  # as a signal handler might
    assert (layer(HALF).item(), toy.closed) == (1, True)
    with pytest.raises(ValueError, match="closed"):
        layer(HALF)


def test_a_backend_of_ones_own_is_refused_when_pickled_not_when_loaded():
    with pytest.raises(TypeError, match="made from a Backend"):
        pickle.dumps(nm.prepare(HALF, device=nm.device(Toy())))


@pytest.mark.parametrize("dtype", [None, "U3", object])
def test_supports_names_a_type_that_is_no_number(dtype):
    with pytest.raises(TypeError, match="b_dtype"):
        nm.device("emu").supports("float32", dtype)


def test_uint64_by_a_signed_type_is_exact_or_refused():
    large = np.uint64([2**53 + 1])
    with pytest.raises(ValueError, match=r"would round these sums; pass out_dtype=np\.int64"):
        nm.matmul(large, ONE[0], device="emu")
    assert nm.matmul(large, ONE[0], out_dtype=np.int64, device="emu") == 2**53 + 1
    result = nm.matmul(np.uint64([3]), -ONE[0], device="emu")
    assert (result, result.dtype) == (-3, np.float64)


@pytest.mark.parametrize("name", ["a", "b"])
def test_values_too_small_for_int8s_scales_are_refused(name):
    operands = {"a": [1e30, 1e30], "b": [1e30, 1e30], name: [1e-60, 1e-60]}
    with pytest.raises(ValueError, match=f"{name} has values that are all too small"):
        nm.matmul(**operands, compute="int8", device="emu")


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: ([x], [x]), list])
def test_a_mask_inside_a_list_is_not_dropped(wrap):
    with pytest.raises(TypeError, match="a has masked elements"):
        nm.matmul(wrap(np.ma.array([1.0, 2.0], mask=[0, 1])), np.ones(2), device="emu")


def test_every_call_of_a_backend_goes_through_its_guard():
    busy = []

    class Watched(Toy):
        def check(self, mode, b):
            busy.append(device._connection.busy)

    with nm.device(Watched()) as device:
        nm.explain(HALF, HALF, device=device)
        nm.matmul(HALF, HALF, device=device)
        nm.prepare(HALF, device=device).close()
    assert busy == [True] * 4  # the first-use check, and the three calls
