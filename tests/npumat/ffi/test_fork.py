"""A child may be forked at any moment of another thread's first call."""

import pytest

from tests.support import ROOT, run_python

FIRST_CALL = """
import os, signal, sys, threading, time
import numpy as np, npumat as nm

a, b = np.ones((4, 64), "f2"), np.ones((64, 32), "f2")
call = lambda: nm.matmul(a, b, device=sys.argv[1])
thread, children = threading.Thread(target=call), []
thread.start()
while not children or (thread.is_alive() and len(children) < 4):
    time.sleep(0.003)
    children.append(os.fork())
    if not children[-1]:
        signal.alarm(60)
        os._exit(int((call() != 64).any()))
assert not any(os.waitpid(child, 0)[1] for child in children)
"""


@pytest.mark.parametrize("name", ["auto", "emu:rk3588", "emu:bmg", "emu:ascend950"])
@pytest.mark.slow
def test_the_child_makes_its_own_first_call(name):
    run_python("-W", "ignore::DeprecationWarning", "-c", FIRST_CALL, name)


def test_one_module_checks_pids_and_hooks_forks():
    """A virtual runtime may check too, where its vendor's library does."""
    owners = [
        path.relative_to(ROOT).as_posix()
        for package in ("npumat", "rknpu", "levelzero", "ascend", "emu/_cpu")
        for path in (ROOT / package).rglob("*.py")
        if "getpid" in path.read_text() or "register_at_fork" in path.read_text()
    ]
    assert owners == ["npumat/_ffi/fork.py"]


def test_a_fork_waits_for_an_import_that_takes_loggings_lock(tmp_path):
    module = "import logging, time, __main__\n__main__.started.set()\ntime.sleep(0.2)\n"
    (tmp_path / "slow.py").write_text(module + "logging.getLogger('slow')\n")
    code = """
import os, signal, threading
from npumat._ffi.fork import import_module
started = threading.Event()
threading.Thread(target=import_module, args=["slow"]).start()
started.wait()
if not os.fork():
    signal.alarm(5)
    import_module("slow")
    os._exit(0)
assert not os.wait()[1]
"""
    run_python("-W", "ignore::DeprecationWarning", "-c", code, cwd=tmp_path)
