"""What quantised arrays do, whatever made them."""

import copy
import pickle
import pickletools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import npumat as nm
from npumat._dtypes import by_name
from npumat._quant import decode_rows, wrap_rows
from npumat._quant.formats import MX_FORMATS, element_values
from tests.npumat.quant.helpers import (
    assert_same,
    assert_same_array,
    quantized_arrays,
    random_floats,
)
from tests.support import run_python


@given(quantized_arrays())
def test_its_parts_build_it_again(q):
    if isinstance(q, nm.MXArray):
        again = nm.MXArray(q.codes, q.scales, format=q.format, axis=q.axis)
    else:
        options = {"format": q.format, "axis": q.axis, "group_size": q.group_size}
        again = nm.AffineArray(q.codes, q.scales, q.zero_points, offsets=q.offsets, **options)
    assert again.shape == q.shape
    assert_same(again.dequantize(), q.dequantize())


@given(quantized_arrays(least=1))
def test_transposing_swaps_the_last_two_axes_without_a_copy(q):
    values = q.dequantize()
    assert_same(q.T.dequantize(), values.swapaxes(-1, -2) if q.ndim > 1 else values)
    assert np.shares_memory(q.T._rows.data, q._rows.data)
    assert_same_array(q.T.T, q)


@given(quantized_arrays())
def test_pickles_and_copies_are_equal(q):
    assert_same_array(pickle.loads(pickle.dumps(q)), q)
    assert_same_array(copy.deepcopy(q), q)


def test_a_pickle_names_no_private_module_and_has_a_version():
    q = nm.quantize(random_floats((2, 32)), "int4", axis=1)
    words = [word for _, word, _ in pickletools.genops(pickle.dumps(q)) if isinstance(word, str)]
    assert [word for word in words if "npumat" in word] == ["npumat"]
    with pytest.raises(ValueError, match="upgrade npumat"):
        copy.copy(q).__setstate__(q.__getstate__() | {"version": 3})


@given(quantized_arrays(least=1), st.data())
def test_indexing_agrees_with_numpy_or_is_refused(q, data):
    index = data.draw(basic_indices(q.shape, allow_newaxis=True))
    expected = q.dequantize()[index]
    try:
        part = q[index]
    except IndexError:
        assert q.axis is not None or not expected.ndim
    else:
        assert_same(part.dequantize(), expected)


@pytest.mark.parametrize("axis", [2, None])
@pytest.mark.parametrize(
    "index", [1, -1, np.s_[:, ::-2], np.s_[[2, 0, 2]], np.s_[:, [[1], [3]]], np.s_[0, 1, :]]
)
def test_rows_can_be_picked(axis, index):
    q = nm.quantize(random_floats((3, 4, 9)), "int4", axis=axis, symmetric=False)
    assert_same(q[index].dequantize(), q.dequantize()[index])
    assert [part.shape for part in q] == [(4, 9)] * 3


def test_the_summed_axis_cannot_be_cut_or_replaced():
    q = nm.quantize(random_floats((4, 64)), "mxint8", axis=1)
    with pytest.raises(IndexError, match="axis 1 is the quantised one"):
        q[:, :32]
    with pytest.raises(ValueError, match=r"\.T"):
        nm.matmul(np.ones((2, 4), np.float32), q, device="emu")


def test_a_per_layer_array_serves_either_axis():
    q = nm.quantize(random_floats((2, 5, 7)), "int4", axis=None, symmetric=False)
    assert q.scales.shape == q.zero_points.shape == ()
    assert q.rows(1).scales.shape == (2, 7, 1)
    assert_same(decode_rows(q.rows(1)), q.dequantize().swapaxes(1, 2))
    assert_same(wrap_rows(q.rows(-1)).dequantize(), q.dequantize())


def test_it_is_immutable_and_copies_its_arguments():
    codes, scales = np.ones((2, 4), np.int8), np.ones((2, 1), np.float32)
    q = nm.AffineArray(codes, scales, np.zeros(2, int), format="int8", axis=1)
    codes[:], scales[:] = 5, 5
    assert np.all(q.dequantize() == 1)
    for part in (q.codes, q.scales, q.zero_points):
        with pytest.raises(ValueError, match="read-only"):
            part[0] = 3
    with pytest.raises(AttributeError):
        q.axis = 0


def test_numpy_does_not_take_it_for_an_object():
    q = nm.quantize(random_floats((4, 8)), "int8", axis=1)
    with pytest.raises(TypeError, match="dequantize"):
        np.asarray(q)
    with pytest.raises(TypeError):
        np.ones(8) + q
    assert repr(q) == "<AffineArray int8, shape=(4, 8), axis=1>"


def test_the_operator_multiplies_on_either_side(monkeypatch):
    monkeypatch.setenv("NPUMAT_DEVICE", "emu")
    q, x = nm.quantize(random_floats((4, 8)), "int8", axis=1), random_floats((3, 8), 1)
    expected = x @ q.dequantize().T
    np.testing.assert_allclose(x @ q.T, expected, atol=1e-5)
    np.testing.assert_allclose(q @ x.T, expected.T, atol=1e-5)
    with nm.prepare(x.T) as layer:
        np.testing.assert_allclose(q @ layer, expected.T, atol=1e-5)


def test_four_bit_formats_are_stored_packed():
    x = random_floats((16, 256), dtype=np.float16)
    assert nm.quantize(x, "int4", axis=1, group_size=128).nbytes == 16 * (128 + 2 * 2)
    assert nm.quantize(x, "mxfp4_e2m1", axis=1).nbytes == 16 * (128 + 8)
    assert nm.quantize(x, "int8", axis=None).nbytes == 16 * 256 + 2


