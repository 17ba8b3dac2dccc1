"""The pytest plugin, in projects of its users."""

import re

import pytest

import emu
import npumat as nm
from npumat._engine.observation import Product
from npumat._pytest.tally import Tally, describe
from tests.support import required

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


APPLICATION = """
import functools, numpy as np, npumat as nm
W = np.arange(64 * 64).reshape(64, 64).astype(np.float16) % 5
AT_IMPORT, NAMED = nm.prepare(W), nm.prepare(W, device="emu")
GALLERY, EXPERTS = nm.prepare(W, grow="columns"), nm.prepare_grouped(W[None])
KEPT = []
cached = functools.cache(lambda: nm.prepare(W))
def forward(x): return nm.matmul(x, W.astype(x.dtype))
"""
TESTS = """
import concurrent.futures, os, unittest
import numpy as np, pytest, app, npumat as nm
X, BUILT = np.ones((2, 64), np.float16), []
reaches = pytest.mark.npumat_reaches_device

@pytest.fixture(scope="module")
def model(npumat_default_device):
    BUILT.append(str(npumat_default_device))
    layer = nm.prepare(app.W)
    layer(X)
    return layer

@reaches
def test_fails_as_only_its_model_has_multiplied(model): ...

@reaches
def test_model(model, npumat_default_device):
    assert (model(X) == X @ app.W).all() and model.device is npumat_default_device
    assert len(BUILT) == len(set(BUILT))

@pytest.fixture(scope="session")
def result():
    return app.forward(X), nm.device()

def test_a_fixture_that_multiplied_is_set_up_again(result):
    assert result[1] is nm.device()

@reaches
def test_fails_with_nothing_to_multiply():
    app.forward(X[:0])

@reaches
def test_thread_without_an_environment(monkeypatch):
    monkeypatch.delenv("NPUMAT_DEVICE")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(app.forward, X).result()

def test_weights_that_outlive_a_device_follow(npumat_default_device):
    app.GALLERY.append(app.W[:, 0])
    for layer in (app.AT_IMPORT, app.cached(), app.GALLERY, app.NAMED):
        assert (layer(X)[:, :64] == X @ app.W).all()
        assert layer.device == ("emu" if layer is app.NAMED else npumat_default_device)
    assert (app.EXPERTS(X, [0, 0]) == X @ app.W.T).all()
    assert app.EXPERTS.device is npumat_default_device

def test_both_fixtures_agree(npumat_device):
    app.KEPT.append(nm.prepare(app.W))  # no leak, on the default device
    assert nm.device() == npumat_device.name == os.environ["NPUMAT_DEVICE"]

def test_fails_in_float32():
    app.forward(X.astype(np.float32))

@reaches
def test_fails_on_a_named_device():
    with nm.defaults(device="emu"):
        app.forward(X)

@pytest.mark.npumat_requires(hardware=True)
def test_hardware(): ...

class TestOld(unittest.TestCase):
    def test_on_the_first(self):
        self.assertEqual(nm.device(), "emu:rk3588")
"""


def test_an_application_that_names_no_device_is_tested_on_each(run, pytester):
    pytester.makepyfile(app=APPLICATION)
    pytester.makeini(
        "[pytest]\nnpumat_default_device = true\nnpumat_devices = emu:rk3588 emu:rk3566"
    )
    result = run(TESTS, "--npumat-summary", "-W", "error")
    result.assert_outcomes(passed=11, failed=8, skipped=2)
    text = result.stdout.str()
    assert all("fails" in name for name in re.findall(r"::(\S+) FAILED", text))
    times = []
    for name in ("emu:rk3588", "emu:rk3566"):
        assert f"{name}: it cannot multiply float32" in text
        assert f"no product reached {name}\n  1 to emu" in text
        summary = rf"{name}: 8 products ran there \((\S+) ms modelled\); 2 went elsewhere\n(.*)"
        milliseconds, reason = re.search(summary, text).groups()
        assert re.fullmatch(r"  2 to emu \(\S+ ms modelled\): their device list is emu", reason)
        assert re.search(rf"  \d weights prepared on {name} \(\S+ ms modelled", text)
        times.append(float(milliseconds))
    assert 0 < times[0] < times[1]


SOME = """
import os, numpy as np, pytest, npumat as nm
X = np.ones((512, 512), np.float16)
LAYER = nm.prepare(X)

def test_every_operation_counts(npumat_default_device):
    w = X[None]
    nm.matmul(X, X), LAYER.topk(X, 1), nm.explain(X, X)
    nm.matmul(X[:1, :8], X[:8, :8]), nm.matmul(X.astype("f"), X.astype("f"))
    nm.grouped_matmul(X, w, [0] * 512), nm.grouped_matmul_backward(X, w, X, [0] * 512)
    nm.cross(X[:, :3], X[:, :3]), nm.matrix_diag(X[0])

@pytest.mark.parametrize("npumat_device", ["emu"], indirect=True)
def test_one_without_the_fixture_has_the_usual_default_and_no_leak(npumat_device):
    assert "NPUMAT_DEVICE" not in os.environ and nm.explain(X, LAYER).device == "emu"

@pytest.mark.parametrize("name", ["npumat_default_device", "npumat_device"])
def test_a_late_request_fails(request, name):
    request.getfixturevalue(name)

@pytest.mark.npumat_reaches_device
def test_the_marker_alone_is_an_error():
    nm.matmul(X, X)
"""


def test_the_summary_gives_reasons_from_workers_too(run, monkeypatch):
    required("xdist")
    monkeypatch.setenv("NPUMAT_RKNN_LIBRARY", "/none.so")
    devices = "--npumat-device=emu:rk3588|emu,rknpu|emu"
    result = run(SOME, devices, "--npumat-summary", "-p", "xdist", "-n", "1")
    result.assert_outcomes(passed=2, failed=2, errors=2)
    result.stdout.fnmatch_lines(["*npumat_default_device was requested too late*"])
    result.stdout.fnmatch_lines(["*npumat_reaches_device needs a device*"])
    for line in [
        "emu:rk3588: 4 products ran there (* ms modelled for 3 of them); 4 went elsewhere",
        "  1 to emu (* ms modelled): emu is listed first, or should be quicker",
        "  1 to emu (* ms modelled): it cannot multiply float32 x float32*",
        "  1 to emu: it has no cross product",
    ]:
        result.stdout.fnmatch_lines([line])


def test_an_emulator_under_the_name_of_hardware_is_labelled():
    tally = Tally("rknpu", timed=False)
    with nm.device("rknpu", library=emu.runtime("rk3588").lib, chip="rk3588") as device:
        tally(Product(device, (device,), {}, None))
    assert [*describe(tally.rows())] == ["rknpu (emulated): 1 product ran there; 0 went elsewhere"]
