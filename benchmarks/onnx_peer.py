"""ONNX Runtime's products. A lap is one graph, and all graphs share their threads and arena."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

import npumat as nm
from benchmarks import peers
from benchmarks.harness import Call
from benchmarks.rotation import Contender, Laps, shifted


def int8(w: np.ndarray) -> dict[str, Contender]:
    """MatMulInteger, whose u8s8 form is exact only on a CPU with VNNI."""
    middle = np.array(128, np.uint8)

    def unsigned(x: np.ndarray) -> np.ndarray:
        return x.view(np.uint8) ^ 128

    product = partial(_operator, "MatMulInteger", unsigned, (np.uint8, np.int32))
    return {
        "ONNX Runtime u8u8": product(lambda i: [unsigned(shifted(w, i)).T, middle, middle]),
        "ONNX Runtime u8s8": product(lambda i: [shifted(w, i).T, middle]),
    }


def int4(w: nm.AffineArray, level: int) -> dict[str, Contender]:
    """MatMulNBits on the same codes. Its scales take the activations' type, float32."""

    def nibbles(x: np.ndarray) -> np.ndarray:
        x = (x + 8).view(np.uint8)
        return x[:, ::2] | x[:, 1::2] << 4

    n, k = w.shape
    parts = [nibbles(w.codes).reshape(n, -1, w.group_size // 2), w.scales.astype(np.float32)]
    parts += [] if w.zero_points is None else [nibbles(w.zero_points)]
    product = _operator(
        "MatMulNBits",
        partial(np.asarray, dtype=np.float32),
        (np.float32, np.float32),
        lambda i: [shifted(part, i) for part in parts],
        domain="com.microsoft",
        K=k,
        N=n,
        bits=4,
        block_size=w.group_size,
        accuracy_level=level,
    )
    return {f"ONNX Runtime level {level}": product}


@cache
def runtime() -> Any:
    """The module, set to share one pool and one arena."""
    import onnxruntime as ort

    ort.capi._pybind_state.set_global_thread_pool_sizes(peers.threads(), 1)
    arena = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(arena, ort.OrtArenaCfg({}))
    return ort


def _operator(
    name: str,
    convert: Callable[[np.ndarray], np.ndarray],
    types: tuple[type, type],
    constants: Callable[[int], list[np.ndarray]],
    **attributes: Any,
) -> Contender:
    """An operator on `convert(a)` and `constants(shift)`, with these input and output types."""
    from onnx import helper, numpy_helper

    ort = runtime()
    given, result = (helper.np_dtype_to_tensor_dtype(np.dtype(each)) for each in types)

    def session(shifts: Sequence[int]) -> Any:
        model = helper.make_model(
            helper.make_graph([], name, [helper.make_tensor_value_info("a", given, None)], []),
            ir_version=10,
            opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        )
        graph = model.graph
        for i in shifts:
            values = [numpy_helper.from_array(x, f"c{i}_{j}") for j, x in enumerate(constants(i))]
            inputs = ["a", *(x.name for x in values)]
            graph.initializer.extend(values)
            graph.node.append(helper.make_node(name, inputs, [f"y{i}"], **attributes))
            graph.output.append(helper.make_tensor_value_info(f"y{i}", result, None))
        options = ort.SessionOptions()
        options.use_per_session_threads = False
        options.add_session_config_entry("session.use_env_allocators", "1")
        return ort.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def bind(sessions: list[Any], a: np.ndarray) -> list[Call]:
        feed = {"a": convert(a)}
        return [lambda each=each: each.run(None, feed)[-1] for each in sessions]

    def load(laps: Laps) -> Any:
        return partial(bind, [session(shifts) for shifts in laps])

    return Contender(load)
