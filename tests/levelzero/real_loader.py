"""Child processes that go through the system's own Level Zero loader."""

import ctypes.util
import shutil
import subprocess
from pathlib import Path

from tests.support import ROOT, require

INSTALL = "run .ci/install-levelzero"
VALIDATION = {"ZE_ENABLE_VALIDATION_LAYER": 1, "ZE_ENABLE_PARAMETER_VALIDATION": 1}
DEBIAN_DRIVER = Path("/usr/lib/x86_64-linux-gnu/libze_intel_gpu.so.1.3.24595")
# Mode 1 writes commands to a file. Modes 2 and 4 open a socket, and must never be used.
SIMULATION = {
    "NEOReadDebugKeys": 1,
    "SetCommandStreamReceiver": 1,
    "UseAubStream": 0,
    "AUBDumpCaptureFileName": "/dev/null",
}


def require_loader():
    require(ctypes.util.find_library("ze_loader"), f"there is no Level Zero loader; {INSTALL}")


def compile_c(source, output, *flags):
    compiler = shutil.which("cc")
    require(compiler, "there is no C compiler")
    subprocess.run([compiler, f"-I{ROOT / 'include'}", *flags, source, "-o", output], check=True)
    return output


def stand_in_driver(output, *defines):
    """Build stand_in_driver.c. The result goes in ZE_ENABLE_ALT_DRIVERS."""
    require_loader()
    source = Path(__file__).with_name("stand_in_driver.c")
    return compile_c(source, output, "-shared", "-fPIC", *(f"-D{name}" for name in defines))
