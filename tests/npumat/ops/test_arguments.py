"""Wrong arguments, and arrays from anywhere."""

import array
import sys

import numpy as np
import pytest

import npumat as nm
from npumat.testing import assert_product
from tests.operands import random

F, INTS = np.ones((2, 2), np.float32), np.ones((2, 2), np.int8)
Q = nm.quantize(np.ones((2, 2), np.float32), "int8", axis=1)


@pytest.fixture(autouse=True)
def on_emu(monkeypatch):
    monkeypatch.setenv("NPUMAT_DEVICE", "emu")


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "words"),
    [
        (1.0, F, {}, ValueError, "^a must have at least one axis"),
        (F, None, {}, TypeError, "^b must be an array of numbers"),
        (F, [["x"]], {}, TypeError, "^b must be an array of numbers"),
        ([[1, 2], [3]], F, {}, ValueError, "^a is not a regular array"),
        (np.ma.masked_equal(F, 1), F, {}, TypeError, "^a has masked"),
        (F, np.ones((3, 2)), {}, ValueError, r"2 and 3; did you mean b\.T"),
        (np.ones((2, 2, 2)), np.ones((3, 2, 2)), {}, ValueError, "do not broadcast"),
        (F, Q, {}, ValueError, r"quantised along axis 1.*b\.T"),
        (Q.T, F, {}, ValueError, r"quantised along axis 0.*a\.T"),
        (F, F, {"bias": np.ones(3)}, ValueError, "^bias of shape"),
        (F, F, {"bias": 1j}, TypeError, "^bias is complex"),
        (F, F, {"compute": "int4"}, ValueError, "^compute must be"),
        (F, F, {"strategy": "fast"}, ValueError, "^strategy must be"),
        (F, F, {"device": "tpu"}, ValueError, "^device 'tpu' is unknown"),
        (F, F, {"device": "emu:rk1"}, ValueError, "names no chip"),
        (F, F, {"device": 0}, TypeError, "^device must be"),
        (F, F, {"device": ""}, ValueError, "names no device"),
        (F, F, {"out_dtype": "nothing"}, TypeError, "^out_dtype must be"),
        (F, F, {"out_dtype": np.float16}, TypeError, "^out is float32, but out_dtype"),
        (F, F, {"out_zero_point": 1}, ValueError, "needs out_scale"),
        (F, F, {"out_scale": 0}, ValueError, "^out_scale must be positive"),
        (F, F, {"out_scale": 1}, TypeError, "^out_scale gives int8"),
        (F, F, {"out_scale": 1, "out_zero_point": 200}, ValueError, "from -128 to 127"),
        (F, F * 1e6, {"compute": "float16"}, ValueError, "^b has a finite value"),
        (F * 65520, F, {"compute": "float16"}, ValueError, "^a has a finite value"),
        (F * 1j, F, {}, TypeError, "must be complex"),
    ],
)
def test_the_error_names_the_argument_and_out_is_untouched(a, b, options, error, words):
    out = np.full((2, 2), 7, np.float32)
    for function in (nm.matmul, nm.explain):
        with pytest.raises(error, match=words):
            function(a, b, out=out, **options)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("out", "error", "words"),
    [
        ([[0, 0], [0, 0]], TypeError, "must be a NumPy array"),
        (np.zeros((2, 3)), ValueError, "has shape"),
        (np.broadcast_to(0.0, (2, 2)), ValueError, "read-only"),
        (np.zeros((2, 2), np.int32), TypeError, "not int32; out_scale"),
    ],
)
def test_a_wrong_out(out, error, words):
    with pytest.raises(error, match=words):
        nm.matmul(F, F, out=out)


def test_out_of_any_byte_order_or_alignment():
    unaligned = np.frombuffer(bytearray(17), np.float32, offset=1).reshape(2, 2)
    for out in (np.zeros((2, 2), ">f4"), np.zeros((2, 2), ">f2"), unaligned):
        assert nm.matmul(F, F, out=out).tolist() == [[2, 2], [2, 2]]


def test_integer_bias_counts_towards_overflow():
    room = 2**31 - 1 - 2 * 128 * 128
    assert nm.matmul(INTS, INTS, bias=room)[0, 0] == room + 2
    with pytest.raises(ValueError, match="this bias could overflow int32"):
        nm.matmul(INTS, INTS, bias=room + 1)
    assert nm.matmul(INTS, INTS, bias=2**40, out_dtype=np.int64)[0, 0] == 2**40 + 2
    with pytest.raises(TypeError, match="pass an integer bias"):
        nm.matmul(INTS, INTS, bias=0.5)
    assert nm.matmul(INTS, INTS, bias=0.5, out_dtype=np.float32)[0, 0] == 2.5


def test_wide_integers_are_exact_or_refused():
    assert nm.matmul([[2**30 + 1, 1]], [[2**30 + 1], [1]]).item() == (2**30 + 1) ** 2 + 1
    with pytest.raises(ValueError, match="overflow int64"):
        nm.matmul([[2**62, 2**62]], [[1], [1]])
    big = np.full((2, 2), 200, np.int16)
    with pytest.raises(ValueError, match="overflow int16"):
        nm.matmul(big, big)
    assert nm.matmul(big, big, out_dtype=np.int32)[0, 0] == 80000


def test_non_finite_sums_cannot_be_requantised():
    out = np.full((2, 2), 7, np.int8)
    with pytest.raises(ValueError, match="NaN or inf"):
        nm.matmul(F * np.nan, F, out_scale=1, out=out)
    assert (out == 7).all()


def test_bias_broadcasts_over_batches():
    a, b, bias = (
        random((3, 4), "float32"),
        random((2, 4, 5), "float32"),
        random((2, 1, 5), "float64"),
    )
    assert_product(nm.matmul(a, b, bias=bias), a, b, bias=bias)


def test_a_shape_too_large_is_refused_before_allocating():
    tall = np.broadcast_to(np.float32(1), (10**7, 1))
    with pytest.raises(ValueError, match=r"^the result of shape .* is too large"):
        nm.matmul(tall, tall.T)
    with pytest.raises(MemoryError, match=r"^b of shape"):
        nm.prepare(np.broadcast_to(np.float32(1), (10**7, 10**7)))


class Capsule:
    def __init__(self, x):
        self.x = x

    def __dlpack__(self, **options):
        return self.x.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.x.__dlpack_device__()


def test_arrays_from_anywhere(tmp_path):
    values = np.float32([1, 2])
    np.save(tmp_path / "a.npy", values)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    sources = [1, 2], (1.0, 2.0), b"\1\2", array.array("h", [1, 2]), memoryview(values)
    for a in (*sources, Capsule(values), mapped, values.astype(">f4"), np.ma.array(values)):
        c = nm.matmul(a, np.float32([[1, 0], [1, 1]]))
        assert (type(c), c.tolist()) == (np.ndarray, [3, 2])


def test_a_repeated_prepared_call_is_checked_like_the_first():
    with nm.prepare(F, bias=[1, 2]) as layer:
        for _ in range(2):
            assert layer(F).tolist() == [[3, 4], [3, 4]]
            assert layer(F[0]).tolist() == [3, 4]
            with pytest.raises(ValueError, match="summed axis"):
                layer(F[:, :1])
            with pytest.raises(ValueError, match="too large"):
                layer(np.broadcast_to(np.float32(1), (10**13, 2)))


@pytest.mark.parametrize("name", ["torch", "numpy.ma", "numpy.ma.core"])
def test_a_module_that_another_thread_is_importing_is_not_asked(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, type(sys)(name))
    assert nm.matmul([1, 2], [3, 4]) == 11
