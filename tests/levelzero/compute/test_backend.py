"""The backend over the virtual runtime: its choices, its memory, and its failures."""

import contextlib
import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emu
import levelzero
import npumat as nm
from levelzero._backend import LevelZeroBackend, layouts, tiling
from levelzero._backend.selection import select
from levelzero._kernels import PROGRAMS
from levelzero._probe.discovery import discover
from npumat._quant import wrap_rows
from tests.levelzero.compute.cases import assert_right, multiply, values, weight
from tests.operands import laid_out, random, sizes

A, B = random((12, 64), "float16"), random((64, 96), "float16", 1)
A8, B8 = random((12, 64), "int8"), random((64, 96), "int8", 1)
INT4 = nm.quantize(B, "int4", axis=0, group_size=32, symmetric=False)


@contextlib.contextmanager
def opened(chip, runtime=None, **options):
    runtime = runtime or emu.runtime(chip)
    with nm.device(f"emu:{chip}", runtime=runtime, **options) as device:
        yield device, runtime
    assert runtime.report() == []


def gpu_of(runtime, **changes):
    gpu = discover(runtime.lib)[0]
    return gpu._replace(record=replace(gpu.record, **changes))


@contextlib.contextmanager
def bare_backend(runtime, **changes):
    backend = LevelZeroBackend(runtime.lib, gpu_of(runtime, **changes))
    yield backend
    backend.close()
    assert runtime.report() == []


def chip_for(program):
    return {8: "dg2", 16: "bmg", 0: "mtl"}[program.width]


def kernel(plan):
    return plan.route.partition("(")[2].partition(")")[0]


@pytest.mark.parametrize(
    ("chip", "half", "byte"),
    [
        ("tgl", "portable", "dp4a"),
        ("mtl", "portable", "dp4a"),
        ("dg2", "dpas8", "dpas8"),
        ("pvc", "dpas16", "dpas16"),
        ("bmg", "dpas16", "dpas16"),
        ("cri", "dpas16", "dpas16"),
    ],
)
def test_each_chip_gets_its_best_kernels(chip, half, byte):
    with opened(chip) as (device, _):
        for a, b, strategy, expected in [
            (A, B, "auto", f"{half}_f16"),
            (A, INT4, "auto", f"{half}_f16_int4"),
            (A8, B8, "auto", f"{byte}_i8"),
            (A.astype(np.float32), INT4, "auto", "portable_f32_int4"),
            (A, B, "scalar", "portable_f16"),
            (A8, B8, "scalar", "portable_i8"),
        ]:
            assert kernel(nm.explain(a, b, strategy=strategy, device=device)) == expected
            assert_right(nm.matmul(a, b, strategy=strategy, device=device), a, b)


@pytest.mark.parametrize("strategy", ["tensor_core", "residue_first"])
def test_the_matrix_unit_is_refused_where_there_is_none(strategy):
    with opened("mtl") as (device, _), pytest.raises(nm.UnsupportedError, match=strategy):
        nm.matmul(A, B, strategy=strategy, device=device)


def test_residue_first_pads_nothing():
    b = random((37, 21), "float16")
    with bare_backend(emu.runtime("bmg")) as backend:
        mode = next(mode for mode in backend.modes() if "residue_first" in mode.strategies)
        assert backend.load(mode, b, keep=True).nbytes == b.nbytes


def test_a_closed_weight_raises_instead_of_writing_nothing():
    with bare_backend(emu.runtime("bmg")) as backend:
        loaded = backend.load(backend.modes()[0], B, keep=True)
        loaded.close()
        with pytest.raises(ValueError, match="closed"):
            loaded.multiply(A, np.empty((12, 96), np.float32))


@pytest.mark.parametrize(
    ("options", "families"),
    [
        ({"faults": emu.Faults(version="22.43")}, {"portable"}),
        ({"ip_version": (99, 0, 0)}, {"portable", "dp4a"}),
        ({"ip_version": (99, 0, 0), "extension": True}, {"portable", "dp4a", "dpas16"}),
        ({"ip_version": (12, 55, 8)}, {"portable", "dp4a"}),  # the table's width is not the GPU's
    ],
)
def test_nothing_is_picked_on_unknown(options, families):
    (record,) = levelzero.probe(emu.runtime("bmg", **options).lib)
    assert {program.name.partition("_")[0] for program in select(record)} == families


def test_a_gpu_without_room_for_a_group_has_no_kernels():
    (record,) = levelzero.probe(emu.runtime("dg2").lib)
    assert select(replace(record, max_total_group_size=0)) == []


