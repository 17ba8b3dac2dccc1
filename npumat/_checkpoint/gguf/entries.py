"""A GGUF tensor as an array."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from npumat._arrays import slices
from npumat._checkpoint.gguf.types import BY_NAME, Layout, Type
from npumat._checkpoint.messages import RAW
from npumat._checkpoint.recipe import Recipe, Value
from npumat._checkpoint.tensors import File, Tensor
from npumat._quant import array_class
from npumat._quant.formats import row_bytes
from npumat.backend import QuantizedRows

#: Blocks are unpacked this many bytes at a time, which stays in the cache.
_CHUNK_BYTES = 2**17
#: PrismML's keys that list the tensors which are stored times a Hadamard matrix.
_ROTATED = ("prism.hadamard.weight_names", "prism.hadamard.inverse_weight_names")


def gguf_entries(files: list[File], raw: bool) -> dict[str, Recipe]:
    return {
        name: Recipe(name, (tensor,), partial(_value, tensor, files[0].metadata, raw))
        for file in files
        for name, tensor in file.tensors.items()
    }


def _value(tensor: Tensor, metadata: Mapping[str, Any], raw: bool) -> Value:
    if not raw:
        _check_unrotated(tensor, metadata)
    type = BY_NAME.get(tensor.type)
    if type is None:
        if raw:
            return tensor.raw()
        raise ValueError(f"it has GGUF's {tensor.type}, which npumat does not know; {RAW}")
    if type.length == 1:
        return tensor.array()
    if raw:
        *rows, k = tensor.shape
        return tensor.raw().reshape(*rows, k // type.length * type.nbytes)
    if type.layout is None:
        known = ", ".join(name for name, each in BY_NAME.items() if each.layout)
        raise ValueError(f"it is {type.name}, and npumat reads only {known} and plain types; {RAW}")
    return _quantized(tensor, type, type.layout)


def _check_unrotated(tensor: Tensor, metadata: Mapping[str, Any]) -> None:
    for key in _ROTATED:
        names = metadata.get(key, [])
        if not isinstance(names, list) or tensor.name in names:
            raise ValueError(f"{key} declares a rotation, which npumat does not undo; {RAW}")


def _quantized(tensor: Tensor, type: Type, layout: Layout) -> Value:
    (*rows, k), size = tensor.shape, layout.group_size
    blocks, step = tensor.raw().reshape(-1, type.nbytes), _CHUNK_BYTES // type.nbytes
    samples = layout.unpack(np.zeros((1, type.nbytes), np.uint8))
    parts = [np.empty((len(blocks), x.shape[1]), x.dtype) for x in samples if x is not None]
    with np.errstate(all="ignore"):  # a scale may be inf or NaN
        for chunk in slices(0, len(blocks), step):
            for part, values in zip(parts, layout.unpack(blocks[chunk]), strict=False):
                part[chunk] = values
    data = parts[0].reshape(*rows, row_bytes(layout.format, k))
    scales, *offsets = (part.reshape(*rows, k // size) for part in parts[1:])
    stored = QuantizedRows(layout.format, data, scales, offsets[0] if offsets else None, k, size)
    return array_class(layout.format)._wrap(stored, -1, size)
