"""`activation=` comes after the bias, and before the one rounding."""

import numpy as np
import pytest

import npumat as nm
from tests.operands import ACTIVATIONS, random


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("out_dtype", ["float16", "float32", "float64"])
def test_it_is_rounded_once(device, name, out_dtype):
    """Sixteenths add up exactly, so only the function and the rounding can be off."""
    a, b = random((2, 20, 32), "int8") >> 6, (random((32, 450), "int8", 1) >> 5) / 16
    a, b, bias = a.astype(np.float16), b.astype(np.float16), np.arange(450, dtype="f4") / 256
    expected = ACTIVATIONS[name](a.astype(float) @ b.astype(float) + bias)
    relative = {"float16": 2.0**-11 + 1e-5, "float32": 1e-5, "float64": 1e-12}[out_dtype]
    options = {"bias": bias, "activation": name, "out_dtype": out_dtype, "device": device}
    with nm.prepare(b, **options) as layer:
        for result in (layer(a), nm.matmul(a, b, **options), nm.matmul(a, [b, b], **options)):
            assert result.dtype == out_dtype
            assert np.allclose(result, expected, relative, 2.0**-25 if "16" in out_dtype else 1e-14)


@pytest.mark.rig
@pytest.mark.parametrize("compute", [None, "int8", "fast"])
@pytest.mark.parametrize("m", [1, 130])
def test_it_follows_the_scales(device, compute, m):
    a, b = (
        random((m, 128), "float16"),
        nm.quantize(random((128, 130), "float16", 1), "int8", axis=0),
    )
    options = {"compute": compute, "device": device}
    with nm.prepare(b, **options) as plain, nm.prepare(b, activation="silu", **options) as layer:
        assert np.allclose(layer(a), ACTIVATIONS["silu"](plain(a).astype(float)), 1e-4, 1e-6)


def test_integers(device):
    a, b = random((3, 40), "int8"), random((40, 9), "int8", 1)
    sums = a.astype(int) @ b + 5
    exact = nm.matmul(a, b, bias=5, activation="relu", device=device)
    assert (exact.dtype, exact.tolist()) == (np.int32, np.maximum(sums, 0).tolist())
    codes = nm.matmul(
        a, b, bias=5, activation="gelu", out_scale=999, out_zero_point=-9, device=device
    )
    assert np.array_equal(codes, (np.rint(ACTIVATIONS["gelu"](sums) / 999) - 9).clip(-128, 127))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_nan_stays_in_its_row(device, name):
    a, b = random((3, 32), "float16"), random((32, 40), "float16", 1)
    a[1, 5] = np.nan
    result = nm.matmul(a, b, activation=name, device=device)
    assert np.isnan(result).all(axis=1).tolist() == [False, True, False]
    assert np.isfinite(result[::2]).all()
