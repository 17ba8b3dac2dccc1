"""Choosing a device, and being told why."""

import logging
import pickle

import numpy as np
import pytest

import npumat as nm
from tests.support import run_python
from tests.toy import Toy

HALF, SINGLE = np.ones((2, 2), np.float16), np.ones((2, 2), np.float32)
NO_VENDORS = {
    "NPUMAT_RKNN_LIBRARY": "/none/rknn.so",
    "NPUMAT_ZE_LIBRARY": "/none/ze.so",
    "ASCEND_HOME_PATH": "/none",
    "NPUMAT_DEVICE": "",
}


def test_the_first_device_that_can_do_it_runs_it(caplog):
    assert nm.explain(HALF, HALF, device="emu:rk3588,emu").device == "emu:rk3588"
    plan = nm.explain(SINGLE, SINGLE, device=" EMU:RK3588 , emu")
    assert (plan.device, plan.strategy, list(plan.skipped)) == ("emu", "auto", ["emu:rk3588"])
    assert 'compute="float16"' in str(plan)
    nm.matmul(SINGLE, SINGLE, device="emu:rk3588,emu")
    with caplog.at_level(logging.INFO, "npumat"):
        nm.matmul(SINGLE, SINGLE, device=["emu:rk3588", "emu"])
    assert "skipped emu:rk3588 for emu: it cannot multiply float32" in caplog.text


def test_a_refusal_names_the_remedy():
    with pytest.raises(nm.UnsupportedError, match='compute="float16"'):
        nm.matmul(SINGLE, SINGLE, device="emu:rk3588")
    with nm.prepare(HALF, device="emu:rk3588,emu") as layer:
        with pytest.raises(nm.UnsupportedError, match=r'on emu:rk3588.*compute="float16"'):
            layer(SINGLE)
        assert layer(HALF)[0, 0] == 2


def test_auto_without_any_vendor():
    code = """
import numpy as np, npumat as nm
plan = nm.explain([[1.0]], [[1.0]])
print(plan.device, *plan.skipped, *nm.devices())
try:
    nm.device("rknpu,levelzero:1")
except nm.UnavailableError as error:
    print(error)
"""
    printed = run_python("-c", code, **NO_VENDORS).stdout
    assert printed.startswith("emu rknpu ascend levelzero emu\nrknpu: NPUMAT_RKNN_LIBRARY=/none/")
    assert "levelzero:1: NPUMAT_ZE_LIBRARY=/none/ze.so" in printed


def test_the_environment_is_the_default(monkeypatch):
    monkeypatch.setenv("NPUMAT_DEVICE", "emu:rk3566")
    assert nm.device() is nm.device("emu:rk3566")
    monkeypatch.setenv("NPUMAT_DEVICE", "gpu")
    with pytest.raises(ValueError, match=r"^NPUMAT_DEVICE: device 'gpu'"):
        nm.matmul(HALF, HALF)


def test_options_give_a_device_of_ones_own():
    with nm.device("emu:rk3588", cores=[1]) as own, pickle.loads(pickle.dumps(own)) as copy:
        assert own is not nm.device("emu:rk3588")
        assert (copy.name, copy._options, copy.emulated) == ("emu:rk3588", {"cores": [1]}, True)
        layer = nm.prepare(HALF, device=own)
    with pytest.raises(ValueError, match="emu:rk3588 is closed"):
        layer(HALF)
    with pytest.raises(ValueError, match="one device"):
        nm.device("auto", cores=[0])
    with pytest.raises(TypeError, match="colour"):
        nm.device("emu:rk3588", colour="red")


def test_a_closed_shared_device_opens_again():
    nm.device("emu:rk3562").close()
    assert nm.matmul(HALF, HALF, device="emu:rk3562")[0, 0] == 2


def test_supports():
    board = nm.device("emu:rk3588")
    pairs = [("float16", "int4"), (np.uint8, np.int8), ("f2", "mxint8"), ("f4", "f4"), (int, int)]
    assert [board.supports(*pair) for pair in pairs] == [True, True, True, False, False]
    assert not board.supports("float16", "float16", strategy="scalar")


