"""Exact products with prepared weights on `emu`, against peers that are as exact."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import npumat as nm
from benchmarks import data, ggml_peer, onnx_peer, peers, rotation
from benchmarks.harness import Case, Race
from benchmarks.rotation import Contender, Tolerance, in_turn, shifted
from npumat._dtypes import by_name

TABLE = "exact products"
FLOAT32_SUMS = Tolerance(1e-5, 1e-5, 1e-5)
#: A peer may round its result to float16, but not its sums.
FLOAT16_RESULT = Tolerance(1e-5, 2**-11, 2**-11)


def cases() -> Iterator[Case]:
    cube = (1024, 1024, 1024)
    for name, build, shape, target in (
        ("int8", int8, (1, 4096, 4096), 0.9),
        ("int8", int8, (8, 4096, 4096), 1.0),
        ("int8", int8, cube, 1.1),
        ("float16", partial(float16, FLOAT16_RESULT), cube, 1.1),
        ("W4A16", w4a16, (1, 4096, 4096), 0.5),
        ("W4A16", w4a16, (8, 4096, 4096), 1.0),
        ("W4A16", w4a16, (128, 4096, 4096), 1.1),
        *((f"{format} matmul", partial(mx, format), cube, 0.9) for format in peers.MX_TYPES),
    ):
        yield Case(TABLE, f"{name} {'x'.join(map(str, shape))}", target, partial(build, *shape))
    for name in ("float32", "bfloat16"):
        yield Case(TABLE, f"grouped {name} 4096x1024x1024, E=32", 0.9, partial(grouped, name))


def int8(m: int, k: int, n: int, stack: ExitStack) -> Race:
    w = np.random.default_rng(0).integers(-128, 128, (n, k), np.int8)

    def torch() -> dict[str, Contender]:
        product = peers.torch()._int_mm
        return {"torch._int_mm": _torch(w, lambda x, y: product(x, y.T))}

    def rounded(a: np.ndarray) -> np.ndarray:
        return np.rint(a * (127 / np.abs(a).max())).astype(np.int8)

    others = peers.installed(partial(onnx_peer.int8, w), torch)
    ours = rotation.npumat(stack, w)
    return rotation.race(m, w, ours, others, Tolerance(0, 0, 0), "int8", rounded)


def float16(tolerance: Tolerance, m: int, k: int, n: int, stack: ExitStack) -> Race:
    w = _half(data.normal(n, k)[::-1])

    def torch() -> dict[str, Contender]:
        return {
            "torch half linear": _torch(w, peers.torch().nn.functional.linear),
            "torch via float32": _torch(w, lambda x, y: x.float() @ y.float().T),
        }

    others = peers.installed(partial(ggml_peer.same_weight, stack, w), torch)
    return rotation.race(m, w, rotation.npumat(stack, w), others, tolerance, "float32", _half)


def w4a16(m: int, k: int, n: int, stack: ExitStack) -> Race:
    w = data.affine("int4", n, k, data.GROUP, zero_points=True)
    ours = rotation.npumat(stack, w)
    return rotation.race(m, w, ours, onnx_peer.int4(w, 0), FLOAT32_SUMS, "float32", _half)


def mx(format: str, m: int, k: int, n: int, stack: ExitStack) -> Race:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    torch, quantize = peers.torch(), partial(nm.quantize, format=format, axis=1)
    w = quantize(data.normal(n, k)[::-1])

    def theirs(x: nm.MXArray) -> Any:
        element = getattr(torch, peers.MX_TYPES[format])
        return MXTensor.to_mx(peers.tensor(x.dequantize()), element, 32)

    torchao = in_turn(lambda i: partial(torch.mm, mat2=theirs(shifted(w, i)).t()), theirs)
    ours = rotation.npumat(stack, w)
    return rotation.race(m, w, ours, {"torchao": torchao}, FLOAT32_SUMS, "float32", quantize)


def grouped(name: str, stack: ExitStack) -> Race:
    torch, dtype, m = peers.torch(), by_name(name), 4096
    w = data.normal(32, 1024, 1024).astype(dtype)
    counts = np.random.default_rng(0).multinomial(m, np.full(len(w), 1 / len(w)))
    offsets = np.concatenate([[0], counts.cumsum()])
    spans, ends = list(map(slice, offsets, offsets[1:])), peers.tensor(offsets[1:].astype(np.int32))

    def layer(shift: int) -> Any:
        experts = stack.enter_context(nm.prepare_grouped(shifted(w, shift), device="emu"))
        return partial(experts, offsets=offsets)

    def loop(x: Any, y: Any) -> Any:
        parts = [x[rows].float() @ y[e].float().T for e, rows in enumerate(spans)]
        return torch.cat(parts).to(x.dtype)

    def reference(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.concatenate([data.exact(x[rows], y[e]) for e, rows in enumerate(spans)])

    others = {
        "torch._grouped_mm": _torch(w, lambda x, y: torch._grouped_mm(x, y.mT, offs=ends)),
        "torch loop": _torch(w, loop),
    }
    tolerance = FLOAT32_SUMS if name == "float32" else Tolerance(2**-8, 2**-8, 2**-8)
    cast = partial(np.asarray, dtype=dtype)
    return rotation.race(m, w, in_turn(layer), others, tolerance, "float32", cast, reference)


def _half(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float16)


def _torch(w: np.ndarray, product: Any) -> Contender:
    """`product(activations, weight)` on tensors."""

    def layer(shift: int) -> Any:
        y = peers.tensor(shifted(w, shift))
        return lambda x: product(x, y)

    return in_turn(layer, peers.tensor)
