"""An exception from any signal handler reaches the caller, and the device goes on working."""

import signal

import numpy as np
import pytest

import npumat as nm
from npumat._ffi.signals import SignalsHeld
from tests.support import run_python
from tests.toy import Toy

HALF = np.ones((2, 2), np.float16)


class Timeout(Exception):
    pass


@pytest.fixture
def handle():
    """Gives a signal a handler that raises, for the length of the test."""
    before = {}

    def install(number, error):
        def handler(*_):
            raise error

        before[number] = signal.signal(number, handler)
        return handler

    yield install
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("number", "error"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGALRM, Timeout), (signal.SIGTERM, SystemExit)],
)
def test_a_signal_waits_for_the_backend(handle, number, error):
    toy, finished = Toy(), []
    handler = handle(number, error)
    with nm.device(toy) as device:
        nm.matmul(HALF, HALF, device=device)
        toy.during_multiply = lambda: finished.append(signal.raise_signal(number))
        with pytest.raises(error):
            nm.matmul(HALF, HALF, device=device)
        assert (len(finished), toy.live, signal.getsignal(number)) == (1, 0, handler)
        toy.during_multiply = lambda: None
        assert (nm.matmul(HALF, HALF, device=device) == 2).all()


def test_every_held_signal_is_handled_once_the_outermost_block_ends(handle):
    handle(signal.SIGUSR1, Timeout), handle(signal.SIGUSR2, SystemExit)
    steps = []

    def work():
        with SignalsHeld():
            with SignalsHeld():
                signal.raise_signal(signal.SIGUSR1)
                signal.raise_signal(signal.SIGUSR2)
            steps.append("after the inner block")

    with pytest.raises(SystemExit) as caught:
        work()
    assert steps
    assert isinstance(caught.value.__context__, Timeout)


STORM = """
import gc, random, signal, sys, time
import numpy as np, npumat as nm

device, a, b = nm.device(sys.argv[1]), np.ones((1, 32), "f2"), np.ones((32, 32), "f2")
armed, raised, caught, lost = False, 0, 0, []

def handler(*_):
    global raised
    if armed:
        raised += 1
        raise TimeoutError

def job():
    with nm.prepare(b, device=device) as layer:
        return layer(a)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGALRM, handler)
sys.unraisablehook = lost.append
job()
start = time.perf_counter()
job()
span, rng = time.perf_counter() - start, random.Random(0)
for _ in range(200):
    try:
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, span))
            job()
        finally:
            armed = False
    except TimeoutError:
        caught += 1
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert (job() == 32).all()
gc.collect()
assert 0 < caught == raised and not lost, (caught, raised, lost)
assert device.stats()["weights"] == 0
"""


@pytest.mark.parametrize("name", ["emu", "emu:rk3588", "emu:bmg", "emu:ascend910b4"])
@pytest.mark.slow
def test_time_outs_at_random_moments(name):
    run_python("-c", STORM, name)


def test_the_c_handler_under_a_python_one_stays():
    code = """
import faulthandler, signal, npumat as nm
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
faulthandler.register(signal.SIGTERM, chain=True)
nm.matmul([1], [1], device="emu")
signal.raise_signal(signal.SIGTERM)
"""
    done = run_python("-c", code)
    assert (done.stdout, "most recent call first" in done.stderr) == ("handled\n", True)
