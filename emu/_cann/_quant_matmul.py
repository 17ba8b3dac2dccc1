"""aclnnQuantMatmulV4 and V5: int8 products, and MX products on the 950."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from emu._cann._elements import (
    BF16,
    BLOCK,
    E2M1,
    E4M3,
    E8M0,
    F16,
    F32,
    FLOATS,
    FP8,
    ceil_div,
    mx_product,
    values_of,
)
from emu._cann._platform import MODERN, V9_0, V9_1, Platform
from emu._cann._status import modelled, need
from emu._cann._tensors import Job, Kernel, Shape, Tensor, broadcast, check, check_inner
from npumat._dtypes import Array

_WORDS = ("uint64", "int64")
#: By (type of out, whether x1 has a scale): the types of x2's scale, and of the bias.
_INT8_MODES = {
    ("int32", False): ((F32, BF16), ("int32",)),
    ("int8", False): (_WORDS, ("int32",)),
    (F16, False): (_WORDS, ("int32",)),
    (F16, True): ((F32,), ("int32", F16, F32)),
    (BF16, False): ((F32, BF16), ("int32", BF16, F32)),
    (BF16, True): ((F32, BF16), ("int32", BF16, F32)),
}


class _Operand(NamedTuple):
    name: str
    tensor: Tensor
    scale: Tensor | None
    #: Whether K is the last axis of the shape that was passed.
    k_last: bool

    @property
    def k(self) -> int:
        return self.tensor.shape[-1 if self.k_last else -2]

    @property
    def rows(self) -> int:
        return self.tensor.shape[-2 if self.k_last else -1]

    @property
    def k_inner(self) -> bool:
        """Whether CANN takes K for the inner axis in memory."""
        return self.k_last != self.tensor.transposed

    def read(self, kernel: Kernel) -> Array:
        """As (..., rows, K)."""
        values = kernel.read(self.tensor)
        return values if self.k_last else values.swapaxes(-1, -2)

    def read_mx_scale(self, kernel: Kernel) -> Array:
        """As (rows, blocks)."""
        assert self.scale
        codes = kernel.read(self.scale)
        return (codes if self.k_last else codes.swapaxes(0, 1)).reshape(self.rows, -1)


def v4(
    platform: Platform,
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    pertokenScale: Tensor | None,
    bias: Tensor | None,
    transpose1: bool,
    transpose2: bool,
    out: Tensor,
) -> Job:
    a, b = _Operand("x1", x1, pertokenScale, not transpose1), _Operand("x2", x2, scale, transpose2)
    _check_operands(platform, a, b, out)
    return _int8(platform, a, b, offset, bias, out)


def v5(
    platform: Platform,
    x1: Tensor,
    x2: Tensor,
    x1Scale: Tensor | None,
    x2Scale: Tensor,
    yScale: Tensor | None,
    x1Offset: Tensor | None,
    x2Offset: Tensor | None,
    yOffset: Tensor | None,
    bias: Tensor | None,
    transpose1: bool,
    transpose2: bool,
    group_size: int,
    out: Tensor,
) -> Job:
    a, b = _Operand("x1", x1, x1Scale, not transpose1), _Operand("x2", x2, x2Scale, transpose2)
    _check_operands(platform, a, b, out)
    need(not (yScale or x1Offset or yOffset), "yScale, x1Offset and yOffset must be NULL")
    if x2Scale.dtype != E8M0:
        need(group_size == 0 or x2Scale.rank > 1, "groupSize must be 0 with scales of rank 1")
        modelled(group_size == 0, "block scales other than E8M0")
        return _int8(platform, a, b, x2Offset, bias, out)
    platform.runs("MX products", "950", since=V9_0)
    need(not x2Offset, "x2Offset must be NULL")
    m, n, k = (group_size >> shift & 0xFFFF for shift in (32, 16, 0))
    # A zero is inferred from the shapes, which is safe for M and N only.
    legal = m <= 1 and n <= 1 and k == BLOCK and (m == n or (x1.dtype, x2.dtype) != (E4M3, E2M1))
    need(legal and group_size >> 48 == 0, f"groupSize must be 4295032864, not {group_size}")
    return _mx(platform, a, b, bias, out)


def _check_operands(platform: Platform, a: _Operand, b: _Operand, out: Tensor) -> None:
    platform.runs("quantised products", *MODERN, "310P")
    modelled(platform.modern, f"the NZ weights that {platform.soc} needs")
    for name, tensor, *_ in (a, b):
        check(name, tensor, ranks=range(2, 7), dense=True, or_transposed=True)
        need(tensor.size or platform.is_950, f"{name} is empty")
        if not platform.is_950:
            check_inner(name, tensor)
    need(a.k == b.k != 0, f"K must be the same and not 0, but x1 has {a.k} and x2 has {b.k}")
    batch = broadcast(a.tensor.shape[:-2], b.tensor.shape[:-2])
    check("out", out, shapes=[(*batch, a.rows, b.rows)])


def _bias_shapes(platform: Platform, out: Tensor) -> list[Shape]:
    n = out.shape[-1]
    if out.rank == 3:
        return [(n,), (out.shape[0], 1, n)]
    return [(n,), (1, n)] if out.rank == 2 and platform.is_950 else [(n,)]


def _int8(
    platform: Platform,
    a: _Operand,
    b: _Operand,
    offset: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
) -> Job:
    others = ("int4", "int32", *((*FP8, E2M1, "hifloat8") if platform.is_950 else ()))
    for name, tensor, *_ in (a, b):
        modelled(tensor.dtype not in others, f"{tensor.dtype} operands without MX scales")
        check(name, tensor, "int8")
    mode = _INT8_MODES.get((out.dtype, a.scale is not None))
    need(mode, f"out cannot be {out.dtype} {'with' if a.scale else 'without'} a scale for x1")
    assert mode
    assert b.scale
    scale, (scale_types, bias_types) = b.scale, mode
    if platform.is_950 and out.dtype == BF16 and not a.scale and scale.dtype in _WORDS:
        scale_types, bias_types = _INT8_MODES[F16, False]
    check("the scale of x1", a.scale, F32, shapes=[(a.rows,)])
    check("the scale of x2", scale, *scale_types, shapes=[(1,), (b.rows,)])
    need(not offset or out.dtype == "int8", "the offset must be NULL unless out is int8")
    check("the offset", offset, F32, shapes=[(1,), (b.rows,)])
    check("bias", bias, *bias_types, shapes=_bias_shapes(platform, out))

    def run(kernel: Kernel) -> None:
        sums = kernel.product(a.read(kernel), b.read(kernel).swapaxes(-1, -2))
        if bias and bias.dtype == "int32":
            sums += kernel.read(bias)
        if out.dtype == "int32":
            return kernel.write(out, sums)
        factors, shift = _factors(kernel, scale)
        values = sums.astype(np.float32) * factors
        if a.scale:
            values *= kernel.read(a.scale)[:, None]
        if bias and bias.dtype != "int32":
            values += kernel.floats(bias)
        if out.dtype == "int8":
            shift = np.rint(kernel.read(offset)) if offset else shift
            values = np.clip(np.rint(values) + shift, -128, 127)
        return kernel.write(out, values)

    return Job([out], run)


def _factors(kernel: Kernel, scale: Tensor) -> tuple[Array, Array]:
    """Scales and offsets. A word of aclnnTransQuantParamV2 holds 19 bits of one, 9 of the other."""
    if scale.dtype not in _WORDS:
        return kernel.floats(scale), np.zeros(1)
    words = kernel.read(scale).view(np.int64)
    return (words & 0xFFFFE000).astype(np.uint32).view(np.float32), (words >> 37 & 511 ^ 256) - 256


def _check_mx_scale(operand: _Operand) -> None:
    name, scale = f"{operand.name}Scale", operand.scale
    need(scale, f"{name} is NULL")
    assert scale
    check(name, scale, E8M0)
    rows, pairs = operand.rows, ceil_div(operand.k, 2 * BLOCK)
    shape = (rows, pairs, 2) if operand.k_last else (pairs, rows, 2)
    need(scale.shape == shape, f"{name} must have shape {shape}, not {scale.shape}")
    order = (1, 0, 2) if operand.tensor.transposed else (0, 1, 2)
    need(scale.dense_as(*order), f"{name} must be dense, and transposed like {operand.name}")


def _mx(platform: Platform, a: _Operand, b: _Operand, bias: Tensor | None, out: Tensor) -> Job:
    types, k, old = (a.tensor.dtype, b.tensor.dtype), a.k, platform.version < V9_1
    _check_mx_scale(a)
    _check_mx_scale(b)
    if types == (E4M3, E2M1):
        step = 64 if old else 8
        need(a.k_inner and b.k_inner and out.rank == 2, "e4m3 x e2m1 takes (M, K) x (N, K) only")
        need(k % step == 0, f"K must be a multiple of {step} for e4m3 x e2m1, not {k}")
        check("out", out, *((BF16,) if old else (BF16, F16)))
        check("bias", bias, out.dtype, shapes=[(1, b.rows)])
    else:
        if types == (E2M1, E2M1):
            inner = [k if x.k_inner else x.rows for x in (a, b)]
            need(inner[0] % 2 == inner[1] % 2 == 0, f"fp4 needs even inner axes, not {inner}")
            need(not old or (a.k_inner and b.k_inner), "fp4 takes (M, K) x (N, K) only in 9.0.0")
            need(not old or ceil_div(k, BLOCK) % 2 == 0, "ceil(K / 32) must be even in 9.0.0")
            need(k > 2, "K must be above 2 for fp4")
        else:
            need(set(types) <= set(FP8), f"there is no MX product of {types[0]} and {types[1]}")
        check("out", out, *FLOATS)
        check("bias", bias, F32, shapes=_bias_shapes(platform, out))

    def run(kernel: Kernel) -> None:
        batch = out.shape[:-2]
        left, right = (
            np.broadcast_to(values_of(x.tensor.dtype)[x.read(kernel)], (*batch, x.rows, k))
            for x in (a, b)
        )
        a_scales, b_scales = a.read_mx_scale(kernel), b.read_mx_scale(kernel)
        sums = np.empty(out.shape, np.float32)
        for i in np.ndindex(batch):
            sums[i] = mx_product(left[i], a_scales, right[i], b_scales, kernel.product)
        kernel.write(out, sums + kernel.floats(bias) if bias else sums)

    return Job([out], run)
