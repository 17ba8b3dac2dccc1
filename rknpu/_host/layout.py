"""Matrices to and from the tiled layouts of Rockchip's NPUs.

B is (N / tile n, K / tile k, tile n, tile k). A is (K / group, M, group) and C is
(N / group, M, group); a group as long as a row makes them row-major. With `nibbles`, int8 values
from -8 to 7 are stored two a byte, the even index in the low half. Padding is always cleared.
"""

from __future__ import annotations

import numpy as np

from npumat._dtypes import Array, DType
from npumat._kernels.elementwise import padded
from npumat._kernels.loader import native


def pack_b(b: Array, out: Array, k: int, n: int, tile: tuple[int, int], nibbles: bool) -> bool:
    """Write `b`, of 1- or 2-byte elements and padded to `k` by `n`, to the bytes `out`.

    Returns whether it is float16 with NaN or inf.
    """
    tile_n, tile_k = tile
    if (kernels := native("layout", "rknpu._host")) is not None:
        if b.itemsize not in b.strides:
            b = np.ascontiguousarray(b)
        return bool(kernels.pack_b(b, out, k, n, tile_n, tile_k, nibbles))
    tiles = padded(b.view(f"u{b.itemsize}"), k, n).reshape(k // tile_k, tile_k, n // tile_n, tile_n)
    out[:] = _stored(tiles.transpose(2, 0, 3, 1), nibbles)
    return _has_non_finite(tiles)


def unpack_b(
    raw: Array, k: int, n: int, tile: tuple[int, int], dtype: DType, nibbles: bool
) -> Array:
    """The `k` by `n` matrix that `pack_b` wrote to `raw`."""
    tile_n, tile_k = tile
    values = raw.view(dtype)
    if nibbles:
        values = np.stack([values << 4 >> 4, values >> 4], axis=1)
    tiles = values.reshape(n // tile_n, k // tile_k, tile_n, tile_k)
    return tiles.transpose(1, 3, 0, 2).reshape(k, n)


def exchange_b(
    raw: Array, k: int, tile: tuple[int, int], nibbles: bool, row: int, column: int, b: Array
) -> tuple[Array, tuple[slice, slice]]:
    """Overwrite part of the matrix of `k` rows that `pack_b` wrote to `raw`.

    Returns the values that were there, and the tiles that changed, as an index [N / n, K / k].
    """
    (tile_n, tile_k), (height, width) = tile, b.shape
    touched = (
        slice(column // tile_n, -(-(column + width) // tile_n)),
        slice(row // tile_k, -(-(row + height) // tile_k)),
    )
    tiles = raw.reshape(-1, k // tile_k, tile_n * tile_k * b.itemsize >> nibbles)[touched]
    stored, n, k = tiles.flatten(), len(tiles) * tile_n, tiles.shape[1] * tile_k
    values = np.array(unpack_b(stored, k, n, tile, b.dtype, nibbles))
    place = values[row % tile_k :, column % tile_n :][:height, :width]
    before, place[...] = place.copy(), b
    pack_b(values, stored, k, n, tile, nibbles)
    tiles[...] = stored.reshape(tiles.shape)
    return before, touched


def pack_a(a: Array, out: Array, m: int, k: int, group: int, nibbles: bool) -> bool:
    """As `pack_b`, for `a` padded to `m` by `k`."""
    if (kernels := native("layout", "rknpu._host")) is not None:
        if a.strides[1] != a.itemsize:
            a = np.ascontiguousarray(a)
        return bool(kernels.pack_a(a, out, m, k, group, nibbles))
    groups = padded(a.view(f"u{a.itemsize}"), m, k).reshape(m, k // group, group)
    out[:] = _stored(groups.transpose(1, 0, 2), nibbles)
    return _has_non_finite(groups)


def unpack_c(c: Array, group: int, m: int, out: Array, add: bool) -> None:
    """Write or add the top left corner of the flat `c`, which has `m` rows, to `out`.

    `c` is float32, int32 or int16; `out` is float32 or int32, with contiguous rows.
    """
    if (kernels := native("layout", "rknpu._host")) is not None:
        kernels.unpack_c(c, group, m, out, add, out.dtype.kind == "f")
        return
    rows, columns = out.shape
    corner = c.reshape(-1, m, group)[:, :rows].transpose(1, 0, 2).reshape(rows, -1)[:, :columns]
    with np.errstate(all="ignore"):
        if add:
            out += corner
        else:
            out[...] = corner


def _has_non_finite(bits: Array) -> bool:
    return bits.itemsize == 2 and bool((bits & 0x7C00).max(initial=0) == 0x7C00)


def _stored(x: Array, nibbles: bool) -> Array:
    raw = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
    return raw[0::2] & 15 | raw[1::2] << 4 if nibbles else raw
