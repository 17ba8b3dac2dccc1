"""What the checkpoint layouts share: unsigned codes in int32 words, and a scale for each group."""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat._arrays import as_array, as_integer
from npumat._dtypes import Array, name_of
from npumat._quant.checks import as_integers, as_scales, check_group_size, is_untyped
from npumat._quant.formats import SCALE_TYPES, group_count, row_bytes
from npumat._quant.packing import each_group, empty_data, pack_codes, pack_into, row_blocks, unpack
from npumat.backend import QuantizedRows

#: XOR with this turns a byte of offset codes into two's complement, and back.
SIGN_BITS = {"int4": np.uint8(0x88), "int8": np.uint8(0x80)}
PER_WORD = {"int4": 8, "int8": 4}


def format_of(bits: Any) -> str:
    if as_integer(bits, "bits") not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits}")
    return f"int{bits}"


def as_words(x: Any, name: str) -> Array:
    """A matrix of int32 words, or a stack of them, as uint32."""
    array = as_array(x, name)
    if is_untyped(x):
        array = as_integers(array, name, (-(2**31), 2**32 - 1), "a word").astype(np.uint32)
    if name_of(array.dtype) not in ("int32", "uint32"):
        raise TypeError(f"{name} must be int32, not {array.dtype}")
    check_matrix(array, name)
    return array.view(np.uint32)


def as_stored_scales(x: Any, name: str) -> Array:
    array = as_scales(x, name) if is_untyped(x) else as_array(x, name)
    if name_of(array.dtype) not in SCALE_TYPES:
        raise TypeError(f"{name} must be float16, bfloat16 or float32, not {array.dtype}")
    return array


def as_qweight_tensors(qweight: Any, qzeros: Any, scales: Any) -> tuple[Array, Array, Array]:
    """The three matrices of an AWQ or GPTQ layer, with their types checked."""
    qweight, qzeros = as_words(qweight, "qweight"), as_words(qzeros, "qzeros")
    scales = as_stored_scales(scales, "scales")
    check_matrix(scales, "scales")
    return qweight, qzeros, scales


def check_matrix(x: Array, name: str) -> None:
    if x.ndim < 2 or not x.size:
        raise ValueError(f"{name} must have two or more axes, none empty, not shape {x.shape}")


def check_shape(x: Array, name: str, expected: tuple[int, ...], why: str) -> None:
    if x.shape != expected:
        raise ValueError(f"{name} must have shape {expected} ({why}), not {x.shape}")


def words_to_data(words: Array, format: str, length: int) -> Array:
    """Words [..., n] of offset codes in plain order, as the packed data of the first `length`."""
    data = empty_data(format, (*words.shape[:-1], length))
    for block in row_blocks(words.shape):
        raw = np.ascontiguousarray(words[block], "<u4").view(np.uint8)
        np.bitwise_xor(raw[..., : data.shape[-1]], SIGN_BITS[format], out=data[block])
    if format == "int4" and length % 2:
        data[..., -1] &= np.uint8(15)
    return data


def data_to_words(data: Array, format: str, length: int) -> Array:
    """The reverse of `words_to_data`, as int32. Padding is zero bits."""
    raw = np.zeros((*data.shape[:-1], group_count(length, PER_WORD[format]) * 4), np.uint8)
    np.bitwise_xor(data, SIGN_BITS[format], out=raw[..., : row_bytes(format, length)])
    if format == "int4" and length % 2:
        raw[..., length // 2] &= np.uint8(15)
    return raw.view("<i4")


def words_to_codes(words: Array, format: str, length: int) -> Array:
    """Words [..., n] as signed codes [..., length]."""
    return unpack(words_to_data(words, format, length), format, length)


def codes_to_words(codes: Array, format: str) -> Array:
    return data_to_words(pack_codes(codes, format), format, codes.shape[-1])


def widen_codes(stream: Array, bits: int) -> Array:
    """Rows of unsigned codes that run on from byte to byte, lowest bit first, as uint4 or uint8."""
    format, length = "uint4" if bits <= 4 else "uint8", stream.shape[-1] * 8 // bits
    data = empty_data(format, (*stream.shape[:-1], length))
    byte, shift = np.divmod(np.arange(length) * bits, 8)
    following, shift = np.minimum(byte + 1, stream.shape[-1] - 1), shift.astype(np.uint16)
    for block in row_blocks((*stream.shape[:-1], length)):
        wide = stream[block].astype(np.uint16)
        pairs = wide.take(byte, axis=-1) | wide.take(following, axis=-1) << 8
        pack_into(data[block], (pairs >> shift) & (2**bits - 1), format)
    return data


def transposed(x: Array) -> Array:
    """A copy with the last two axes swapped."""
    return np.array(x.swapaxes(-1, -2), order="C")


def in_groups(
    rows: QuantizedRows, g_idx: Any, group_size: Any, name: str, *, divides: bool
) -> QuantizedRows:
    """`rows` with the groups of `g_idx`, `group_size`, or the shape of its scales, tensor `name`.

    `divides` says that the layout's writers cut K evenly whenever they can.
    """
    length, groups, size = rows.length, rows.scales.shape[-1], None
    if group_size is not None:  # configs write -1 for one group
        one = as_integer(group_size, "group_size") == -1
        size = length if one else check_group_size(group_size, 0)
    if groups > length or (size is not None and group_count(length, size) != groups):
        of = "" if size is None else f" in groups of {size}"
        raise ValueError(f"{name} has {groups} groups, which does not fit K = {length}{of}")
    if g_idx is not None:
        return _indexed(rows, g_idx)
    if size is not None or groups == 1:
        return rows._replace(group_size=min(size or length, length))
    power = 1 << (group_count(length, groups) - 1).bit_length()
    fits = {power} if group_count(length, power) == groups else set()
    if length % groups == 0:
        fits = {length // groups} | (set() if divides else fits)
    if len(fits) != 1:
        raise ValueError(
            f"{name} has {groups} groups for K = {length}, which leaves their size in doubt; "
            "pass g_idx or group_size"
        )
    return rows._replace(group_size=fits.pop())


def _indexed(rows: QuantizedRows, g_idx: Any) -> QuantizedRows:
    groups = rows.scales.shape[-1]
    index = as_integers(g_idx, "g_idx", (0, groups - 1), f"{groups} groups").astype(np.int32)
    check_shape(index, "g_idx", (rows.length,), "a group for each of K")
    counts = np.bincount(index)
    if len(counts) == 1 < groups:  # most likely allocated, but never filled in
        raise ValueError(f"g_idx is all zeros, but there are {groups} groups; leave it out")
    if len(counts) < groups:  # drop unused trailing groups, which would lie beyond K once sorted
        rows = each_group(rows, lambda x: x[..., : len(counts)].copy())
    size = int(counts.max())
    runs = np.array_equal(index, np.arange(rows.length) // size)
    return rows._replace(group_size=size, group_index=None if runs else index)
