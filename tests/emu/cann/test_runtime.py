"""Start-up, versions, contexts, memory and streams."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import emu
from npumat._ffi.library import prototypes
from tests.emu.cann.card import TO_DEVICE, TO_HOST, Card
from tests.support import run_python


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("version", ["8.1.RC1", "8.5.0", "9.0.0", "9.1.0"])
def test_each_release_exports_what_its_headers_declare(open_card, version):
    card = open_card(version=version)
    newer = {"aclFinalizeReference", "aclsysGetVersionStr", "aclsysGetVersionNum"}
    for operation in ("aclnnQuantMatmulV5", "aclnnGroupedMatmulV5", "aclnnDynamicMxQuant"):
        newer |= {operation, f"{operation}GetWorkspaceSize"}
    missing = {name for name in prototypes("acl.h") if not hasattr(card.lib, name)}
    assert missing == (newer if version == "8.1.RC1" else set())
    info = card.ffi.new("aclCANNPackageVersion *")
    card.aclsysGetCANNVersion(0, info)
    assert card.ffi.string(info.version).decode() == version
    assert card.ffi.string(info.minorVersion).decode() == version[2]


def test_version_by_package_name(a2):
    text, number = a2.ffi.new("char[128]"), a2.ffi.new("int32_t *")
    a2.aclsysGetVersionStr(b"runtime", text)
    a2.aclsysGetVersionNum(b"runtime", number)
    assert (a2.ffi.string(text), number[0]) == (b"9.1.0", 90100000)
    with a2.refuses(100003):
        a2.aclsysGetVersionStr(b"nothing", text)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"soc": "Ascend1"}, "soc must"),
        ({"devices": -1}, "devices must"),
        ({"faults": emu.Faults(version="7.0")}, "version must"),
    ],
)
def test_bad_options(options, text):
    with pytest.raises(ValueError, match=text):
        emu.runtime("ascend950", **options)


def test_init_is_required_and_counted():
    runtime = emu.runtime("ascend910b4", devices=2)
    lib, ffi = runtime.lib, runtime.ffi
    count, left = ffi.new("uint32_t *"), ffi.new("uint64_t *")
    assert lib.aclrtSetDevice(0) == 100001
    assert [lib.aclInit(ffi.NULL), lib.aclInit(ffi.NULL)] == [0, 100002]
    assert (lib.aclrtGetDeviceCount(count), count[0], lib.aclrtSetDevice(2)) == (0, 2, 107001)
    assert (lib.aclFinalizeReference(left), left[0]) == (0, 1)
    assert lib.aclrtSetDevice(1) == lib.aclrtResetDevice(1) == 0
    assert (lib.aclFinalizeReference(left), left[0], lib.aclrtSetDevice(0)) == (0, 0, 100001)
    assert runtime.report() == []


def test_finalize_ends_the_runtime_for_everyone():
    card = Card()
    with card.reports("whole process"):
        card.aclFinalize()
    assert card.lib.aclrtSynchronizeStream(card.stream) == 107002


def test_contexts_and_messages_belong_to_a_thread(a2):
    assert elsewhere(lambda: a2.lib.aclrtSynchronizeStream(a2.stream)) == 107002
    assert not a2.lib.aclGetRecentErrMsg()
    elsewhere(lambda: (a2.aclrtSetCurrentContext(a2.context), a2.sync()))
    with a2.refuses(100000, "NULL"):
        a2.aclrtSetCurrentContext(None)
    assert not a2.lib.aclGetRecentErrMsg()


def test_the_default_context_is_shared_and_counted(a2):
    a2.aclrtSetDevice(0)
    default = a2.made("aclrtGetCurrentContext")
    assert default != a2.context
    assert elsewhere(lambda: a2.aclrtSetDevice(0) or a2.made("aclrtGetCurrentContext")) == default
    with a2.refuses(107003):
        a2.sync()
    with a2.refuses(107000):
        a2.aclrtDestroyContext(default)
    a2.aclrtResetDevice(0)
    assert a2.runtime.live() == {"context": 1, "stream": 1, "device": 1}
    a2.aclrtSetDevice(0)
    a2.aclrtResetDeviceForce(0)
    with a2.refuses(107002):
        a2.made("aclrtGetCurrentContext")
    a2.aclrtSetCurrentContext(a2.context)


def test_memory_goes_with_the_last_context():
    card = Card()
    address = card.made("aclrtMalloc", 8, 0)
    with card.reports("still has streams"):
        card.aclrtDestroyContext(card.context)
    card.made("aclrtCreateContext", 0)
    with card.reports("went away"):
        card.download(address, 8, np.uint8)


def test_fresh_memory_is_garbage_and_counts_against_the_limit(a2):
    a2.faults.memory = 1000
    assert np.isnan(a2.download(a2.malloc(600), 300, np.float16)).all()
    free, total = a2.ffi.new("size_t *"), a2.ffi.new("size_t *")
    a2.aclrtGetMemInfo(1, free, total)
    assert (free[0], total[0]) == (400, 1000)
    with a2.refuses(207001):
        a2.malloc(401)
    with a2.refuses(100000):
        a2.made("aclrtMalloc", 0, 0)


def test_the_host_cannot_read_device_memory():
    program = (
        "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "import emu; r = emu.runtime('ascend950'); p = r.ffi.new('char **')\n"
        "r.lib.aclInit(r.ffi.NULL); r.lib.aclrtSetDevice(0)\n"
        "print(r.lib.aclrtMalloc(r.ffi.cast('void **', p), 8, 0), flush=True); p[0][0]"
    )
    done = run_python("-c", program, check=False)
    assert (done.stdout, done.returncode < 0) == ("0\n", True)


def test_bad_copies_and_frees(a2):
    address, host = a2.made("aclrtMalloc", 8, 0), a2.ffi.new("char[16]")
    with a2.refuses(107000, "destMax"):
        a2.aclrtMemcpy(address, 4, host, 8, TO_DEVICE)
    with a2.reports("needs 16 bytes"):
        a2.aclrtMemcpy(address, 16, host, 16, TO_DEVICE)
    with a2.reports("from host to device"):
        a2.aclrtMemcpy(address, 8, host, 8, TO_HOST)
    with a2.reports("aclrtMallocHost"):
        a2.aclrtFreeHost(address)
    a2.aclrtFree(address)
    with a2.reports("freed already"):
        a2.aclrtFree(address)
    with a2.reports("is freed"):
        a2.aclrtMemcpy(host, 8, address, 8, TO_HOST)


def test_queued_copies(a2):
    pinned, address = a2.made("aclrtMallocHost", 4), a2.upload(np.arange(4, dtype=np.uint8))
    host = np.frombuffer(a2.ffi.buffer(pinned, 4), np.uint8)
    a2.aclrtMemsetAsync(address, 4, 9, 2, a2.stream)
    a2.aclrtMemcpyAsync(pinned, 4, address, 4, TO_HOST, a2.stream)
    assert host.tolist() == [255] * 4
    a2.sync()
    assert host.tolist() == [9, 9, 2, 3]
    a2.aclrtMemcpyAsync(address, 4, pinned, 4, TO_DEVICE, a2.stream)
    host[0] = 1
    with a2.reports("changed before"):
        a2.sync()
    a2.aclrtFreeHost(pinned)
    a2.aclrtMemcpyAsync(address, 4, a2.ffi.new("char[]", b"abcd"), 4, TO_DEVICE, a2.stream)
    assert a2.download(address, 4, np.uint8).tobytes() == b"abcd"  # pageable memory: at once


def test_two_streams_must_not_race(a2):
    address = a2.malloc(8)
    a2.aclrtMemsetAsync(address, 8, 1, 8, a2.stream)
    with a2.reports("synchronize"):
        a2.aclrtMemsetAsync(address, 8, 2, 8, None)
    a2.aclrtSynchronizeDevice()
    a2.aclrtMemsetAsync(address, 8, 2, 8, None)
    a2.aclrtSynchronizeStream(None)
    assert a2.download(address, 8, np.uint8).tolist() == [2] * 8


def test_an_event_waits_for_earlier_work_only(a2):
    first, second = a2.malloc(1), a2.malloc(1)
    event, time = a2.made("aclrtCreateEvent"), a2.ffi.new("float *", 1)
    a2.aclrtMemsetAsync(first, 1, 7, 1, a2.stream)
    a2.aclrtRecordEvent(event, a2.stream)
    a2.aclrtMemsetAsync(second, 1, 7, 1, a2.stream)
    with a2.refuses(507006):
        a2.aclrtEventElapsedTime(time, event, event)
    a2.aclrtSynchronizeEvent(event)
    a2.aclrtEventElapsedTime(time, event, event)
    assert (a2.download(first, 1, np.uint8)[0], time[0]) == (7, 0)
    with a2.reports("synchronize"):
        a2.download(second, 1, np.uint8)
    a2.aclrtDestroyEvent(event)


def test_a_failed_wait_drops_the_work_and_one_that_times_out_leaves_it(a2):
    address = a2.malloc(1)
    a2.aclrtMemsetAsync(address, 1, 7, 1, a2.stream)
    a2.faults.fail = 1
    with a2.refuses(507000):
        a2.sync()
    assert a2.download(address, 1, np.uint8)[0] == 255
    a2.aclrtMemsetAsync(address, 1, 7, 1, a2.stream)
    a2.faults.timeout = 1
    with a2.refuses(507046):
        a2.aclrtSynchronizeStreamWithTimeout(a2.stream, 10)
    with a2.reports("synchronize"):
        a2.aclrtFree(address)
    a2.aclrtSynchronizeStreamWithTimeout(a2.stream, 10)
    assert a2.download(address, 1, np.uint8)[0] == 7


@pytest.mark.parametrize(("version", "code"), [("8.5", 0), ("9.0.0", 107000)])
def test_a_dead_context_is_noticed_at_once_from_9_0(open_card, version, code):
    card = open_card(version=version)
    dead = card.made("aclrtCreateContext", 0)
    card.aclrtDestroyContext(dead)
    assert card.lib.aclrtSetCurrentContext(dead) == code
    assert card.lib.aclrtGetDevice(card.ffi.new("int32_t *")) == 107002
    card.aclrtSetCurrentContext(card.context)
