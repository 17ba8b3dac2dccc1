"""What `emu` does besides products: MX quantising and matrix_diag."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import npumat as nm
from benchmarks import peers
from benchmarks.data import normal
from benchmarks.harness import Case, Race, close_to

TABLE = "other operations"


def cases() -> Iterator[Case]:
    for format in peers.MX_TYPES:
        yield Case(TABLE, f"{format} quantise 4096x4096", 0.25, partial(mx_quantize, format))
    yield Case(TABLE, "matrix_diag 64x512x512, k=(-8, 8)", 0.4, matrix_diag)


def mx_quantize(format: str, stack: ExitStack) -> Race:
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    torch, x = peers.torch(), normal(4096, 4096)
    theirs = partial(to_mx, peers.tensor(x), getattr(torch, peers.MX_TYPES[format]), 32)
    scales, codes = (part.view(torch.uint8).numpy() for part in theirs())
    if "fp4" in format:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(x.shape)

    def check(name: str, result: Any) -> None:
        if name == "npumat":  # torchao's own bits are the reference
            assert np.array_equal(result.codes, codes)
            assert np.array_equal(result.scales, scales.reshape(len(x), -1))

    return Race(partial(nm.quantize, x, format, axis=1), {"torchao": theirs}, check)


def matrix_diag(stack: ExitStack) -> Race:
    tf, x = peers.tensorflow(), normal(64, 17, 512)
    options = {"k": (-8, 8), "num_rows": 512, "num_cols": 512, "padding_value": 9.0}
    theirs = partial(tf.raw_ops.MatrixDiagV3, diagonal=tf.constant(x), **options)
    ours = partial(nm.matrix_diag, x, device="emu", **options)
    return Race(ours, {"TensorFlow": theirs}, close_to(theirs().numpy()))
