"""aclnnMatmul, aclnnMm, aclnnBatchMatMul and aclnnAddmm."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from emu._cann._elements import BF16, F16, F32, FLOATS
from emu._cann._platform import V8_5, V9_1, Platform
from emu._cann._status import modelled, need
from emu._cann._tensors import Job, Kernel, Scalar, Shape, Tensor, broadcast, check
from npumat._dtypes import Array

KEEP_DTYPE, ALLOW_DOWN_PRECISION, USE_FP16, USE_HF32, USE_FP32_ADD = range(5)


class _Cube(NamedTuple):
    """The cube unit's precision: the types that it rounds the operands and the sums to."""

    operands: str
    hf32: bool
    sums: str

    def multiply(self, kernel: Kernel, a: Array, b: Array) -> Array:
        a, b = (kernel.rounded(x, self.operands) for x in (a, b))
        return kernel.product(_hf32(a), _hf32(b)) if self.hf32 else kernel.product(a, b)


def _hf32(x: Array) -> Array:
    """float32 with 10 bits of mantissa."""
    fraction, exponent = np.frexp(x)
    rounded: Array = np.ldexp(np.rint(fraction * np.float32(2048)), exponent - 11)
    return rounded


def _keeps_float32_sums(platform: Platform, batched: bool) -> bool:
    """Whether 16-bit operands reach a float32 `out` unrounded. If not, the call still succeeds.

    Before 9.1 the A2 and A3 round a batch at some shapes only. Here they do at all.
    """
    late = platform.is_950 or (batched and platform.modern)
    return platform.version >= (V9_1 if late else V8_5)


def _cube(platform: Platform, a: Tensor, b: Tensor, out: Tensor, math: int, strict: bool) -> _Cube:
    """`strict` operations refuse a cubeMathType that does not apply; the others ignore it."""
    batched = b.rank > 2
    modelled(not (batched and platform.family == "310B"), f"batched products on {platform.soc}")
    for name, tensor in (("the left operand", a), ("the right operand", b), ("out", out)):
        check(name, tensor, *(FLOATS if platform.modern else (F16, F32)))
    mixed = a.dtype != b.dtype
    allowed = platform.is_950 or not (mixed and BF16 in (a.dtype, b.dtype))
    need(allowed, f"{platform.soc} does not mix bfloat16 with another type")
    dtype = F32 if mixed else a.dtype
    refused = not KEEP_DTYPE <= math <= USE_FP32_ADD
    if not platform.modern:
        refused |= math == USE_HF32 or (math == KEEP_DTYPE and dtype == F32)
    elif strict:
        refused |= (math == USE_FP16 and dtype == BF16) or (math == USE_HF32 and dtype != F32)
    need(not refused, f"cubeMathType {math} does not go with {dtype} on {platform.soc}")
    if dtype != F32:
        wide = out.dtype == F32 and _keeps_float32_sums(platform, batched)
        return _Cube(dtype, False, F32 if wide else dtype)
    if math == USE_FP16 or not platform.modern:
        return _Cube(F16, False, F16)
    return _Cube(F32, math in (ALLOW_DOWN_PRECISION, USE_HF32), F32)


def _shape(a: Tensor, b: Tensor, *ranks: int) -> Shape:
    check("the left operand", a, ranks=ranks)
    check("the right operand", b, ranks=ranks)
    need(a.shape[-1] == b.shape[-min(2, b.rank)], f"K differs between {a.shape} and {b.shape}")
    columns = b.shape[-1:] if b.rank > 1 else ()
    return broadcast(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + columns


def _job(cube: _Cube, a: Tensor, b: Tensor, out: Tensor, *ranks: int) -> Job:
    check("out", out, shapes=[_shape(a, b, *ranks)])

    def run(kernel: Kernel) -> None:
        left, right = np.atleast_2d(kernel.read(a)), kernel.read(b)
        sums = cube.multiply(kernel, left, right if b.rank > 1 else right[:, None])
        kernel.write(out, kernel.rounded(sums, cube.sums).reshape(out.shape))

    return Job([out], run)


def matmul(platform: Platform, self: Tensor, mat2: Tensor, out: Tensor, math: int) -> Job:
    return _job(_cube(platform, self, mat2, out, math, True), self, mat2, out, *range(1, 7))


def mm(platform: Platform, self: Tensor, mat2: Tensor, out: Tensor, math: int) -> Job:
    return _job(_cube(platform, self, mat2, out, math, True), self, mat2, out, 2)


def batch_matmul(platform: Platform, self: Tensor, mat2: Tensor, out: Tensor, math: int) -> Job:
    return _job(_cube(platform, self, mat2, out, math, False), self, mat2, out, 3)


def addmm(
    platform: Platform,
    self: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    beta: Scalar,
    alpha: Scalar,
    out: Tensor,
    math: int,
) -> Job:
    modelled(platform.family != "310B", f"aclnnAddmm on {platform.soc}")
    cube = _cube(platform, mat1, mat2, out, math, False)
    check("self", self, *(FLOATS if platform.modern else (F16, F32)), ranks=[1, 2])
    check("out", out, shapes=[_shape(mat1, mat2, 2)])
    need(broadcast(self.shape, out.shape) == out.shape, f"self {self.shape} is larger than out")
    of_self, of_product = np.float32(beta.value.real), np.float32(alpha.value.real)
    # Only an unscaled row of bias is added before the sums are rounded.
    fused = of_self == of_product == 1 and self.shape in (out.shape[1:], (1, out.shape[1]))

    def run(kernel: Kernel) -> None:
        sums = cube.multiply(kernel, kernel.read(mat1), kernel.read(mat2))
        if fused:
            kernel.write(out, kernel.rounded(sums + kernel.floats(self), cube.sums))
        else:
            sums = of_product * kernel.rounded(sums, cube.sums).astype(np.float32)
            kernel.write(out, sums + of_self * kernel.floats(self) if of_self else sums)

    return Job([out], run)