@pytest.mark.parametrize("new_loader", [False, True])
def test_a_driver_that_cannot_wait_for_a_list_works(new_loader):
    runtime = emu.runtime("dg2", emu.Faults(version="22.43"))
    if new_loader:
        unsupported = runtime.lib.ZE_RESULT_ERROR_UNSUPPORTED_FEATURE
        runtime.lib.zeCommandListHostSynchronize = lambda *_: unsupported
    with opened("dg2", runtime) as (device, _):
        assert_right(nm.matmul(A, B, device=device), A, B)
        assert runtime.calls["zeCommandListCreateImmediate"] == 1 + new_loader


def test_a_kernel_that_the_driver_left_unlinked_is_a_refusal():
    with opened("bmg") as (device, runtime):
        runtime.lib.zeKernelCreate = lambda *_: runtime.lib.ZE_RESULT_ERROR_INVALID_MODULE_UNLINKED
        with pytest.raises(nm.UnsupportedError, match=r"cannot build dpas16_f16.*UNLINKED"):
            nm.matmul(A, B, device=device)


def test_a_deleted_multiply_is_caught_and_the_next_kernel_used(monkeypatch):
    runtime = emu.runtime("dg2")
    with opened("dg2", runtime) as (device, _):
        monkeypatch.setattr(runtime, "gpu", runtime.gpu._replace(dpas_width=0))
        with pytest.warns(RuntimeWarning, match="dpas8_f16.*wrong numbers"):
            assert kernel(nm.explain(A, B, device=device)) == "portable_f16"
        assert_right(nm.matmul(A, B, device=device), A, B)


def test_a_failed_build_is_a_refusal_with_its_log_and_is_not_repeated(monkeypatch):
    runtime = emu.runtime("dg2")
    with opened("dg2", runtime) as (device, _):
        monkeypatch.setattr(runtime, "gpu", runtime.gpu._replace(sub_group_sizes=(16, 32)))
        for _ in range(2):
            with pytest.raises(nm.UnsupportedError, match=r"(?s)dpas8_f16.*build log.*size 8"):
                nm.matmul(A, B, strategy="tensor_core", device=device)
        assert runtime.calls["zeModuleCreate"] == 1


def test_a_driver_without_its_compiler_says_what_to_install():
    with opened("bmg", emu.runtime("bmg", compiler=False)) as (device, _):
        assert "libigc" in nm.explain(A, B, device=[device, "emu"]).skipped["emu:bmg"]


@pytest.mark.parametrize("chip", ["mtl", "bmg"])
def test_warm_calls_build_and_allocate_nothing(chip):
    with opened(chip) as (device, runtime), nm.prepare(B, device=device) as layer:
        layer(A), nm.matmul(A, B, device=device)
        runtime.calls.clear()
        layer(A)
        assert runtime.calls["zeCommandListAppendMemoryCopy"] == (0 if chip == "mtl" else 1)
        assert runtime.calls["zeCommandListHostSynchronize"] == 1
        runtime.calls.clear()
        layer(A)
        assert runtime.calls.total() == (2 if chip == "mtl" else 3)
        layer(A[:3]), nm.matmul(A, B[:, :50], device=device)
        assert [name for name in runtime.calls if "Create" in name or "Alloc" in name] == []


@settings(max_examples=120)
@given(
    program=st.sampled_from(PROGRAMS),
    shape=st.tuples(sizes, sizes, sizes),
    largest=st.sampled_from([4800, 9000, 2**30]),
    layout=st.sampled_from(["c", "fortran", "stepped", "reversed"]),
    group_size=st.sampled_from([None, 16, 48]),
    symmetric=st.booleans(),
    batch=st.sampled_from([(), (), (1,), (5,), (2, 3)]),
)
def test_any_shape_in_any_size_of_buffer(
    program, shape, largest, layout, group_size, symmetric, batch
):
    (m, k, n), mode, runtime = shape, program.mode, emu.runtime(chip_for(program))
    runtime.gpu = runtime.gpu._replace(max_allocation=largest)
    a = laid_out(random((*batch, m, k), mode.a), layout)
    b = weight(mode, k, n, group_size, symmetric, batch)
    b = laid_out(b, layout) if isinstance(b, np.ndarray) else b
    with bare_backend(runtime) as backend:
        assert_right(multiply(backend, mode, a, b), a, b)
        loaded = backend.load(mode, b, keep=True)
        back = loaded.read()
        loaded.close()
    assert type(back) is type(b)
    assert np.array_equal(values(back), values(b))


@pytest.mark.parametrize("chip", ["mtl", "bmg"])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_batch_is_one_launch(chip, quantized):
    a, b = random((4, 50, 3, 40), "float16"), random((4, 50, 40, 7), "float16", 1)
    b = nm.quantize(b, "int4", axis=-2, group_size=16) if quantized else b
    with opened(chip) as (device, runtime), nm.prepare(b, device=device) as layer:
        layer(a)
        runtime.calls.clear()
        assert_right(layer(a), a, b)
        assert_right(nm.matmul(a, b, device=device), a, b)
        assert runtime.calls["zeCommandListAppendLaunchKernel"] == 2


