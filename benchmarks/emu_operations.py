"""MX arrays, grouped products and matrix_diag on `emu`, against torchao, torch and TensorFlow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import npumat as nm
from benchmarks import peers
from benchmarks.emu_products import exact, normal, prepared
from benchmarks.harness import Case, Race, close_to
from npumat._dtypes import by_name

TORCH_TYPES = {"mxfp8_e4m3": "float8_e4m3fn", "mxfp4_e2m1": "float4_e2m1fn_x2"}


def cases() -> Iterator[Case]:
    for format in TORCH_TYPES:
        yield Case("emu", f"{format} quantise 4096x4096", 0.25, partial(mx_quantize, format))
    for format in TORCH_TYPES:
        yield Case("emu", f"{format} matmul 1024x1024x1024", 0.9, partial(mx_matmul, format))
    for name in ("float32", "bfloat16"):
        yield Case("emu", f"grouped {name} 4096x1024x1024, E=32", 0.9, partial(grouped, name))
    yield Case("emu", "matrix_diag 64x512x512, k=(-8, 8)", 0.4, matrix_diag)


def mx_quantize(format: str, stack: ExitStack) -> Race:
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    torch, x = peers.torch(), normal(4096, 4096)
    theirs = partial(to_mx, peers.tensor(x), getattr(torch, TORCH_TYPES[format]), 32)
    scales, codes = (part.view(torch.uint8).numpy() for part in theirs())
    if "fp4" in format:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(x.shape)

    def check(name: str, result: Any) -> None:
        if name == "npumat":  # torchao's own bits are the reference
            assert np.array_equal(result.codes, codes)
            assert np.array_equal(result.scales, scales.reshape(len(x), -1))

    return Race(partial(nm.quantize, x, format, axis=1), {"torchao": theirs}, check)


def mx_matmul(format: str, stack: ExitStack) -> Race:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    torch, values = peers.torch(), normal(2, 1024, 1024)
    a, w = (nm.quantize(x, format, axis=1) for x in values)
    element = getattr(torch, TORCH_TYPES[format])
    x, y = (MXTensor.to_mx(peers.tensor(x), element, 32) for x in values)
    check = close_to(exact(a.dequantize(), w.dequantize()), 1e-5)
    return Race(prepared(stack, a, w), {"torchao": lambda: torch.mm(x, y.t())}, check)


def grouped(name: str, stack: ExitStack) -> Race:
    torch, dtype = peers.torch(), by_name(name)
    x, w = normal(4096, 1024).astype(dtype), normal(32, 1024, 1024).astype(dtype)
    counts = np.random.default_rng(0).multinomial(len(x), np.full(len(w), 1 / len(w)))
    offsets = np.concatenate([[0], counts.cumsum()])
    spans = list(map(slice, offsets, offsets[1:]))
    tx, tw, ends = peers.tensor(x), peers.tensor(w), peers.tensor(offsets[1:].astype(np.int32))

    def loop() -> Any:
        parts = [tx[rows].float() @ tw[e].float().T for e, rows in enumerate(spans)]
        return torch.cat(parts).to(tx.dtype)

    experts = stack.enter_context(nm.prepare_grouped(w, device="emu"))
    expected = np.concatenate([exact(x[rows], w[e]) for e, rows in enumerate(spans)])
    return Race(
        partial(experts, x, offsets=offsets),
        {"torch._grouped_mm": partial(torch._grouped_mm, tx, tw.mT, offs=ends), "torch loop": loop},
        close_to(expected, 1e-5 if name == "float32" else 2**-8),
    )


def matrix_diag(stack: ExitStack) -> Race:
    tf, x = peers.tensorflow(), normal(64, 17, 512)
    options = {"k": (-8, 8), "num_rows": 512, "num_cols": 512, "padding_value": 9.0}
    theirs = partial(tf.raw_ops.MatrixDiagV3, diagonal=tf.constant(x), **options)
    ours = partial(nm.matrix_diag, x, device="emu", **options)
    return Race(ours, {"TensorFlow": theirs}, close_to(theirs().numpy()))
