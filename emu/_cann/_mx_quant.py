"""aclnnDynamicMxQuant."""

from __future__ import annotations

import numpy as np

from emu._cann._elements import BF16, BLOCK, E8M0, F16, F32, FP4, FP8, TYPES, ceil_div, values_of
from emu._cann._platform import V9_1, Platform
from emu._cann._status import need
from emu._cann._tensors import Job, Kernel, Tensor, check
from npumat._dtypes import Array


def dynamic_mx_quant(
    platform: Platform,
    x: Tensor,
    axis: int,
    round_mode: str | None,
    code: int,
    block: int,
    algorithm: int,
    y: Tensor,
    mxscale: Tensor,
) -> Job:
    platform.runs("aclnnDynamicMxQuant", "950")
    recent, dtype, rounding = platform.version >= V9_1, TYPES.get(code, ""), round_mode or "rint"
    check("x", x, F16, BF16, *([F32] if recent else []), ranks=range(1, 8))
    need(-x.rank <= axis < x.rank, f"axis {axis} is out of range for {x.shape}")
    axis %= x.rank
    need(dtype in FP8 + FP4, f"dstType must be 35, 36, 40 or 41, not {code}")
    need(block % BLOCK == 0 and 0 < block <= 1024, f"blocksize cannot be {block}")
    narrow = x.dtype != F32 or (block == BLOCK and x.shape[axis] >= BLOCK)
    need(narrow, "float32 needs a blocksize of 32, and an axis at least that long")
    modes = ("rint", "round", "floor") if dtype in FP4 else ("rint",)
    need(rounding in modes, f"roundMode for {dtype} must be {' or '.join(modes)}")
    need(algorithm == 0 or (algorithm == 1 and dtype in FP8), f"scaleAlg cannot be {algorithm}")
    need(dtype in FP8 or x.shape[-1] % 2 == 0, "fp4 needs an even last axis")
    pairs = ceil_div(x.shape[axis], 2 * block)
    check("y", y, dtype, shapes=[x.shape])
    check("mxscale", mxscale, E8M0, shapes=[(*x.shape[:axis], pairs, *x.shape[axis + 1 :], 2)])
    flushes = recent and algorithm == 0 and axis == x.rank - 1

    def run(kernel: Kernel) -> None:
        rows = np.moveaxis(kernel.floats(x), axis, -1)
        codes, scales = encode(rows, dtype, block, algorithm, rounding, flushes)
        kernel.write(y, np.moveaxis(codes, -1, axis))
        kernel.write(mxscale, np.moveaxis(scales, -2, axis))

    return Job([y, mxscale], run)


def encode(
    rows: Array, dtype: str, block: int, algorithm: int, rounding: str, flushes: bool
) -> tuple[Array, Array]:
    """Codes (..., K) and scales (..., pairs, 2). `flushes` zeroes blocks with the least scale."""
    *batch, length = rows.shape
    pairs = ceil_div(length, 2 * block)
    flat = np.zeros((*batch, pairs * 2 * block))
    flat[..., :length] = rows
    blocks, grid = flat.reshape(*batch, pairs, 2, block), values_of(dtype)
    grid = grid[np.isfinite(grid) & ~np.signbit(grid)]
    with np.errstate(all="ignore"):
        scales = _scales(np.abs(blocks).max(axis=-1), float(grid[-1]), algorithm)
        blocks /= values_of(E8M0)[scales][..., None]
    blocks[(scales == 255) | (flushes & (scales == 0))] = 0
    codes = _nearest(flat, grid, rounding) + np.signbit(flat) * (8 if dtype in FP4 else 128)
    return codes[..., :length].astype(np.uint8), scales


def _scales(peaks: Array, largest: float, algorithm: int) -> Array:
    if algorithm == 0:
        exponents = np.where(peaks > 0, np.frexp(peaks)[1] - np.frexp(largest)[1] + 127, 0)
    else:
        bits = (peaks.astype(np.float32) / np.float32(largest)).view(np.int32)
        exponents, mantissas = np.divmod(bits, 2**23)
        exponents += mantissas > np.where(exponents > 0, 0, 2**22)
    return np.where(np.isfinite(peaks), np.clip(exponents, 0, 254), 255).astype(np.uint8)


def _nearest(x: Array, grid: Array, rounding: str) -> Array:
    """The index in the ascending `grid` that the magnitude of each value rounds to."""
    size = np.minimum(np.abs(x), grid[-1])
    below = np.searchsorted(grid, size, side="right") - 1
    middle = (grid[below] + grid[np.minimum(below + 1, len(grid) - 1)]) / 2
    if rounding == "floor":
        up = x < 0
    else:
        up = (size > middle) | ((size == middle) & ((below % 2 == 1) | (rounding == "round")))
    index: Array = below + (up & (size > grid[below]))
    return index