@pytest.mark.parametrize("quantized", [False, True])
def test_a_batch_that_is_used_once_need_not_fit(quantized):
    a, b = random((3, 21, 1, 256), "float16"), random((3, 21, 256, 128), "float16", 1)
    b = nm.quantize(b, "int4", axis=-2, group_size=32) if quantized else b
    with opened("bmg", memory_limit=2**19) as (device, runtime):
        assert_right(nm.matmul(a, b, device=device), a, b)
        assert device.stats()["bytes"] <= 2**19
        assert runtime.calls["zeCommandListAppendLaunchKernel"] < 63


def test_a_product_is_cut_up_only_while_memory_is_short():
    a, launches = np.ones((512, 64), np.float16), []
    with opened("mtl", memory_limit=2**20) as (device, runtime):
        layer = nm.prepare(B, device=device)
        other = nm.prepare(np.ones((512, 940), np.float16), device=device)
        for _ in range(2):
            runtime.calls.clear()
            assert_right(layer(a), a, B)
            launches.append(runtime.calls["zeCommandListAppendLaunchKernel"])
            other.close()
    assert launches[0] > launches[1] == 1


def test_weights_that_take_turns_each_get_their_own_arguments_and_sums():
    a = random((300, 64), "float16")
    weights = [B, B[::-1], B[:, :50], INT4]
    with opened("bmg") as (device, _):
        layers = [nm.prepare(b, device=device) for b in weights]
        for m in (1, 2, 1, 300, *range(1, 13), 1):  # the workspace is replaced on the way
            for layer, b in zip(layers, weights, strict=True):
                assert_right(layer(a[-m:]), a[-m:], b)


def test_a_weight_of_over_4_gib_is_planned_in_panels():
    plan = tiling.tile(PROGRAMS[0], (1, 16384, 200_001), 0, tiling.LARGEST_BUFFER)
    assert plan.nbytes > 6 * 10**9
    assert sum(tiling.length(panel.columns) for panel in plan.panels) == 200_001
    assert max(panel.nbytes for panel in plan.panels) <= 2**30
    at_once = plan.at_once(10**6, tiling.WORKSPACE)
    assert tiling.WORKSPACE / 2 < plan.workspace_bytes(*at_once) <= tiling.WORKSPACE


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_no_launch_is_long_enough_for_the_system_to_reset_the_gpu(program):
    shapes = [(1, 4096, 4096), (1, 16384, 200_001), (1, 100, 10**7), (1, 10**6, 999)]
    for shape, m in itertools.product([*shapes, (500, 2048, 2048)], [64, 10**6]):
        plan = tiling.tile(program, shape, 128, tiling.LARGEST_BUFFER)
        count, rows = plan.at_once(m, tiling.WORKSPACE)
        assert count * rows * plan.k * plan.columns <= (2**38 if program.width else 2**34)
        assert rows >= min(m, 1024) or shape != shapes[0]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_the_driver_is_never_handed_the_callers_weight_which_may_be_a_mapped_file(program):
    b = random((1, 64, 32), program.type)
    for laid in (b, np.asfortranarray(b)):
        assert not np.shares_memory(layouts.pack_b(program, laid), laid)


def test_a_k_that_fits_no_buffer_is_refused_without_touching_the_device():
    b = np.broadcast_to(np.float16(1), (2**26, 2))
    with bare_backend(emu.runtime("bmg")) as backend:
        with pytest.raises(nm.UnsupportedError, match="K=67108864 is too long"):
            backend.check(backend.modes()[0], b)
        assert backend.stats()["handles"] == 0


def test_int4_that_the_kernels_cannot_take_is_decoded_on_the_host():
    odd = nm.quantize(B, "int4", axis=0, group_size=24)
    with opened("bmg") as (device, _):
        assert "int4" not in kernel(nm.explain(A, odd, device=device))
        np.testing.assert_allclose(
            nm.matmul(A, odd, device=device), values(A) @ values(odd), atol=0.02
        )


def test_int4_with_scattered_groups_is_decoded_on_the_host():
    rows = INT4.rows(0)._replace(group_index=np.arange(64, dtype=np.int32) % 2)
    scattered = wrap_rows(rows).T
    with opened("bmg") as (device, _):
        assert "int4" not in kernel(nm.explain(A, scattered, device=device))
        out = nm.matmul(A, scattered, device=device)
    np.testing.assert_allclose(out, values(A) @ values(scattered), atol=0.02)


def test_an_int4_weight_stays_small_and_survives_a_pickle():
    with nm.prepare(INT4, device="emu:bmg") as layer, pickle.loads(pickle.dumps(layer)) as copy:
        assert np.array_equal(copy(A), layer(A))
    with bare_backend(emu.runtime("bmg")) as backend:
        mode = next(mode for mode in backend.modes() if mode.b == "affine_int4")
        assert backend.load(mode, INT4, keep=True).nbytes < B.nbytes / 3


