"""Element types, their storage, and the MX product, independent of npumat's own codecs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from npumat._dtypes import Array, DType, by_name

F16, BF16, F32 = "float16", "bfloat16", "float32"
FLOATS = (F16, BF16, F32)
E4M3, E5M2, E8M0 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"
E2M1, E1M2 = "float4_e2m1fn", "float4_e1m2fn"
FP8, FP4 = (E4M3, E5M2), (E2M1, E1M2)
BLOCK = 32

#: By aclDataType: the types that NumPy holds as they are, and those that it holds as codes.
_PLAIN = {0: F32, 1: F16, 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16", 8: "uint32"}
_PLAIN |= {9: "int64", 10: "uint64", 11: "float64", 12: "bool", 27: BF16}
_PLAIN |= {16: "complex64", 17: "complex128"}
_CODED = {29: "int4", 34: "hifloat8", 35: E5M2, 36: E4M3, 37: E8M0, 40: E2M1, 41: E1M2}
_CODED |= {38: "float6_e3m2fn", 39: "float6_e2m3fn"}
TYPES = _PLAIN | _CODED
PLAIN_TYPES = frozenset(_PLAIN.values())
NIBBLES = ("int4", *FP4)

#: Exponent bits, mantissa bits and bias.
_FIELDS = {E4M3: (4, 3, 7), E5M2: (5, 2, 15), E2M1: (2, 1, 1), E1M2: (1, 2, 1)}


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def storage_type(dtype: str) -> DType:
    return by_name(dtype if dtype in PLAIN_TYPES else "uint8")


def bytes_of(dtype: str, count: int) -> int:
    if dtype in NIBBLES:
        return ceil_div(count, 2)
    return count * (2 if dtype == BF16 else storage_type(dtype).itemsize)


@cache
def values_of(name: str) -> Array:
    """The float64 value of each code."""
    if name == E8M0:
        return np.append(np.ldexp(1.0, np.arange(255, dtype=np.int32) - 127), np.nan)
    exponent_bits, mantissa_bits, bias = _FIELDS[name]
    codes = np.arange(2 ** (exponent_bits + mantissa_bits), dtype=np.int32)
    exponent, mantissa = np.divmod(codes, 2**mantissa_bits)
    fraction = mantissa / 2**mantissa_bits + (exponent > 0)
    positive = np.ldexp(fraction, np.maximum(exponent, 1) - bias)
    if name == E4M3:
        positive[-1] = np.nan
    elif name == E5M2:
        positive[-4:] = np.inf, np.nan, np.nan, np.nan
    return np.concatenate([positive, -positive])


def unpack_nibbles(data: Array) -> Array:
    """Two codes for each byte of the last axis. The low nibble comes first."""
    return np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], 2 * data.shape[-1])


def pack_nibbles(codes: Array) -> Array:
    packed: Array = (codes[..., ::2] & 15) | (codes[..., 1::2] << 4)
    return packed


def mx_product(
    a: Array, a_scales: Array, b: Array, b_scales: Array, product: Callable[[Array, Array], Array]
) -> Array:
    """The float32 (M, N) product of element values (M, K) and (N, K) under rows of E8M0 bytes.

    Scales beyond K multiply zeros, as in the cube unit, so a padding byte of 255 makes its row NaN.
    """
    scales = [values_of(E8M0)[codes] for codes in (a_scales, b_scales)]
    blocks = a_scales.shape[1]
    padding = ((0, 0), (0, blocks * BLOCK - a.shape[1]))
    x, y = (np.pad(v, padding).reshape(len(v), blocks, BLOCK) for v in (a, b))
    with np.errstate(all="ignore"):
        left, right = (
            (v * s[..., None]).reshape(len(v), -1) for v, s in zip((x, y), scales, strict=True)
        )
        if _fits_float32(left) and _fits_float32(right):
            return product(left.astype(np.float32), right.astype(np.float32).T)
        # A scaled element may leave float32's range although its products do not.
        sums = np.zeros((len(a), len(b)))
        for i in range(blocks):
            dots = product(x[:, i].astype(np.float32), y[:, i].astype(np.float32).T)
            sums += dots * np.outer(scales[0][:, i], scales[1][:, i])
        return sums.astype(np.float32)


def _fits_float32(x: Array) -> bool:
    """Whether the exponents are small enough for products and sums to stay in float32's range."""
    return bool(np.abs(np.frexp(x)[1]).max(initial=0) < 56)
