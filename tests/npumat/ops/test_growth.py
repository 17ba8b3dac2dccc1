"""What a weight that grows takes, and what it refuses."""

import os
import pickle
import threading

import numpy as np
import pytest

import npumat as nm
from tests.operands import random

B = np.arange(12, dtype=np.float16).reshape(3, 4)
WIDE = random((64, 4), "float16")


def contents(layer):
    return layer(np.eye(layer.shape[-2], dtype=np.float16))


@pytest.mark.parametrize(
    "index",
    [0, -1, np.int8(2), slice(1, 3), slice(None, None, -2), [3, 0, 3], [], [True, False] * 2],
)
@pytest.mark.parametrize("grow", ["columns", "rows"])
def test_assignment_is_numpys(grow, index):
    b = random((2, 4, 4), "float16")
    place = (..., index) if grow == "columns" else (slice(None), index)
    with nm.prepare(b, grow=grow, device="emu") as layer:
        for values in (random(b[place].shape, "float16", 1), 7, np.nan):
            layer[place] = b[place] = values
            assert np.array_equal(pickle.loads(pickle.dumps(layer))._contents()["weight"], b, True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: x.append(B[:2]), ValueError, r"shape \(2, 4\) does not fit.*\(3, any\)"),
        (lambda x: x.append(B[None]), ValueError, "does not fit"),
        (lambda x: x.append(1), ValueError, "does not fit"),
        (lambda x: x.append(np.float32([0.1, 0, 0])), TypeError, "float32 values.*astype"),
        (lambda x: x.append([2049, 0, 0]), TypeError, "int64 values"),
        (lambda x: x.append([1j, 0, 0]), TypeError, "complex128 values"),
        (lambda x: x.append(nm.quantize(B, "int8", axis=0)), TypeError, "dequantize"),
        (lambda x: x.append("abc"), TypeError, "more must be an array of numbers"),
        (lambda x: x.truncate(5), ValueError, "from 0 to the 4 columns, not 5"),
        (lambda x: x.truncate(-1), ValueError, "not -1"),
        (lambda x: x.truncate(1.0), TypeError, "n must be an integer"),
        (lambda x: x.__setitem__((..., 4), 0), IndexError, "4 is out of range for 4 columns"),
        (lambda x: x.__setitem__((..., [0, -5]), 0), IndexError, "-5 is out of range"),
        (lambda x: x.__setitem__((..., 1.0), 0), IndexError, "must be an integer"),
        (lambda x: x.__setitem__((..., [True]), 0), IndexError, "4 booleans"),
        (lambda x: x.__setitem__(0, 0), IndexError, "only whole columns"),
        (lambda x: x.__setitem__((0, 1), 0), IndexError, "only whole columns"),
        (lambda x: x.__setitem__((slice(None),) * 3, 0), IndexError, "only whole columns"),
        (lambda x: x.__setitem__((..., 1), [1, 2]), ValueError, r"shape \(2,\) do not fit 1 of"),
        (lambda x: x.topk(B.T, 0), ValueError, "k must be from 1 to the weight's 4 columns, not 0"),
        (lambda x: x.topk(B.T, 5), ValueError, "not 5"),
        (lambda x: x.topk(B.T, 1.5), TypeError, "k must be an integer"),
        (lambda x: x.topk(B, 1), ValueError, "summed axis"),
        (lambda x: x.topk(B.T.astype(complex), 1), TypeError, "real scores"),
    ],
)
def test_a_wrong_argument_changes_nothing(change, error, message):
    with nm.prepare(B, grow="columns", device="emu") as layer:
        with pytest.raises(error, match=message):
            change(layer)
        assert np.array_equal(contents(layer), B)


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (B, {"grow": True}, 'None, "columns" or "rows"'),
        (B[0], {"grow": "rows"}, "must have rows and columns"),
        (B, {"grow": "rows", "compute": "int8"}, 'compute="int8" quantises b'),
        (nm.quantize(B, "int4", axis=0), {"grow": "rows"}, "b is affine_int4"),
        (B, {"grow": "columns", "bias": B[0]}, "bias has a value for each column"),
        (B, {"grow": "columns", "out_scale": B[1]}, "out_scale has a value for each column"),
    ],
)
def test_what_cannot_grow(b, options, message):
    with pytest.raises(ValueError, match=message):
        nm.prepare(b, device="emu", **options)


