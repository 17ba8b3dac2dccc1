"""What is particular to the rknpu device. tests/conformance has what every device must do."""

import contextlib
import itertools
import os
import resource
import threading
import time

import numpy as np
import pytest

import npumat as nm
from npumat._kernels import forced
from rknpu._backend import cache
from rknpu._backend.core_context import Key
from rknpu._host import layout as kernels
from rknpu._objects.layouts import host_dtype
from tests.rknpu.board import Board, assert_exact, assert_multiplies, changes, small

LAYERS = [(64, 192), (192, 96), (96, 256), (128, 128), (64, 384), (256, 96), (160, 96)]


def assert_mode(backend, mode, m, k, n, keep=True):
    a, b = small((m, k), host_dtype(mode.a)), small((k, n), host_dtype(mode.b), 1)
    with contextlib.closing(backend.load(mode, b, keep=keep)) as weight:
        out = np.full((m, n), 77, mode.c)
        weight.multiply(a, out)
        assert_exact(out, a, b)
        assert np.array_equal(weight.read(), b)


@contextlib.contextmanager
def descriptors(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@contextlib.contextmanager
def another_thread_inside(function):
    """A second device, whose next call of that function is slow. Yields a list that it fills."""

    def slowly(*arguments):
        if not inside.is_set():
            inside.set()
            time.sleep(0.2)
            ended.append(True)
        return original(*arguments)

    inside, ended = threading.Event(), []
    with Board("emu:rk3566") as board:
        device, lib = board.device(), board.runtime.lib
        original = getattr(lib, function)
        setattr(lib, function, lib.ffi.callback(lib.ffi.typeof(original), slowly))
        thread = threading.Thread(target=assert_multiplies, args=(device, 1, 32, 32))
        thread.start()
        inside.wait()
        yield ended
        thread.join()


@pytest.mark.rig
def test_every_mode_and_its_check_shapes_reach_every_core(board):
    device = board.device()
    backend, cores = device._connection.backend, device._connection.backend.describe()["cores"]
    for mode in backend.modes():
        shapes = backend.check_shapes
        used = changes(device, lambda: [assert_mode(backend, mode, *x) for x in shapes])  # noqa: B023
        busy = [core for core in cores if used[f"core{core}_runs"]]
        assert busy == (cores[:1] if "1 core" in mode.variant else cores), mode


@pytest.mark.rig
@pytest.mark.parametrize(
    "shape", [(3, 8300, 33), (2, 40, 12400), (1100, 40, 70), (700, 2700, 20)], ids=str
)
def test_each_way_of_splitting(board, shape):
    backend = board.device()._connection.backend
    for mode in backend.modes():
        if not mode.variant:
            assert_mode(backend, mode, *shape, keep=mode.a == "int8")


@pytest.mark.rig
def test_without_the_c_kernels(rk3588):
    with forced("numpy"):
        backend = rk3588.device()._connection.backend
        for mode in backend.modes():
            assert_mode(backend, mode, 5, 500, 200)


@pytest.mark.rig
def test_int4_sums_pass_int16(rk3588):
    codes = np.full((1024, 512), -8, np.int8)
    q = nm.AffineArray(codes, np.ones((1024, 1), np.float32), format="int4", axis=1)
    device = rk3588.device()
    assert "int4 x int4" in str(nm.explain(q[:2], q.T, device=device))
    assert (nm.matmul(q[:2], q.T, device=device) == 32768).all()


@pytest.mark.rig
def test_chosen_cores_and_domain(rk3588):
    device = rk3588.device(cores=[2, 0], iommu_domain=3)
    used = changes(device, lambda: assert_multiplies(device, 4, 512, 1024))
    assert used["core0_runs"] > used["core1_runs"] == 0 < used["core2_runs"]
    assert rk3588.runtime is None or rk3588.runtime.counters["core1"] == 0


@pytest.mark.rig
def test_200_weights_in_rotation(rk3588):
    weights = [small(LAYERS[index % 7], seed=index) for index in range(200)]

    def rotate():
        for m, (layer, b) in zip(range(1, 301), itertools.cycle(zip(layers, weights, strict=True))):
            a = small((m, len(b)))
            c = layer(a)
            assert_exact(c[[0, -1]], a[[0, -1]], b)

    with descriptors(len(os.listdir("/dev/fd")) + 1000):  # other tests leave devices open
        device = rk3588.device()
        layers = [nm.prepare(b, device=device) for b in weights]
        used = changes(device, rotate)
    assert used["runs"] >= 300
    assert used["contexts_created"] == used["buffers_created"] == used["windows_created"] == 0
    assert used["weights_packed"] == 0
    assert used["flushed_bytes"] <= 64 * used["runs"] < sum(b.size for b in weights) / 100
    assert device.stats()["buffers"] < 20


@pytest.mark.rig
@pytest.mark.slow
def test_2000_cycles_leave_no_handle(rk3588):
    device, b = rk3588.device(), small((64, 192))
    nm.prepare(b, device=device).close()
    used = changes(device, lambda: [nm.prepare(b, device=device).close() for _ in range(2000)])
    assert used["weights_packed"] == 2000
    assert used["handles"] == used["bytes"] == used["contexts_created"] == 0


@pytest.mark.rig
def test_one_shot_products_reuse_their_memory(board):
    device = board.device()

    def products():
        for seed, (k, n) in enumerate(LAYERS[:3] * 2):
            assert_multiplies(device, 3, k - seed, n - seed, seed=seed)

    products()
    used = changes(device, products)
    assert used["contexts_created"] == used["buffers_created"] == used["windows_created"] == 0
    assert used["flushed_bytes"] == pytest.approx(2 * sum(k * n for k, n in LAYERS[:3]), rel=0.1)


@pytest.mark.rig
def test_freed_space_is_reused_and_empty_arenas_are_returned(rk3588):
    device, a = rk3588.device(), small((2, 256))
    weights = [small((256, 384), seed=seed) for seed in range(30)]
    nm.prepare(weights[0], device=device).close()
    empty = device.stats()["bytes"]
    layers = [nm.prepare(b, device=device) for b in weights]

    def replace():
        for index in range(0, 30, 2):
            layers[index].close()
            weights[index] = ~weights[index]
            layers[index] = nm.prepare(weights[index], device=device)

    assert changes(device, replace)["buffers_created"] == 0
    for layer, b in zip(layers, weights, strict=True):
        with layer:
            assert_exact(layer(a), a, b)
    assert device.stats()["bytes"] == empty


@pytest.mark.rig
def test_small_weights_share_the_scratch_of_a_large_one(rk3588):
    device = rk3588.device()
    weights = [small((k, 384), seed=k) for k in (2048, 1024, 512, 256)]
    layers = [nm.prepare(weights[0], device=device)]
    used = changes(device, lambda: layers.extend(nm.prepare(b, device=device) for b in weights[1:]))
    assert used["bytes"] <= 1 << 20  # the weights' own arena
    for layer, b in 2 * [*zip(layers, weights, strict=True)]:
        a = small((70, len(b)))
        assert_exact(layer(a), a, b)


def test_endless_new_shapes_stay_within_bounds():
    with Board("emu:rk3566") as board:
        before, device = len(os.listdir("/dev/fd")), board.device()
        for step in range(1, 60):
            assert_multiplies(device, 1, 32 * step, 16)
        stats = device.stats()
        assert stats["contexts_created"] > 58
        assert len(os.listdir("/dev/fd")) - before <= (28 + 3) * 14 + stats["buffers"]
        assert stats["buffers"] < 12


@pytest.mark.rig
def test_more_shapes_than_descriptors_evict_few_and_warn_once(rk3588, monkeypatch):
    device, weights = rk3588.device(cores=[0]), [small((32 * n, 32)) for n in range(1, 9)]
    monkeypatch.setattr(cache, "_MOST_FDS", 6 * 10)
    monkeypatch.setattr(Key, "fds", 10)
    layers = [nm.prepare(b, device=device) for b in weights]

    def rotate():
        for layer, b in zip(layers, weights, strict=True):
            assert_exact(layer(b.T[:2]), b.T[:2], b)
            assert device.stats()["contexts"] <= 7

    with pytest.warns(RuntimeWarning, match="again and again.*ulimit -n") as caught:
        made = [changes(device, rotate)["contexts_created"] for _ in range(12)]
    assert len(caught) == 1
    assert 0 < min(made) <= max(made) <= 3


def test_two_devices_leave_descriptors_to_the_program():
    limit = len(os.listdir("/dev/fd")) * 8 // 7 + 400
    with Board("emu:rk3588") as one, Board("emu:rk3588") as other, descriptors(limit):
        devices, layers = [one.device(), other.device()], []
        for device, n in itertools.product(devices, range(2, 14)):
            layers.append(nm.prepare(small((64 * n, 96)), device=device))
            # One product's contexts are never evicted, nor its memory.
            assert len(os.listdir("/dev/fd")) <= limit - limit // 8 + 3 * 14 + 9


def test_a_higher_limit_holds_more_shapes():
    with Board("emu:rk3588") as board, descriptors(len(os.listdir("/dev/fd")) + 2048):
        device, weights = board.device(), [small((32 * n, 96)) for n in range(4, 38)]
        layers = [nm.prepare(b, device=device) for b in weights]
        used = changes(device, lambda: [f(b.T[:1]) for f, b in zip(layers, weights, strict=True)])
        assert used["contexts_created"] == 0


def test_a_release_that_was_left_to_another_thread_ends_before_the_next_run():
    """It goes through the context that runs, and a context takes one thread at a time."""
    with Board("emu:rk3566") as board:
        device, b = board.device(), small((64, 64))
        kept, closed = (nm.prepare(b, device=device) for _ in range(2))
        with another_thread_inside("rknn_create_mem"):
            board.runtime.trace.clear()
            closed.close()
            assert_exact(kept(b), b, b)
        assert board.runtime.trace[0].function == "rknn_destroy_mem"


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", ["create_mem", "matmul_set_io_mem", "mem_sync", "matmul_run"])
def test_a_fork_waits_until_no_thread_is_in_the_library(name):
    """The child would inherit the library's mutex locked, and hang in its first call."""
    with another_thread_inside(f"rknn_{name}") as ended:
        if (child := os.fork()) == 0:
            try:
                assert_multiplies(Board("emu:rk3566").device(), 1, 32, 32)
                os._exit(0 if ended else 1)
            finally:
                os._exit(2)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def test_caches_give_way_when_descriptors_run_out():
    with Board("emu:rk3588", fds=80) as board:
        device, weights = board.device(), [small(shape) for shape in LAYERS]
        layers = [nm.prepare(b, device=device) for b in weights]
        for layer, b in zip(layers, weights, strict=True):
            assert_exact(layer(b.T[:2]), b.T[:2], b)


def test_a_full_device_raises_and_recovers():
    with Board("emu:rk3588", memory=24 << 20) as board:
        device = board.device()
        with pytest.raises(nm.DeviceError, match="out of NPU memory"):
            nm.prepare(np.zeros((4096, 8192), np.int8), device=device)
        assert_multiplies(device, 3, 200, 100)


@pytest.mark.rig
def test_the_memory_limit_holds(board):
    limit = 1 << 20
    device, b, layers = board.device(memory_limit=limit), small((256, 512)), []
    assert_multiplies(device, 600, 300, 200)
    with pytest.raises(nm.UnsupportedError, match=f"memory_limit={limit} allows"):
        nm.prepare(small((1024, 1024)), device=device)
    with pytest.raises(nm.UnsupportedError, match=f"memory_limit={limit} has"):
        layers.extend(nm.prepare(b, device=device) for _ in range(9))
    assert len(layers) >= 5
    assert device.stats()["bytes"] <= limit
    assert_exact(layers[0](b.T[:70]), b.T[:70], b)
    layers.clear()
    assert_multiplies(device, 3, 512, 1024)


def test_a_weight_beyond_the_domain_is_refused_before_any_call():
    with Board("emu:rk3588") as board:
        backend = board.device()._connection.backend
        board.runtime.calls.clear()
        for shape in (65536, 65536), (1, 2**50), (1, 2**31), (2**31, 1):
            with pytest.raises(nm.UnsupportedError, match="IOMMU domain 0"):
                backend.load(backend.modes()[0], np.broadcast_to(np.float16(1), shape), keep=True)
        assert not board.runtime.calls


@pytest.mark.parametrize("version", ["1.5.2", "1.6.0", "2.0.0b0", "2.1.0", "2.5.0"])
@pytest.mark.parametrize("chip", ["rk3588", "rk3566"])
@pytest.mark.slow
def test_other_runtimes_get_the_safe_subset(chip, version):
    with Board(f"emu:{chip}", version=version) as board:
        backend = board.device()._connection.backend
        assert backend.describe()["safe_subset"]
        for mode, keep in itertools.product(backend.modes(), (True, False, False)):
            assert_mode(backend, mode, 5, 4200, 70, keep)
            assert_mode(backend, mode, 70, 30, 410, keep)


@pytest.mark.parametrize(
    ("version", "window"), [(None, 64), ("1.6.0", 64), ("1.5.2", 128 * 192), ("2.5.0", 128 * 192)]
)
def test_switching_weights_flushes_a_short_window_only_where_that_is_known_to_work(version, window):
    with Board("emu:rk3588", version=version) as board:
        device, a, b = board.device(), small((1, 128)), small((128, 192))
        layers = [nm.prepare(x, device=device) for x in (b, ~b)]
        used = changes(device, lambda: [layers[index](a) for index in (0, 0, 1, 0)])
        assert used["flushed_bytes"] == 3 * window
        assert_exact(layers[1](a), a, ~b)
        assert board.runtime.calls["rknn_create_mem2"] == 0  # the way to non-cacheable memory


@pytest.mark.rig
def test_int4_runs_are_longer_where_the_weight_allows(rk3588):
    device, a = rk3588.device(cores=[0]), np.full((2, 2048), -8, np.int8)
    backend = device._connection.backend
    mode = next(mode for mode in backend.modes() if mode.a == "int4")
    for value, runs in (-1, 1), (-8, 5):
        b, out = np.full((2048, 128), value, np.int8), np.empty((2, 128), np.int32)
        with contextlib.closing(backend.load(mode, b, keep=True)) as weight:
            assert changes(device, lambda: weight.multiply(a, out))["runs"] == runs  # noqa: B023
        assert_exact(out, a, b)


@pytest.mark.parametrize(("m", "k"), [(100, 2560), (170, 1504)])
def test_long_int4_runs_on_a_runtime_that_needs_rows_in_fours(m, k):
    with Board("emu:rk3588", version="1.6.0") as board:
        backend = board.device()._connection.backend
        mode = next(mode for mode in backend.modes() if mode.a == "int4")
        a, b, out = small((m, k)), small((k, 64)) // 4 + 1, np.empty((m, 64), np.int32)
        with contextlib.closing(backend.load(mode, b, keep=True)) as weight:
            weight.multiply(a, out)
        assert_exact(out, a, b)
        with pytest.raises(nm.UnsupportedError, match="multiple of 4"):
            board.npu().context(2, (6, 64, 64), ac_layout="native")


@pytest.mark.rig
@pytest.mark.parametrize("shape", [(1, 600, 1100), (3, 6000, 32), (700, 2700, 40)], ids=str)
def test_scales_and_bias_applied_tile_by_tile_are_the_cpus(board, shape):
    (m, k, n), device = shape, board.device()
    a, b = (small(size, "float32") / 3 for size in ((m, k), (k, n)))
    options = {"compute": "int8", "bias": small((n,), "float32")}
    with nm.prepare(b, device=device, **options) as layer:
        for x in a, a * np.float32(2.0**-50):  # the dispatcher declines such scales
            assert np.array_equal(layer(x), nm.matmul(x, b, device="emu", **options))


def test_autotune_has_layouts_core_splits_and_k_runs():
    with Board("emu:rk3588") as board:
        device = board.device()
        backend, runs = device._connection.backend, {}
        for mode in backend.modes():
            if mode.a == "int8" and mode.strategies == ("autotune",):
                used = changes(device, lambda: assert_mode(backend, mode, 1, 8192, 32))  # noqa: B023
                runs[mode.variant] = used["runs"]
    assert [runs.pop(f"K runs of {k}") for k in (1024, 2048, 4096, 8192)] == [8, 4, 2, 1]
    assert set(runs) == {
        f"{layout} A/C, {cores}"
        for layout in ("normal", "native")
        for cores in ("3 cores", "1 core")
    }


@pytest.mark.filterwarnings("ignore:core . of the NPU failed a trial run")
@pytest.mark.parametrize(("version", "keep"), [(None, True), (None, False), ("1.6.0", True)])
@pytest.mark.slow
def test_a_failure_of_each_call_in_turn(version, keep):
    def life():
        backend = (
            opened[0] if opened else opened.append(board.device()._connection.backend) or opened[0]
        )
        for m in 1, 20:
            assert_mode(backend, backend.modes()[0], m, 4100, 32 if version is None else 16, keep)

    failures = 0
    for nth in itertools.count(1):
        with Board("emu:rk3576" if version is None else "emu:rk3588", version=version) as board:
            faults, opened = board.runtime.faults, []
            faults.fail = nth
            try:
                life()
            except (nm.DeviceError, nm.UnavailableError):
                failures += 1
                life()
            if faults.fail is not None:
                faults.fail = None
                break
    assert failures > 0.9 * (nth - 1) > 30


def test_a_failed_run_names_its_function():
    with Board("emu:rk3588") as board:
        device = board.device()
        assert_multiplies(device, 1, 512, 1024)
        board.runtime.faults.function, board.runtime.faults.timeout = "rknn_matmul_run", 2
        with pytest.raises(nm.DeviceError, match="RKNN_ERR_TIMEOUT") as caught:
            assert_multiplies(device, 1, 512, 1024)
        assert (caught.value.function, caught.value.code) == ("rknn_matmul_run", -2)


@pytest.mark.parametrize("kernel", ["pack_a", "pack_b"])
def test_a_view_keeps_device_memory_and_a_traceback_does_not(monkeypatch, kernel):
    def fail(_matrix, view, *_):
        view[:] = 7
        views.append(view)
        raise MemoryError

    views = []
    with Board("emu:rk3588") as board, forced("numpy"):
        device = board.device()
        assert_multiplies(device, 1, 64, 64)
        monkeypatch.setattr(kernels, kernel, fail)
        with pytest.raises(MemoryError) as caught:
            assert_multiplies(device, 1, 64, 64)
        device.close()
        assert board.runtime.live()["buffer"] == 1
        assert (views.pop() == 7).all()
        assert caught.tb
        assert not board.runtime.live()
