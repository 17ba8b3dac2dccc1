"""Context, Buffer, Tensor, Executor and Stream, without the backend."""

import gc
import itertools
import threading

import numpy as np
import pytest

import npumat as nm
from ascend import Buffer, Context, Executor, Stream, Tensor
from ascend._objects.memory import TYPES
from npumat._dtypes import by_name
from tests.ascend.helpers import A950, virtual, whole

A, B = whole((3, 8), "float32"), whole((5, 8), "float32", 1)


@pytest.fixture
def runtime():
    with virtual(A950) as runtime:
        yield runtime
        gc.collect()


@pytest.fixture
def context(runtime):
    with Context(runtime.lib) as context:
        yield context


def operands(context):
    a, b = (Tensor.from_numpy(context, x) for x in (A, B))
    return a, b.mT, Tensor.empty(context, (3, 5), "float32")


def test_reading_waits_for_launched_work(context):
    a, b, c = operands(context)
    with Stream(context) as stream:
        stream.run("aclnnMm", a, b, c, 0)
        a.buffer.clear()
        assert np.array_equal(c.numpy(), A @ B.T)
    assert (b.shape, b.dtype, a.numpy().any()) == ((8, 5), np.float32, False)


@pytest.mark.parametrize("name", TYPES)
def test_every_type_goes_there_and_back(context, name):
    x = (2.0 ** whole((4, 6), int, limit=1) * [[2], [4], [2], [4]]).astype(by_name(name))[::-1]
    with Tensor.from_numpy(context, x) as tensor:
        assert tensor.buffer.nbytes == x.size * TYPES[name][1] // 8
        assert tensor.numpy().tobytes() == x.tobytes()
        assert tensor.mT.numpy().tobytes() == x.T.tobytes()


def test_the_even_nibble_is_the_low_one(context):
    tensor = Tensor.from_numpy(context, np.array([1, -2], by_name("int4")))
    assert tensor.buffer.read(np.empty(1, np.uint8)).tolist() == [0xE1]


@pytest.mark.parametrize("x", [np.zeros((0, 3)), np.array(7), np.arange(3, dtype=">i4")])
def test_empty_scalar_and_swapped_arrays(context, x):
    assert np.array_equal(Tensor.from_numpy(context, x).numpy(), x)


def test_scalars_are_made_from_numbers(context):
    a, b, c = operands(context)
    bias = Tensor.from_numpy(context, np.ones(5, np.float32))
    Stream(context).run("aclnnAddmm", bias, a, b, 10.0, np.float32(2), c, 0)
    assert np.array_equal(c.numpy(), 10 + 2 * A @ B.T)


@pytest.mark.parametrize("launched", [False, True])
def test_any_order_of_closing_is_safe(runtime, launched):
    for order in itertools.permutations(range(4)):
        context = Context(runtime.lib)
        a, b, c = operands(context)
        stream, executor = Stream(context), Executor(context, "aclnnMm", a, b, c, 0)
        if launched:
            stream.launch(executor)
        b.close(), c.close()
        for index in order * 2:
            (context, a, stream, executor)[index].close()
        assert runtime.report() == [], order


def test_a_closed_object_never_reaches_c(context):
    a, b, c = operands(context)
    stream = Stream(context)
    a.close()
    for use in (a.numpy, lambda: stream.run("aclnnMm", a, b, c, 0)):
        with pytest.raises(ValueError, match="buffer is closed"):
            use()
    stream.close(), context.close()
    for use in (stream.synchronize, lambda: Buffer(context, 1), context.current().__enter__):
        with pytest.raises(ValueError, match="is closed"):
            use()


def test_an_executor_runs_once(context):
    with Executor(context, "aclnnMm", *operands(context), 0) as executor, Stream(context) as stream:
        assert executor.workspace_size > 0
        stream.launch(executor)
        with pytest.raises(ValueError, match="launched already"):
            stream.launch(executor)


def test_an_error_carries_canns_own_message(context, runtime, monkeypatch):
    message = runtime.ffi.new("char[]", b"EZ1001: the k-axis differs\n")
    monkeypatch.setattr(runtime.lib, "aclGetRecentErrMsg", lambda: message)
    a, b, c = operands(context)
    with pytest.raises(
        nm.DeviceError, match=r"PARAM_INVALID: EZ1001: the k-axis differs$"
    ) as caught:
        Executor(context, "aclnnMm", a, b.mT, c, 0)
    assert (caught.value.function, caught.value.code) == ("aclnnMmGetWorkspaceSize", 161002)


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (lambda c: Buffer(c, -1), ValueError, "nbytes"),
        (lambda c: Buffer(c, 1.5), TypeError, "nbytes"),
        (lambda c: Buffer(c, 3).write(A), ValueError, "96 bytes"),
        (lambda c: Buffer(c, 99).write(np.array([None])), TypeError, "objects"),
        (lambda c: Buffer(c, 99).read(A.T), ValueError, "C-contiguous"),
        (lambda c: Tensor(Buffer(c, 8), (3,), "float32"), ValueError, "needs 12 bytes"),
        (lambda c: Tensor.empty(c, (2, -1), "int8"), ValueError, "shape"),
        (lambda c: Tensor.empty(c, (1,) * 9, "int8"), ValueError, "8 axes"),
        (lambda c: Tensor.empty(c, (2, 3), "int4"), ValueError, "even last axis"),
        (lambda c: Tensor.empty(c, (2,), "U1"), TypeError, "dtype"),
        (lambda c: Tensor.empty(c, (2,), "int8").mT, ValueError, "two axes"),
        (lambda c: Executor(c, "aclrtFree"), ValueError, "operation"),
        (lambda c: Executor(c, "aclnnMm", None), TypeError, "takes 4 arguments"),
        (lambda c: Executor(c, "aclnnMm", A, B, None, 0), TypeError, "not ndarray"),
        (lambda c: Executor(c, "aclnnMm", *operands(c), "exact"), TypeError, "integer"),
        (lambda c: Executor(c, "aclnnMm", *operands(c), 256), ValueError, "cubeMathType.*range"),
        (lambda c: Executor(c, "aclnnAddmm", *[None] * 3, [], 1, None, 0), TypeError, "beta"),
        (
            lambda c: Executor(c, "aclnnDynamicMxQuant", None, 0, 1, *[0] * 3, 0, 0),
            TypeError,
            "str",
        ),
        (lambda c: Tensor.empty(c, (0, 2**62, 4), "int8"), ValueError, "too large"),
        (lambda c: Context(0), TypeError, "lib"),
        (lambda c: Buffer(None, 1), TypeError, "context"),
        (lambda c: Stream(None), TypeError, "context"),
        (lambda c: Tensor(A, (1,), "int8"), TypeError, "buffer"),
        (lambda c: Stream(c).launch("aclnnMm"), TypeError, "executor"),
    ],
)
def test_bad_arguments(context, action, error, words):
    with pytest.raises(error, match=words):
        action(context)


