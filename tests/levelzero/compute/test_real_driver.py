"""Debian 12's own Intel driver and compiler, with a simulated GPU on which no kernel executes."""

import json
import os
import shutil
from pathlib import Path

import pytest

from levelzero._kernels import PROGRAMS
from tests.support import ROOT, require, run_python

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
# Mode 1 writes the command stream to a file. Modes 2 and 4 open a socket: never use them.
SIMULATION = {
    "NEOReadDebugKeys": 1,
    "SetCommandStreamReceiver": 1,
    "AUBDumpCaptureFileName": os.devnull,
    "UseAubStream": 0,
    "ZE_ENABLE_VALIDATION_LAYER": 1,
    "ZE_ENABLE_PARAMETER_VALIDATION": 1,
}


@pytest.mark.parametrize(
    ("family", "shape", "ip_version", "width"),
    [
        ("tgllp", "1x6x16", "12.0.0", 0),
        ("dg2", "8x4x16", "12.55.8", 8),
        ("pvc", "4x16x8", "12.60.7", 16),
    ],
)
@pytest.mark.slow
def test_every_kernel_builds_and_launches(tmp_path, family, shape, ip_version, width):
    """drive.py also checks the instructions, the spills, and that the first-use check fails."""
    present = (LIBRARIES / "libze_intel_gpu.so.1.3.24595").exists() and shutil.which("ocloc")
    require(present, "Intel's driver 22.43 is not installed; run .ci/install-levelzero")
    (tmp_path / "libiga64.so").symlink_to(LIBRARIES / "libiga64.so.1")  # ocloc's disassembler
    done = run_python(
        *("-m", "tests.levelzero.compute.drive", "--ocloc", "ocloc", "--ip-version", ip_version),
        cwd=tmp_path,
        PYTHONPATH=ROOT,
        LD_LIBRARY_PATH=tmp_path,
        ProductFamilyOverride=family,
        HardwareInfoOverride=shape,
        **SIMULATION,
    )
    launched = {name.removesuffix("_rows") for name in json.loads(done.stdout)["kernels"]}
    assert launched == {program.name for program in PROGRAMS if program.width in (0, width)}
