"""The virtual librknnrt's buffers: caches, windows, limits, and misuse."""

import gc
import mmap
import os
import sys
import tempfile
import tracemalloc

import numpy as np
import pytest

import emu
from tests.emu.rknn.api import FROM_DEVICE, NON_CACHEABLE, NORMAL, TO_DEVICE, Matmul, virtual

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd and /proc")


@pytest.fixture
def runtime():
    runtime = virtual()
    yield runtime
    assert not runtime.misuse, "misuse that the test did not expect"


@pytest.fixture
def matmul(runtime):
    return Matmul(runtime).load()


def assert_misuse(runtime, status, words):
    assert status == -1
    assert words in runtime.misuse.pop()


def open_fds():
    return len(os.listdir("/proc/self/fd"))


def test_fresh_buffers_hold_nan(matmul):
    for flags in 0, NON_CACHEABLE:
        fresh = matmul.view(matmul.allocate(4096, flags))
        assert np.isnan(fresh.view(np.float16)).all()
        assert np.isnan(fresh.view(np.float32)).all()


def test_the_npu_sees_a_native_b_only_after_a_sync(runtime, matmul):
    stale = matmul.exact()
    matmul.write("B")
    assert_misuse(runtime, matmul.run(), "missing sync")
    assert np.array_equal(matmul.output(), stale)
    assert runtime.lib.rknn_mem_sync(matmul.ctx, matmul.mem("B"), TO_DEVICE) == 0
    assert matmul.is_right()


def test_a_sync_from_the_device_discards_what_was_not_flushed(runtime, matmul):
    flushed = matmul.view(matmul.mem("B")).copy()
    matmul.write("B")
    assert runtime.lib.rknn_mem_sync(matmul.ctx, matmul.mem("B"), FROM_DEVICE) == 0
    assert np.array_equal(matmul.view(matmul.mem("B")), flushed)


def test_a_normal_b_is_copied_when_bound(runtime):
    matmul = Matmul(runtime, B_layout=NORMAL).load()
    old = matmul.exact()
    matmul.write("B")
    assert np.array_equal(matmul.result(), old)
    assert "written after binding" in runtime.misuse.pop()
    assert matmul.bind("B") == 0
    assert runtime.lib.rknn_destroy_mem(matmul.ctx, matmul.mem("B")) == 0
    assert matmul.is_right()


def test_flushed_bytes(runtime, matmul):
    def flushed(call, *arguments):
        before = runtime.counters["flushed"]
        assert call(*arguments) == 0
        return runtime.counters["flushed"] - before

    assert flushed(matmul.run) == 4 * 64
    assert flushed(matmul.bind, "A") == 0
    assert flushed(matmul.bind, "B", matmul.allocate(10000)) == 10000
    assert flushed(matmul.bind, "B", matmul.window(matmul.mem("B"), 0, 4096)) == 10000
    assert flushed(matmul.bind, "B", matmul.allocate(10000, NON_CACHEABLE)) == 0
    matmul.write("B")
    assert matmul.is_right()


def test_windows_share_a_buffer_between_contexts(runtime, matmul):
    other, arena = Matmul(runtime, (1, 64, 64)), matmul.allocate(3 * 4096)
    for slot, role in enumerate("ABC"):
        other.mems[role] = other.window(arena, slot * 4096, other.attr(role).size)
    assert other.load().is_right()
    other.close()
    matmul.values["B"] = other.values["B"]
    assert matmul.bind("B", matmul.window(arena, 4096, 4096)) == 0
    assert matmul.is_right()
    assert runtime.live() == {"context": 1, "buffer": 4, "window": 1}


def test_a_window_needs_the_base_address_and_a_live_buffer(runtime, matmul):
    lib, arena = runtime.lib, matmul.allocate(8192)
    shifted = lib.rknn_create_mem_from_fd(matmul.ctx, arena.fd, arena.virt_addr + 4096, 4096, 4096)
    assert_misuse(runtime, matmul.bind("B", shifted), "start of the buffer")
    assert matmul.bind("B", matmul.window(arena, 8, 4096)) == 0
    assert_misuse(runtime, matmul.run(), "no multiple of 16")
    assert lib.rknn_destroy_mem(matmul.ctx, arena) == 0
    assert_misuse(runtime, matmul.bind("B"), "use after free")
    assert matmul.bind("B", lib.rknn_create_mem_from_fd(matmul.ctx, 9999, shifted, 64, 0)) == -4


