"""The routes of compute="fast", and what it refuses."""

import pickle

import numpy as np
import pytest

import npumat as nm
from npumat.testing import assert_product
from tests.operands import random, with_outliers
from tests.toy import Toy

A, B = with_outliers((40, 512)), random((512, 256), "float16", 1)
INT4 = nm.quantize(B, "int4", axis=0, group_size=32)
BLOCKS, EXACT = "a rounded to int8 in blocks of 32", "SIMD kernels and BLAS"


@pytest.mark.parametrize(
    ("device", "a", "b", "words"),
    [
        ("emu", A, INT4, f"affine_int4 -> float32 ({BLOCKS})"),
        ("emu", A, nm.quantize(B, "mxfp4_e2m1", axis=0), f"mxfp4_e2m1 -> float32 ({BLOCKS})"),
        ("emu", np.tile(A, (26, 1)), B, "b rounded to int8 in groups of 64"),
        ("emu", A, nm.quantize(B, "int4", axis=0, group_size=16), f"int4 -> float32 ({EXACT})"),
        ("emu", A, B, f"({EXACT}); this call alone is too small"),
        ("emu", A, nm.quantize(B, "mxfp8_e4m3", axis=0), EXACT),
        ("emu", A[:4], INT4, EXACT),
        ("emu", A, B[:, :8], EXACT),
        ("emu", nm.quantize(A, "int8", axis=1), nm.quantize(B, "int8", axis=0), "int8 x int8"),
        ("emu:rk3588", A, B, "int8 x int8 -> int32; a rotated (Hadamard) and rounded to int8; b"),
        ("emu:rk3588", A[:1], INT4, "b rotated"),
        ("emu:dg2", A, INT4, "float16 x affine_int4"),
    ],
)
def test_explain_names_the_route(device, a, b, words):
    assert words in nm.explain(a, b, compute="fast", device=device).route
    assert_product(nm.matmul(a, b, compute="fast", device=device), a, b, compute="fast")


@pytest.mark.parametrize("format", ["int4", "int8", "mxfp4_e2m1"])
def test_weights_stay_at_their_packed_size_on_emu(format):
    b = nm.quantize(B, format, axis=0, group_size=32)
    with nm.prepare(b, compute="fast", device="emu") as layer:
        layer(A)
        [weight] = layer._placements.held.values()
        [loaded] = weight._forms.values()
        [(handle, *_)] = loaded.parts
        assert handle._loaded.nbytes == b.nbytes


def test_without_it_nothing_is_rounded():
    for strategy in ("auto", "autotune"):
        assert_product(nm.matmul(A, INT4, strategy=strategy, device="emu"), A, INT4)
    assert_product(nm.matmul(A, B, compute="fast", strategy="scalar", device="emu"), A, B)


@pytest.mark.parametrize("regular", [True, False])
def test_scattered_groups(regular):
    index = np.random.default_rng(0).permutation(512) // 32
    index[0] = index[0] if regular else (index[0] + 1) % 16
    b = nm.AffineArray.from_rows(INT4.rows(0)._replace(group_index=index.astype(np.int32))).T
    assert (BLOCKS in nm.explain(A, b, compute="fast", device="emu").route) == regular
    with nm.prepare(b, compute="fast", device="emu") as layer:
        assert_product(layer(A), A, b, compute="fast")
        assert np.array_equal(pickle.loads(pickle.dumps(layer))(A), layer(A))


def test_a_backend_with_only_float16_gets_it_too():
    a, b = A * np.float32(1e6), B.astype(np.float32) * np.float32(1e-9)
    assert_product(nm.matmul(a, b, compute="fast", device=nm.device(Toy())), a, b, compute="fast")


@pytest.mark.parametrize("device", ["emu", "emu:rk3588"])
def test_a_pickle_keeps_the_largest_float16_finite(device):
    b = np.where(B > 0, 65504, -65504).astype(np.float16)
    layer = pickle.loads(pickle.dumps(nm.prepare(b, compute="fast", device=device)))
    assert_product(layer(A), A, b, compute="fast")


@pytest.mark.parametrize("device", ["emu", "emu:rk3588", Toy])
def test_what_float32_cannot_hold_is_refused(device):
    device = nm.device(Toy()) if device is Toy else device
    for scale, message in ((1e300, "too large.*scale it down"), (1e-300, "too small.*scale it up")):
        with pytest.raises(ValueError, match=f"a has values {message}"):
            nm.prepare(B, compute="fast", device=device)(A.astype(float) * scale)
        with pytest.raises(ValueError, match=f"b has values {message}"):
            nm.prepare(B.astype(float) * scale, compute="fast", device=device)
    a = A.astype(float)
    a[3] *= 1e-300  # negligible beside the other rows
    found = nm.prepare(B, compute="fast", device=device)(a)
    assert np.linalg.norm(found - a @ B) < 0.02 * np.linalg.norm(a @ B)
    with pytest.raises(TypeError, match='complex64, so compute="fast" cannot apply'):
        nm.matmul(A.astype("c8"), B, compute="fast", device=device)


def test_assert_product_allows_two_percent_and_no_more():
    exact = A @ B.astype(np.float32)
    noise = random(exact.shape, "float32", 5) * np.sqrt((exact**2).mean(axis=1, keepdims=True))
    assert_product(exact + 0.015 * noise, A, B, compute="fast")
    with pytest.raises(AssertionError, match="RMS error is"):
        assert_product(exact + 0.03 * noise, A, B, compute="fast")
    exact[3, 5] += np.abs(exact[3]).max()
    with pytest.raises(AssertionError, match=r"1 of 10240 elements are wrong; at \(3, 5\)"):
        assert_product(exact, A, B, compute="fast")
