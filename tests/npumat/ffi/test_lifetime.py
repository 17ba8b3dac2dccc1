"""Handles, garbage collection, Ctrl-C, fork and exit."""

import gc
import os
import weakref

import numpy as np
import pytest

import npumat as nm
from npumat._ffi.handles import Handle
from tests.support import run_python
from tests.toy import Toy

HALF = np.ones((2, 2), np.float16)


def test_a_resource_outlives_its_children_borrowers_and_views():
    freed = []
    parent = Handle("parent", lambda: "p", freed.append)
    child = Handle("child", lambda: "c", freed.append, [parent])
    view = np.zeros(1)
    child.keep_for(view)
    parent.close()
    with child.borrow():
        child.close()
        child.close()
    assert freed == []
    with pytest.raises(ValueError, match="the child is closed"), child.borrow():
        pass
    del view
    assert freed == ["c", "p"]


def test_a_failed_create_or_release_still_frees_the_parent():
    def fail(*_):
        raise nm.DeviceError("f", -1)

    freed = []
    parent = Handle("parent", lambda: "p", freed.append)
    with pytest.raises(nm.DeviceError):
        Handle("child", fail, freed.append, [parent])
    child = Handle("child", lambda: "c", fail, [parent])
    del parent
    with pytest.raises(nm.DeviceError):
        child.close()
    assert freed == ["p"]


def test_a_weight_dropped_inside_a_call_is_freed_after_it():
    toy = Toy()
    device = nm.device(toy)
    layers, seen = [nm.prepare(HALF, device=device)], []
    toy.during_multiply = lambda: (layers.clear(), seen.append(toy.live))
    nm.matmul(HALF, HALF, device=device)
    assert (seen, toy.live) == ([2], 0)


def test_a_dropped_device_closes_after_its_weights():
    toy = Toy()
    cycle = [nm.prepare(HALF, device=nm.device(toy))]
    cycle.append(cycle)
    assert not toy.closed
    del cycle
    gc.collect()
    assert toy.closed


def test_the_host_keeps_no_copy_and_a_wrong_guess_is_freed():
    device = nm.device("emu:rk3588", cores=[0])
    w = nm.quantize(np.ones((64, 64), np.float32), "int8", axis=0)
    with device, nm.prepare(w, device=device) as layer:
        layer(w.T)
        assert device.stats()["weights"] == 1
        codes, w = weakref.ref(w._rows.data), None
        assert codes() is None


FORK = """
import os, sys, threading, warnings, numpy as np, npumat as nm
warnings.simplefilter("ignore", DeprecationWarning)
warnings.filterwarnings("ignore", ".*a board would refuse")
a = np.ones((64, 256), np.int8)
layer, running = nm.prepare(a.T, device=sys.argv[1]), True

def work():
    while running:
        layer(a)

thread = threading.Thread(target=work)
thread.start()
for _ in range(3):
    if (pid := os.fork()) == 0:
        try:
            print(layer(a)[0, 0], end=" ")
        except nm.UnavailableError as error:
            print("forked" in str(error), end=" ")
        layer.close()
        print(nm.matmul(a, a.T, device=sys.argv[1])[0, 0], flush=True)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
running = False
thread.join()
print(layer(a)[0, 0])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
@pytest.mark.parametrize("name", ["emu", "emu:rk3588", "emu:bmg", "emu:ascend950"])
def test_a_forked_child_works_or_is_told_and_exit_is_silent(name):
    done = run_python("-c", FORK, name, timeout=120)
    assert done.stdout == f"{256 if name == 'emu' else True} 256\n" * 3 + "256\n"
    assert done.stderr == ""


@pytest.mark.parametrize("name", ["emu:rk3588", "emu:bmg", "emu:ascend950"])
def test_exit_frees_everything_even_with_a_busy_thread(name):
    code = """
import atexit, sys, threading, numpy as np, emu, npumat as nm
atexit.register(lambda: print(runtime.report()))
a = np.ones((64, 64), np.int8)
layer = nm.prepare(a, device=sys.argv[1])
runtime = emu.runtime_of(layer.device)

def work():
    try:
        while True:
            layer(a)
    except ValueError:
        pass

threading.Thread(target=work, daemon=True).start()
layer(a)
"""
    done = run_python("-c", code, name)
    assert (done.stdout, done.stderr) == ("[]\n", "")
