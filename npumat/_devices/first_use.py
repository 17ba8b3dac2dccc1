"""Success codes are not trusted: each mode computes a few known products before its first use."""

from __future__ import annotations

from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from npumat._devices.guard import Guard, load, load_writable
from npumat._dtypes import Array, DType, by_name
from npumat._errors import AbsentError, UnsupportedError
from npumat._lowering.operand_types import as_public, rearrange, swapped
from npumat._quant import AffineArray, MXArray, quantize
from npumat._quant.formats import BY_OPERAND, Format, group_count
from npumat.backend import Mode

_GROUP = 32
_OWNERS = [0, 0, 2, 2, 2]  # of the rows of _grouped_case


def check_mode(guard: Guard, mode: Mode) -> bool:
    return all(check_product(guard, mode, *shape) for shape in guard.backend.check_shapes)


def check_product(guard: Guard, mode: Mode, m: int, k: int, n: int) -> bool:
    """Whether the mode is exactly right on whole numbers, whose sums no order can change."""
    limit = _limit(mode, k)
    a, a_values = _activations(mode, m, k, limit)

    def is_right(b: Any, b_values: Array) -> bool:
        expected = (a_values @ b_values.T).astype(by_name(mode.c))
        return bool(np.array_equal(multiply(guard, mode, a, b.T), expected))

    if not is_right(*_operand(mode.b, n, k, limit, seed=2)):
        return False
    format = BY_OPERAND.get(mode.b)
    if format and format.codes and k > _GROUP:
        with suppress(UnsupportedError):  # a device need not take every kind of group
            return is_right(*_in_groups(format.name, n, k, min(limit, 8)))
    return True


def check_batch(guard: Guard, mode: Mode) -> bool:
    """As `check_product`, for a batch of two."""

    def halves(x: Any) -> Any:
        rows = x if isinstance(x, np.ndarray) else x.rows(1)
        return as_public(rearrange(rows, lambda part: part.reshape(2, -1, part.shape[-1])))

    for m, k, n in guard.backend.check_shapes:
        limit = _limit(mode, k)
        (a, x), (b, y) = _activations(mode, 2 * m, k, limit), _operand(mode.b, 2 * n, k, limit, 2)
        if not _equal(
            multiply(guard, mode, halves(a), swapped(halves(b))), halves(x) @ swapped(halves(y))
        ):
            return False
    return True


def check_writes(guard: Guard, mode: Mode) -> bool:
    """Whether a product with a window sees what was written since the product before."""
    m, k, n = guard.backend.check_shapes[0]
    a, x = _activations(mode, m, k, 4)
    (before, y), (b, new) = _operand(mode.b, n, k, 4, 2), _operand(mode.b, 2, k, 4, 3)
    y[n - 3 : n - 1], out = new, np.empty((m, n - 1), by_name(mode.c))
    handle = guard.load(partial(load_writable, guard.backend, mode, before.T))
    assert handle is not None
    with closing(handle):
        window = handle.window(k, slice(0, n - 1))
        window.multiply(a, out)
        handle.write(b.T, 0, n - 3)
        window.multiply(a, out)
    return _equal(out, x @ y[:-1].T)


def multiply(guard: Guard, mode: Mode, a: Any, b: Any) -> Array:
    """One primitive product, with nothing in between."""
    out = np.full((*a.shape[:-1], b.shape[-1]), 77, by_name(mode.c))
    handle = guard.load(partial(load, guard.backend, mode, b, True))
    assert handle is not None
    with closing(handle):
        handle.multiply(a, out)
    return out


def pattern(rows: int, columns: int, limit: int, seed: int) -> Array:
    """Irregular whole numbers from -limit to limit - 1, without importing numpy.random."""
    index = np.arange(rows * columns, dtype=np.uint64).reshape(rows, columns) + np.uint64(seed)
    mixed = index * index * np.uint64(0x9E3779B97F4A7C15) + index * np.uint64(0xC2B2AE3D27D4EB4F)
    return (mixed >> np.uint64(40)).astype(np.int64) % (2 * limit) - limit


def _limit(mode: Mode, k: int) -> int:
    """A bound on the operands that keeps the sums exact, and shows if they pass through 16 bits."""
    return 4 if mode.c in ("float16", "bfloat16") or k > 1024 else 128


def _activations(mode: Mode, rows: int, k: int, limit: int) -> tuple[Any, Array]:
    """As `_operand`. A mode that rounds them gets 127 in each block, so that it loses nothing."""
    if "fast" not in mode.strategies:
        return _operand(mode.a, rows, k, limit, seed=1)
    values = pattern(rows, k, min(limit, 127), seed=1)
    values[:, ::_GROUP] = 127
    return values.astype(by_name(mode.a)), values.astype(np.float64)