@pytest.mark.parametrize("format", [name for name in MX_FORMATS if name != "mxint8"])
def test_every_code_is_worth_what_ml_dtypes_says(format):
    element = MX_FORMATS[format]
    typed = np.arange(2**element.bits, dtype=np.uint8).view(by_name(element.dtype))
    one = np.ones((), by_name("float8_e8m0fnu"))
    assert_same(element_values(format)[: len(typed)], typed.astype(np.float32))
    assert_same(nm.MXArray(typed, one, format=format, axis=0).dequantize(), typed.astype("f4"))


def test_one_value_in_a_list_stands_for_all():
    q = nm.AffineArray([[1, 2], [3, 4]], [0.5], [1], format="int4", axis=1, group_size=1)
    assert q.dequantize().tolist() == [[0, 0.5], [1, 1.5]]


def test_mxint8_codes_may_be_signed_or_bits():
    assert nm.MXArray([-3, 253], [133], format="mxint8", axis=0).dequantize().tolist() == [-3, -3]


def test_scale_bytes():
    q = nm.MXArray([[2]] * 4, [0, 127, 134, 255], format="mxfp4_e2m1", axis=1)
    assert_same(q.dequantize()[:, 0], np.array([2.0**-127, 1, 128, np.nan], np.float32))


CODES = np.zeros((2, 8), np.int8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"format": "mxint8"}, ValueError, "format must be one of int8, int4"),
        ({"codes": CODES + 8}, ValueError, r"codes must be in -8\.\.7 for int4, but holds 8"),
        ({"codes": CODES * 0.5}, TypeError, "codes must be integers"),
        ({"codes": 3}, ValueError, "codes must have at least one axis"),
        ({"scales": np.ones(8)}, ValueError, r"scales must have shape \(2, 1\)"),
        ({"scales": 1e300}, ValueError, "scales has a finite value beyond"),
        ({"scales": 1e-60}, ValueError, "scales has a value that is too small"),
        ({"axis": np.array([0, 1])}, TypeError, "axis must be an integer"),
        ({"scales": 1j}, TypeError, "scales must be real"),
        ({"zero_points": [0, 9]}, ValueError, "zero_points must be in"),
        ({"zero_points": [0, 0, 0]}, ValueError, "zero_points must have shape"),
        ({"axis": 2}, ValueError, "axis 2 is out of range"),
        ({"axis": 1.0}, TypeError, "axis must be an integer"),
        ({"axis": None}, ValueError, "scales must be one value"),
        ({"axis": None, "group_size": 4}, ValueError, "group_size needs an axis"),
        ({"group_size": 0}, ValueError, "group_size must be positive"),
        ({"group_size": 3}, ValueError, r"scales must have shape \(2, 3\)"),
    ],
)
def test_affine_errors_name_the_argument(changes, error, message):
    with pytest.raises(error, match=message):
        nm.AffineArray(**{"codes": CODES, "scales": [1, 2], "format": "int4", "axis": 1} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"codes": CODES + 16}, ValueError, r"codes must be in 0\.\.15"),
        ({"codes": CODES * 1.0}, TypeError, "codes must be mxfp4_e2m1 bits"),
        ({"scales": [1.0, 2.0]}, TypeError, "scales must be E8M0 bits"),
        ({"scales": [1, 256]}, ValueError, r"scales must be in 0\.\.255"),
        ({"axis": 0}, ValueError, r"scales must have shape \(1, 8\)"),
        ({"axis": None}, ValueError, "axis cannot be None"),
    ],
)
def test_mx_errors_name_the_argument(changes, error, message):
    sound = {"codes": CODES, "scales": [127, 127], "format": "mxfp4_e2m1", "axis": 1}
    with pytest.raises(error, match=message):
        nm.MXArray(**sound | changes)


def test_ml_dtypes_stays_unloaded():
    run_python(
        "-c",
        "import sys, npumat as nm\n"
        "for format in ('int4', 'mxfp8_e4m3'): nm.quantize([1.5], format, axis=0).dequantize()\n"
        "assert 'ml_dtypes' not in sys.modules",
    )


def test_offsets():
    q = nm.AffineArray([[1, 2]], np.float16([0.5]), offsets=[-1], format="uint4", axis=1)
    assert q.dequantize().tolist() == [[-0.5, 0]]
    assert (q.zero_points, q.offsets.tolist(), q.scales.dtype) == (None, [[-1]], np.float32)
    assert nm.quantize([1.0], "int4", axis=0, symmetric=False).offsets is None
    layer = nm.AffineArray([[255, 0]], 2, offsets=1, format="uint8", axis=None)
    assert nm.matmul(np.float32([[1]]), layer, device="emu").tolist() == [[511, 1]]
    for format, arguments, message in [
        ("uint4", {}, "needs offsets"),
        ("uint4", {"offsets": 0, "zero_points": 8}, "zero_points are for int8 and int4"),
        ("int4", {"offsets": 0}, "offsets are for uint8 and uint4"),
    ]:
        with pytest.raises(ValueError, match=message):
            nm.AffineArray([1], 1, format=format, axis=0, **arguments)


def test_nvfp4():
    q = nm.MXArray([1] * 16 + [2], [2, -0.75], format="nvfp4", axis=0)
    assert q.dequantize().tolist() == [1] * 16 + [-0.75]
    with pytest.raises(TypeError, match="must be floats"):
        nm.MXArray([1], np.uint8([56]), format="nvfp4", axis=0)