def test_fast_says_where_it_would_need_scales_along_the_rows():
    options = {"grow": "rows", "compute": "fast"}
    with pytest.raises(nm.UnsupportedError, match=r'grow="rows" changes.*compute="float16"'):
        nm.prepare(np.empty((0, 4), np.float32), device="emu:rk3588", **options)
    with nm.prepare(B[:0], device="emu:rk3588", **options) as layer:
        layer.append(np.float32([0.1, 1, 2, 3]))
        assert np.allclose(layer(np.float32([1e6])), [1e5, 1e6, 2e6, 3e6], 1e-3)
        for value in (1e5, 1e-9):
            with pytest.raises(TypeError, match="cannot hold"):
                layer.append(np.full(4, value))


@pytest.mark.parametrize(
    "other",
    [
        WIDE,
        nm.quantize(WIDE, "int8", axis=0, group_size=32),
        nm.quantize(WIDE, "int4", axis=0),
        nm.quantize(WIDE, "int4", axis=0, group_size=32, symmetric=False),
    ],
)
def test_a_quantised_weight_takes_only_its_like(other):
    b = nm.quantize(WIDE, "int4", axis=0, group_size=32)
    with nm.prepare(b, grow="columns", device="emu") as layer:
        with pytest.raises(TypeError, match=r"the weight \(int4 in groups of 32\)"):
            layer.append(other)
        assert layer.shape == b.shape


@pytest.mark.parametrize("grow", ["columns", "rows"])
def test_fast_judges_each_new_column_or_row_alone(grow):
    turn = np.asarray if grow == "rows" else np.transpose
    with nm.prepare(turn(B), grow=grow, compute="fast", device="emu") as layer:
        layer.append(turn([[1, 1e-9, 1, 1]]))
        with pytest.raises(TypeError, match="cannot hold"):
            layer.append(turn([[1] * 4, [1e-9] * 4]))


def test_many_scattered_columns_can_be_assigned_at_once():
    b = random((8, 400), "float16")
    with nm.prepare(b, grow="columns", device="emu") as layer:
        place = (..., [*range(0, 400, 2), 0])
        layer[place] = b[place] = random((8, 201), "float16", 1)
        assert np.array_equal(contents(layer), b)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_change_that_one_device_cannot_take_reaches_no_other():
    def unchanged(error):
        for change in (lambda: layer.append(x[0]), lambda: layer.__setitem__((..., 0), 2)):
            with pytest.raises(error):
                change()
        return np.array_equal(layer(x), np.full((1, 512), 512))

    b = np.ones((512, 512), np.float16)
    layer, x = nm.prepare(b, grow="columns", device="emu:rk3588|emu"), b[:1]
    layer(x), layer(b)
    assert layer.device.name == "emu:rk3588"
    board = layer.device
    if not (child := os.fork()):
        try:
            os._exit(not unchanged(nm.UnavailableError))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    board.close()
    assert unchanged(ValueError)


def test_without_grow_a_weight_is_immutable():
    with nm.prepare(B, device="emu") as layer:
        for change in (layer.append, layer.truncate, lambda x: layer.__setitem__(..., x)):
            with pytest.raises(TypeError, match='grow="columns" or grow="rows"'):
                change(1)


def test_a_closed_weight_takes_no_change():
    layer = nm.prepare(B, grow="columns", device="emu")
    layer.close()
    for change in (lambda: layer.append(B), lambda: layer.truncate(0), lambda: pickle.dumps(layer)):
        with pytest.raises(ValueError, match="closed"):
            change()
    assert layer.nbytes == 0


def test_it_keeps_no_view_of_what_it_was_given():
    b = B.copy()
    with nm.prepare(b, grow="columns", device="emu") as layer:
        layer.append(b)
        state, b[...] = layer.__getstate__(), 0
        layer[..., 0] = -1
        assert np.array_equal(state["weight"], np.hstack([B, B]))


def test_wide_integers_that_are_appended_cannot_overflow():
    with nm.prepare(np.ones((2, 1), np.int64), grow="columns", device="emu") as layer:
        layer.append([2**62, 2**62])
        with pytest.raises(ValueError, match="overflow int64"):
            layer([1, 1])


def test_only_a_pickle_that_needs_it_has_the_newer_format():
    for options, version in (({}, 1), ({"grow": "rows"}, 2), ({"activation": "relu"}, 2)):
        assert nm.prepare(B, device="emu", **options).__getstate__()["version"] == version


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_a_thread_that_it_lacks():
    class Slow:
        def __array__(self, dtype=None, copy=None):
            inside.set()
            forked.wait()
            return B.T

    inside, forked = threading.Event(), threading.Event()
    layer = nm.prepare(B, grow="columns", device="emu")
    thread = threading.Thread(target=layer, args=[Slow()])
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        threading.Timer(20, os._exit, [2]).start()
        os._exit(not np.array_equal(contents(layer), B))
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
