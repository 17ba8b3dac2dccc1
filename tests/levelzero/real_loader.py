"""Child processes that go through the system's own Level Zero loader."""

import ctypes.util
import shutil
import subprocess
from pathlib import Path

from tests.support import ROOT, require

INSTALL = "run .ci/install-levelzero"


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