def test_a_backend_with_one_mode_gets_the_rest():
    device = nm.device(Toy())
    q = nm.quantize(np.float16([[7, -7]]), "int4", axis=1)
    assert nm.matmul(HALF, q.T, bias=3, device=device).tolist() == [[3], [3]]
    assert nm.grouped_matmul(HALF, HALF[None], [0, 1], device=device).tolist() == [[2, 2], [0, 0]]


def test_the_plan_gives_the_route_and_the_bytes():
    x, w = np.ones((1, 64), np.float16), np.linspace(-1, 1, 64 * 8).reshape(64, 8)

    def plan(dtype, **options):
        q = nm.quantize(w.astype(dtype), "int4", axis=0, group_size=32)
        return nm.explain(x, q, device="emu:rk3588", **options)

    assert "b dequantised from int4 to float16" in plan("float16").route
    sizes = [plan("float16"), plan("float32"), plan("float32", compute="float16")]
    assert [each.weight_bytes for each in sizes] == [1024, 2048, 1024]
    assert plan("float32", compute="int8").weight_bytes == 512


def test_int4_activations_are_never_chosen_for_the_user():
    w = nm.quantize(np.ones((64, 64), np.float16), "int4", axis=0)
    for compute in (None, "int8"):
        route = nm.explain(np.ones((1, 64), "f2"), w, compute=compute, device="emu:rk3588").route
        assert not route.startswith("int4")
    assert nm.explain(w.T, w, device="emu:rk3588").route.startswith("int4 x int4")


def test_a_device_error_survives_pickling():
    error = pickle.loads(pickle.dumps(nm.DeviceError("f", -5, "why")))
    assert (error.function, error.code, str(error)) == ("f", -5, "f failed with code -5: why")


def test_a_shadowed_package_is_named(tmp_path):
    (tmp_path / "rknpu.py").write_text("raise SystemExit('imported')")
    code = "import npumat; print(npumat.matmul([1], [2])); npumat.device('rknpu')"
    done = run_python("-c", code, check=False, cwd=tmp_path, **NO_VENDORS)
    assert done.stdout == "2\n"
    assert f"`rknpu` is shadowed by {tmp_path / 'rknpu.py'}" in done.stderr


def test_importing_does_nothing():
    code = """
import sys, threading, numpy, os
before = dict(os.environ)
import npumat, rknpu, levelzero, ascend, emu
assert dict(os.environ) == before
assert threading.active_count() == 1
print({"cffi", "pycparser", "ml_dtypes"} & set(sys.modules))
npumat.matmul(numpy.ones((2, 2), "f2"), numpy.ones((2, 2), "f2"))
w = npumat.quantize(numpy.ones((64, 64), "f2"), "int4", axis=0, group_size=32)
for compute in (None, "fast"):
    npumat.prepare(w, compute=compute, device="emu")(numpy.ones((1, 64), "f4"))
print({"cffi", "pycparser", "ml_dtypes"} & set(sys.modules))
"""
    assert run_python("-c", code, **NO_VENDORS).stdout == "set()\nset()\n"


@pytest.mark.parametrize("fault", ["memory=1", "fds=0"])
def test_a_device_that_lacks_the_means_to_open_is_unavailable(fault):
    code = """
import numpy as np, npumat as nm, pytest
plan = nm.explain(np.ones((1, 2)), np.ones((2, 1)), device="emu:rk3588,emu")
assert plan.device == "emu" and "rknn_matmul_create" in plan.skipped["emu:rk3588"]
with pytest.raises(nm.UnavailableError, match="rknn_matmul_create"):
    nm.device("emu:rk3588")
"""
    run_python("-c", code, NPUMAT_FAULTS=fault)


def test_cpu_is_another_name_for_emu():
    assert nm.device("cpu") is nm.device("emu")
