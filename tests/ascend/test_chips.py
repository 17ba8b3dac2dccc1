"""The chip table, and what the backend makes of it."""

import numpy as np
import pytest

import npumat as nm
from ascend import _entry
from ascend._chips import chip_named
from npumat._cli import checks
from npumat.testing import assert_product
from tests.ascend.helpers import A2, A950, card, exact, mode_of, virtual, whole
from tests.conformance.table import must_run
from tests.operands import random, with_outliers

PRODUCTS = {
    "Ascend 950": "950PR_9579 950PR_9599 950DT_9572 350_354f 350_355e",
    "Atlas A3": "910_9391 910_9392 910_9381 910_9382 910_9372 910_9362",
    "Atlas A2": "910B1 910B2 910B2C 910B3 910B4 910B4-1",
    "Atlas inference": "310P1 310P2 310P3 310P4 310P5 310P7",
    "Atlas training": "910A 910B 910ProA 910ProB 910PremiumA",
    "Atlas 200I/500 A2": "310B1 310B2 310B3 310B4",
}
OLDER = ["Ascend310P3", "Ascend910A", "Ascend310B4"]
HALF = whole((5, 40), "float16")


@pytest.mark.parametrize("product", PRODUCTS)
def test_every_soc_name(product):
    assert {chip_named(f"Ascend{soc}").product for soc in PRODUCTS[product].split()} == {product}


@pytest.mark.parametrize("soc", ["", "Ascend310", "Ascend910", "Ascend910C", "Kirin9030"])
def test_other_names_are_not_guessed(soc):
    assert chip_named(soc) is None


@pytest.mark.parametrize(
    ("chip", "soc", "features"),
    [
        (A950, "Ascend950DT_9572", "float16 bfloat16 float32 int8 int4 mx grouped"),
        (A950, "Ascend350_354f", "float16 bfloat16 float32 int8 int4 mx grouped"),
        (A2, "Ascend910_9382", "float16 bfloat16 float32 int8 int4 grouped matrix_diag"),
        (A2, "Ascend910B2C", "float16 bfloat16 float32 int8 int4 grouped matrix_diag"),
        (A2, "Ascend310P3", "float16 matrix_diag"),
        (A2, "Ascend910B", "float16 matrix_diag"),
        (A2, "Ascend310B4", "float16"),
    ],
)
def test_each_family_passes_the_first_use_check_of_every_mode(chip, soc, features):
    with card(chip, soc=soc) as (device, runtime):
        (facts,) = _entry.survey(runtime.lib)
        assert (facts["name"], facts["features"]) == (soc, features.split())
        assert {device._connection.fault_of(mode) for mode in device._connection.modes} <= {""}
        assert nm.cross([1, 0, 0], [0, 1, 0], device=device).tolist() == [0, 0, 1]
        assert must_run(device, "cross")
        assert must_run(device, "matrix_diag") == ("matrix_diag" in features)
        assert device.supports("float16", "float16")
        for dtype in ("bfloat16", "float32", "int8"):
            assert must_run(device, dtype) == device.supports(dtype, dtype)


@pytest.mark.parametrize("soc", OLDER)
def test_older_chips_give_float32_sums_from_8_5(soc):
    a, bias = whole((5, 200), "float16", limit=100), np.float32([0.25] * 5)
    with card(version="8.5", soc=soc) as (device, _):
        result = nm.matmul(a, a.T, bias=bias, device=device)
    assert result.dtype == np.float32
    assert np.array_equal(result, exact(a) @ exact(a).T + bias)


@pytest.mark.parametrize(
    ("version", "wide"), [("8.1.RC1", False), ("8.3.RC2", False), ("8.10.0", True), (None, False)]
)
def test_releases_are_compared_as_numbers(version, wide):
    assert chip_named("Ascend910B4").under(version).wide_sums == wide


def test_a_release_that_rounds_after_all_fails_the_first_use_check(monkeypatch):
    monkeypatch.setattr(_entry, "cann_version", lambda _: "9.1.0")
    a = whole((2, 5, 200), "float16", limit=100)
    for chip, x, words in ((A950, a[0], "float16 x"), (A2, a, "a batch of float16 x")):
        with card(chip, "9.0.0") as (device, _), pytest.warns(RuntimeWarning, match=words):
            result = nm.matmul(x, x.swapaxes(-1, -2), device=device)
        assert np.array_equal(result, exact(x) @ exact(x).swapaxes(-1, -2))


