"""GGUF's types of tensors, and how the blocks of those that we read hold their codes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from npumat._dtypes import Array

#: From blocks [n, bytes]: the data, scales and offsets of QuantizedRows, each with n rows.
Unpacked: TypeAlias = "tuple[Array, Array, Array | None]"


class Layout(NamedTuple):
    """The format that holds a type's values exactly, and how its blocks become that."""

    format: str
    group_size: int
    unpack: Callable[[Array], Unpacked]


class Type(NamedTuple):
    name: str
    #: The values in a block, and its size.
    length: int
    nbytes: int
    layout: Layout | None = None


def _cut(blocks: Array, *sizes: int) -> list[Array]:
    """Contiguous copies of each block's fields, which have these many bytes."""
    record = np.dtype([("", f"V{size}") for size in sizes])  # NumPy copies whole fields quickly
    records = blocks.view(record)
    return [records[name].copy().view(np.uint8) for name in record.names or ()]


def _half(field: Array) -> Array:
    return field.view("<f2")


def _planes(field: Array, bits: int, run: int) -> Array:
    """One code a byte. Each `run` of bytes gives all its lowest `bits`, then all the next ones."""
    runs = np.empty((field.size // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        words = field.view(np.uint64) >> np.uint64(index * bits)
        words &= np.uint64((2**bits - 1) * 0x0101010101010101)
        runs[:, index] = words.reshape(-1).view(runs.dtype)
    return runs.view(np.uint8).reshape(len(field), -1)


def _nibbles(field: Array, run: int) -> Array:
    """The 4-bit `_planes`, with neighbours sharing a byte."""
    pairs = _planes(field, 4, run).view("<u2")
    pairs |= pairs >> 4
    return pairs.astype(np.uint8)


def _joined(low_nibbles: Array, high_bits: Array) -> Array:
    low_nibbles |= high_bits * np.uint8(16)
    return low_nibbles


def _five_bits(high: Array, low: Array) -> Array:
    high_bits = np.unpackbits(high.reshape(-1), bitorder="little").reshape(-1, 32)
    return _joined(_planes(low, 4, 16), high_bits)


def _q4_0(blocks: Array) -> Unpacked:
    scale, codes = _cut(blocks, 2, 16)
    return _nibbles(codes ^ np.uint8(0x88), 16), _half(scale), None  # stored plus 8


def _q4_1(blocks: Array) -> Unpacked:
    scale, offset, codes = _cut(blocks, 2, 2, 16)
    return _nibbles(codes, 16), _half(scale), _half(offset)


def _q5_0(blocks: Array) -> Unpacked:
    scale, high, low = _cut(blocks, 2, 4, 16)
    return _five_bits(high, low) - np.uint8(16), _half(scale), None


def _q5_1(blocks: Array) -> Unpacked:
    scale, offset, high, low = _cut(blocks, 2, 2, 4, 16)
    return _five_bits(high, low), _half(scale), _half(offset)


def _q8_0(blocks: Array) -> Unpacked:
    scale, codes = _cut(blocks, 2, 32)
    return codes, _half(scale), None


def _k_factors(scale: Array, minimum: Array, *packed: Array) -> tuple[Array, Array]:
    """The eight scales and offsets of Q4_K or Q5_K. Each is a 6-bit multiple of the block's own.

    The first four multiples of each kind have a byte each. The last four have their low nibbles in
    the third word, and their top two bits above the first four.
    """
    scales, minimums, low = (word.view("<u4") for word in packed)

    def multiples(first: Array, nibbles: Array) -> Array:
        last = (nibbles & np.uint32(0x0F0F0F0F)) | (first >> 2 & np.uint32(0x30303030))
        return np.hstack([first & np.uint32(0x3F3F3F3F), last]).view(np.uint8)

    scale, minimum = (_half(field).astype(np.float32) for field in (scale, minimum))
    return scale * multiples(scales, low), -minimum * multiples(minimums, low >> 4)


def _q4_k(blocks: Array) -> Unpacked:
    *factors, codes = _cut(blocks, 2, 2, 4, 4, 4, 128)
    return _nibbles(codes, 32), *_k_factors(*factors)


def _q5_k(blocks: Array) -> Unpacked:
    *factors, high, low = _cut(blocks, 2, 2, 4, 4, 4, 32, 128)
    return _joined(_planes(low, 4, 32), _planes(high, 1, 32)), *_k_factors(*factors)


def _q6_k(blocks: Array) -> Unpacked:
    low, high, multiples, scale = _cut(blocks, 128, 64, 16, 2)
    codes = _joined(_planes(low, 4, 64), _planes(high, 2, 32)) - np.uint8(32)
    return codes, _half(scale).astype(np.float32) * multiples.view(np.int8), None


def _mxfp4(blocks: Array) -> Unpacked:
    scale, codes = _cut(blocks, 1, 16)
    return _nibbles(codes, 16), scale, None


BY_NUMBER = {
    0: Type("F32", 1, 4),
    1: Type("F16", 1, 2),
    2: Type("Q4_0", 32, 18, Layout("int4", 32, _q4_0)),
    3: Type("Q4_1", 32, 20, Layout("uint4", 32, _q4_1)),
    6: Type("Q5_0", 32, 22, Layout("int8", 32, _q5_0)),
    7: Type("Q5_1", 32, 24, Layout("uint8", 32, _q5_1)),
    8: Type("Q8_0", 32, 34, Layout("int8", 32, _q8_0)),
    9: Type("Q8_1", 32, 40),
    10: Type("Q2_K", 256, 84),
    11: Type("Q3_K", 256, 110),
    12: Type("Q4_K", 256, 144, Layout("uint4", 32, _q4_k)),
    13: Type("Q5_K", 256, 176, Layout("uint8", 32, _q5_k)),
    14: Type("Q6_K", 256, 210, Layout("int8", 16, _q6_k)),
    15: Type("Q8_K", 256, 292),
    16: Type("IQ2_XXS", 256, 66),
    17: Type("IQ2_XS", 256, 74),
    18: Type("IQ3_XXS", 256, 98),
    19: Type("IQ1_S", 256, 50),
    20: Type("IQ4_NL", 32, 18),
    21: Type("IQ3_S", 256, 110),
    22: Type("IQ2_S", 256, 82),
    23: Type("IQ4_XS", 256, 136),
    24: Type("I8", 1, 1),
    25: Type("I16", 1, 2),
    26: Type("I32", 1, 4),
    27: Type("I64", 1, 8),
    28: Type("F64", 1, 8),
    29: Type("IQ1_M", 256, 56),
    30: Type("BF16", 1, 2),
    31: Type("Q4_0_4_4", 32, 18),
    32: Type("Q4_0_4_8", 32, 18),
    33: Type("Q4_0_8_8", 32, 18),
    34: Type("TQ1_0", 256, 54),
    35: Type("TQ2_0", 256, 66),
    39: Type("MXFP4", 32, 17, Layout("mxfp4_e2m1", 32, _mxfp4)),
    40: Type("NVFP4", 64, 36),
    41: Type("Q1_0", 128, 18),
}
BY_NAME = {type.name: type for type in BY_NUMBER.values()}
