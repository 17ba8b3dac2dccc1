"""What real boards do: dead cores, small memory, priorities, forks, old runtimes and NaN."""

import ctypes
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import emu
import npumat as nm
import rknpu
from rknpu import _entry, _system
from rknpu._backend import memory
from tests.rknpu.board import Board, assert_exact, assert_multiplies, changes, small
from tests.support import require, require_emulate, run_python


@pytest.mark.parametrize(("mask", "alive"), [(4, [0, 1]), (6, [0]), (1, [1, 2])])
def test_dead_cores_are_tried_once_and_dropped_with_one_warning(mask, alive):
    with Board("emu:rk3588", dead_cores=mask) as board:
        with pytest.warns(RuntimeWarning, match="failed a trial run") as caught:
            device = board.device()
        assert len(caught) == 1
        assert f"cores={alive}" in str(caught[0].message)
        assert sum(call.result == -1 for call in board.runtime.trace) == 3 - len(alive)
        used = changes(device, lambda: assert_multiplies(device, 3, 1024, 1024))
        assert [core for core in range(3) if used[f"core{core}_runs"]] == alive


def test_a_dead_core_that_is_named_is_an_error_and_one_that_is_not_is_never_tried():
    with Board("emu:rk3588", dead_cores=4) as board:
        with pytest.raises(nm.UnavailableError, match=r"core 2 of the NPU failed.*cores="):
            board.device(cores=[0, 2])
        assert_multiplies(board.device(cores=[0, 1]), 3, 512, 512)


def test_an_npu_with_no_working_core_is_unavailable():
    with pytest.raises(nm.UnavailableError, match="core 0 and core 1 of the NPU"):
        nm.device("emu:rk3576", runtime=emu.runtime("rk3576", emu.Faults(dead_cores=3)))


def test_listing_devices_waits_for_no_core():
    runtime = emu.runtime("rk3588", emu.Faults(dead_cores=6))
    assert _entry.survey(runtime.lib)[0]["chip"] == "rk3588"
    assert (runtime.calls["rknn_matmul_run"], runtime.report()) == (0, [])


@pytest.mark.parametrize("largest", [6_000_000, 1_000_000, 200_000])
def test_a_large_buffer_that_fails_is_replaced_by_smaller_ones(largest):
    with Board("emu:rk3588", max_buffer=largest) as board:
        device, a, b = board.device(), small((130, 2048)), small((2048, 4096))
        with nm.prepare(b, device=device) as layer:
            assert_exact(layer(a), a, b)
            board.runtime.calls.clear()
            before = device.stats()["buffers_created"]
            with nm.prepare(b, device=device):
                made = device.stats()["buffers_created"] - before
            assert board.runtime.calls["rknn_create_mem"] == made  # it has learnt the size
        assert_multiplies(device, 2, 2048, 4096)


def test_a_board_with_12_mb_in_all():
    with Board("emu:rk3566", memory=12_000_000) as board:
        assert_multiplies(board.device(), 600, 2048, 4096)


def test_scratch_gives_way_to_weights_on_a_small_board():
    with Board("emu:rk3588", memory=32 << 20) as board:
        device, a, b = board.device(), small((700, 1024)), small((1024, 1024))
        layers = [nm.prepare(b, device=device) for _ in range(24)]
        assert_exact(layers[0](a), a, b)


def test_large_buffers_are_tried_again_once_a_weight_is_freed():
    with Board("emu:rk3588", max_buffer=200_000) as board:
        device, a, b = board.device(), small((1, 2048)), small((2048, 2048))
        nm.prepare(b, device=device).close()
        board.runtime.faults.max_buffer = None
        with nm.prepare(b, device=device) as layer:
            assert changes(device, lambda: layer(a))["runs"] == 3


