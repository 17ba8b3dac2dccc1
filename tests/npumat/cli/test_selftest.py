import json

import pytest

import emu
import npumat as nm
from levelzero._entry import open_backend
from npumat._cli.checks import run_checks
from tests.support import run_python


def selftest(*arguments, **environment):
    return run_python("-m", "npumat", "selftest", *arguments, check=False, **environment)


@pytest.mark.slow
def test_sound_devices_pass_and_are_measured():
    done = selftest("--device", "emu,emu:rk3588,emu:bmg,emu:ascend910b4,emu:ascend950", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"], len(report["devices"])) == (0, True, 5), done.stdout
    for device in report["devices"]:
        half = next(
            c for c in device["checks"] if c["check"].startswith("float16 x float16 -> float32")
        )
        assert half["measured"]["subnormals"] == "kept"
        assert half["measured"]["nan"] == half["measured"]["inf"] == "kept"
        assert half["measured"]["rounding"] == "ties to even"
        assert 0 < half["measured"]["summation_error"] < 50


@pytest.mark.slow
def test_a_lost_nan_is_reported_and_fails_unless_the_host_restores_it():
    done = selftest("--device", "emu:rk3566,emu:tgl", "--json", NPUMAT_FAULTS="nan_as_zero")
    rockchip, intel = json.loads(done.stdout)["devices"]
    assert (rockchip["passed"], intel["passed"]) == (True, False)
    assert rockchip["checks"][0]["measured"]["nan"] == "read as 0"
    assert "NaN + 1, inf + 1 and 1 + 1 came out as 1.0, inf, 2.0" in done.stdout


def test_zeros_fail_and_name_the_mode():
    done = selftest("--device", "emu:rk3588", NPUMAT_FAULTS="zeros")
    assert done.returncode == 1
    assert "FAIL  int8 x int8 -> int32" in done.stdout
    assert " pass " not in done.stdout


def test_a_real_device_that_is_wrong_only_at_512_fails_in_every_kernel(monkeypatch):
    runtime = emu.runtime("dg2")
    right = runtime._product
    monkeypatch.setattr(runtime, "_product", lambda a, b: right(a, b) * (len(a) < 512))
    backend = open_backend(None, library=runtime.lib)
    backend.emulated = False
    with nm.device(backend) as device:
        head, *results = run_checks(device, 0)
    assert not head["facts"]["emulated"]
    details = [result["detail"] for result in results if result["status"] != "absent"]
    assert details == ["differs from NumPy at 512x512x512"] * len(head["facts"]["gpu_kernels"])


def test_flushed_subnormals_are_reported_but_pass():
    done = selftest("--device", "emu:rk3566", NPUMAT_FAULTS="flush_subnormals")
    assert (done.returncode, "subnormals flushed" in done.stdout) == (0, True), done.stdout


@pytest.mark.slow
def test_it_carries_on_after_a_crash():
    faults = "crash=1,function=aclnnLinalgCross"
    done = selftest("--device", "emu:ascend950", "--json", NPUMAT_FAULTS=faults)
    checks = json.loads(done.stdout)["devices"][0]["checks"]
    failed = [(check["check"], check["detail"]) for check in checks if check["status"] != "pass"]
    crash = "crashed with SIGSEGV"
    assert failed == [("cross in float16", crash), ("cross in float32", crash)]
    assert done.returncode == 1


def test_an_absent_or_unknown_device():
    absent = selftest("--device", "rknpu", NPUMAT_RKNN_LIBRARY="/nonexistent.so")
    assert (absent.returncode, "/nonexistent.so" in absent.stdout) == (1, True)
    unknown = selftest("--device", "tpu")
    assert (unknown.returncode, unknown.stderr.count("\n")) == (2, 1)
    assert "'tpu' is unknown" in unknown.stderr
