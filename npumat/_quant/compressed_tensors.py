"""The pack-quantized layout of compressed-tensors: codes packed along K, zero points along N."""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat._arrays import as_array
from npumat._dtypes import Array
from npumat._quant.checks import as_integers, owned
from npumat._quant.formats import AFFINE_FORMATS, group_count
from npumat._quant.int32_packing import (
    PER_WORD,
    as_stored_scales,
    as_words,
    check_matrix,
    check_shape,
    format_of,
    in_groups,
    transposed,
    words_to_codes,
    words_to_data,
)
from npumat.backend import QuantizedRows


def read_compressed(
    packed: Any, scale: Any, shape: Any, zero_point: Any, g_idx: Any, bits: Any, group_size: Any
) -> QuantizedRows:
    format, packed = format_of(bits), as_words(packed, "packed")
    sizes = as_integers(shape, "shape", (1, 2**62), "a weight")
    if sizes.ndim != 1 or len(sizes) not in (2, packed.ndim):
        raise ValueError(f"shape must hold [N, K], not {sizes.tolist()}")
    *leading, n, k = sizes.tolist()
    expected = (*(leading or packed.shape[:-2]), n, group_count(k, PER_WORD[format]))
    check_shape(packed, "packed", expected, f"{bits} bits each, and shape is {sizes.tolist()}")
    data = words_to_data(packed, format, k)
    return read_groups(format, data, k, scale, zero_point, g_idx, group_size)


def read_groups(
    format: str, data: Array, k: int, scale: Any, zero_point: Any, g_idx: Any, group_size: Any
) -> QuantizedRows:
    """`data` with its scales. A per-tensor scale and zero point come back 0-d."""
    scale = as_stored_scales(scale, "scale")
    if scale.size == 1 and scale.shape != (*data.shape[:-1], 1):
        scale = scale.reshape(())
    else:
        scale = scale[:, None] if scale.ndim == 1 else scale
        check_matrix(scale, "scale")
        check_shape(scale, "scale", (*data.shape[:-1], scale.shape[-1]), "[N, groups]")
    zero_points = None if zero_point is None else _zero_points(zero_point, scale.shape, format)
    rows = QuantizedRows(format, data, owned(scale), zero_points, k, k)
    if g_idx is not None and np.all(as_array(g_idx, "g_idx") == -1):
        g_idx = None  # allocated, but never filled in
    return in_groups(rows, g_idx, group_size, "scale", divides=True) if scale.ndim else rows


def _zero_points(zero_point: Any, shape: tuple[int, ...], format: str) -> Array:
    """Zero points for scales of `shape`: words packed along N, or plain int8."""
    array = as_array(zero_point, "zero_point")
    if array.dtype == np.int8:
        if array.shape == shape[:-1] or (not shape and array.size == 1):
            array = array.reshape((*shape[:-1], 1) if shape else ())
        check_shape(array, "zero_point", shape, "as int8, one for each scale")
        return owned(as_integers(array, "zero_point", AFFINE_FORMATS[format], format))
    words = as_words(zero_point, "zero_point")
    *leading, n, groups = shape or (1, 1)
    expected = (*leading, group_count(n, PER_WORD[format]), groups)
    check_shape(words, "zero_point", expected, "packed along N")
    return transposed(words_to_codes(words.swapaxes(-1, -2), format, n)).reshape(shape)