def test_contexts_do_not_mix(context, runtime):
    with Context(runtime.lib) as other:
        with pytest.raises(ValueError, match="another Context"):
            Executor(other, "aclnnMm", *operands(context), 0)
        with pytest.raises(ValueError, match="another Context"):
            Stream(other).launch(Executor(context, "aclnnMm", *operands(context), 0))


def test_the_memory_limit_counts_what_is_live(runtime):
    with Context(runtime.lib, memory_limit=100) as context:
        with Buffer(context, 60), pytest.raises(nm.UnsupportedError, match="memory_limit=100"):
            Buffer(context, 41)
        assert Buffer(context, 100).nbytes == 100


def test_an_output_may_not_share_a_buffer(context):
    a = Tensor.from_numpy(context, A[:, :3])
    with pytest.raises(ValueError, match="out shares its buffer with self"):
        Executor(context, "aclnnMm", a, a.mT, Tensor(a.buffer, (3, 3), "float32"), 0)


def test_unlaunched_executors_go_in_any_order_and_on_any_thread(context, runtime):
    first, second, third, fourth = (
        Executor(context, "aclnnMm", *operands(context), 0) for _ in range(4)
    )
    first.close()
    Stream(context).launch(third)
    fourth.close()
    closer = threading.Thread(target=second.close)
    closer.start(), closer.join()
    assert "executor" not in runtime.live()


def test_a_stream_waits_for_another_only_if_they_would_race(context, runtime):
    a, b, c = operands(context)
    d, e = (Tensor.empty(context, (3, n), "float32") for n in (5, 8))
    with Stream(context) as first, Stream(context) as second:
        first.run("aclnnMm", a, b, c, 0)
        second.run("aclnnMm", a, b, d, 0)
        assert not runtime.calls["aclrtSynchronizeStream"]
        second.run("aclnnMm", c, b.mT, e, 0)  # reads what the first writes
        first.run("aclnnMm", e, b, c, 0)  # writes what the second reads
        assert np.array_equal(c.numpy(), A @ B.T @ B @ B.T)


def test_reading_waits_for_a_stream_that_is_closed_but_still_in_use(context):
    a, b, c = operands(context)
    stream = Stream(context)
    stream.run("aclnnMm", a, b, c, 0)
    with stream._handle.borrow():  # as a call on another thread does
        stream.close()
        assert np.array_equal(c.numpy(), A @ B.T)


def test_packing_waits_because_its_first_phase_does_the_work(context):
    x = Tensor.from_numpy(context, np.float32([[1, -2]]))
    words, packed = (Tensor.empty(context, (1, 2), name) for name in ("int32", "int4"))
    with Stream(context) as stream:
        stream.run("aclnnCast", x, context._handle.value.lib.ACL_INT32, words)
        stream.run("aclnnConvertWeightToINT4Pack", words, packed)
    assert packed.numpy().tolist() == [[1, -2]]


@pytest.mark.parametrize(
    ("values", "kind", "legal"),
    [
        ([1, 3], 0, True),
        ([1, 2], 1, True),
        ([1, 4], 0, False),
        ([2, 1], 0, False),
        ([-1, 3], 0, False),
        ([1, 3], 1, False),
        ([2**63 - 1] * 2, 1, False),
    ],
)
def test_a_group_list_is_checked_when_it_is_launched(context, values, kind, legal):
    x, _, y = operands(context)
    w = Tensor.from_numpy(context, np.stack([B.T, -B.T]))
    groups = Tensor.empty(context, (2,), "int64")
    inputs = ([x], [w], *[None] * 6, groups, *[None] * 3)
    executor = Executor(context, "aclnnGroupedMatmulV4", *inputs, 3, 0, kind, 0, [y], None, None)
    groups.buffer.write(np.int64(values))
    groups.close()
    if legal:
        Stream(context).launch(executor)
        assert np.array_equal(y.numpy(), A @ B.T * [[1], [-1], [-1]])
    else:
        with pytest.raises(ValueError, match="does not divide 3 rows"):
            Stream(context).launch(executor)
