"""`npumat probe`."""

import json

import pytest

from npumat._cli import child, main, probe
from npumat._cli.probe_requirements import check_requirements, parse_requirements
from npumat._cli.probe_text import render
from tests.levelzero.real_loader import compile_c, require_loader, stand_in_driver
from tests.support import run_python


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main(["probe", *arguments])
        out, err = capsys.readouterr()
        assert "Traceback" not in out + err
        return status, json.loads(out) if "--json" in arguments else out + err

    return run


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return stand_in_driver(tmp_path_factory.mktemp("driver") / "gpu.so")


@pytest.fixture(scope="module")
def chips():
    return probe.gather(["emu:mtl", "emu:cri", "emu:rk3588", "emu:ascend910b4"], timeout=300)


def test_every_backend_is_a_device_or_has_a_reason():
    report = json.loads(run_python("-m", "npumat", "probe", "--json", "--timeout", 300).stdout)
    entries = report["devices"] + report["unavailable"]
    assert {entry["backend"] for entry in entries} == {"rknpu", "ascend", "levelzero", "emu"}
    assert all(";" in entry["reason"] for entry in report["unavailable"])
    cpu = report["devices"][-1]
    assert (cpu["device"], cpu["usable"]) == ("emu", True)
    assert ("int8", "int8", "int32") in {(m["a"], m["b"], m["c"]) for m in cpu["modes"]}


def test_emulated_chips(chips):
    assert chips["unavailable"] == []
    assert [(d["device"], d["backend"], d["emulated"], d["usable"]) for d in chips["devices"]] == [
        ("emu:mtl", "levelzero", True, True),
        ("emu:cri", "levelzero", True, True),
        ("emu:rk3588", "rknpu", True, True),
        ("emu:ascend910b4", "ascend", True, True),
    ]
    assert all(facts["modes"] and facts["name"] for facts in chips["devices"])
    mtl, cri = chips["devices"][:2]
    assert (mtl["dpas"]["supported"], mtl["dpas"]["source"]) == (False, "intel_module_properties")
    assert (cri["dpas"]["simd_widths"], cri["bdpas"]["supported"]) == ([16], True)


def test_the_text(chips):
    text = " ".join(render(chips).split())
    assert text.count("(emulated)") == 4
    assert "DPAS (XMX) no, by Intel's module properties" in text
    assert "SIMD 16; depth 8; rows 1, 2, 4, 8" in text
    assert "int8 x int8 -> int32" in text
    assert "8 Xe-cores, 128 execution units, up to 2250 MHz" in text
    assert "12.0 GiB, 11.8 GiB free" in text
    assert "not a measurement; a multiply-add counts as 2 int8 18.4 TOPS, 8,192 a clock" in text
    assert "float64: from OpenVINO's table" in text
    assert "theoretical peak unknown" in text


@pytest.mark.parametrize(
    ("required", "devices"),
    [
        (["dp4a"], ["emu:mtl", "emu:cri"]),
        (["dpas:bfloat16"], ["emu:cri"]),
        (["DPAS:bf16:fp32", "bdpas:e2m1"], ["emu:cri"]),
        (["dpas:int8:float32"], []),
        (["dp4a:float16"], []),
        (["rknpu"], ["emu:rk3588"]),
        (["rknpu,dpas"], []),
        (["XMX", "xmx:bf16"], ["emu:cri"]),
        (["fp64"], ["emu:mtl", "emu:cri"]),
        (["fp16"], ["emu:mtl", "emu:cri", "emu:rk3588", "emu:ascend910b4"]),
        (["emu:mtl,fp16"], ["emu:mtl"]),
        (["emu:mtl,xmx"], []),
        (["levelzero:0"], []),
    ],
)
def test_one_device_must_meet_every_requirement(chips, required, devices):
    verdict = check_requirements(parse_requirements(required), chips["devices"])
    assert (verdict["met"], verdict["devices"]) == (bool(devices), devices)


@pytest.mark.parametrize(
    ("required", "changes", "met"),
    [
        ("levelzero:00", {"device": "levelzero:0"}, True),
        ("levelzero:0", {"device": "levelzero:0", "usable": False}, False),
        ("hardware", {}, False),
        ("hardware", {"emulated": False}, True),
        ("hardware", {"emulated": False, "usable": False}, False),
        ("fp64", {"fp64": False}, False),
        ("fp16", {"device": "emu", "backend": "emu"}, False),
        ("fp16", {"backend": "ascend", "usable": None, "modes": []}, None),
    ],
)
def test_requirements_of_devices_and_floats(chips, required, changes, met):
    devices = [chips["devices"][0] | changes]
    assert check_requirements(parse_requirements([required]), devices)["met"] is met