def test_when_small_buffers_fail_too_the_error_names_the_iommu_and_cma():
    with Board("emu:rk3588") as board:
        device = board.device()
        assert_multiplies(device, 1, 64, 64)
        board.runtime.faults.max_buffer = 10_000
        with pytest.raises(nm.DeviceError, match=r"IOMMU.*CMA"):
            nm.prepare(small((2048, 4096)), device=device)
        board.runtime.faults.max_buffer = None
        used = changes(device, lambda: nm.prepare(small((2048, 4096)), device=device))
        assert used["buffers_created"] <= 3  # nothing was learnt from a plain failure


def test_the_default_limit_leaves_the_board_some_ram(tmp_path, monkeypatch):
    def available(mib):
        (tmp_path / "proc/meminfo").write_text(
            f"MemTotal:  {2 << 20} kB\nMemFree: 1 kB\nMemAvailable:  {mib << 10} kB\n"
        )

    (tmp_path / "proc").mkdir()
    monkeypatch.setattr(_system, "ROOT", tmp_path)
    with Board("emu:rk3588") as board:
        device, b = board.device(), np.ones((4096, 8192), np.int8)
        available(100)
        assert_multiplies(device, 8, 8, 8)
        with pytest.raises(nm.UnsupportedError, match=f"free RAM has {25 << 20} left"):
            nm.prepare(b, device=device)
        nm.prepare(b, device=board.device(memory_limit=1 << 30)).close()
        b = np.ones((8192, 12288), np.int8)
        available(256 + 90)
        with pytest.raises(nm.UnsupportedError, match=f"free RAM has {90 << 20} left"):
            nm.prepare(b, device=device)
        available(256 + 110)
        nm.prepare(b, device=device).close()


@pytest.mark.rig
def test_auto_spreads_weights_over_domains(rk3588, monkeypatch):
    monkeypatch.setattr(memory, "_DOMAIN_LIMIT", 12 << 20)
    a, weights = small((2, 1024)), [small((1024, 2048), seed=seed) for seed in range(8)]
    device = rk3588.device()
    with pytest.raises(nm.UnsupportedError, match=r'IOMMU domain 0.*iommu_domain="auto"'):
        [nm.prepare(b, device=device) for b in weights]
    device = rk3588.device(iommu_domain="auto")
    layers = [nm.prepare(b, device=device) for b in weights]
    assert device.stats()["domains"] > 1
    for layer, b in zip(layers, weights, strict=True):
        assert_exact(layer(a), a, b)
    limited = rk3588.device(iommu_domain="auto", memory_limit=15 << 20)
    with pytest.raises(nm.UnsupportedError, match="memory_limit"):
        [nm.prepare(b, device=limited) for b in weights]


def test_auto_stays_in_one_domain_on_a_runtime_that_has_no_others():
    with Board("emu:rk3588", version="1.6.0") as board:
        assert_multiplies(board.device(iommu_domain="auto"), 1, 64, 64)
        with pytest.raises(TypeError, match='an integer or "auto"'):
            board.device(iommu_domain="any")


