"""Batches, unprepared products and small calls on `emu`, where the path to the kernel counts."""

from __future__ import annotations

import timeit
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import npumat as nm
from benchmarks.data import normal
from benchmarks.harness import Call, Case, Measured, Race, close_to
from npumat._kernels.loader import native
from npumat.testing import assert_product

BATCHES = ((10000, 4, 4, 4), (256, 32, 32, 32), (32, 1, 64, 256), (12, 128, 64, 128))
SINGLE = (
    ("float32", 1, 576, 576, 1.5),
    ("float32", 200000, 3, 3, 1.2),
    ("float16", 8192, 384, 1, 1),
)
PREPARED = ("float32", "bias", "int4 scales, bias", 'compute="int8", bias', "both int8, bias")


def cases() -> Iterator[Case]:
    for count, m, k, n in BATCHES:
        build = partial(unprepared, (count, m, k), (count, k, n), "float32")
        yield Case("unprepared", f"float32, {count} of {m}x{k}x{n}", 1.2, build)
    for name, m, k, n, target in SINGLE:
        build = partial(unprepared, (m, k), (k, n), name)
        yield Case("unprepared", f"{name} {m}x{k}x{n}", target, build)
    yield Case("small calls", "matmul 16x16x16", 10, plain)
    for option in ('out_dtype="float32"', 'out_dtype="float16"', "a bias", "a leading axis"):
        yield Case("small calls", f"matmul with {option}", 2, partial(with_option, option))
    for kind in PREPARED:
        yield Case("small calls", f"prepared, less its kernel: {kind}", 5, partial(prepared, kind))


def unprepared(a_shape: Any, b_shape: Any, name: str, stack: ExitStack) -> Race:
    a, b = normal(*a_shape).astype(name), normal(*b_shape)[::-1].astype(name)
    x, y = a.astype(np.float32, copy=False), b.astype(np.float32, copy=False)
    check = close_to(x.astype(np.float64) @ y, 1e-5)
    peers = {"NumPy in float32": partial(np.matmul, x, y)}
    return Race(partial(nm.matmul, a, b, device="emu"), peers, check)


def microseconds(*calls: Call) -> list[float]:
    """The least time of each, over interleaved rounds."""
    rounds = [[timeit.timeit(call, number=1000) * 1e3 for call in calls] for _ in range(30)]
    return list(np.min(rounds, axis=0))


def plain(stack: ExitStack) -> Measured:
    a, b = normal(2, 16, 16)
    call = partial(nm.matmul, a, b, device="emu")
    assert_product(call(), a, b)
    ours, theirs = microseconds(call, partial(np.matmul, a, b))
    return Measured(ours, {"np.matmul": theirs}, "µs")


def with_option(option: str, stack: ExitStack) -> Measured:
    a, b = normal(2, 16, 16)
    x, bias = a[None] if "axis" in option else a, a[0] if "bias" in option else None
    dtype = option.split('"')[1] if "dtype" in option else None
    call = partial(nm.matmul, x, b, device="emu", bias=bias, out_dtype=dtype)
    assert_product(call(), x, b, bias=bias)
    ours, theirs = microseconds(call, partial(nm.matmul, a, b, device="emu"))
    return Measured(ours, {"the plain call": theirs}, "µs")


def prepared(kind: str, stack: ExitStack) -> Measured:
    """Only the product's own C call is taken off: quantising and scaling count against us."""
    kernels = native("linear")
    if kernels is None:
        raise ImportError("the C kernels are not in use")
    x, y = normal(2, 16, 16)
    a, w, out = x, y, np.empty((16, 16), np.float32)
    kernel = partial(kernels.multiply_dense, "float32", x, y, out)
    if "int4" in kind:
        w = nm.quantize(y, "int4", axis=1)
        _, data, scales, _, _, size, _ = w.rows(1)
        factors = scales, scales.dtype.name, None, size
        kernel = partial(kernels.multiply_rows, x, out, None, "affine_int4", data, *factors)
    elif "int8" in kind:
        left, right = (nm.quantize(z, "int8", axis=1) for z in (x, y))
        a, w = (left, right) if "both" in kind else (a, w)
        kernel = partial(kernels.multiply_dense, "int8", left.codes, right.codes, out.view("i4"))
    options = {"bias": x[0] if "bias" in kind else None}
    options["compute"] = "int8" if "compute" in kind else None
    call = partial(stack.enter_context(nm.prepare(w.T, device="emu", **options)), a)
    assert_product(call(), a, w.T, **options)
    whole, inside, theirs = microseconds(call, kernel, partial(np.matmul, x, y))
    return Measured(whole - inside, {"np.matmul": theirs}, "µs")