@pytest.mark.parametrize("chip", ["mtl", "bmg"])
def test_memory_limit_holds_for_weights_and_working_buffers(chip):
    limit, layers = 300_000, []
    a, b = random((900, 256), "float16"), random((256, 128), "float16", 1)
    with opened(chip, memory_limit=limit) as (device, runtime):
        for _ in range(4):
            layers.append(nm.prepare(b, device=device))
            assert_right(layers[0](a), a, b)
            assert sum(runtime._memory.used.values()) == device.stats()["bytes"] <= limit
        with pytest.raises(nm.UnsupportedError, match="memory_limit=300000"):
            nm.prepare(b, device=device)
        layers.pop().close()
        assert_right(nm.matmul(a, b, device=device), a, b)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"memory_limit": 0}, ValueError),
        ({"memory_limit": "1G"}, TypeError),
        ({"memory_limit": True}, TypeError),
        ({"cores": [0]}, TypeError),
    ],
)
def test_a_bad_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        nm.device("emu:bmg", **options)


@pytest.mark.parametrize("chip", ["mtl", "bmg"])
def test_a_full_device_is_an_error_that_leaves_it_usable(chip):
    with opened(chip) as (device, runtime):
        nm.matmul(A, B, device=device)
        runtime.faults.memory = 2**20
        with pytest.raises(nm.DeviceError, match="OUT_OF_DEVICE_MEMORY"):
            nm.prepare(np.ones((1024, 1024), np.float16), device=device)
        assert_right(nm.matmul(A, B, device=device), A, B)


@pytest.mark.parametrize("chip", ["mtl", "bmg"])
def test_weights_beyond_the_gpus_memory_are_refused_before_it_pages(chip):
    runtime, b = emu.runtime(chip, emu.Faults(memory=2**20)), random((512, 384), "float16")
    a = random((700, 512), "float16", 1)
    with opened(chip, runtime) as (first, _), nm.device(f"emu:{chip}", runtime=runtime) as second:
        layers = [nm.prepare(b, device=device) for device in (first, second)]
        assert_right(layers[0](a), a, b)
        for device in (first, second):
            with pytest.raises(nm.UnsupportedError, match=r"393216 bytes.*the GPU's 1048576 bytes"):
                nm.prepare(b, device=device)
        assert str(nm.prepare(b, device=[first, "emu"]).device) == "emu"
        assert (
            "do not fit" in nm.explain(a, np.tile(b, 3), device=[first, "emu"]).skipped[str(first)]
        )
        layers.pop(0).close()
        assert_right(nm.matmul(a, b, device=first), a, b)


@pytest.mark.parametrize("fault", ["fail", "timeout"])
@pytest.mark.parametrize(
    ("chip", "version", "name"),
    [("bmg", None, "dpas16_f16_int4"), ("mtl", None, "dp4a_i8"), ("dg2", "22.43", "portable_f16")],
)
def test_a_failure_of_each_call_in_turn(chip, version, name, fault):
    """Over a backend's whole life, with B in two panels and a workspace that grows."""
    mode = next(program.mode for program in PROGRAMS if program.name == name)
    a, b = random((12, 32), mode.a), weight(mode, 32, 70)

    def work(backend):
        loaded = backend.load(mode, b, keep=False)
        try:
            for rows in (a[:1], a):
                out = np.empty((len(rows), 70), mode.c)
                loaded.multiply(rows, out)
                assert_right(out, rows, b)
            assert np.array_equal(values(loaded.read()), values(b))
        finally:
            loaded.close()

    runtime = emu.runtime(chip, emu.Faults(version=version))
    gpu = gpu_of(runtime, max_allocation=2400 if name == "dp4a_i8" else 2700, memory_size=2**30)
    for nth in range(1, 1000):
        backend = LevelZeroBackend(runtime.lib, gpu)
        setattr(runtime.faults, fault, nth)
        errors = 0
        for step in (work, LevelZeroBackend.close):
            try:
                step(backend)
            except nm.DeviceError:
                errors += 1
                if step is work:
                    work(backend)
        assert runtime.report() == [], nth
        if getattr(runtime.faults, fault) is not None:
            break
        assert errors == 1, f"the failure of call {nth} was not reported"
    assert 50 < nth < 999


def test_flushed_subnormals_reach_the_result():
    a = np.full((1, 16), 2.0**-20, np.float16)
    with opened("bmg") as (device, runtime):
        assert nm.matmul(a, B[:16], device=device).any()
        runtime.faults.flush_subnormals = True
        assert not nm.matmul(a, B[:16], device=device).any()
