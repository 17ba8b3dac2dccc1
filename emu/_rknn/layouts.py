"""The NPU's layouts. Values are arrays of one element an item; memory is flat uint8."""

from __future__ import annotations

from functools import cache

import numpy as np

from emu._rknn.tables import Element
from npumat._dtypes import Array, DType, by_name


def decode(memory: Array, element: Element) -> Array:
    """The values along the last axis. Of two int4s, the even one is in the low nibble."""
    if element.bits != 4:
        return memory.view(by_name(element.dtype))
    signed = memory.view(np.int8)
    values = np.empty((*memory.shape, 2), np.int8)
    np.right_shift(signed << 4, 4, out=values[..., 0])
    np.right_shift(signed, 4, out=values[..., 1])
    return values.reshape(*memory.shape[:-1], -1)


def encode(values: Array, element: Element) -> Array:
    memory = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return memory if element.bits != 4 else (memory[0::2] & 15) | (memory[1::2] << 4)


@cache
def _opaque(size: int) -> DType:
    """An item of `size` bytes, so that NumPy moves a whole run at a time."""
    return np.dtype((np.void, size))


def read_runs(memory: Array, rows: int, run_bytes: int) -> Array:
    """Native A as rows of bytes."""
    runs = memory.view(_opaque(run_bytes)).reshape(-1, rows)
    return np.ascontiguousarray(runs.T).view(np.uint8).reshape(rows, -1)


def write_runs(values: Array, memory: Array, run: int) -> None:
    """Store contiguous [M,N] values as native C."""
    item = _opaque(run * values.itemsize)
    memory.view(item).reshape(-1, len(values))[...] = values.view(np.uint8).view(item).T


def read_tiles(memory: Array, columns: slice, n: int, sub_n: int, run_bytes: int) -> Array:
    """Some columns of one segment of native B, each as a row of bytes."""
    depth = memory.size // (n * run_bytes)
    tiles = memory.view(_opaque(run_bytes)).reshape(n // sub_n, depth, sub_n)
    chosen = tiles[columns.start // sub_n : columns.stop // sub_n].transpose(0, 2, 1)
    return np.ascontiguousarray(chosen).view(np.uint8).reshape(-1, depth * run_bytes)


def to_tiles(b: Array, sub_n: int, sub_k: int, segment: int, element: Element) -> Array:
    """[K,N] values as native B. Rows and columns that fill no whole tile are dropped."""
    across = b.shape[1] // sub_n
    parts = []
    for start in range(0, len(b), segment):
        rows = b[start : start + segment]
        down = len(rows) // sub_k
        tiles = rows[: down * sub_k, : across * sub_n].reshape(down, sub_k, across, sub_n)
        parts.append(encode(tiles.transpose(2, 0, 3, 1), element))
    return np.concatenate(parts)
