"""AWQ's GEMM layout: words that hold eight columns each, interleaved."""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat._dtypes import Array
from npumat._quant.int32_packing import as_qweight_tensors, check_shape, codes_to_words, transposed
from npumat._quant.packing import empty_data, row_blocks, unpack
from npumat.backend import QuantizedRows

#: The column that each nibble of a word holds.
_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]
_LOW = np.uint32(0x0F0F0F0F)
_EIGHTS = np.uint32(0x88888888)


def read_awq(qweight: Any, qzeros: Any, scales: Any) -> QuantizedRows:
    qweight, qzeros, scales = as_qweight_tensors(qweight, qzeros, scales)
    *leading, k, words = qweight.shape
    groups = scales.shape[-2]
    why = f"qweight has shape {qweight.shape}, and N is 8 times its last axis"
    check_shape(scales, "scales", (*leading, groups, 8 * words), why)
    check_shape(qzeros, "qzeros", (*leading, groups, words), "[K/G, N/8], to match scales")
    if k % groups:
        raise ValueError(
            f"qweight has K = {k}, which the {groups} groups of scales and qzeros do not divide"
        )
    data, zero_points = _by_column(qweight), unpack(_by_column(qzeros), "int4", groups)
    return QuantizedRows("int4", data, transposed(scales), zero_points, k, k // groups)


def _by_column(words: Array) -> Array:
    """Words [..., K, N/8] as `QuantizedRows.data` [..., N, K/2]."""
    words = words.swapaxes(-1, -2)
    k = words.shape[-1]
    data = empty_data("int4", (*words.shape[:-1], 8, k))
    for block in row_blocks(words.shape):
        even = np.ascontiguousarray(words[block][..., 0::2] ^ _EIGHTS)
        odd = np.zeros_like(even)
        odd[..., : k // 2] = words[block][..., 1::2] ^ _EIGHTS
        for half in (0, 1):  # each byte of `pairs` is one column's codes at k and k + 1
            pairs = ((even >> 4 * half) & _LOW) | ((odd >> 4 * half) & _LOW) << 4
            raw = pairs.astype("<u4", copy=False).view(np.uint8)
            for byte in range(4):
                data[block][..., _COLUMNS[2 * byte + half], :] = raw[..., byte::4]
    return data.reshape(*words.shape[:-2], -1, data.shape[-1])


def write_awq(rows: QuantizedRows) -> tuple[Array, Array, Array]:
    *leading, n, k = shape = rows.shape
    if rows.format != "int4":
        raise ValueError(f"AWQ holds int4, not {rows.format}")
    if rows.group_index is not None:
        raise ValueError("AWQ cannot hold groups in activation order (g_idx)")
    if 0 in shape or n % 8:
        raise ValueError(f"AWQ's qweight needs N % 8 == 0 and no empty axis, not N = {n}, K = {k}")
    if k % rows.group_size:
        raise ValueError(f"AWQ's scales need K % G == 0, not K = {k}, G = {rows.group_size}")
    qweight = np.empty((*leading, k, n // 8), np.int32)
    eights = rows.data.reshape(*leading, n // 8, 8, -1)
    for block in row_blocks((*leading, n // 8, 8 * k)):
        part = eights[block]
        codes = unpack(part.reshape(*part.shape[:-3], -1, part.shape[-1]), "int4", k)
        qweight.swapaxes(-1, -2)[block] = _to_words(codes).swapaxes(-1, -2)
    zero_points = rows.zero_points
    if zero_points is None:
        zero_points = np.zeros(rows.scales.shape, np.int8)
    return qweight, _to_words(zero_points), transposed(rows.scales)


def _to_words(codes: Array) -> Array:
    """Signed codes [..., N, K] as words [..., K, N/8]."""
    order = np.arange(codes.shape[-2]).reshape(-1, 8)[:, _COLUMNS].ravel()
    return codes_to_words(codes[..., order, :].swapaxes(-1, -2), "int4")
