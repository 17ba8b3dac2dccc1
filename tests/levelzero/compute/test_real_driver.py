"""Debian 12's own Intel driver and compiler, with a simulated GPU on which no kernel executes."""

import json
import shutil

import pytest

from levelzero._kernels import PROGRAMS
from tests.levelzero.real_loader import DEBIAN_DRIVER, INSTALL, SIMULATION, VALIDATION
from tests.support import ROOT, require, run_python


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
    present = DEBIAN_DRIVER.exists() and shutil.which("ocloc")
    require(present, f"Intel's driver 22.43 is not installed; {INSTALL}")
    disassembler = DEBIAN_DRIVER.with_name("libiga64.so.1")  # ocloc loads it
    (tmp_path / "libiga64.so").symlink_to(disassembler)
    done = run_python(
        *("-m", "tests.levelzero.compute.drive", "--ocloc", "ocloc", "--ip-version", ip_version),
        cwd=tmp_path,
        PYTHONPATH=ROOT,
        LD_LIBRARY_PATH=tmp_path,
        ProductFamilyOverride=family,
        HardwareInfoOverride=shape,
        **SIMULATION,
        **VALIDATION,
    )
    launched = {name.removesuffix("_rows") for name in json.loads(done.stdout)["kernels"]}
    assert launched == {program.name for program in PROGRAMS if program.width in (0, width)}
