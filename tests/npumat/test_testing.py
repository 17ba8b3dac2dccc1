"""The pytest plugin, the comparison and the description of faults."""

import numpy as np
import pytest

import emu
from npumat.testing import assert_product
from tests.operands import random

SUITE = """
import numpy as np, pytest, emu, npumat as nm, rknpu
A, KEPT = np.ones((4, 4), np.float16), []

def test_clean(npumat_device):
    nm.prepare(A, device=npumat_device)(A)

def test_leaks_a_weight(npumat_device):
    KEPT.append(nm.prepare(A, device=npumat_device))

@pytest.mark.parametrize("npumat_device", ["emu:rk3588"], indirect=True)
def test_leaks_a_context(npumat_device):
    lib = emu.runtime_of(npumat_device).lib
    info = lib.ffi.new("rknn_matmul_info *", {"M": 1, "K": 32, "N": 32, "type": 1})
    context, io = lib.ffi.new("rknn_matmul_ctx *"), lib.ffi.new("rknn_matmul_io_attr *")
    assert lib.rknn_matmul_create(context, info, io) == 0

@pytest.mark.parametrize("npumat_device", ["emu"], indirect=True)
class TestElsewhere:
    def test_clean_by_name(self, npumat_device):
        nm.matmul(A, A, device="emu:rk3566")  # which stays open, with its buffers

    def test_leaks_by_name(self, npumat_device):
        KEPT.extend(nm.prepare(A, device="emu:rk3566") for _ in range(2))

    def test_leaks_an_object(self, npumat_device):
        KEPT.append(rknpu.Npu(emu.runtime("rk3588").lib))
        KEPT.append(KEPT[-1].context("int8_mm_int8_to_int32", (1, 64, 96)))

@pytest.mark.npumat_requires(hardware=True)
def test_hardware(npumat_device): ...

@pytest.mark.npumat_requires(dtypes=(np.float32, np.float32))
def test_float32(npumat_device): ...

@pytest.mark.npumat_requires(strategy="tensor_core")
def test_matrix_unit(npumat_device): ...
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.delenv("NPUMAT_DEVICE", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *options):
        pytester.makepyfile(source)
        return pytester.runpytest_subprocess("-p", "npumat._pytest", "-v", *options)

    return run


def test_devices_markers_and_leaks(run):
    result = run(SUITE)
    result.assert_outcomes(passed=10, skipped=4, errors=5)
    result.stdout.fnmatch_lines(["on emu: leak: 2 x prepared weight*", "on emu: leak: *context*"])
    result.stdout.fnmatch_lines(["*float32?emu:rk3588? SKIP*", "*matrix_unit?emu? SKIP*"])
    result.stdout.fnmatch_lines(
        ["on emu: leak: 1 x prepared weight*", "on emu:rk3588: leak: 1 x *context*"]
    )


def test_the_option_chooses_and_an_absent_device_is_an_error(run, monkeypatch):
    monkeypatch.setenv("NPUMAT_RKNN_LIBRARY", "/none.so")
    result = run(
        SUITE, "-k", "clean and not name", "--npumat-device=emu:mtl,emu", "--npumat-device=rknpu"
    )
    result.assert_outcomes(passed=2, errors=1)


def test_it_costs_nothing_until_used(run):
    run("import sys\ndef test(): assert 'numpy' not in sys.modules").assert_outcomes(passed=1)


def test_the_comparison_catches_each_kind_of_error():
    a, b = random((4, 256), "float16"), random((256, 4), "float16", 1)
    exact = a.astype(float) @ b.astype(float)
    assert_product(exact.astype(np.float16), a, b)
    spoiled = np.where(np.eye(4), np.nan, exact)
    in_half = sum((a[:, k : k + 1] * b[k] for k in range(256)), np.float16(0))
    for wrong in (spoiled, in_half.astype(np.float32), exact[:3], exact + 0.01):
        with pytest.raises(AssertionError):
            assert_product(wrong.astype(np.float32), a, b)
    with pytest.raises(AssertionError, match=r"at \(0, 0\) the result is 16130, not 16129"):
        assert_product(np.int32([[16130]]), np.int8([[127]]), np.int8([[127]]))
    with pytest.raises(AssertionError):
        assert_product(np.float32([[1]]), np.float32([[np.inf]]), np.float32([[1]]))


def test_faults_from_text():
    faults = emu.Faults.parse("zeros, fail=3,memory=2M,Flush-Subnormals=0,version=1.6.0")
    assert faults == emu.Faults(zeros=True, fail=3, memory=2**21, version="1.6.0")
    for text in ("zero", "fail", "fail=x", "zeros=yes"):
        with pytest.raises(ValueError, match="fault"):
            emu.Faults.parse(text)
