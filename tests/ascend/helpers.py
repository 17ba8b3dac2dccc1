"""What the Ascend tests share."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import numpy as np

import emu
import npumat as nm
from tests.support import DATA, require

ABI = json.loads((DATA / "ascend" / "abi.json").read_text())
A2, A950 = "ascend910b4", "ascend950"


def compile_c(source, *arguments):
    compiler = shutil.which("cc")
    require(compiler, "there is no C compiler")
    command = [compiler, "-x", "c", "-", *map(str, arguments)]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@contextmanager
def virtual(chip=A2, version=None, **options):
    """A virtual runtime that must be left clean."""
    runtime = emu.runtime(chip, emu.Faults(version=version), **options)
    yield runtime
    assert runtime.report() == []


@contextmanager
def card(chip=A2, version=None, soc=None, **options):
    """A device and its virtual runtime."""
    with (
        virtual(chip, version, **({"soc": soc} if soc else {})) as runtime,
        nm.device(f"emu:{chip}", runtime=runtime, **options) as device,
    ):
        yield device, runtime


def mode_of(backend, types):
    """The mode for those types that loses nothing."""
    (mode,) = (m for m in backend.modes() if m[:3] == types and "auto" in m.strategies)
    return mode


def whole(shape, dtype, seed=0, limit=4):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-limit, limit, shape).astype(dtype)


def exact(x):
    return (x if isinstance(x, np.ndarray) else x.dequantize()).astype(np.float64)
