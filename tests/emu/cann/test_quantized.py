"""int8, MX and int4 operations. ml_dtypes is the independent decoder."""

import itertools
import json

import numpy as np
import pytest

from tests.emu.cann.card import (
    BF16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    INT4,
    numbers,
    restrided,
    wide,
)
from tests.support import DATA

MX_GROUPS = 4295032864
X1, X2 = numbers((3, 40), "i1", 0, 127), numbers((40, 4), "i1", 1, 127)
SUMS = X1.astype("i8") @ X2
SCALE1, SCALE2 = np.float32([0.5, 0.25, 1]), np.float32([1, 2, 4, 8]) / 1024


def v5(card, x1, x2, scale1, scale2, out, bias=None, flags=(False, False), groups=0):
    nulls = [None] * 4
    return card.run(
        "QuantMatmulV5", x1, x2, scale1, scale2, *nulls, bias, *flags, groups, ..., out=out
    )


def test_int32_results_ignore_the_scale(a2):
    bias = np.int32([1, 2, 3, 4])
    out = v5(a2, X1, X2.T.copy(), None, SCALE2, np.zeros((3, 4), "i4"), bias, (False, True))
    np.testing.assert_array_equal(out, SUMS + bias)


@pytest.mark.parametrize("dtype", ["f2", BF16])
def test_an_integer_bias_comes_before_the_scales_and_a_float_one_after(a2, dtype):
    scales, out = np.outer(SCALE1, SCALE2), np.zeros((3, 4), dtype)
    bias = np.int32([900, 2000, -3000, 4000])
    before = v5(a2, X1, X2, SCALE1, SCALE2, out, bias)
    np.testing.assert_array_equal(before, ((SUMS + bias) * scales).astype(dtype))
    arguments = X1, restrided(X2), SCALE2, None, SCALE1, bias.astype("f4"), False, False, ...
    after = a2.run("QuantMatmulV4", *arguments, out=out)
    np.testing.assert_array_equal(after, (SUMS * scales + bias).astype(dtype))


def test_packed_scales_keep_19_bits(a2):
    scale = np.float32([2.0**-8 * (1 + 2.0**-11)])
    words = a2.run("TransQuantParamV2", scale, np.float32([-3]), ..., out=np.zeros(1, "u8"))
    assert int(words[0]) == 0x3B800000 | 1 << 46 | 509 << 37
    out = v5(a2, X1, X2, None, words, np.zeros((3, 4), "i1"))
    np.testing.assert_array_equal(out, np.clip(np.rint(SUMS / 256) - 3, -128, 127))


def test_int8_refusals(a2, a5):
    with a2.refuses(161002, "out cannot be float32"):
        v5(a2, X1, X2, SCALE1, SCALE2, np.zeros((3, 4), "f4"))
    with a2.refuses(161002, "uint64"):
        v5(a2, X1, X2, None, SCALE2, np.zeros((3, 4), "f2"))
    with a2.refuses(161001, "x2Scale"):
        v5(a2, X1, X2, None, None, np.zeros((3, 4), "i4"))
    long = np.ones((1, 65536), "i1")
    arguments = long, long.copy(), None, SCALE2[:1], np.zeros((1, 1), "i4"), None, (False, True)
    with a2.refuses(161002, "65535"):
        v5(a2, *arguments)
    assert v5(a5, *arguments) == 65536


