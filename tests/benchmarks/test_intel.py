"""The Intel benchmarks count what they say. Nothing here asserts a time."""

from contextlib import ExitStack

import pytest

import emu
from benchmarks import intel_host, intel_kernels
from benchmarks.intel_kernels import Loop

ASSEMBLY = """
        mov (16|M0)  r1  0
L16:
        dpas.8x8 (16|M0)  r2  r2  r3  r4
        add (16|M0)  r1  r1  1
(W&f0.0) jmpi  L16
L64:
        send.ugm (16|M0)  r5  r6  // a comment that names L16
L80:
        dpas.8x1 (16|M0)  null  r2  r3  r4
        dpas.8x8 (16|M0)  r2  r2  r3  r4
        dpas.8x8 (16|M0)  r7  r7  r3  r4
(W&~f0.1) jmpi  L160
(W)     jmpi  L80
L160:
        mad (16|M0)  r8  r8  r5  r2
(W&f1.0) jmpi  L64
        send.gtwy (8|M0)  null  r127
"""


def test_the_densest_loop_is_found_with_the_one_around_it():
    loops = intel_kernels.dpas_loops(ASSEMBLY)
    assert loops == [Loop(5, 2), Loop(8, 2)]
    assert intel_kernels._row("k", loops) == "| k | 2.5 | 3.2 | 2.7 |"


@pytest.mark.parametrize("case", list(intel_host.cases())[-3:], ids=lambda case: case.name)
def test_the_timed_calls_do_not_reach_the_virtual_driver(monkeypatch, case):
    runtime, calls = emu.runtime("bmg"), []

    def timed(ours, _):
        runtime.calls.clear()
        calls.append((ours().shape[0], ours().shape[0], runtime.calls.total()))
        return 1, 1

    monkeypatch.setattr(emu, "runtime", lambda _: runtime)
    monkeypatch.setattr(intel_host, "microseconds", timed)
    with ExitStack() as stack:
        case.build(stack)
    assert calls == [(1, 1, 0)]
    assert runtime.report() == []