@pytest.mark.parametrize("chip", [A2, A950])
def test_a_beta_of_9_1_is_not_left_to_the_first_use_check(monkeypatch, recwarn, chip):
    """On an A2 it rounds a batch at some shapes only, so a real one might pass that check."""
    monkeypatch.setattr(_entry, "cann_version", lambda _: "9.1.0-beta.3")
    a = whole((2, 5, 200), "float16", limit=100)
    with card(chip, "9.0.0") as (device, _):
        result = nm.matmul(a, a.swapaxes(1, 2), device=device)
    assert np.array_equal(result, exact(a) @ exact(a).swapaxes(1, 2))
    assert not recwarn


@pytest.mark.parametrize("soc", OLDER)
def test_older_chips_give_only_what_they_can_give_exactly(soc):
    with card(version="8.1", soc=soc) as (device, _):
        result = nm.matmul(HALF, HALF.T, out_dtype=np.float16, device=device)
        assert np.array_equal(result, exact(HALF) @ exact(HALF).T)
        for x in (HALF, HALF.astype(np.float32), HALF.astype(np.int8)):
            with pytest.raises(nm.UnsupportedError):
                nm.matmul(x, x.T, device=device)


@pytest.mark.parametrize("version", ["8.1", None])
@pytest.mark.parametrize("soc", OLDER)
def test_older_chips_serve_compute_fast_in_float16(soc, version):
    a, b = with_outliers((6, 1000)) * np.float32(1e6), random((1000, 24), "float32", 1)
    a[1, 3], a[2], b[:, 0] = np.inf, 1e6, 7  # whose sums float16 could not hold
    with card(version=version, soc=soc) as (device, _):
        options = {"bias": b[0], "compute": "fast"}
        assert "a scaled by row and rounded" in nm.explain(a, b, device=device, **options).route
        assert_product(nm.matmul(a, b, device=device, **options), a, b, **options)


@pytest.mark.parametrize("value", [np.inf, np.nan, 60000])
def test_a_chip_that_saturates_refuses_rather_than_clamps(value):
    a = np.full((1, 40), value, np.float16)
    with (
        card(version="8.1", soc="Ascend310P3") as (device, _),
        pytest.raises(nm.UnsupportedError, match="saturation"),
    ):
        nm.matmul(a, np.ones((40, 2), np.float16), out_dtype=np.float16, device=device)


def test_the_self_test_passes_a_chip_that_refuses_nan():
    with card(soc="Ascend310B4") as (device, _):
        mode = mode_of(device._connection.backend, ("float16", "float16", "float32"))
        result = checks._check_mode(device._connection, mode, checks.SHAPES)
    assert (result["status"], result["measured"]["nan"]) == ("pass", "refused")


def test_saturation_that_another_user_chose_is_noticed():
    with virtual() as runtime:
        lib = runtime.lib
        assert lib.aclInit(lib.ffi.NULL) == lib.aclrtSetDevice(0) == 0
        assert lib.aclrtSetDeviceSatMode(lib.ACL_RT_OVERFLOW_MODE_SATURATION) == 0
        with nm.device(f"emu:{A2}", runtime=runtime) as device:
            assert nm.matmul(HALF, HALF.T, device=device).any()
            with pytest.raises(nm.UnsupportedError, match="saturation"):
                nm.matmul(HALF + np.inf, HALF.T, device=device)
        assert lib.aclrtResetDevice(0) == 0


def test_surveying_takes_no_hold():
    with virtual(devices=2) as runtime:
        assert [card["device"] for card in _entry.survey(runtime.lib)] == ["ascend:0", "ascend:1"]
        assert runtime.calls["aclrtSetDevice"] == 0


@pytest.mark.parametrize(
    ("target", "options", "error", "words"),
    [
        ("1", {}, nm.UnavailableError, "no Ascend device 1; CANN sees 1"),
        ("x", {}, ValueError, "ascend:x"),
        (None, {"cores": 1}, TypeError, "no option cores"),
        (None, {"memory_limit": 0}, ValueError, "memory_limit"),
        (None, {"memory_limit": "1G"}, TypeError, "memory_limit"),
    ],
)
def test_bad_requests(target, options, error, words):
    with virtual() as runtime, pytest.raises(error, match=words):
        _entry.open_backend(target, library=runtime.lib, **options)
