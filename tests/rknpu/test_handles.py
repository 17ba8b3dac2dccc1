"""Npu, Context and Buffer."""

import gc
import itertools
import mmap
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npumat as nm
import rknpu
from rknpu._chips import CHIPS, TYPES
from rknpu._objects import buffer as _buffers
from rknpu._objects.layouts import host_dtype
from tests.rknpu.board import Board, assert_exact, small
from tests.support import run_python

INT8, SHAPE = "int8_mm_int8_to_int32", (4, 64, 64)


def assert_multiplies(context, seed=0):
    m, k, n = context.shape
    a, b = (
        small(shape, host_dtype(context.attributes(name).type), seed)
        for name, shape in (("A", (m, k)), ("B", (k, n)))
    )
    if context.attributes("C").type in ("int8", "float16", "bfloat16"):
        a[:, 1:] = 0  # so that C holds the sums
    context.write("A", a)
    context.write("B", b)
    context.run()
    assert_exact(context.read(), a, b)
    return a, b


@pytest.mark.rig
def test_every_type_and_layout_is_right_or_refused(board):
    npu, ran = board.npu(), set()
    layouts = itertools.product(("normal", "native", "transposed"), ("normal", "native"))
    for (b_layout, ac_layout), code in itertools.product(layouts, (1, 2, 3, 4, 5, 10, 11)):
        try:
            context = npu.context(code, (5, 96, 128), b_layout=b_layout, ac_layout=ac_layout)
        except nm.UnsupportedError:
            assert code not in CHIPS[npu.chip].tiles or (code > 2 and b_layout != "native")
            continue
        with context:
            assert_multiplies(context)
        ran.add(code)
    assert ran >= {1, 2}


@pytest.mark.rig
def test_k_segments(board):
    assert_multiplies(board.npu().context(INT8, (2, 8192 + 64, 32)))


@pytest.mark.rig
@pytest.mark.parametrize("b_layout", ["native", "normal"])
def test_dynamic_shapes_keep_their_bindings(board, b_layout):
    shapes = (1, 64, 64), (8, 64, 64), (8, 128, 96)
    context, given = board.npu().context(INT8, *shapes, b_layout=b_layout), {}
    for shape in shapes:
        context.set_shape(shape)
        with pytest.raises(ValueError, match="A is not bound"):
            context.run()
        given[shape] = assert_multiplies(context)
    for shape in shapes:
        context.set_shape(shape)
        context.run()
        assert_exact(context.read(), *given[shape])
    with pytest.raises(ValueError, match="shape must be one of"):
        context.set_shape((2, 64, 64))


@pytest.mark.rig
def test_views_and_offsets_in_one_buffer(board):
    npu, a, b = board.npu(iommu_domain=1), small((4, 64)), small((64, 64))
    context, buffer = npu.context(INT8, SHAPE, b_layout="normal"), npu.allocate(3 * 4096)
    buffer.view(np.int8, (64, 64), 4096)[...] = b
    for index, name in enumerate("ABC"):
        context.bind(name, buffer, 4096 * index)
    buffer.view(np.int8, (4, 64))[...] = a
    context.run()
    assert_exact(buffer.view(np.int32, (4, 64), 8192), a, b)


