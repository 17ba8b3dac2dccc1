"""`levelzero.probe`, its records and the choice of a device, over the virtual runtime."""

import dataclasses
import json
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import emu
import levelzero
import npumat as nm
from levelzero import _entry
from levelzero._capi import new_struct
from levelzero._probe.discovery import discover
from levelzero._records import Answer
from tests.levelzero.expected import summary
from tests.support import run_python

CHIPS = {
    "tgl": (True, 0, False),
    "dg2": (True, 8, False),
    "mtl": (True, 0, False),
    "pvc": (True, 16, False),
    "bmg": (True, 16, False),
    "cri": (True, 16, True),
}


def probe(chip, version=None, **options):
    runtime = emu.runtime(chip, emu.Faults(version=version), **options)
    records = levelzero.probe(runtime.lib)
    assert runtime.report() == []
    return records


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("extension", [True, "1.16", "1.17"])
def test_the_extension_and_the_older_sources_agree(chip, extension):
    (record,), (plain,) = probe(chip, extension=extension), probe(chip)
    assert summary(record) == summary(plain) == CHIPS[chip]
    assert record.notes == ()
    for name in ("dp4a", "dpas", "bdpas"):
        new, old = getattr(record, name), getattr(plain, name)
        assert (new.source, old.source == "extension") == ("extension", False)
        for field in ("depths", "input_types", "output_types", "scale_types"):
            assert getattr(new, field) == getattr(old, field)


@pytest.mark.parametrize("chip", CHIPS)
def test_old_drivers(chip):
    assert summary(probe(chip, "24.35")[0]) == summary(probe(chip, "23.09")[0]) == CHIPS[chip]
    assert probe(chip, "22.43")[0].dpas.supported is None


@pytest.mark.parametrize("version", ["22.43", "24.35", "26.27"])
def test_each_driver_is_listed_once_and_gpus_come_first(version):
    gpu, npu = probe("mtl", version, npu=True)
    assert (gpu.device, gpu.kind, npu.device, npu.kind) == (
        "levelzero:0",
        "gpu",
        "levelzero:1",
        "npu",
    )
    assert (npu.dpas.supported, npu.dpas.source, npu.ip_version) == (False, "device_type", None)


def test_a_gpu_is_found_after_another_library_initialised_only_the_npu():
    runtime = emu.runtime("mtl", npu=True)
    lib = runtime.lib
    assert lib.zeInit(lib.ZE_INIT_FLAG_VPU_ONLY) == 0
    assert lib.zeInit(lib.ZE_INIT_FLAG_GPU_ONLY) == lib.ZE_RESULT_ERROR_UNINITIALIZED
    assert [record.kind for record in levelzero.probe(lib)] == ["gpu", "npu"]
    assert [record.kind for record in levelzero.probe(lib)] == ["gpu", "npu"]
    (report,) = runtime.misuse  # the one case in which no single route serves
    assert "both zeDriverGet and zeInitDrivers" in report


@pytest.mark.parametrize(
    ("faults", "unused"),
    [
        ({}, "zeInitDrivers"),
        ({"version": "24.35"}, "zeInitDrivers"),
        ({"fail": 1, "function": "zeInit"}, "zeDriverGet"),
    ],
)
def test_a_process_keeps_to_one_route_to_its_drivers(faults, unused):
    runtime = emu.runtime("mtl", emu.Faults(**faults), npu=True)
    for _ in range(2):
        assert [record.kind for record in levelzero.probe(runtime.lib)] == ["gpu", "npu"]
    assert (runtime.calls[unused], runtime.report()) == (0, [])


def test_a_broken_npu_driver_does_not_hide_the_gpu():
    runtime = emu.runtime("mtl", emu.Faults(fail=1, function="zeDeviceGet"), npu=True)
    (gpu,) = levelzero.probe(runtime.lib)
    assert "zeDeviceGet failed" in gpu.notes[0]


def test_a_failed_call_is_an_error_or_changes_no_answer():
    runtime = emu.runtime("cri", extension=True, tiles=2)
    (right,) = levelzero.probe(runtime.lib)
    runtime.calls.clear()  # later probes do not initialise again
    levelzero.probe(runtime.lib)
    errors = 0
    for call in range(1, runtime.calls.total() + 1):
        runtime.faults.fail = call
        try:
            (record,) = levelzero.probe(runtime.lib)
        except nm.DeviceError:
            errors += 1
        else:
            assert (record.dp4a, record.dpas, record.bdpas) == (right.dp4a, right.dpas, right.bdpas)
        runtime.faults.fail = None
        assert levelzero.probe(runtime.lib) == (right,)
    assert errors > 20
    assert runtime.report() == []


