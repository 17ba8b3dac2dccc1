"""Lays MX arrays out as a kernel's types say."""

from __future__ import annotations

from typing import Any

import numpy as np

from emu._cann._elements import BLOCK, E1M2, E8M0, ceil_div, pack_nibbles, values_of
from emu._cann._mx_quant import encode
from emu.ascendc import _layouts as layouts
from emu.ascendc._rules import require
from emu.ascendc._tensors import GlobalTensor, LocalTensor, Tensor
from emu.ascendc._types import GM, VECTOR, Input, MatmulTypeWithScale, check_operand, flag, is_fp4
from npumat import MXArray
from npumat._arrays import expect
from npumat._dtypes import Array

_ELEMENT_TYPES = {
    "mxfp8_e4m3": "fp8_e4m3fn_t",
    "mxfp8_e5m2": "fp8_e5m2_t",
    "mxfp4_e2m1": "fp4x2_e2m1_t",
    "mxfp4_e1m2": "fp4x2_e1m2_t",
}


class E1M2Array:
    """A matrix in Huawei's own fp4 type, which MXArray lacks: a sign, and 0 to 1.75 by 0.25.

    As in an MXArray, `codes` has one element a byte, and `scales` a byte for each 32 on `axis`.
    """

    format = "mxfp4_e1m2"

    def __init__(self, codes: Any, scales: Any, *, axis: int) -> None:
        self.codes, self.scales = _bytes(codes, "codes", 15), _bytes(scales, "scales", 255)
        self.axis, self.shape = _axis(axis), self.codes.shape
        wanted = tuple(
            ceil_div(n, BLOCK) if i == self.axis else n for i, n in enumerate(self.shape)
        )
        if self.scales.shape != wanted:
            raise ValueError(f"scales must have shape {wanted}, not {self.scales.shape}")

    @classmethod
    def quantize(cls, x: Any, *, axis: int) -> E1M2Array:
        """As aclnnDynamicMxQuant does by default: floored scales, and ties to even."""
        values = np.asarray(x, np.float64)
        if values.ndim != 2:
            raise ValueError(f"x must be a matrix, not of shape {values.shape}")
        rows = np.moveaxis(values, _axis(axis), 1)
        codes, pairs = encode(rows, E1M2, BLOCK, 0, "rint", flushes=False)
        scales = pairs.reshape(len(rows), 2 * pairs.shape[1])[:, : ceil_div(rows.shape[1], BLOCK)]
        return cls(np.moveaxis(codes, 1, axis), np.moveaxis(scales, 1, axis), axis=axis)

    def dequantize(self, dtype: Any = np.float32) -> Array:
        blocks = np.arange(self.shape[self.axis]) // BLOCK
        scales = values_of(E8M0)[self.scales].take(blocks, self.axis)
        values: Array = (values_of(E1M2)[self.codes] * scales).astype(dtype)
        return values


def _axis(axis: int) -> int:
    if axis not in (-2, -1, 0, 1):
        raise ValueError(f"axis must be an axis of a matrix, not {axis!r}")
    return axis % 2


def _bytes(values: Any, name: str, greatest: int) -> Array:
    array = np.asarray(values)
    if array.ndim != 2 or array.dtype.kind not in "iu" or ((array < 0) | (array > greatest)).any():
        raise ValueError(f"{name} must be a matrix of integers from 0 to {greatest}")
    return array.astype(np.uint8)


def lay_out_a(
    a: MXArray | E1M2Array, a_type: MatmulTypeWithScale, *, is_transpose_scale: bool | None = None
) -> tuple[Tensor, Tensor]:
    """A and scaleA, padded and packed, for an (M, K) array with blocks along K.

    The scale is transposed if SCALE_ISTRANS is set, unless `is_transpose_scale` says otherwise.
    """
    return _lay_out("A", a, a_type, is_transpose_scale)


def lay_out_b(
    b: MXArray | E1M2Array, b_type: MatmulTypeWithScale, *, is_transpose_scale: bool | None = None
) -> tuple[Tensor, Tensor]:
    """B and scaleB for a (K, N) array with blocks along K, whatever the layout; see lay_out_a."""
    return _lay_out("B", b, b_type, is_transpose_scale)


def _lay_out(
    side: str, x: Any, kind: MatmulTypeWithScale, transposed: bool | None
) -> tuple[Tensor, Tensor]:
    name, k_axis = side.lower(), int(side == "A")
    expect(kind, MatmulTypeWithScale, f"{name}_type")
    if not isinstance(x, (MXArray, E1M2Array)):
        raise TypeError(f"{name} must be an MXArray or an E1M2Array, not {type(x).__name__}")
    if len(x.shape) != 2 or 0 in x.shape:
        raise ValueError(f"{name} must be a matrix that is not empty, not of shape {x.shape}")
    if x.axis not in (k_axis, k_axis - 2):
        raise ValueError(f"{name} must have its blocks along K, axis {k_axis}; pass its transpose")
    declared, scale = kind._input, kind._scale
    check_operand(side, declared, scale)
    matches = _ELEMENT_TYPES.get(x.format) == declared.dtype
    require(matches, "type", f"{name} is {x.format}, and is declared as {declared.dtype}")
    if transposed is not None:
        scale = scale._replace(transposed=flag(transposed, "is_transpose_scale"))
    codes, scales = (np.moveaxis(each, k_axis, 1) for each in (x.codes, x.scales))
    shape = (codes.shape[0], codes.shape[1])
    require(declared.format != VECTOR or shape[0] == 1, "vector", f"A has {shape[0]} rows")
    return (
        _scatter(codes, layouts.operand(side, declared, shape, shape), declared),
        _scatter(scales, layouts.scale(side, scale, shape, shape), scale),
    )


def _scatter(values: Array, layout: layouts.Layout, declared: Input) -> Tensor:
    data = np.zeros(layout.size, np.uint8)
    data[layout.offsets(columns=slice(values.shape[1]))] = values
    data = pack_nibbles(data) if is_fp4(declared.dtype) else data
    if declared.position == GM:
        return GlobalTensor(data, declared.dtype)
    return LocalTensor(data, declared.position, declared.dtype)
