"""Packing, decoding and quantising against the peers' own results."""

import json

import numpy as np
import pytest

import npumat as nm
from npumat._dtypes import by_name
from npumat._quant.formats import MX_FORMATS, element_values
from tests.golden import arrays, each_case, int4_weight, mx_operands
from tests.npumat.quant.helpers import assert_same
from tests.support import DATA

CANN = json.loads((DATA / "quant" / "dynamic_mx_quant_vectors.json").read_text())["cases"]
CANN_FORMATS = {element.dtype.removesuffix("fn"): name for name, element in MX_FORMATS.items()}
CANN_OFFERED = [c for c in CANN if c["round_mode"] == "rint" and c["dst"] != "float4_e1m2"]


@each_case("int4")
def test_int4_layouts_decode_bit_for_bit(case):
    a, weight = arrays(case), int4_weight(case)
    assert weight.shape[-2:] == (case["N"], case["K"])
    assert weight.axis == weight.ndim - 1
    if case["layout"] == "compressed_tensors":
        assert_same(weight.dequantize(case["dtype"]), a["dequant"])
        assert_same(weight.codes, a["q"])
        assert (weight.zero_points is None) == case["symmetric"]
        return
    assert_same(weight.T.dequantize(case["dtype"]), a["dequant"])
    if "q" in a:
        assert_same(weight.T.codes, a["q"].astype(np.int8) - np.int8(8))
        assert_same(weight.T.zero_points, a["zeros"].astype(np.int8) - np.int8(8))
        assert weight.group_size == (case["K"] if case["group_size"] < 0 else case["group_size"])


@each_case("int4", layout="awq_gemm")
def test_awq_is_written_as_autoawq_writes_it(case):
    a, weight = arrays(case), int4_weight(case)
    for array in (weight, weight.T):
        for found, name in zip(array.to_awq(), ("qweight", "qzeros", "scales"), strict=True):
            assert_same(found, a[name])


@each_case("mx", op="decode")
def test_mx_decodes_every_code(case):
    a = arrays(case)
    q = nm.MXArray(a["codes"], a["scale"], format=case["format"], axis=-1)
    assert_same(q.dequantize(), a["dequant"])
    assert_same(q.dequantize(np.float64), a["dequant_gfloat"])


@each_case("mx", op="quantize")
def test_mx_quantises_as_the_peers_do(case):
    a = arrays(case)
    q = nm.quantize(a["x"], case["format"], axis=-1, scale_mode=case["scale_mode"])
    status = a["block_status"].ravel()
    agreed = np.isin(status, (0, 5))
    inexact = case.get("rceil_inexact_blocks", [])
    agreed[inexact] = False
    scales, codes = q.scales.ravel(), q.codes.reshape(-1, 32)
    assert_same(scales[agreed], a["scale"].ravel()[agreed])
    assert_same(codes[agreed], a["codes"].reshape(-1, 32)[agreed])
    assert_same(q.dequantize().reshape(-1, 32)[agreed], a["dequant"].reshape(-1, 32)[agreed])
    assert_same(scales[inexact], a["scale"].ravel()[inexact] + 1)
    if "packed" in a:
        assert_same(q._rows.data.reshape(-1, 16)[agreed], a["packed"].reshape(-1, 16)[agreed])
    if "gfloat_codes" in a:
        assert_same(codes[status == 2], a["gfloat_codes"].reshape(-1, 32)[status == 2])
    broken = ~np.isfinite(a["x"].astype(np.float32)).reshape(-1, 32).all(axis=1)
    assert_same(scales == 255, broken)
    assert np.isnan(q.dequantize().reshape(-1, 32)[broken]).all()


@each_case("mx", op="matmul")
def test_mx_operands_quantise_and_multiply(case):
    a, operands = arrays(case), mx_operands(case)
    for name, given in zip("ab", operands, strict=True):
        q = nm.quantize(a[name], given.format, axis=1, scale_mode=case["scale_mode"])
        assert_same(q.codes, given.codes)
        assert_same(q.scales, given.scales)
    left, right = (q.dequantize(np.float64) for q in operands)
    np.testing.assert_allclose(left @ right.T, a["y_f64"], rtol=1e-12)


@pytest.mark.parametrize("case", CANN_OFFERED, ids=range(len(CANN_OFFERED)))
def test_mx_quantises_as_cann_does(case):
    def read(name, dtype, shape):
        return np.frombuffer(bytes.fromhex(case[name]), dtype).reshape(shape)

    format, axis = CANN_FORMATS[case["dst"].removesuffix("fn")], case["axis"]
    x = read("x_hex", by_name(case["x_dtype"]), case["x_shape"])
    q = nm.quantize(x, format, axis=axis, scale_mode=("floor", "rceil")[case["scale_alg"]])
    pairs = np.moveaxis(read("scale_hex", np.uint8, case["scale_shape"]), q.axis, -2)
    assert_same(np.moveaxis(q.scales, axis, -1), pairs.reshape(len(pairs), -1)[:, :3])
    values = element_values(format)  # the sign of zero on a card is unknown
    assert np.array_equal(values[q.codes], values[read("y_codes_hex", np.uint8, x.shape)])
