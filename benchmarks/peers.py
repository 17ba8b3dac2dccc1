"""The other libraries' calls. Each is imported when needed, and gets our number of threads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from benchmarks.harness import Call
from npumat._kernels.loader import native


def threads() -> int:
    pool = native("pool")
    return pool.threads() if pool else int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())


def installed(*makers: Callable[[], Mapping[str, Call]]) -> dict[str, Call]:
    """The calls of those makers whose libraries are installed."""
    calls: dict[str, Call] = {}
    for make in makers:
        with contextlib.suppress(ImportError):
            calls.update(make())
    return calls


def torch() -> Any:
    import torch

    torch.set_num_threads(threads())
    torch.set_grad_enabled(False)
    return torch


def tensor(x: np.ndarray) -> Any:
    if x.dtype.name == "bfloat16":
        return torch().from_numpy(x.view(np.int16)).view(torch().bfloat16)
    return torch().from_numpy(x)


def tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(threads()))
    import tensorflow

    return tensorflow


def onnx_call(
    operator: str, a: np.ndarray, constants: list[np.ndarray], result: type, **attributes: Any
) -> Call:
    """One ONNX Runtime operator on `a` and constants, which it packs before the timing."""
    import onnxruntime
    from onnx import helper, numpy_helper

    def declare(name: str, dtype: Any, shape: Any) -> Any:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, kind, shape)

    values = [numpy_helper.from_array(x, f"c{i}") for i, x in enumerate(constants)]
    node = helper.make_node(operator, ["a", *(x.name for x in values)], ["y"], **attributes)
    inputs, outputs = [declare("a", a.dtype, a.shape)], [declare("y", result, None)]
    model = helper.make_model(
        helper.make_graph([node], operator, inputs, outputs, values),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda: session.run(None, {"a": a})[0]
