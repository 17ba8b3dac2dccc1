"""The example in every legal layout, and the layouts against Huawei's index formulas."""

import itertools
import json
import runpy

import ml_dtypes
import numpy as np
import pytest

import npumat as nm
from emu import ascendc
from tests.emu.ascendc.kernel import E1M2, E2M1, E4M3, E5M2, exact, operand, typed
from tests.support import DATA, ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "ascendc_mx_matmul.py"))
PLACES = [("GM", "ND"), ("GM", "NZ"), ("VECOUT", "ND"), ("VECOUT", "NZ"), ("TSCM", "NZ")]
STORAGE = [(*place, transposed) for place in PLACES for transposed in (False, True)]


def legal_types(side, dtype):
    """10 ways to store an operand, times 7 for its scale."""
    for (position, form, trans), (scale_at, scale_form, scale_trans) in itertools.product(
        STORAGE, STORAGE
    ):
        if scale_form == "ND" or scale_trans == (side == "B"):
            scale = {"scale_format": scale_form, "scale_is_trans": scale_trans}
            yield typed(dtype, position, scale_at, form, is_trans=trans, **scale)


def check_example(a, b, a_type, b_type, bias=None):
    c = EXAMPLE["mx_matmul"](a, b, a_type, b_type, bias)["c"].data
    wanted = exact(a, b) + (0 if bias is None else bias)
    assert np.array_equal(c, wanted.ravel()), (a_type, b_type)


@pytest.mark.slow
def test_every_pair_of_layouts():
    a, b = operand((18, 100), E4M3, 1), operand((100, 34), E5M2, 0)
    pairs = list(itertools.product(legal_types("A", E4M3), legal_types("B", E5M2)))
    assert len(pairs) == 4900
    for a_type, b_type in pairs:
        check_example(a, b, a_type, b_type)


@pytest.mark.parametrize(
    "types",
    [*itertools.product([E4M3, E5M2], repeat=2), *itertools.product([E2M1, E1M2], repeat=2)],
)
def test_every_layout_of_every_type_with_bias(types):
    a, b = operand((22, 180), types[0], 1), operand((180, 70), types[1], 0)
    for pair in zip(legal_types("A", types[0]), legal_types("B", types[1]), strict=True):
        check_example(a, b, *pair, np.arange(70, dtype=np.float32))


@pytest.mark.parametrize("k", [2, 30, 96, 4304])
@pytest.mark.parametrize("dtype", [E4M3, E2M1])
def test_any_k_in_global_memory(k, dtype):
    a, b = operand((2, k), dtype, 1), operand((k, 6), dtype, 0)
    for pair in zip(legal_types("A", dtype), legal_types("B", dtype), strict=True):
        if pair[0].position == ascendc.TPosition.GM:
            check_example(a, b, *pair)


def test_vector():
    a, b = operand((1, 96), E4M3, 1), operand((96, 5), E4M3, 0)
    check_example(a, b, typed(format="VECTOR"), typed())