def test_records_are_immutable_values():
    (record,) = probe("pvc", tiles=2)
    assert {record} == {pickle.loads(pickle.dumps(record))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.dpas.supported = False
    assert not levelzero.DotProduct(None, "none")
    assert not Answer(None)


def test_a_record_pickled_before_it_had_figures_has_them_unknown(monkeypatch):
    (record,) = probe("bmg")
    new = dict.fromkeys(("clock_mhz", "xe_cores", "free_memory", "theoretical_peaks"))
    names = [field.name for field in dataclasses.fields(record)]
    state = [getattr(record, name) for name in names[: names.index("notes") + 1]]
    monkeypatch.setattr(levelzero.DeviceInfo, "__getstate__", lambda _: state)
    old = pickle.loads(pickle.dumps(record))
    assert old.to_dict() == record.to_dict() | new
    assert old == levelzero.DeviceInfo(*state)


def test_a_record_prints_as_a_summary():
    gpu, npu = probe("mtl", npu=True)
    assert str(gpu).splitlines()[1:] == [
        "  8 Xe-cores, 128 execution units, up to 2250 MHz; 12.0 GiB, 11.8 GiB free",
        "  DP4A: int8; DPAS (XMX): no; BDPAS: no",
        "  theoretical peak: int8 18.4 TOPS, float16 9.22 TFLOPS, float32 4.61 TFLOPS",
    ]
    assert str(npu) == "levelzero:1: Virtual Intel NPU (integrated NPU, driver 1)"
    assert repr(gpu) == f"<DeviceInfo {str(gpu).splitlines()[0]}>"
    old = str(probe("dg2", "22.43")[0])
    for unknown in ("free memory", "DPAS (XMX):", "theoretical peak:"):
        assert f"{unknown} unknown" in old


def test_free_memory_is_read_afresh_and_is_no_part_of_equality():
    runtime = emu.runtime("bmg", emu.Faults(memory=5000), used_memory=1000)
    (before,) = levelzero.probe(runtime.lib)
    runtime.used_memory = 6000
    (after,) = levelzero.probe(runtime.lib)
    assert (before.free_memory, after.free_memory, before) == (4000, 0, after)


def test_free_memory_is_unknown_unless_the_driver_can_tell():
    assert probe("dg2", used_memory=0)[0].free_memory is None
    assert probe("dg2", "24.35")[0].free_memory is None


@pytest.mark.parametrize(
    ("chip", "types", "answer"),
    [
        ("mtl", (np.int8, np.uint8, np.int32), Answer(True, "dp4a")),
        ("mtl", ("float16",), Answer(False)),
        ("dg2", (np.dtype("int8"), "int4"), Answer(True, "dpas")),
        ("dg2", ("fp16", "fp16", "fp16"), Answer(False)),
        ("bmg", ("fp16", "fp16", "fp16"), Answer(True, "dpas")),
        ("bmg", ("float16", "bfloat16"), Answer(False)),
        ("bmg", ("float16", "float16", "bfloat16"), Answer(False)),
        ("bmg", ("float16", "float16", "int32"), Answer(False)),
        ("bmg", ("int8", "int8", "float32"), Answer(False)),
        ("bmg", ("int8", "float16"), Answer(False)),
        ("bmg", ("tf32", "tf32", "tf32"), Answer(False)),
        ("bmg", ("float32",), Answer(False)),
        ("cri", ("fp8", "bf8", "float32"), Answer(True, "dpas")),
        ("cri", ("fp8", "fp8", "bfloat16"), Answer(True, "bdpas")),
        ("cri", ("float8_e8m0fnu",), Answer(False)),
        ("cri", ("fp8", "e2m1"), Answer(None)),
    ],
)
def test_can_multiply(chip, types, answer):
    assert probe(chip)[0].can_multiply(*types) == answer


def test_can_multiply_takes_torchs_dtypes(monkeypatch):
    class TorchDtype:  # torch itself takes seconds to import
        def __init__(self, name):
            self.name = name

        def __str__(self):
            return f"torch.{self.name}"

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(dtype=TorchDtype))
    (record,) = probe("cri")

    def path(*names, **options):
        return record.can_multiply(*map(TorchDtype, names), **options).path

    assert path("bfloat16", "bfloat16", "float32") == path("quint8", "qint8", "int32") == "dpas"
    assert path("float4_e2m1fn_x2", scale=TorchDtype("float8_e8m0fnu")) == "bdpas"
    assert record.can_multiply(TorchDtype("complex32")) == Answer(False)


