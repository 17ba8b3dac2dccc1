"""Helpers that tests of every package use."""

import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "tests" / "data"


def require(present, reason):
    """Skip for lack of a model or a system package, except where .ci/run has installed them."""
    if present:
        return
    if os.environ.get("NPUMAT_REQUIRE_ALL"):
        pytest.fail(f"NPUMAT_REQUIRE_ALL is set, but {reason}")
    pytest.skip(reason, allow_module_level=True)


def required(name):
    """An optional package, without which a whole file of tests skips."""
    require(find_spec(name), f"{name} is not installed")
    return import_module(name)


def require_emulate():
    """What `npumat emulate` builds its library with."""
    from emu._dropin import build
    from npumat import UnavailableError

    require(sys.platform == "linux", "librknnrt.so is for Linux")
    try:
        build._compiler(), build._headers(), build._libpython()
    except UnavailableError as error:
        require(False, str(error))


def run_python(*arguments, check=True, timeout=600, cwd=None, **environment):
    """Run this interpreter in a child process, with extra environment variables."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
    )
    if check:
        assert done.returncode == 0, done.stdout + done.stderr
    return done
