"""Tiles, tails, partial sums and the ways to write C."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import npumat as nm
from emu import ascendc
from tests.emu.ascendc.kernel import E2M1, FLOAT, exact, kernel, operand, typed


def small_tiles(tiler):
    tiler.set_fix_split(16, 16)


@pytest.mark.parametrize(
    ("traverse", "corners"),
    [
        ("NOSET", [(0, 0), (16, 0), (32, 0), (0, 16), (16, 16), (32, 16)]),
        ("FIRSTN", [(0, 0), (0, 16), (16, 0), (16, 16), (32, 0), (32, 16)]),
    ],
)
def test_sequential_tiles_come_packed_and_in_order(traverse, corners):
    k = kernel(tune=lambda tiler: (small_tiles(tiler), tiler.set_traverse(traverse))).set_all()
    for row, column in corners:
        assert k.mm.iterate()
        k.mm.get_tensor_c(k.c, 0, True)
        tile = k.exact[row : row + 16, column : column + 16]
        assert_array_equal(k.c.data[: tile.size], tile.ravel())
    assert not k.mm.iterate()
    assert not k.mm.iterate()


def test_tiles_go_to_their_place_and_iterate_all_does_the_rest():
    k = kernel(tune=small_tiles).set_all()
    k.mm.iterate()
    k.mm.get_tensor_c(k.c)
    assert not k.out[16:].any()
    k.mm.iterate_all(k.c, 1)
    assert_array_equal(k.out, k.exact)


def test_iterate_all_warns_of_sequential_writes():
    k = kernel(shape=(16, 24, 64), tune=small_tiles).set_all()
    with pytest.warns(UserWarning, match="ignores"):
        k.mm.iterate_all(k.c, 0, True)
    assert_array_equal(k.c.data, np.append(k.exact[:, :16], k.exact[:, 16:]))


@pytest.mark.parametrize(("atomic", "function"), [(1, np.add), (2, np.maximum), (3, np.minimum)])
def test_atomics(atomic, function):
    k = kernel(tune=small_tiles).set_all()
    k.out[...] = 3
    k.mm.iterate_all(k.c, atomic)
    assert_array_equal(k.out, function(k.exact, 3))


@pytest.mark.parametrize("trans", [False, True])
def test_cores_take_slices_and_tails(trans):
    kind = typed(E2M1, is_trans=trans)
    k = kernel(kind, kind, core=(16, 16, 128))
    for row in range(0, 40, 16):
        for column in range(0, 24, 16):
            k.mm.set_tensor_a(k.a[row if trans else row * 128], trans)
            k.mm.set_tensor_b(k.b[column * 128 if trans else column], trans)
            k.mm.set_tensor_scale_a(k.scale_a[row * (2 if trans else 4)], trans)
            k.mm.set_tensor_scale_b(k.scale_b[column * (4 if trans else 2)], trans)
            k.mm.set_tail(min(16, 40 - row), min(16, 24 - column))
            k.mm.iterate_all(k.c[row * 24 + column])
    assert_array_equal(k.out, k.exact)


def test_partial_sums_add_the_bias_once():
    k = kernel(shape=(16, 32, 128), bias_type=FLOAT)
    bias = np.arange(32, dtype=np.float32)
    k.mm.set_single_shape(16, 32, 64)
    k.mm.set_bias(ascendc.GlobalTensor(bias))
    for half in (0, 1):
        k.mm.set_tensor_a(k.a[half * 64])
        k.mm.set_tensor_b(k.b[half * 64 * 32])
        k.mm.set_tensor_scale_a(k.scale_a[half * 2])
        k.mm.set_tensor_scale_b(k.scale_b[half * 2 * 32], False)
        assert k.mm.iterate(bool(half))
    k.mm.get_tensor_c(k.c)
    assert_array_equal(k.out, k.exact + bias)
    k.set_all().mm.set_tail(k=128)
    k.mm.disable_bias()
    k.mm.iterate_all(k.c)
    assert_array_equal(k.out, k.exact)


def test_with_scale_istrans_and_no_bias_the_flag_may_alternate():
    kind = typed(scale_is_trans=True)
    k = kernel(kind, kind).set_all()
    for trans in (True, False, True):
        k.out[...] = 0
        k.mm.set_tensor_scale_a(ascendc.lay_out_a(k.left, kind, is_transpose_scale=trans)[1], trans)
        k.mm.set_tensor_scale_b(
            ascendc.lay_out_b(k.right, kind, is_transpose_scale=trans)[1], trans
        )
        k.mm.iterate_all(k.c)
        assert_array_equal(k.out, k.exact)


def test_bytes_in_the_wrong_layout_give_wrong_numbers():
    k = kernel(typed(scale_is_trans=True)).set_all()
    k.mm.set_tensor_scale_a(k.scale_a, False)
    k.mm.iterate_all(k.c)
    assert not np.array_equal(k.out, k.exact)


def test_a_new_original_shape():
    k, a, b = kernel(), operand((3, 64), "fp8_e4m3fn_t", 1), operand((64, 5), "fp8_e4m3fn_t", 0)
    k.set_all().mm.iterate_all(k.c)
    k.mm.set_org_shape(3, 5, 64, kc=24)
    k.mm.set_single_shape(3, 5, 64)
    (k.a, k.scale_a), (k.b, k.scale_b) = (
        ascendc.lay_out_a(a, typed()),
        ascendc.lay_out_b(b, typed()),
    )
    k.set_all().mm.iterate_all(k.c)
    k.exact[:3, :5] = exact(a, b)
    assert_array_equal(k.out, k.exact)


@pytest.mark.parametrize(("template", "rows"), [("Norm", 16), ("MDL", 48)])
def test_the_template_decides_what_l1_holds(template, rows):
    kind, config = typed(position="TSCM", format="NZ"), ascendc.MatmulConfig(template)
    k = kernel(kind, shape=(48, 24, 128), core=(16, 24, 128), config=config)
    held = nm.MXArray(k.left.codes[:rows], k.left.scales[:rows], format=k.left.format, axis=1)
    k.a = ascendc.lay_out_a(held, kind)[0]
    k.set_all().mm.iterate_all(k.c)
    assert_array_equal(k.out[:16], k.exact[:16])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_results_in_nz_are_rounded_once(dtype):
    c_type, bias_type = (
        ascendc.MatmulType("VECIN", "NZ", dtype),
        ascendc.MatmulType("GM", "ND", dtype),
    )
    k = kernel(shape=(48, 32, 64), c_type=c_type, bias_type=bias_type, tune=small_tiles).set_all()
    out, bias = np.zeros((2, 48, 16), dtype), np.arange(32).astype(dtype)
    k.mm.set_bias(ascendc.GlobalTensor(bias))
    k.mm.iterate_all(ascendc.LocalTensor(out, "VECIN"))
    assert_array_equal(np.hstack(out), (k.exact + np.arange(32)).astype(dtype))


def test_a_scale_follows_its_operand_in_the_tiling():
    tiler, kind = ascendc.MatmulApiTiling("Ascend950PR_9599"), typed(is_trans=True)
    tiler.set_a_type("GM", "ND", ml_dtypes.float8_e4m3fn, True)
    tiler.set_b_type("GM", "ND", ml_dtypes.float8_e4m3fn, True)
    for setter in (tiler.set_c_type, tiler.set_bias_type):
        setter("GM", "ND", np.float32)
    for setter in (tiler.set_shape, tiler.set_org_shape):
        setter(40, 24, 128)
    tiler.enable_bias(True)
    tiler.set_mad_type(2)
    k = kernel(kind, kind)
    k.mm.init(tiler.get_tiling())
    k.set_all().mm.iterate_all(k.c)
    assert_array_equal(k.out, k.exact)


def test_the_local_workspace_follows_huaweis_formula():
    kind = typed(scale_position="VECOUT")
    assert kernel(kind, kind).mm.get_local_workspace_size() == 40 * 32 + 4 * 32


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda k: k.mm.set_tensor_a(k.a.data), TypeError, "GlobalTensor"),
        (lambda k: k.mm.set_tensor_a(k.a, "no"), TypeError, "is_transpose_a"),
        (lambda k: k.mm.set_single_shape(0, 1, 1), ValueError, "m must"),
        (lambda k: k.a[10**6], IndexError, "beyond"),
        (lambda k: ascendc.GlobalTensor(k.out.T), ValueError, "contiguous"),
        (lambda k: ascendc.GlobalTensor(k.out, "half"), TypeError, "uint8"),
        (lambda k: ascendc.GlobalTensor(k.out.astype(ml_dtypes.float4_e2m1fn)), TypeError, "two"),
        (lambda k: typed(position="L2"), ValueError, "TPosition"),
        (lambda k: ascendc.Matmul(FLOAT, FLOAT, FLOAT), TypeError, "a_type"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call(kernel())