def test_copied_structs_and_physical_addresses(runtime, matmul):
    b = matmul.mem("B")
    assert matmul.bind("B", runtime.ffi.new("rknn_tensor_mem *", b[0])) == 0
    assert matmul.is_right()
    same = runtime.lib.rknn_create_mem_from_phys(matmul.ctx, b.phys_addr, b.virt_addr, b.size)
    assert matmul.bind("B", same) == 0
    assert matmul.is_right()


@linux_only
def test_a_foreign_descriptor(runtime, matmul):
    with tempfile.TemporaryFile() as file:
        file.truncate(8192)
        with mmap.mmap(file.fileno(), 8192) as pages, runtime.ffi.from_buffer(pages) as base:
            mem = runtime.lib.rknn_create_mem_from_fd(matmul.ctx, file.fileno(), base, 4096, 4096)
            matmul.mems["B"] = mem
            assert matmul.load("B").is_right()
            assert runtime.lib.rknn_destroy_mem(matmul.ctx, mem) == 0
            assert_misuse(runtime, matmul.run(), "use after free")
        assert os.fstat(file.fileno()).st_size == 8192  # still the program's


def test_short_buffers(runtime):
    matmul = Matmul(runtime, (4, 256, 256)).load()
    window = matmul.window(matmul.mem("B"), 0, 64)
    assert matmul.bind("B", window) == 0
    assert matmul.is_right()
    assert "short buffer: B needs 65536 bytes, but has 64" in runtime.misuse.pop()
    assert matmul.bind("B", matmul.allocate(4096)) == 0
    assert_misuse(runtime, matmul.run(), "short buffer")
    normal = Matmul(runtime, (4, 256, 256), B_layout=NORMAL)
    assert_misuse(runtime, normal.bind("B", normal.allocate(4096)), "short buffer")


@pytest.mark.parametrize(
    ("version", "reported"), [(None, False), ("1.6.0", False), ("2.5.0", True)]
)
def test_a_short_window_on_a_synced_b_is_sound_where_that_was_observed(version, reported):
    runtime = emu.runtime("rk3588", emu.Faults(version=version))
    matmul = Matmul(runtime, (4, 256, 256)).load()
    assert runtime.lib.rknn_mem_sync(matmul.ctx, matmul.mem("B"), TO_DEVICE) == 0
    assert matmul.bind("B", matmul.window(matmul.mem("B"), 0, 64)) == 0
    assert matmul.is_right()
    assert bool(runtime.misuse) == reported


def test_a_does_not_go_back_to_a_known_place_in_the_buffer_that_it_is_in(runtime):
    """As librknnrt 2.3.2 was seen to do."""
    matmul = Matmul(runtime).load()
    first, buffer = matmul.mem("A"), matmul.allocate(8192)
    places = [matmul.window(buffer, offset, first.size) for offset in (0, 4096)]
    for mem in *places, first, places[0], places[1]:
        assert not runtime.misuse
        assert matmul.bind("A", mem) == 0
    assert "A stays where it is" in runtime.misuse.pop()


def test_a_context_trusts_an_address_that_it_has_seen(runtime):
    owner, lib = Matmul(runtime), runtime.lib
    for status in 0, -1:
        matmul = Matmul(runtime).load("AC")
        destroyer = owner if status else matmul
        first, second = owner.allocate(4096), owner.allocate(4096)
        assert matmul.bind("B", first) == 0
        address = first.virt_addr
        assert lib.rknn_destroy_mem(destroyer.ctx, first) == 0
        # As if the kernel had mapped the second buffer where the first one was.
        again = lib.rknn_create_mem_from_fd(matmul.ctx, second.fd, address, 4096, 0)
        assert matmul.bind("B", again) == 0
        assert matmul.run() == status
    assert "another context" in runtime.misuse.pop()


def test_a_place_is_bound_as_the_matrix_that_it_first_was(runtime):
    """As librknnrt 2.3.2 does, until a window on that place is destroyed."""
    matmul = Matmul(runtime)
    first, second = matmul.mems["A"], matmul.mems["C"] = [matmul.allocate(4096) for _ in "AC"]
    assert matmul.load().is_right()
    matmul.mems |= {"A": second, "C": first}
    assert not matmul.load("AC").is_right()
    assert [text.split(": ")[1] for text in runtime.misuse] == [
        "memory that was C is bound as C again, not as A",
        "memory that was A is bound as A again, not as C",
    ]
    runtime.misuse.clear()
    for mem in first, second:
        assert runtime.lib.rknn_destroy_mem(matmul.ctx, matmul.window(mem, 0, 1)) == 0
    assert matmul.load("AC").is_right()


