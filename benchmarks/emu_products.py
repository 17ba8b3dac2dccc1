"""Products with prepared weights on `emu`, against ONNX Runtime and torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

import npumat as nm
from benchmarks import peers
from benchmarks.harness import Call, Case, Race, close_to

GROUP = 128


def cases() -> Iterator[Case]:
    for name, build, single, large in (
        ("int8", int8, 0.9, (1024, 1024, 1024)),
        ("float16", float16, 0.6, (1024, 1024, 1024)),
        ("W4A16", w4a16, 0.5, (128, 4096, 4096)),
    ):
        for shape, target in (((1, 4096, 4096), single), ((8, 4096, 4096), 1.0), (large, 1.1)):
            yield Case("emu", f"{name} {'x'.join(map(str, shape))}", target, partial(build, *shape))


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape, np.float32)


def exact(a: np.ndarray, w: np.ndarray) -> np.ndarray:
    return a.astype(np.float64) @ w.astype(np.float64).T


def prepared(stack: ExitStack, a: object, w: np.ndarray) -> Call:
    """Our call, for a weight [N,K]."""
    return partial(stack.enter_context(nm.prepare(w.T, device="emu")), a)


def int8(m: int, k: int, n: int, stack: ExitStack) -> Race:
    rng = np.random.default_rng(0)
    a, w = (rng.integers(-128, 128, (rows, k), np.int8) for rows in (m, n))

    def onnx() -> dict[str, Call]:
        run = partial(peers.onnx_call, "MatMulInteger", a.view(np.uint8) ^ 128, result=np.int32)
        middle = np.array(128, np.uint8)
        return {
            "ONNX Runtime u8u8": run([w.T.view(np.uint8) ^ 128, middle, middle]),
            "ONNX Runtime u8s8": run([w.T, middle]),  # exact only on a CPU with VNNI
        }

    def torch() -> dict[str, Call]:
        return {"torch._int_mm": partial(peers.torch()._int_mm, peers.tensor(a), peers.tensor(w).T)}

    return Race(prepared(stack, a, w), peers.installed(onnx, torch), close_to(exact(a, w)))


def float16(m: int, k: int, n: int, stack: ExitStack) -> Race:
    a, w = normal(m, k).astype(np.float16), normal(n, k)[::-1].astype(np.float16)
    expected = exact(a, w)
    unrounded, rounded = close_to(expected, 1e-5), close_to(expected, 1e-3)

    def torch() -> dict[str, Call]:
        x, y = peers.tensor(a), peers.tensor(w)
        return {
            "torch half linear": partial(peers.torch().nn.functional.linear, x, y),
            "torch via float32": lambda: x.float() @ y.float().T,
        }

    def check(name: str, result: object) -> None:
        (rounded if name == "torch half linear" else unrounded)(name, result)

    return Race(prepared(stack, a, w), peers.installed(torch), check)


def w4a16(m: int, k: int, n: int, stack: ExitStack) -> Race:
    rng = np.random.default_rng(0)
    a = normal(m, k).astype(np.float16)
    codes, zeros = (rng.integers(-8, 8, (n, count), np.int8) for count in (k, k // GROUP))
    scales = rng.uniform(0.01, 0.02, zeros.shape).astype(np.float16)
    w = nm.AffineArray(codes, scales, zeros, format="int4", axis=1, group_size=GROUP)

    def unsigned_nibbles(x: np.ndarray) -> np.ndarray:
        x = (x + 8).view(np.uint8)
        return x[:, ::2] | x[:, 1::2] << 4

    def onnx() -> dict[str, Call]:
        constants = [
            unsigned_nibbles(codes).reshape(n, -1, GROUP // 2),
            scales.astype(np.float32),
            unsigned_nibbles(zeros),
        ]
        sizes = {"K": k, "N": n, "bits": 4, "block_size": GROUP, "domain": "com.microsoft"}
        run = partial(peers.onnx_call, "MatMulNBits", a.astype(np.float32), constants, np.float32)
        return {f"ONNX Runtime level {i}": run(accuracy_level=i, **sizes) for i in (0, 4)}

    check = close_to(exact(a, w.dequantize()), 1e-5)
    return Race(prepared(stack, a, w), peers.installed(onnx), check)
