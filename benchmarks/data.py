"""Operands for the benchmarks. Quantised weights are random codes, which are quick to make."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial

import numpy as np

import npumat as nm
from benchmarks.harness import Call

#: The group size of AWQ and GPTQ checkpoints.
GROUP = 128


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape, np.float32)


def with_outliers(a: np.ndarray) -> np.ndarray:
    """`a` with one channel in 500 made 50 times larger, as in a language model."""
    a = a.copy()
    a[:, 250::500] *= 50
    return a


def affine(format: str, n: int, k: int, group: int, *, zero_points: bool = False) -> nm.AffineArray:
    """A weight [N,K] with float16 scales."""
    rng = np.random.default_rng(0)
    codes = rng.integers(*{"int4": (-8, 8), "int8": (-127, 128)}[format], (n, k), np.int8)
    scales = rng.uniform(0.01, 0.02, (n, k // group)).astype(np.float16)
    zeros = rng.integers(-2, 2, scales.shape, np.int8) if zero_points else None
    return nm.AffineArray(codes, scales, zeros, format=format, axis=1, group_size=group)


def mxfp4(n: int, k: int) -> nm.MXArray:
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (n, k // 32, 16), np.uint8)
    return nm.MXArray.from_blocks(blocks, rng.integers(119, 122, (n, k // 32), np.uint8))


def exact(a: np.ndarray, w: np.ndarray) -> np.ndarray:
    return a.astype(np.float64) @ w.astype(np.float64).T


def prepared(stack: ExitStack, a: object, w: np.ndarray) -> Call:
    """Our call, for one weight [N,K]."""
    return partial(stack.enter_context(nm.prepare(w.T, device="emu")), a)
