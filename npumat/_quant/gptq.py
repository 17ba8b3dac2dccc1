"""GPTQ's layout: codes packed along K, zero points along N."""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat._arrays import as_integer
from npumat._quant.formats import group_count
from npumat._quant.int32_packing import (
    PER_WORD,
    as_qweight_tensors,
    check_shape,
    format_of,
    in_groups,
    transposed,
    words_to_codes,
    words_to_data,
)
from npumat.backend import QuantizedRows

_ONES = {"int4": np.uint32(0x11111111), "int8": np.uint32(0x01010101)}


def read_gptq(
    qweight: Any, qzeros: Any, scales: Any, g_idx: Any, version: Any, bits: Any, group_size: Any
) -> QuantizedRows:
    format = format_of(bits)
    if as_integer(version, "version") not in (1, 2):
        raise ValueError(f"version must be 1 (gptq) or 2 (gptq_v2), not {version}")
    qweight, qzeros, scales = as_qweight_tensors(qweight, qzeros, scales)
    *leading, words, n = qweight.shape
    k, groups = words * PER_WORD[format], scales.shape[-2]
    check_shape(scales, "scales", (*leading, groups, n), f"qweight has shape {qweight.shape}")
    expected = (*leading, groups, group_count(n, PER_WORD[format]))
    check_shape(qzeros, "qzeros", expected, f"{bits} bits for each of scales")
    if version == 1:
        # On the whole word, which undoes GPTQModel's subtraction even where a zero point is 0.
        qzeros = qzeros + _ONES[format]
    zero_points = transposed(words_to_codes(qzeros, format, n))
    data = words_to_data(qweight.swapaxes(-1, -2), format, k)
    rows = QuantizedRows(format, data, transposed(scales), zero_points, k, k)
    return in_groups(rows, g_idx, group_size, "scales", divides=False)