def mx(rows, k, dtype, seed):
    """Elements (rows, K), scales (rows, Kp, 2), and the values that they stand for."""
    x = numbers((rows, k), "f4", seed).astype(dtype)
    exponents = numbers((rows, -(-k // 64) * 2), "i4", seed, 2)
    values = wide(x) * np.repeat(2.0**exponents, 32, axis=1)[:, :k]
    return x, (exponents + 127).astype("u1").view(E8M0).reshape(rows, -1, 2), values


def arranged(x, scale, k_last, k_inner):
    """An operand and its scale, in the shape and the memory order asked for."""
    if not k_inner:
        x, scale = restrided(x), scale.swapaxes(0, 1).copy().swapaxes(0, 1)
    return (x, scale) if k_last else (x.T, scale.swapaxes(0, 1))


@pytest.mark.parametrize("types", [(E4M3, E5M2), (E2M1, E2M1)])
@pytest.mark.parametrize("k", [96, 4304])
def test_mx_in_every_arrangement(a5, types, k):
    (*a, left), (*b, right) = mx(4, k, types[0], 0), mx(6, k, types[1], 1)
    bias, out = numbers(6, "f4"), np.zeros((4, 6), "f4")
    for a_last, a_inner, b_last, b_inner in itertools.product((True, False), repeat=4):
        (x1, s1), (x2, s2) = arranged(*a, a_last, a_inner), arranged(*b, b_last, b_inner)
        got = v5(a5, x1, x2, s1, s2, out, bias, (not a_last, b_last), MX_GROUPS)
        np.testing.assert_array_equal(got, left @ right.T + bias)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, E2M1])
def test_every_code_decodes(a5, dtype):
    codes = np.arange(16 if dtype == E2M1 else 256, dtype="u1")
    x1, x2 = np.zeros((len(codes), 64), "u1"), np.zeros((1, 64), "f4")
    x1[:, 0], x2[0, 0] = codes, 1
    # These scales cancel, although neither operand fits float32 once scaled.
    s1, s2 = np.full((len(codes), 1, 2), 254, "u1"), np.zeros((1, 1, 2), "u1")
    operands = x1.view(dtype), x2.astype(dtype), s1.view(E8M0), s2.view(E8M0)
    got = v5(a5, *operands, np.zeros((len(codes), 1), "f4"), None, (False, True), MX_GROUPS)
    np.testing.assert_array_equal(got[:, 0], codes.view(dtype).astype("f4"))


@pytest.mark.parametrize(
    ("types", "k", "out", "since"),
    [
        ((E4M3, E4M3), 30, "f2", "9.0.0"),
        ((E2M1, E2M1), 128, BF16, "9.0.0"),
        ((E2M1, E2M1), 96, BF16, "9.1.0"),
        ((E2M1, E2M1), 2, BF16, "never"),
        ((E4M3, E2M1), 64, BF16, "9.0.0"),
        ((E4M3, E2M1), 64, "f2", "9.1.0"),
        ((E4M3, E2M1), 72, BF16, "9.1.0"),
        ((E4M3, E2M1), 64, "f4", "never"),
        ((E2M1, E4M3), 64, BF16, "never"),
    ],
)
@pytest.mark.parametrize("version", ["8.5.0", "9.0.0", "9.1.0"])
def test_mx_limits_by_release(open_card, version, types, k, out, since):
    card = open_card("ascend950", version)
    (x1, s1, left), (x2, s2, right) = mx(2, k, types[0], 0), mx(3, k, types[1], 1)
    arguments = x1, x2, s1, s2, np.zeros((2, 3), out), None, (False, True), MX_GROUPS
    if version >= since:
        np.testing.assert_array_equal(v5(card, *arguments), (left @ right.T).astype(out))
    else:
        with card.refuses(161002):
            v5(card, *arguments)


def test_mx_refusals(a2, a5):
    (x1, s1, _), (x2, s2, _) = mx(2, 130, E4M3, 0), mx(3, 130, E4M3, 1)
    rest = np.zeros((2, 3), "f4"), None, (False, True)
    with a2.refuses(361001, "MX"):
        v5(a2, x1, x2, s1, s2, *rest, MX_GROUPS)
    with a5.refuses(161002, "groupSize"):
        v5(a5, x1, x2, s1, s2, *rest, 0)
    with a5.refuses(161002, "groupSize"):  # e4m3 x e2m1 infers both M and N, or neither
        v5(a5, x1, mx(3, 130, E2M1, 1)[0], s1, s2, *rest, 32 | 1 << 16)
    with a5.refuses(161002, r"\(2, 3, 2\)"):
        v5(a5, x1, x2, s1[:, :2].copy(), s2, *rest, MX_GROUPS)
    with a5.refuses(161002, "transposed like x2"):
        v5(a5, x1, restrided(x2), s1, s2, *rest, MX_GROUPS)
    s1.view("u1")[0, -1, -1] = 255  # only padding
    assert np.isnan(v5(a5, x1, x2, s1, s2, *rest, MX_GROUPS)).all(axis=1).tolist() == [True, False]


def test_dynamic_mx_quant_equals_huaweis_reference(open_card):
    card = open_card("ascend950", "9.0.0")
    cases = json.loads((DATA / "quant" / "dynamic_mx_quant_vectors.json").read_text())["cases"]
    for case in cases:
        shape, code = case["x_shape"], case["dst_type"]
        x = np.frombuffer(bytes.fromhex(case["x_hex"]), case["x_dtype"]).reshape(shape)
        address, scales = card.malloc(x.size), np.zeros(case["scale_shape"], "u1").view(E8M0)
        y = card.describe(address, shape, code)
        options = case["round_mode"].encode(), code, case["blocksize"], case["scale_alg"]
        got = card.run("DynamicMxQuant", x, case["axis"], *options, y, ..., out=scales)
        card.aclDestroyTensor(y)
        assert got.tobytes().hex() == case["scale_hex"]
        codes, sign = card.download(address, x.size, "u1"), 128
        if code >= 40:
            codes, sign = np.stack([codes % 16, codes // 16], -1).ravel()[: x.size], 8
        wanted = np.frombuffer(bytes.fromhex(case["y_codes_hex"]), "u1")
        np.testing.assert_array_equal(*(np.where(c == sign, 0, c) for c in (codes, wanted)))


def weight_quant(card, x, w, scale, offset=None, bias=None, group=0):
    out = np.zeros((len(x), scale.shape[-1]), x.dtype)
    arguments = x, w, scale, offset, None, None, bias, group, ...
    return card.run("WeightQuantBatchMatmulV2", *arguments, out=out)


W = np.random.default_rng(0).integers(-8, 8, (80, 16))


@pytest.mark.parametrize("form", ["int4", "transposed", "int32", "int8"])
@pytest.mark.parametrize(("dtype", "bias_type"), [("f2", "f2"), (BF16, "f4")])
@pytest.mark.parametrize("group", [0, 32])
def test_int4_weights_add_their_offset(a2, form, dtype, bias_type, group):
    words = (W.reshape(80, 2, 8) % 16 << 4 * np.arange(8)).sum(-1).astype("u4").view("i4")
    forms = {"int4": W.astype(INT4), "int32": words, "int8": W.astype("i1")}
    w = forms.get(form, restrided(forms["int4"]))
    x, bias, shape = numbers((3, 80), dtype), numbers(16, bias_type), (3 if group else 1, 16)
    scale, offset = 2.0 ** numbers(shape, "i4", 1, 2), numbers(shape, "f8", 2)
    rows = np.arange(80) // (group or 80)
    exact = wide(x) @ ((W + offset[rows]) * scale[rows]) + bias
    got = weight_quant(a2, x, w, scale.astype(dtype), offset.astype(dtype), bias, group)
    np.testing.assert_array_equal(got, exact.astype(dtype))


def test_fp4_weights(a5):
    x, (w, scale, values) = numbers((3, 128), "f2"), mx(6, 128, E2M1, 1)
    got = weight_quant(a5, x, w.T, scale.reshape(6, 4).T, group=32)
    np.testing.assert_array_equal(got, (x @ values.T).astype("f2"))


def test_weight_refusals(a2, a5):
    x, w, scale = np.ones((2, 64), BF16), W[:64].astype(INT4), np.ones((2, 16), BF16)
    with a2.refuses(161002, r"\[32, 63\]"):
        weight_quant(a2, x, w, scale[:1], group=64)
    with a2.refuses(161002, "even"):
        weight_quant(a2, x, w[:, :3].copy(), scale[:1, :3].copy())
    with a2.refuses(161002, "bias must be float32"):
        weight_quant(a2, x, w, scale[:1], bias=scale[0])
    with a5.refuses(161002, "x must be contiguous"):
        weight_quant(a5, restrided(x), w, scale[:1])
    with a5.refuses(161002, "like the weight"):
        weight_quant(a5, x, restrided(w), scale, group=32)


def test_int4_packing_happens_in_the_first_phase(a2):
    packed = np.zeros((1, 1), "i4")
    size, executor = a2.plan("ConvertWeightToINT4Pack", np.int32([range(-2, 6)]), packed)
    assert (size, bool(executor), a2.result(packed)[0, 0]) == (0, False, 0x543210FE)
