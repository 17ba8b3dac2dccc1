import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from emu._cpu.products import dense_product
from npumat import _kernels
from npumat._kernels.loader import native
from tests.support import run_python

in_c = pytest.mark.skipif(_kernels.describe() == "numpy", reason="the C kernels are not in use")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
UNSET = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "")

PRELUDE = """
import os, threading
import numpy as np
from npumat._kernels.loader import native
from emu._cpu.products import dense_product

def works(n=2000):
    out = np.empty((1, n), np.int32)
    dense_product(np.ones((1, 1000), np.int8), np.ones((n, 1000), np.int8), out)
    return (out == 1000).all()

def threads():
    return len(os.listdir("/proc/self/task"))
"""


def test_forced_is_undone():
    best = _kernels.describe()
    for name in _kernels.instruction_sets():
        with _kernels.forced(name):
            assert _kernels.describe() == name
            assert (native("linear") is None) == (name == "numpy")
    assert _kernels.describe() == best
    with pytest.raises(ValueError, match="not 'mmx'"), _kernels.forced("mmx"):
        pass


def test_the_environment_turns_the_kernels_off():
    code = "from npumat import _kernels; print(_kernels.describe())"
    assert run_python("-c", code, NPUMAT_NATIVE=0).stdout.strip() == "numpy"


@in_c
@on_linux
@pytest.mark.parametrize("name", UNSET)
def test_thread_count_follows_the_environment(monkeypatch, name):
    pool, cpus = native("pool"), min(64, len(os.sched_getaffinity(0)))
    with monkeypatch.context() as patch:
        for value, expected in (("1", 1), ("1,4", 1), ("999", cpus), ("0", cpus), ("x", cpus)):
            for variable, text in (UNSET | {name: value}).items():
                patch.setenv(variable, text)
            pool.set_threads(0)
            assert pool.threads() == expected
    pool.set_threads(0)


@in_c
@on_linux
def test_workers_start_on_first_need_and_follow_affinity():
    code = """
before = threads()
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
assert native("pool").threads() == 1
native("pool").set_threads(3)
assert works(8) and threads() == before
assert works() and works() and threads() == before + 2
"""
    run_python("-c", PRELUDE + code, **UNSET)


@in_c
@on_linux
@pytest.mark.parametrize(
    ("little", "left_out"), [(414, True), (530, True), (997, False), (0, False)]
)
def test_workers_stay_on_the_big_cores(tmp_path, little, left_out):
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("it needs two CPUs")
    for cpu in cpus[0 if little else 1 :]:  # 0 stands for a kernel that does not say
        (tmp_path / f"cpu{cpu}").mkdir()
        (tmp_path / f"cpu{cpu}/cpu_capacity").write_text(f"{little if cpu == cpus[0] else 1024}\n")
    code = f"""
import time
big, before, root = {set(cpus[left_out:])}, set(os.listdir("/proc/self/task")), {str(tmp_path)!r}
native("pool").set_threads(0, root)
assert native("pool").threads() == min(len(big), 64)
native("pool").set_threads(3, root)
assert works()
workers = set(os.listdir("/proc/self/task")) - before
assert len(workers) == 2 and os.sched_getaffinity(0) == {set(cpus)}
deadline = time.monotonic() + 30  # a worker moves itself, once it has started
while any(os.sched_getaffinity(int(worker)) != big for worker in workers):
    assert time.monotonic() < deadline
"""
    run_python("-c", PRELUDE + code, **UNSET)


@in_c
@on_linux
def test_a_child_forked_in_the_middle_of_a_job_gets_its_own_workers():
    code = """
native("pool").set_threads(3)
assert works()
stop = threading.Event()
def busy():
    while not stop.is_set():
        works()
threading.Thread(target=busy).start()
try:
    for _ in range(10):
        if not (pid := os.fork()):
            native("pool").set_threads(2)
            os._exit(0 if works() and threads() == 2 else 1)
        assert os.waitpid(pid, 0)[1] == 0
finally:
    stop.set()
"""
    run_python("-c", PRELUDE + code, timeout=120, OPENBLAS_NUM_THREADS=1)


@in_c
@pytest.mark.rig
def test_python_threads_share_the_pool():
    b = np.random.default_rng(0).integers(-128, 128, (700, 1000), np.int8)
    totals = b.sum(axis=1)

    def works(value):
        out = np.empty((1, 700), np.int32)
        dense_product(np.full((1, 1000), value, np.int8), b, out)
        return np.array_equal(out[0], totals * value)

    native("pool").set_threads(5)
    try:
        with ThreadPoolExecutor(4) as executor:
            assert all(executor.map(works, range(-128, 128)))
    finally:
        native("pool").set_threads(0)
