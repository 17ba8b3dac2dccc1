"""Each C call fails in turn, on a backend that has no staging memory yet."""

from contextlib import closing
from functools import wraps

import numpy as np
import pytest

import npumat as nm
from ascend import _entry
from emu._cann import _aclnn
from emu._runtime import Refusal
from npumat._dtypes import by_name
from tests.ascend.helpers import A2, A950, card, mode_of, virtual, whole

X, W = whole((3, 64), "float16"), whole((2, 4, 64), "float16", 1)
OFFSETS = np.array([0, 1, 3])


def multiply(types, a, b):
    def operation(backend):
        mode, load = mode_of(backend, types), backend.load if b.ndim == 2 else backend.load_batch
        out = np.empty((*a.shape[:-1], 4), by_name(mode.c))
        with closing(load(mode, b, keep=True)) as weight:
            weight.multiply(a, out)
            weight.read()
        return out

    return operation


def backward(dtype):
    def operation(backend):
        x, w = X.astype(dtype), W.astype(dtype)
        return np.append(*backend.grouped_backward(x, w, x[:, :4], OFFSETS, "auto"))

    return operation


def experts(backend):
    with closing(backend.load_experts(W, "auto", keep=True)) as loaded:
        return loaded.multiply(X, OFFSETS)


def mx(x):
    return nm.quantize(x, "mxfp8_e4m3", axis=1)


INT4 = nm.quantize(W[0].T, "int4", axis=0, group_size=32, symmetric=False)
INT8 = multiply(("int8", "int8", "int32"), X.astype(np.int8), W[0].T.astype(np.int8))
CASES = {
    "float16": (A2, None, multiply(("float16", "float16", "float32"), X, W[0].T)),
    "batch": (A2, None, multiply(("float16",) * 3, W, W.swapaxes(1, 2))),
    "int8": (A950, None, INT8),
    "int8 on 8.1": (A2, "8.1", INT8),
    "int4": (A2, None, multiply(("float16", "affine_int4", "float16"), X, INT4)),
    "mx": (A950, None, multiply(("mxfp8_e4m3", "mxfp8_e4m3", "float32"), mx(X), mx(W[0]).T)),
    "experts": (A950, None, experts),
    "backward float16": (A2, None, backward("float16")),
    "backward float32": (A950, None, backward("float32")),
    "cross": (A2, None, lambda backend: backend.cross(X[:, :3], X[:, 3:6])),
    "matrix_diag": (
        A2,
        None,
        lambda backend: backend.matrix_diag(X[:, None, :2], (0, 0), (2, 2), X[0, 0], "LEFT_LEFT"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_failure_leaves_no_handle_and_no_wrong_result(name):
    chip, version, operation = CASES[name]
    with virtual(chip, version) as runtime:
        with closing(_entry.open_backend(None, library=runtime.lib)) as backend:
            expected = operation(backend)
        errors = []  # kept, so that the garbage collector cannot hide a leak
        for nth in range(1, 1000):
            with closing(_entry.open_backend(None, library=runtime.lib)) as backend:
                runtime.faults.fail = nth
                try:
                    assert np.array_equal(operation(backend), expected)
                except nm.DeviceError as error:
                    errors.append(error)
                unused, runtime.faults.fail = runtime.faults.fail, None
                assert np.array_equal(operation(backend), expected)
            assert runtime.report() == [], nth
            if unused:
                break
        assert nth // 2 < len(errors) < 999


def test_a_full_card_says_so_and_recovers():
    with virtual() as runtime, nm.device(f"emu:{A2}", runtime=runtime) as device:
        runtime.faults.memory = 2**20
        with pytest.raises(nm.DeviceError, match="out of memory"):
            nm.prepare(np.ones((1024, 1024), np.float32), device=device)
        assert nm.matmul(X, X.T, device=device).any()


@pytest.mark.parametrize(
    ("code", "text", "missing"),
    [
        (561003, "", True),
        (561112, "", True),
        (561000, "Cannot find binary for op MatMulV2.", True),
        (561103, "Parse dynamic kernel config fail. AclOpKernelInit failed opType", True),
        (561103, "Tiling failed", False),
        (507015, "", False),
    ],
)
def test_a_list_moves_on_from_a_missing_kernel_only(monkeypatch, code, text, missing):
    @wraps(_aclnn.OPERATIONS["aclnnMm"])
    def refuse(*_):
        raise Refusal(code, text)

    monkeypatch.setitem(_aclnn.OPERATIONS, "aclnnMm", refuse)
    with card(soc="Ascend310B4") as (device, _):
        if missing:
            assert nm.explain(X, X.T, device=[device, "emu"]).device == "emu"
            with pytest.raises(nm.UnsupportedError, match=f"no kernel.*{code}"):
                nm.matmul(X, X.T, device=device)
        else:
            with pytest.raises(nm.DeviceError, match=str(code)):
                nm.matmul(X, X.T, device=[device, "emu"])


def test_a_missing_kernel_is_looked_for_once():
    a, b = np.eye(3, dtype=np.float32)[:2]
    with card(version="8.1", soc="Ascend310P3") as (device, runtime):
        for _ in range(3):
            with pytest.raises(nm.UnsupportedError, match=r"no kernel.*does not has any binary"):
                nm.cross(a, b, device=device)
        assert runtime.calls["aclnnLinalgCrossGetWorkspaceSize"] == 1


def test_a_list_moves_on_from_the_cross_that_a_310p_lacks():
    a, b = np.eye(3, dtype=np.float32)[:2]
    with card(version="8.1", soc="Ascend310P3") as (device, _):
        with pytest.raises(nm.UnsupportedError, match="no kernel"):
            nm.cross(a, b, device=device)
        assert nm.cross(a, b, device=[device, "emu"]).tolist() == [0, 0, 1]
        assert nm.cross(a.astype(float), b, device=device).tolist() == [0, 0, 1]