def test_a_required_device_is_probed_unless_device_says_otherwise(run, monkeypatch, chips):
    def gather(names, timeout):
        return chips | {"devices": [d for d in chips["devices"] if d["device"] in names]}

    monkeypatch.setattr(probe, "gather", gather)
    assert run("--require", "emu:cri")[0] == 0
    assert run("--require", "emu:cri", "--device", "emu:mtl")[0] == 1


def test_the_exit_status_follows_the_requirement(run, monkeypatch):
    arguments = ("--device", "emu:dg2", "--require", "dpas:bfloat16")
    status, text = run(*arguments)
    assert (status, text.splitlines()[-1]) == (0, "required dpas:bfloat16: met by emu:dg2")
    monkeypatch.setenv("NPUMAT_FAULTS", "version=22.43")
    status, report = run(*arguments, "--json")
    assert (status, report["requirements"]["met"]) == (1, None)
    assert "DPAS (XMX) unknown" in " ".join(render(report).split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--require", "amx"), "dp4a, dpas, xmx, bdpas, not 'amx'"),
        (("--require", "levelzero:first"), "a device such as levelzero:0"),
        (("--require", "fp16:int8"), "not 'fp16:int8'"),
        (("--require", "emu:z80"), "names no chip"),
        (("--require", "dpas:flaot16"), "'flaot16'"),
        (("--require", "dpas:"), "''"),
        (("--require", ""), "''"),
        (("--device", "emu:z80"), "names no chip"),
        (("--device", ""), "names no device"),
    ],
)
def test_bad_arguments(run, arguments, message):
    status, text = run(*arguments)
    assert status == 2
    assert message in text


@pytest.mark.parametrize("seconds", ["0", "nan", "inf", "soon"])
def test_a_bad_time_limit(run, capsys, seconds):
    with pytest.raises(SystemExit):
        run("--timeout", seconds)
    assert "--timeout: must be above 0" in capsys.readouterr().err


def test_a_given_loader_that_is_missing(run, monkeypatch, tmp_path):
    monkeypatch.setenv("NPUMAT_ZE_LIBRARY", str(tmp_path / "missing.so"))
    status, text = run("--device", "levelzero")
    assert status == 1
    assert "missing.so cannot be loaded" in text


def test_a_library_that_is_not_level_zero(run, monkeypatch, tmp_path):
    (tmp_path / "other.c").write_text("int other;\n")
    library = compile_c(tmp_path / "other.c", tmp_path / "other.so", "-shared", "-fPIC")
    monkeypatch.setenv("NPUMAT_ZE_LIBRARY", str(library))
    status, text = run("--device", "levelzero,emu")
    assert status == 0
    assert "other.so is not a Level Zero loader: it has no zeInit" in text


def test_a_loader_with_no_driver(run, monkeypatch, tmp_path):
    require_loader()
    monkeypatch.setenv("ZE_ENABLE_ALT_DRIVERS", str(tmp_path / "missing.so"))
    assert "finds no device (zeInit failed" in run("--device", "levelzero")[1]


def test_a_crash_is_a_finding(run, monkeypatch, driver):
    monkeypatch.setenv("ZE_ENABLE_ALT_DRIVERS", str(driver))
    monkeypatch.setenv("STAND_IN_INIT", "crash")
    status, report = run("--device", "levelzero,emu", "--json")
    assert (status, [facts["device"] for facts in report["devices"]]) == (0, ["emu"])
    (finding,) = report["unavailable"]
    assert "crashed with SIGSEGV" in finding["reason"]
    assert "| stand-in driver: about to crash" in render(report)


def test_a_hang_is_a_finding(run, monkeypatch, driver):
    monkeypatch.setenv("ZE_ENABLE_ALT_DRIVERS", str(driver))
    monkeypatch.setenv("STAND_IN_INIT", "hang")
    assert "gave no answer in 1.5 s" in run("--device", "levelzero", "--timeout", "1.5")[1]


def test_a_crash_while_opening_blames_only_that_device(monkeypatch):
    devices = [{"device": f"ascend:{index}"} for index in range(3)]
    outcome = child.Outcome([[devices, []], {"usable": True}], "crashed with SIGBUS", "")
    monkeypatch.setattr(child, "call", lambda *_, **__: outcome)
    found = probe.gather(["ascend"], 1)["devices"]
    assert [facts["usable"] for facts in found] == [True, False, None]
    assert found[1]["reason"] == "opening it crashed with SIGBUS"


def test_an_index_chooses(run, monkeypatch, tmp_path, driver):
    npu = stand_in_driver(tmp_path / "npu.so", "TYPE=5")
    monkeypatch.setenv("ZE_ENABLE_ALT_DRIVERS", f"{driver},{npu}")
    _, report = run("--device", "levelzero:1,levelzero:5", "--json")
    (facts,), (finding,) = report["devices"], report["unavailable"]
    assert (facts["device"], facts["kind"], facts["usable"]) == ("levelzero:1", "npu", False)
    assert "there is no levelzero:5" in finding["reason"]
    assert "is an Intel NPU" in render(report)