def test_the_example_writes_golden_data(tmp_path, capsys):
    EXAMPLE["main"](tmp_path)
    assert float(capsys.readouterr().out.split()[-1]) < 1e-4
    sizes = {path.stem: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes == {"a": 4608, "b": 7680, "scale_a": 192, "scale_b": 320, "bias": 320, "c": 15360}


def laid_out(side, dtype, rows, k, kind):
    """The codes and scales by (row, K), and the bytes of the two tensors."""
    if side == "A":
        x = operand((rows, k), dtype, 1)
        return x.codes, x.scales, *(tensor.data for tensor in ascendc.lay_out_a(x, kind))
    x = operand((k, rows), dtype, 0)
    return x.codes.T, x.scales.T, *(tensor.data for tensor in ascendc.lay_out_b(x, kind))


@pytest.mark.parametrize(
    ("side", "position", "form", "trans", "shape", "index"),
    [
        ("A", "GM", "ND", False, (20, 3, 2), lambda m, p, q: (m, p, q)),
        ("A", "GM", "ND", True, (3, 20, 2), lambda m, p, q: (p, m, q)),
        ("A", "TSCM", "NZ", False, (2, 3, 16, 2), lambda m, p, q: (m // 16, p, m % 16, q)),
        ("B", "GM", "ND", False, (3, 20, 2), lambda n, p, q: (p, n, q)),
        ("B", "GM", "ND", True, (20, 3, 2), lambda n, p, q: (n, p, q)),
        ("B", "GM", "NZ", True, (2, 3, 16, 2), lambda n, p, q: (n // 16, p, n % 16, q)),
        ("A", "VECOUT", "ND", False, (20, 16, 2), lambda m, p, q: (m, p, q)),
        ("B", "VECOUT", "ND", False, (3, 32, 2), lambda n, p, q: (p, n, q)),
    ],
)
def test_scale_formulas(side, position, form, trans, shape, index):
    kind = typed(scale_position=position, scale_format=form, scale_is_trans=trans)
    _, scales, _, data = laid_out(side, E4M3, 20, 160, kind)
    wanted = np.zeros(shape, np.uint8)
    for row, block in np.ndindex(20, 5):
        wanted[index(row, block // 2, block % 2)] = scales[row, block]
    assert data.tobytes() == wanted.tobytes()


@pytest.mark.parametrize(("dtype", "c0"), [(E5M2, 32), (E1M2, 64)])
@pytest.mark.parametrize(("position", "form", "trans"), STORAGE)
@pytest.mark.parametrize("side", "AB")
def test_operand_formulas(side, position, form, trans, dtype, c0):
    kind = typed(dtype, position, "GM", form, is_trans=trans, scale_format="ND")
    codes, _, data, _ = laid_out(side, dtype, 70, 104, kind)
    k_outer = trans if side == "A" else not trans
    stored = codes.T if k_outer else codes
    rows, columns = stored.shape
    blocks = -(-columns // c0)
    if form == "NZ":
        wanted = np.zeros((blocks, (128 if k_outer else 80) // 16, 16, c0), np.uint8)
        r, c = np.indices(stored.shape)
        wanted[c // c0, r // 16, r % 16, c % c0] = stored
    else:
        wanted = np.zeros((rows, blocks * c0 if position == "VECOUT" else columns), np.uint8)
        wanted[:, :columns] = stored
    flat = wanted.ravel()
    assert data.tobytes() == (flat[::2] + 16 * flat[1::2] if c0 == 64 else flat).tobytes()


def test_e1m2_values():
    x = ascendc.E1M2Array([range(16)], [[128]], axis=1)
    assert x.dequantize().tolist() == [[sign * step / 2 for sign in (1, -1) for step in range(8)]]


def test_e1m2_quantises_like_huaweis_reference():
    cases = json.loads((DATA / "quant" / "dynamic_mx_quant_vectors.json").read_text())["cases"]
    cases = [case for case in cases if (case["dst_type"], case["round_mode"]) == (41, "rint")]
    assert cases
    for case in cases:
        dtype = getattr(ml_dtypes, case["x_dtype"], np.float16)
        x = np.frombuffer(bytes.fromhex(case["x_hex"]), dtype).reshape(case["x_shape"])
        codes, scales = (
            np.frombuffer(bytes.fromhex(case[key]), "u1") for key in ("y_codes_hex", "scale_hex")
        )
        got = ascendc.E1M2Array.quantize(x, axis=case["axis"])
        lay_out = ascendc.lay_out_a if got.axis else ascendc.lay_out_b
        np.testing.assert_array_equal(lay_out(got, typed(E1M2))[1].data, scales)
        np.testing.assert_array_equal(*(np.where(c == 8, 0, c) for c in (got.codes.ravel(), codes)))


@pytest.mark.parametrize(
    ("a", "error", "text"),
    [
        (lambda: np.ones((2, 32)), TypeError, "MXArray"),
        (lambda: operand((32, 2), E4M3, 0), ValueError, "along K"),
        (lambda: nm.quantize(np.ones((2, 2, 32)), "mxfp8_e4m3", axis=2), ValueError, "matrix"),
        (lambda: nm.quantize(np.ones((2, 32)), "mxint8", axis=1), ascendc.RuleError, "mxint8"),
        (lambda: ascendc.E1M2Array([[16]], [[0]], axis=1), ValueError, "0 to 15"),
        (lambda: ascendc.E1M2Array([[1]], [[0, 0]], axis=1), ValueError, "scales must"),
    ],
)
def test_bad_arrays(a, error, text):
    with pytest.raises(error, match=text):
        ascendc.lay_out_a(a(), typed())