@pytest.mark.rig
def test_one_place_serves_as_one_matrix_and_then_another(board):
    """The library would bind it as what it was first, and succeed."""
    npu = board.npu()
    context, buffers = npu.context(INT8, (1, 64, 64), SHAPE), [npu.allocate(4096) for _ in "ABC"]
    for seed, order in enumerate(itertools.permutations(buffers)):
        context.set_shape((1 + seed // 3 * 3, 64, 64))
        for name, buffer in zip("ABC", order, strict=True):
            context.bind(name, buffer)
        assert_multiplies(context, seed)


@pytest.mark.rig
@pytest.mark.parametrize("name", ["A", "C"])
def test_a_matrix_moves_to_a_place_that_another_shape_has(board, name):
    """The library would stay where it is in that buffer, and succeed."""
    npu = board.npu()
    context, buffer = npu.context(INT8, (1, 64, 64), SHAPE), npu.allocate(8192)
    for seed, (m, offset) in enumerate([(1, 0), (4, 4096), (1, 4096), (4, 0), (1, 0)]):
        context.set_shape((m, 64, 64))
        context.bind(name, buffer, offset)
        assert_multiplies(context, seed)


@pytest.mark.rig
def test_a_matrix_times_itself(board):
    npu, x = board.npu(), small((64, 64))
    context, buffer = npu.context(INT8, (64, 64, 64), b_layout="transposed"), npu.allocate(4096)
    buffer.view(np.int8, x.shape)[...] = x
    context.bind("A", buffer)
    context.bind("B", buffer)
    context.run()
    assert_exact(context.read(), x, x.T)


@pytest.mark.rig
def test_a_new_buffer_at_an_old_address_is_not_stale(board):
    npu = board.npu()
    context = npu.context(INT8, SHAPE)
    for seed in range(6):
        with npu.allocate(4096, cacheable=bool(seed % 2)) as buffer:
            context.bind("B", buffer)
            assert_multiplies(context, seed)
    with pytest.raises(ValueError, match="bound as B is closed"):
        context.run()


@pytest.mark.rig
def test_threads_with_a_core_each_and_threads_sharing_a_context(board):
    npu = board.npu()

    def own(core):
        with npu.context(INT8, SHAPE) as context:
            context.set_core_mask(1 << core % npu.cores)
            for seed in range(5):
                assert_multiplies(context, seed)

    shared = npu.context(INT8, SHAPE)
    a, b = assert_multiplies(shared)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(own, range(4)))
        list(pool.map(lambda _: shared.run(), range(8)))
    assert_exact(shared.read(), a, b)


@pytest.mark.rig
def test_importing_one_of_the_npus_own_buffers_shares_it(board):
    npu = board.npu()
    buffer = npu.allocate(4096)
    with npu.import_fd(buffer.fd) as alias, npu.context(INT8, SHAPE) as context:
        context.bind("A", alias)
        a, _ = assert_multiplies(context)
        context.bind("C", buffer)
        with pytest.raises(ValueError, match="C overlaps A"):
            context.run()
    assert np.array_equal(buffer.view(np.int8, a.shape), a)
    with pytest.raises(ValueError, match="another Npu"):
        board.npu().import_fd(buffer.fd)


def test_a_foreign_buffer_is_synced_through_the_kernel(monkeypatch):
    requests = []
    monkeypatch.setattr(_buffers.fcntl, "ioctl", lambda *call: requests.append(call[1:]))
    with Board("emu:rk3588") as board, tempfile.TemporaryFile() as file:
        file.truncate(8192)
        npu, theirs = board.npu(), mmap.mmap(file.fileno(), 8192)
        buffer, context = npu.import_fd(file.fileno()), npu.context(INT8, SHAPE)
        file.close()
        context.bind("A", buffer)
        context.bind("C", buffer, 4096)
        with pytest.raises(nm.UnsupportedError, match="bound as another matrix"):
            context.bind("A", buffer, 4096)
        a, b = assert_multiplies(context)
        assert_exact(np.frombuffer(theirs[4096:5120], np.int32).reshape(4, 64), a, b)
    assert [(request, flags[0]) for request, flags in requests] == [
        (0x40086200, 7),
        (0x40086200, 3),
    ]


def test_what_is_no_dma_buf_is_refused():
    reader, writer = os.pipe()
    os.close(writer)
    with Board("emu:rk3588") as board, open(reader, "rb"), open(__file__, "rb") as read_only:
        for fd in reader, read_only.fileno(), 10**6:
            with pytest.raises(ValueError, match=f"fd {fd} "):
                board.npu().import_fd(fd)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_closing_in_any_order_and_a_view_that_outlives_all(order):
    with Board("emu:rk3588") as board:
        npu = board.npu()
        things = [npu, npu.context(INT8, SHAPE), npu.allocate(4096)]
        things[1].bind("B", things[2])
        view = things[2].view(np.int32, (2, 3))[1]
        for index in order * 2:
            things[index].close()
        view[:] = 7
        assert view.sum() == 21
        for use in (
            things[1].run,
            things[2].view,
            lambda: npu.allocate(1),
            lambda: npu.context(1, SHAPE),
        ):
            with pytest.raises(ValueError, match="closed"):
                use()
        assert board.runtime.live()
        del view
        assert not board.runtime.live()


def test_dropped_objects_are_freed():
    with Board("emu:rk3588") as board:
        npu = board.npu()
        before = board.runtime.live()
        cycle = [npu.context(INT8, SHAPE)]
        cycle.append(cycle)
        assert_multiplies(cycle[0])
        del cycle
        gc.collect()
        assert board.runtime.live() == before


def test_exit_and_fork_with_live_objects_are_silent():
    code = """
import os, warnings, emu, npumat, rknpu
runtime = emu.runtime("rk3588")
npu = rknpu.Npu(runtime.lib)
context, buffer = npu.context(2, (1, 32, 32)), npu.allocate(4096)
context.bind("B", buffer)
view, live = buffer.view(), runtime.live()
warnings.simplefilter("ignore", DeprecationWarning)
if os.fork() == 0:
    try:
        context.run()
    except npumat.UnavailableError as error:
        npu.close()
        print("forked" in str(error), runtime.live() == live)
else:
    os.wait()
"""
    done = run_python("-c", code)
    assert (done.stdout, done.stderr) == ("True True\n", "")


@pytest.mark.parametrize(
    ("chip", "code", "options", "count"),
    [
        ("rk3576", 7, {"b_quant": "channel"}, (64,)),
        ("rk3576", 8, {"b_quant": "group", "group_size": 32}, (2, 64)),
        ("rk3562", 15, {"b_quant": "group", "group_size": 32}, (2, 64)),
    ],
)
def test_scales(chip, code, options, count):
    a, b = small((4, 64), host_dtype(TYPES[code].a)), small((64, 64))
    scales = 2.0 ** (small(count) // 8)
    with Board(f"emu:{chip}") as board:
        context = board.npu().context(code, SHAPE, ac_layout="native", **options)
        context.write("A", a)
        context.write("B", b)
        for error, message, call in [
            (ValueError, "scales are not set", context.run),
            (ValueError, "values in rows of N", lambda: context.set_quant_params([1.0])),
            (ValueError, "within", lambda: context.set_quant_params(scales * 1e6)),
            (nm.UnsupportedError, "zero_points", lambda: context.set_quant_params(scales, 3)),
            (nm.UnsupportedError, "overwrite", lambda: context.set_quant_params(1, name="A")),
        ]:
            with pytest.raises(error, match=message):
                call()
        context.set_quant_params(scales)
        context.run()
        assert_exact(context.read(), a, b * scales.reshape(-1, 64).repeat(4096 // scales.size, 0))


@pytest.mark.rig
def test_the_factor_of_per_channel_int8(rk3588):
    context = rk3588.npu().context(3, SHAPE, b_quant="channel")
    context.set_quant_params(np.linspace(0.1, 0.5, 64))
    assert context.get_quant_params() == 0.5 / 16384
    if rk3588.runtime:  # it points out to C programs that the absolute scales are lost
        assert "divided" in rk3588.runtime.misuse.pop()


@pytest.mark.parametrize(
    ("chip", "arguments", "options", "message"),
    [
        ("rk3588", (5, SHAPE), {}, "has no RKNN_FLOAT16_MM_INT8_TO_FLOAT32"),
        ("rk3588", ("int8", SHAPE), {}, "type must be one of"),
        ("rk3588", (2,), {}, "shapes"),
        ("rk3588", (2, 4, 64, 64), {}, r"\(M, K, N\)"),
        ("rk3588", (2, (0, 64, 64)), {}, "M must be from 1"),
        ("rk3588", (2, (4, 40, 64)), {}, "K must be a multiple of 32"),
        ("rk3588", (2, (4, 65536, 65536)), {}, "B .* 2 GiB"),
        ("rk3588", (2, (4, 128, 64), SHAPE), {}, "shrink"),
        ("rk3588", (10, SHAPE), {"b_layout": "normal"}, "kills the process"),
        ("rk3588", (2, SHAPE), {"b_quant": "channel"}, "all zero"),
        ("rk3588", (2, SHAPE), {"b_quant": 1}, "asymmetric"),
        ("rk3588", (2, SHAPE), {"ac_layout": 2}, "ac_layout"),
        ("rk3588", (4, (2, 8224, 64)), {}, "added wrongly"),
        ("rk3588", (2, (2048, 64, 64)), {}, "overflow"),
        ("rk3588", (10, (26, 7712, 128)), {"ac_layout": "native"}, "kill the process"),
        ("rk3576", (8, (7, 4128, 64)), {}, "kills the process"),
        ("rk3576", (2, (16384, 64, 64)), {"ac_layout": "native"}, "overflows"),
        ("rk3576", (7, SHAPE), {"b_quant": "group", "group_size": 48}, "group_size"),
        ("rk3566", (2, (1, 14368, 64)), {}, "at most 14336"),
    ],
)
def test_a_context_that_would_go_wrong_is_refused(chip, arguments, options, message):
    with Board(f"emu:{chip}") as board:
        npu = board.npu()
        board.runtime.calls.clear()
        with pytest.raises((ValueError, TypeError, nm.UnsupportedError), match=message):
            npu.context(*arguments, **options)
        assert not board.runtime.calls


def test_a_call_that_would_go_wrong_is_refused():
    with Board("emu:rk3576") as board:
        npu = board.npu()
        context, buffer = npu.context(11, SHAPE), npu.allocate(2048)
        for message, call in [
            ("C needs 1024 bytes", lambda: context.bind("C", buffer, 2032)),
            ("multiple of 16", lambda: context.bind("A", buffer, 1)),
            ("name must be", lambda: context.bind("D", buffer)),
            ("same Npu", lambda: context.bind("A", board.npu(iommu_domain=2).allocate(256))),
            ("must be int8", lambda: context.write("A", np.ones((4, 64)))),
            ("must have shape", lambda: context.write("A", small((4, 32)))),
            ("from -8 to 7", lambda: context.write("B", small((64, 64)) + 1)),
            ("no C", context.read),
            ("one core", lambda: context.set_core_mask(3)),
            ("does not have", lambda: context.set_core_mask(4)),
            ("ignored", lambda: context.set_quant_params(0.5)),
            ("kill", lambda: npu.context(7, SHAPE).set_quant_params(0.5)),
            ("does not fit", lambda: buffer.view(np.int32, 513)),
            ("numbers", lambda: buffer.view(object)),
            ("nbytes", lambda: npu.allocate(0)),
            ("lib must be", lambda: rknpu.Npu("rk3576")),
        ]:
            with pytest.raises((ValueError, TypeError, nm.UnsupportedError), match=message):
                call()
        assert_multiplies(context)
        context.bind("A", buffer)
        context.bind("C", buffer, 240)
        with pytest.raises(ValueError, match="C overlaps A"):
            context.run()


def test_a_failure_of_each_call_leaves_the_objects_usable():
    for nth in itertools.count(1):
        with Board("emu:rk3588") as board:
            context = board.npu().context(INT8, (1, 64, 64), SHAPE)
            board.runtime.faults.fail = nth
            try:
                assert_multiplies(context)
            except nm.DeviceError:
                assert_multiplies(context, 1)
            else:
                assert board.runtime.faults.fail is not None
                board.runtime.faults.fail = None
                break
    assert nth > 10