def _operand(type_name: str, rows: int, k: int, limit: int, seed: int) -> tuple[Any, Array]:
    """A [rows, K] operand as a mode takes it, and its values in float64."""
    format = BY_OPERAND.get(type_name)
    if format is None:
        values = pattern(rows, k, min(limit, 8 if type_name == "int4" else 128), seed)
        dtype = by_name("int8" if type_name == "int4" else type_name)
        return values.astype(dtype), values.astype(np.float64)
    quantized: AffineArray | MXArray
    if format.codes:
        scales = (2.0 ** pattern(rows, 1, 1, seed)).astype(np.float16)
        codes = pattern(rows, k, min(limit, 8), seed)
        quantized = AffineArray(codes, scales, format=format.name, axis=1)
    elif format.family == "mx":
        values = pattern(rows, k, min(limit, 4), seed)
        quantized = quantize(values.astype(np.float32), format.name, axis=1)
    else:
        quantized = _with_float_groups(format, rows, k, min(limit, 8), seed)
    return quantized, quantized.dequantize().astype(np.float64)


def _in_groups(format: str, rows: int, k: int, limit: int) -> tuple[AffineArray, Array]:
    """An affine operand with groups and zero points, for which kernels have other paths."""
    groups = -(-k // _GROUP)
    scales = (2.0 ** pattern(rows, groups, 1, 3)).astype(np.float16)
    codes, zeros = pattern(rows, k, limit, 4), pattern(rows, groups, limit, 5)
    array = AffineArray(codes, scales, zeros, format=format, axis=1, group_size=_GROUP)
    return array, array.dequantize(np.float64)


def _with_float_groups(
    format: Format, rows: int, k: int, limit: int, seed: int
) -> AffineArray | MXArray:
    """An NVFP4 operand, or one with offsets."""
    groups = group_count(k, format.block or _GROUP)
    scales = 2.0 ** pattern(rows, groups, 1, seed)
    codes = pattern(rows, k, limit, seed) + limit
    if format.element:
        return MXArray(codes, scales, format=format.name, axis=1)
    offsets = pattern(rows, groups, limit, seed + 1)
    return AffineArray(
        codes, scales, offsets=offsets, format=format.name, axis=1, group_size=_GROUP
    )


def _grouped_case(dtype: DType) -> tuple[Array, Array, Array, Array]:
    x, w, grad = pattern(5, 32, 2, 1), pattern(48, 32, 2, 2), pattern(5, 16, 2, 3)
    offsets = np.array([0, 2, 2, 5])
    return x.astype(dtype), w.reshape(3, 16, 32).astype(dtype), grad.astype(dtype), offsets


def _equal(result: Array, expected: Array) -> bool:
    return bool(np.array_equal(result, expected.astype(result.dtype)))


def check_experts(guard: Guard, dtype: DType) -> bool:
    x, w, _, offsets = _grouped_case(dtype)
    handle = guard.load(lambda: guard.backend.load_experts(w, "auto", keep=True))
    if handle is None:
        raise AbsentError(f"it has no grouped product of its own for {dtype}")
    with closing(handle):
        y = handle.multiply(x, offsets)
    return _equal(y, np.einsum("mk,mnk->mn", x.astype(float), w.astype(float)[_OWNERS]))


def check_backward(guard: Guard, dtype: DType) -> bool:
    x, w, grad, offsets = _grouped_case(dtype)
    result = guard.call(guard.backend.grouped_backward, x, w, grad, offsets, "auto")
    if result is None:
        raise AbsentError(f"it has no backward pass of its own for {dtype}")
    x, w, grad = x.astype(float), w.astype(float), grad.astype(float)
    dinput = np.einsum("mn,mnk->mk", grad, w[_OWNERS])
    dweights = np.einsum("me,mn,mk->enk", np.eye(3)[_OWNERS], grad, x)
    return _equal(result[0], dinput) and _equal(result[1], dweights)


def check_cross(guard: Guard, dtype: DType) -> bool:
    a, b = pattern(5, 3, 3, 1) + 3, pattern(5, 3, 3, 2) + 3
    return _equal(guard.call(guard.backend.cross, a.astype(dtype), b.astype(dtype)), np.cross(a, b))


def check_matrix_diag(guard: Guard, dtype: DType) -> bool:
    x, padding = np.array([[[9, 1], [0, 3]]]).astype(dtype), np.array(5).astype(dtype)
    y = guard.call(guard.backend.matrix_diag, x, (0, 1), (2, 2), padding, "RIGHT_LEFT")
    return _equal(y, np.array([[[0, 1], [5, 3]]]))
