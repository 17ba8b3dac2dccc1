"""The probe through Debian 12's own loader: over Intel's driver, and over a small one of ours."""

import json

import pytest

from tests.levelzero.real_loader import (
    DEBIAN_DRIVER,
    INSTALL,
    SIMULATION,
    VALIDATION,
    require_loader,
    stand_in_driver,
)
from tests.support import require, run_python

SURVEY = "import json, levelzero._entry as e; print(); print(json.dumps(e.survey()))"


def survey(folder, **environment):
    return json.loads(run_python("-c", SURVEY, cwd=folder, **environment).stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return stand_in_driver(tmp_path_factory.mktemp("driver") / "gpu.so")


@pytest.mark.parametrize(
    ("product", "sizes", "layers"),
    [("tgllp", [8, 16, 32], {}), ("dg2", [8, 16, 32], VALIDATION), ("pvc", [16, 32], {})],
)
def test_intels_old_driver_leaves_dpas_unknown(tmp_path, product, sizes, layers):
    require_loader()
    require(DEBIAN_DRIVER.exists(), f"Intel's driver 22.43 is missing; {INSTALL}")
    (gpu,) = survey(tmp_path, **SIMULATION, ProductFamilyOverride=product, **layers)
    assert (gpu["kind"], gpu["vendor_id"], gpu["sub_group_sizes"]) == ("gpu", 0x8086, sizes)
    assert (gpu["driver"]["version"], gpu["driver"]["api_version"]) == ("1.3.24595", "1.3")
    assert [gpu[path]["supported"] for path in ("dp4a", "dpas", "bdpas")] == [None] * 3
    assert "23.09" in gpu["notes"][0]
    figures = ("clock_mhz", "xe_cores", "free_memory", "theoretical_peaks")
    assert [gpu[key] for key in figures] == [None] * 4


@pytest.mark.parametrize(
    ("words", "layers"), [("ed 800 1 62 3 1200 2", VALIDATION), ("ed 400 1 62 3 a00 2", {})]
)
def test_the_extension_in_both_numberings(tmp_path, driver, words, layers):
    (gpu,) = survey(tmp_path, ZE_ENABLE_ALT_DRIVERS=driver, STAND_IN_WORDS=words, **layers)
    assert gpu["extension_words"] == [int(word, 16) for word in words.split()]
    dp4a, dpas, bdpas = gpu["dp4a"], gpu["dpas"], gpu["bdpas"]
    assert {dp4a["source"], dpas["source"], bdpas["source"]} == {"extension"}
    assert (dp4a["input_types"], dp4a["output_types"]) == (["int8"], ["int32"])
    assert (dpas["simd_widths"], dpas["input_types"]) == ([16], ["int8", "float16", "bfloat16"])
    assert (bdpas["input_types"], bdpas["scale_types"]) == (["float4_e2m1fn"], ["uint8"])


def test_success_with_the_struct_untouched_is_not_an_answer(tmp_path, driver):
    (gpu,) = survey(tmp_path, ZE_ENABLE_ALT_DRIVERS=driver)
    assert (gpu["dpas"]["supported"], gpu["extension_words"]) == (None, None)


def test_several_drivers(tmp_path, driver):
    npu = stand_in_driver(tmp_path / "npu.so", "TYPE=5", 'NAME="NPU"')
    old = stand_in_driver(tmp_path / "old.so", "OLD", 'NAME="Old"')
    found = survey(tmp_path, ZE_ENABLE_ALT_DRIVERS=f"{npu},{old},{driver}")
    assert [facts["kind"] for facts in found] == ["gpu", "gpu", "npu"]
    assert {facts["name"] for facts in found} == {"Old", "Stand-in GPU", "NPU"}


def test_a_forked_child_is_refused(driver):
    script = """
import os, levelzero, npumat
levelzero.probe()
if os.fork() == 0:
    try:
        npumat.device("levelzero")
    except npumat.UnavailableError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "forked from" in run_python("-c", script, ZE_ENABLE_ALT_DRIVERS=driver).stdout


def test_a_machine_without_a_device_finds_out_quietly_and_parses_no_c(tmp_path):
    require_loader()
    script = f"""
import pathlib, sys, levelzero, npumat
levelzero._probe.diagnosis._ROOT = pathlib.Path({str(tmp_path)!r})
try:
    levelzero.probe()
except npumat.UnavailableError:
    assert "cffi" not in sys.modules
else:
    print("there is a device")
"""
    done = run_python("-c", script)
    if done.stdout == "there is a device\n":
        pytest.skip("this machine has an Intel device")
    assert done.stdout + done.stderr == ""