def test_lifetimes(runtime, matmul):
    lib, ctx, (a, b, _) = runtime.lib, matmul.ctx, matmul.mems.values()
    assert lib.rknn_destroy_mem(ctx, a) == 0
    assert_misuse(runtime, matmul.run(), "memory bound to A was destroyed")
    assert_misuse(runtime, lib.rknn_destroy_mem(ctx, a), "use after free")
    assert lib.rknn_matmul_destroy(ctx) == 0
    assert_misuse(runtime, lib.rknn_destroy_mem(ctx, b), "destroy memory before its context")
    assert_misuse(runtime, lib.rknn_matmul_destroy(ctx), "context was destroyed")
    assert_misuse(runtime, lib.rknn_matmul_run(1), "not a context")
    assert lib.rknn_matmul_run(0) == -7
    assert runtime.report() == ["leak: 2 x buffer"]


@linux_only
def test_null_and_wild_pointers(runtime, matmul):
    lib, null, wild = runtime.lib, runtime.ffi.NULL, runtime.ffi.cast("void *", 4096)
    assert lib.rknn_matmul_set_io_mem(matmul.ctx, null, matmul.attr("A")) == -5
    assert lib.rknn_destroy_mem(matmul.ctx, null) == -5
    assert lib.rknn_create_mem(matmul.ctx, 0) == lib.rknn_create_mem(0, 64) == null
    assert_misuse(runtime, lib.rknn_mem_sync(matmul.ctx, wild, 1), "did not come from")
    assert_misuse(runtime, lib.rknn_matmul_create(wild, null, matmul.attrs), "info is NULL")
    convert, b = lib.rknn_B_normal_layout_to_native_layout, matmul.mem("B").virt_addr
    assert_misuse(runtime, convert(wild, b, 64, 64, matmul.info), "B_input")
    assert_misuse(runtime, convert(b, b, 64, 64, matmul.info), "overlap")


def test_each_domain_holds_four_gigabytes(runtime, matmul):
    other = Matmul(runtime, iommu_domain_id=1).load()
    taken = [matmul.allocate(2**30) for _ in range(4)]
    assert [bool(mem) for mem in taken] == [True, True, True, False]
    assert other.allocate(2**30)
    assert runtime.lib.rknn_destroy_mem(matmul.ctx, taken[0]) == 0
    assert matmul.allocate(2**30)
    assert other.bind("B", matmul.mem("B")) == 0
    assert_misuse(runtime, other.run(), "IOMMU domain 0")


def test_a_create_that_runs_out_of_memory_must_be_destroyed():
    runtime = virtual(memory=2**20)
    failed = Matmul(runtime, (1, 1024, 1024), B_layout=NORMAL)
    assert (failed.status, runtime.live()) == (-12, {"context": 1})
    failed.close()
    assert Matmul(runtime).load().is_right()


def test_the_descriptor_fault():
    matmul = Matmul(virtual(fds=16), [(m, 64, 64) for m in range(1, 11)])  # 11, and the node
    assert [bool(matmul.allocate(64)) for _ in range(5)] == [True] * 4 + [False]


@linux_only
def test_descriptors_are_real(runtime):
    import resource

    gc.collect()
    before, limits = open_fds(), resource.getrlimit(resource.RLIMIT_NOFILE)
    matmul = Matmul(runtime).load()
    assert open_fds() == before + 5
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 50, limits[1]))
    try:
        while mem := matmul.allocate(64):
            matmul.mems[mem.fd] = mem
        failed = Matmul(runtime)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert failed.status == -12
    assert "Too many open files" in runtime.last_error
    matmul.close()
    assert open_fds() == before
    Matmul(virtual()).load()
    gc.collect()
    assert open_fds() == before  # a runtime that is dropped returns what it held


@pytest.mark.slow
def test_memory_stays_flat(runtime):
    def cycles(count):
        for _ in range(count):
            matmul = Matmul(runtime, (1, 32, 32))
            assert [*map(matmul.bind, "ABC"), matmul.run()] == [0] * 4
            matmul.close()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        settled = cycles(900)  # fills the trace
        assert cycles(600) - settled < 50_000
    finally:
        tracemalloc.stop()