def test_only_bdpas_scales():
    (record,) = probe("cri")
    assert record.can_multiply("e2m1", scale="float8_e8m0fnu") == Answer(True, "bdpas")
    assert record.can_multiply("e2m1", scale="ue4m3") == Answer(False)
    assert record.can_multiply("int8", scale="uint8") == Answer(False)


def test_what_no_path_takes_is_a_no_even_on_an_old_driver():
    assert probe("dg2", "22.43")[0].can_multiply("float64") == Answer(False)


def test_bad_arguments_are_named():
    (record,) = probe("bmg")
    with pytest.raises(ValueError, match=r"^out must be .*bfloat16.*'flaot32'"):
        record.can_multiply("int8", out="flaot32")
    for value in (3, None):
        with pytest.raises(TypeError, match=r"^a must be"):
            record.can_multiply(value)
    with pytest.raises(TypeError, match=r"^lib must be"):
        levelzero.probe("libze_loader.so.1")
    options = {"extension": "2", "tiles": 0, "ip_version": (12, 300, 0), "used_memory": -1}
    for name, value in options.items():
        with pytest.raises(ValueError, match=f"^{name} must be"):
            emu.runtime("bmg", **{name: value})
    with pytest.raises(ValueError, match=r"22\.43"):
        emu.runtime("bmg", emu.Faults(version="1"))


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ("1", nm.UnavailableError, "levelzero:1 .* is an Intel NPU"),
        ("2", nm.UnavailableError, "no levelzero:2; Level Zero has levelzero:0, levelzero:1"),
        ("-1", ValueError, "levelzero:N"),
    ],
)
def test_only_a_gpu_opens(target, error, message):
    with pytest.raises(error, match=message):
        _entry.open_backend(target, library=emu.runtime("mtl", npu=True).lib)


@pytest.mark.parametrize("function", ["zeInit", "zeDeviceGetProperties"])
def test_a_driver_that_fails_is_unavailable(function):
    runtime = emu.runtime("dg2", emu.Faults(fail=1, function=function, version="22.43"))
    with pytest.raises(nm.UnavailableError, match=f"{function} failed"):
        _entry.open_backend(None, library=runtime.lib)


def test_the_survey_is_json():
    lib = emu.runtime("pvc", tiles=2).lib
    (facts,) = _entry.survey(lib)
    assert facts == levelzero.probe(lib)[0].to_dict() | {"library": lib.path}
    assert json.loads(json.dumps(facts)) == facts
    assert (facts["device"], facts["backend"]) == ("levelzero:0", "levelzero")
    assert (facts["library"], facts["dpas"]["simd_widths"]) == ("virtual pvc", [16])
    assert facts["ip_version"] == facts["sub_devices"][1]["ip_version"] == "12.60.7"


def test_a_forked_child_is_refused_the_parents_driver():
    script = """
import os, emu, levelzero, npumat
lib = emu.runtime("bmg").lib
levelzero.probe(lib)
if os.fork() == 0:
    try:
        levelzero.probe(lib)
    except npumat.UnavailableError as error:
        print(error, len(levelzero.probe(emu.runtime("bmg").lib)), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python("-c", script).stdout.endswith("use the 'spawn' start method 1\n")


def test_the_virtual_driver_reports_what_the_real_one_lets_pass():
    runtime = emu.runtime("bmg")
    lib, ffi = runtime.lib, runtime.ffi
    driver, device, _ = discover(lib)[0]
    properties = new_struct("ze_device_properties_t", "DEVICE_PROPERTIES")
    assert lib.zeDeviceGetProperties(ffi.cast("ze_device_handle_t", driver), properties)
    assert lib.zeDeviceGetProperties(device, ffi.new("ze_device_properties_t *"))
    assert lib.zeDeviceGetProperties(device, ffi.NULL)
    properties.pNext = properties
    assert lib.zeDeviceGetProperties(device, properties)
    for report, word in zip(runtime.misuse, ("handle", "stype", "NULL", "loop"), strict=True):
        assert word in report


def test_the_virtual_driver_counts_as_the_real_one_does():
    runtime = emu.runtime("bmg")
    lib, ffi = runtime.lib, runtime.ffi
    count, drivers = ffi.new("uint32_t *"), ffi.new("ze_driver_handle_t[1]")
    assert lib.zeDriverGet(count, drivers) == lib.ZE_RESULT_ERROR_UNINITIALIZED
    assert lib.zeInit(0) == lib.zeDriverGet(count, drivers) == 0
    assert (count[0], drivers[0]) == (1, ffi.NULL)
    assert lib.zeDriverGet(count, ffi.NULL) == lib.ZE_RESULT_ERROR_INVALID_NULL_POINTER
    assert not hasattr(emu.runtime("dg2", emu.Faults(version="22.43")).lib, "zeInitDrivers")
