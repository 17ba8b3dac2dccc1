"""aclnnWeightQuantBatchMatmulV2, and the operation that packs int4 weights for it."""

from __future__ import annotations

import numpy as np

from emu._cann import _few_rows
from emu._cann._elements import (
    BF16,
    BLOCK,
    E2M1,
    E8M0,
    F16,
    F32,
    ceil_div,
    pack_nibbles,
    unpack_nibbles,
    values_of,
)
from emu._cann._platform import MODERN, V9_0, V9_1, Platform
from emu._cann._status import modelled, need
from emu._cann._tensors import Job, Kernel, Shape, Tensor, check
from npumat._dtypes import Array


def _weight_shape(platform: Platform, weight: Tensor) -> Shape:
    """(K, N). An int32 holds eight values of the inner axis."""
    check("weight", weight, "int8", "int4", "int32", E2M1)
    if weight.dtype == E2M1:
        platform.runs("fp4 weights", "950", since=V9_0)
    elif weight.dtype != "int8":
        platform.runs("int4 weights", *MODERN)
    check("weight", weight, ranks=[2], dense=True, or_transposed=True)
    shape, inner = list(weight.shape), 0 if weight.transposed else 1
    shape[inner] *= 8 if weight.dtype == "int32" else 1
    need(weight.dtype == "int8" or shape[inner] % 2 == 0, "the inner axis of weight must be even")
    return tuple(shape)


def _read_weight(kernel: Kernel, weight: Tensor) -> Array:
    codes = kernel.read(weight)
    if weight.dtype == "int32":
        stored = np.ascontiguousarray(codes.T if weight.transposed else codes)
        codes = unpack_nibbles(stored.view(np.uint8))
        codes = codes.T if weight.transposed else codes
    if weight.dtype == E2M1:
        codes = values_of(E2M1)[codes]
    elif weight.dtype != "int8":
        codes = (codes.astype(np.int8) ^ 8) - 8
    return codes.astype(np.float32)


def _lies_like(platform: Platform, weight: Tensor, factors: Tensor, group: int) -> bool:
    """Whether scales or offsets are in an order that goes with the weight's."""
    if not weight.transposed:
        return factors.contiguous
    if not platform.is_950:
        return True
    if group:
        return factors.dense_as(1, 0)
    is_row = factors.rank == 2 and factors.size > 1
    return platform.version < V9_1 or not is_row or factors.transposed


def matmul(
    platform: Platform,
    x: Tensor,
    weight: Tensor,
    antiquantScale: Tensor,
    antiquantOffset: Tensor | None,
    quantScale: Tensor | None,
    quantOffset: Tensor | None,
    bias: Tensor | None,
    group: int,
    y: Tensor,
) -> Job:
    platform.runs("quantised weights", *MODERN, "310P")
    scale, offset, mx = antiquantScale, antiquantOffset, weight.dtype == E2M1
    k, n = _weight_shape(platform, weight)
    modelled(platform.modern, f"quantised weights on {platform.soc}")
    modelled(not (quantScale or quantOffset), "quantScale and quantOffset")
    check("x", x, F16, BF16, ranks=[2])
    check("x", x, shapes=[(x.shape[0], k)], or_transposed=not platform.is_950)
    need(x.size and weight.size, "x and weight must not be empty")
    longest = max(k, n, x.shape[0] if x.transposed else 0)
    need(platform.is_950 or longest <= 65535, "K, N and a transposed M must not exceed 65535")
    check("y", y, x.dtype, shapes=[(x.shape[0], n)])
    own_type = [x.dtype] if x.dtype == F16 or platform.is_950 else []
    check("bias", bias, *own_type, *([F32] if x.dtype == BF16 and not mx else []))
    check("bias", bias, shapes=[(n,), (1, n)])
    if mx:
        need(group == BLOCK and not offset, "fp4 weights take a group size of 32 and no offset")
    else:
        legal = group == 0 or (group % 32 == 0 and 32 <= group < k)
        need(legal, f"antiquantGroupSize must be 0 or a multiple of 32 in [32, {k - 1}]: {group}")
    shapes = [(ceil_div(k, group), n)] if group else [(1,), (1, 1), (n,), (1, n)]
    check("antiquantScale", scale, E8M0 if mx else x.dtype, shapes=shapes, or_transposed=True)
    check("antiquantOffset", offset, x.dtype, shapes=[scale.shape], or_transposed=True)
    for each in filter(None, (scale, offset)):
        alike = _lies_like(platform, weight, each, group)
        need(alike, "the scale and the offset must be transposed like the weight")
    in_digits = _few_rows.applies(platform, x, weight, n, group)

    def spread(values: Array) -> Array:
        return np.repeat(values, group, axis=0)[:k] if group else values

    def digit_sums(kernel: Kernel) -> Array:
        """Only the codes meet the approximated x. The offsets meet its true sums."""
        rows, factors = kernel.floats(x), spread(kernel.floats(scale))
        codes = _read_weight(kernel, weight)
        sums = kernel.product(_few_rows.approximated(rows, group or k), codes * factors)
        if offset:
            shifts = np.broadcast_to(spread(kernel.floats(offset)) * factors, codes.shape)
            sums += kernel.product(rows, shifts)
        return sums

    def decoded_sums(kernel: Kernel) -> Array:
        values = _read_weight(kernel, weight)
        if offset:
            values += spread(kernel.floats(offset))
            if x.dtype == F16:  # bfloat16 is decoded in float32
                values = kernel.rounded(values, F16).astype(np.float32)
        factors = values_of(E8M0)[kernel.read(scale)] if mx else kernel.floats(scale)
        return kernel.product(kernel.read(x), kernel.rounded(values * spread(factors), x.dtype))

    def run(kernel: Kernel) -> None:
        sums = digit_sums(kernel) if in_digits else decoded_sums(kernel)
        kernel.write(y, sums + kernel.floats(bias) if bias else sums)

    return Job([y], run)


def pack_int4(platform: Platform, weight: Tensor, packed: Tensor) -> Job:
    platform.runs("int4 weights", *MODERN)
    check("weight", weight, "int32")
    check("weightInt4Pack", packed, "int4", "int32")
    check("weight", weight, ranks=[2], dense=True)
    (rows, columns), words = weight.shape, packed.dtype == "int32"
    need(columns % (8 if words else 2) == 0, f"{columns} columns do not fill {packed.dtype}")
    check("weightInt4Pack", packed, shapes=[(rows, columns // 8 if words else columns)])

    def run(kernel: Kernel) -> None:
        codes = kernel.read(weight).astype(np.uint8)
        kernel.write(packed, pack_nibbles(codes).view(np.int32) if words else codes)

    return Job([packed], run)