@pytest.mark.parametrize("function", ["rknn_matmul_create", "rknn_matmul_create_dynamic_shape"])
def test_a_create_leaves_the_threads_priority_as_it_was(monkeypatch, function):
    def create(*arguments):
        priorities.append(-19)
        return original(*arguments)

    priorities = [5]
    monkeypatch.setattr(os, "getpriority", lambda *_: priorities[-1])
    monkeypatch.setattr(os, "setpriority", lambda *arguments: priorities.append(arguments[2]))
    with Board("emu:rk3588") as board:
        lib = board.runtime.lib
        original = getattr(lib, function)
        setattr(lib, function, create)
        assert_multiplies(board.device(), 1, 64, 64)
    assert len(priorities) > 2
    assert priorities == [5, -19] * (len(priorities) // 2) + [5]


FORK = """
import os, sys, warnings, numpy as np, npumat as nm
warnings.simplefilter("ignore", DeprecationWarning)
a = np.ones((32, 32), np.int8)

def in_a_child():
    if not os.fork():
        with warnings.catch_warnings(record=True) as caught:
            try:
                print(nm.matmul(a, a, device=sys.argv[1])[0, 0], *(w.message for w in caught))
            except nm.UnavailableError as error:
                print(error)
        sys.stdout.flush()
        os._exit(0)
    assert not os.wait()[1]

in_a_child()
nm.matmul(a, a, device=sys.argv[1])
in_a_child()
assert nm.matmul(a, a, device=sys.argv[1])[0, 0] == 32
nm.device(sys.argv[1]).close()
in_a_child()
"""


@pytest.mark.rig
@pytest.mark.slow
def test_a_child_of_a_process_that_has_the_npu_open(board):
    before, during, after = run_python("-c", FORK, board.name).stdout.splitlines()
    assert before == after == "32"
    assert "'spawn' start method" in during
    assert during.startswith("32 ") == (board.runtime is not None)


def test_such_a_child_is_refused_an_installed_library():
    require_emulate()
    command = "-m", "npumat", "emulate", "rk3566", "--", sys.executable, "-c", FORK, "rknpu"
    before, during, after = run_python(*command).stdout.splitlines()
    assert before == after == "32"
    assert during.startswith("rknpu: this process was forked")


def test_an_old_runtime_is_refused_without_a_call(tmp_path, monkeypatch):
    require(shutil.which("cc"), "there is no C compiler")
    source = """
        const char banner[] = "librknnrt version: 1.4.0 (a10f100eb@2022-09-09T09:07:14)";
        int calls;
        int rknn_matmul_create(void) { return ++calls; }
    """
    library = tmp_path / "librknnrt.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setenv("NPUMAT_RKNN_LIBRARY", str(library))
    for open_it in rknpu.Npu, lambda: nm.device("rknpu", cores=[0]):
        with pytest.raises(nm.UnavailableError, match=r"runtime 1\.4\.0.*install 2\.3\.2"):
            open_it()
    assert ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "calls").value == 0


def clamping(product):
    return lambda a, b, out: product(np.nan_to_num(a), np.nan_to_num(b), out)


def spoiling(product):
    def spoiled(a, b, out):
        product(a, b, out)
        out[...] += a.sum(dtype=out.dtype) * 0

    return spoiled


@pytest.mark.parametrize("npu", ["ieee", "nan_as_zero", clamping, spoiling])
@pytest.mark.parametrize("shape", [(5, 70, 40), (2, 5, 3100, 40), (700, 600, 600)], ids=str)
@pytest.mark.slow
def test_nan_and_inf_reach_their_own_sums_whatever_the_npu_does(isa, npu, shape):
    *batch, m, k, n = shape
    a, b = small((*batch, m, k), "float16"), small((*batch, k, n), "float16", 1)
    a[..., 1, -1], a[..., -2, 0], b[..., k // 2, 3], b[..., 0, -1] = np.nan, -np.inf, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = a.astype(np.float32) @ b.astype(np.float32)
    with Board("emu:rk3588", nan_as_zero=npu == "nan_as_zero") as board:
        if callable(npu):
            board.runtime._product = npu(board.runtime._product)
        device = board.device()
        with nm.prepare(b, device=device) as layer:
            for c in layer(a), nm.matmul(a, b, device=device):
                finite = np.isfinite(expected)
                assert np.array_equal(np.isfinite(c), finite)
                assert np.array_equal(c[finite], expected[finite])
                assert npu != "ieee" or np.array_equal(c, expected, equal_nan=True)


def test_nan_reaches_its_sums_in_experts_and_under_scales():
    x, w = small((6, 40), "float16"), small((3, 20, 40), "float16", 1)
    x[4, 7] = w[0, 5, 1] = np.nan
    expected = np.zeros((6, 20), bool)
    expected[4] = True
    with Board("emu:rk3588", nan_as_zero=True) as board:
        device = board.device()
        with nm.prepare(nm.quantize(w[1].T, "int8", axis=0), device=device) as layer:
            assert np.array_equal(np.isnan(layer(x)), expected)
        expected[[0, 3], 5] = True
        y = nm.grouped_matmul(x, w, [0, 1, 2] * 2, device=device)
        assert np.array_equal(np.isnan(y), expected)
