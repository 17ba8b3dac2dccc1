"""Chooses a weight's tiling by cost. B is packed before M is known, so it must suit every M."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import fsum

import numpy as np

from npumat._arrays import round_up
from npumat._dtypes import Array
from rknpu._backend.cost import BlockShape, limit_seconds
from rknpu._backend.schedule import row_tiles
from rknpu._backend.tiling import Tiling, offered_rows
from rknpu._backend.variants import Variant
from rknpu._chips import BITS, nbytes

#: The widest block with native A and C. With the buffer's size it bounds a run's time too.
_MAX_N = 4096
#: The K runs that are tried, as shares of the longest.
_RUN_SHARES = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4)
#: From decoding to a long prompt.
_USUAL_ROWS = (1, 32, 128, 512, 1536)
#: The best plan at those M is taken, among the plans that are within this many times the chip's
#: limit at every M. If none is, the one that comes nearest is taken.
_TOLERABLE = 1.75
#: Blocks of up to this K and N get native A and C. A board ran float16 ones 1.8 times as quickly
#: that way, which the model does not explain.
_SMALL_BLOCK = 512


def plan(variant: Variant, k: int, n: int, count: int = 1, values: Array | None = None) -> Tiling:
    """The tiling for `count` matrices of `k` rows and `n` columns.

    The `values` of int4 matrices may show that longer runs than `variant.max_k` are safe.
    """
    tile = variant.tile
    ranked = _ranked(variant, _ceil(k, tile.k), _ceil(n, tile.n), min(count, variant.cores))
    if values is not None and ranked[0].block.k > variant.max_k:
        totals = _magnitudes(values, tile.k)
        return next(each for each in ranked if _fits_int16(totals, each.block.k // tile.k))
    return next(each for each in ranked if each.block.k <= variant.max_k)


@lru_cache(maxsize=256)
def _ranked(variant: Variant, k_tiles: int, n_tiles: int, count: int) -> list[Tiling]:
    """The best tiling for each K run, the best of all first."""
    tile = variant.tile
    matrix = BlockShape(variant.chip, variant.type, k_tiles * tile.k, n_tiles * tile.n, True)

    def over_limit(tiling: Tiling, m: int) -> float:
        return row_tiles(tiling, m, count).seconds / count / limit_seconds(matrix, m, variant.cores)

    def usual(tiling: Tiling) -> float:
        return fsum(over_limit(tiling, m) for m in _USUAL_ROWS) / len(_USUAL_ROWS)

    def worst(tiling: Tiling) -> float:
        """Just past an offered M, a product has the most padding, or needs another pass."""
        past = (m + 1 for m in tiling.rows if m >= _USUAL_ROWS[1])
        return max(over_limit(tiling, m) for m in (*past, _USUAL_ROWS[-1]))

    best = [
        min(_tilings(variant, matrix, chunks, count), key=usual)
        for chunks in _chunk_counts(variant, k_tiles)
    ]
    if len(best) > 1:
        best.sort(key=lambda tiling: (max(worst(tiling), _TOLERABLE), usual(tiling)))
    return best


def _chunk_counts(variant: Variant, tiles: int) -> list[int]:
    """The numbers of equal K runs that are worth trying, for a K of so many tiles."""
    tile, a, b = variant.tile, variant.type.a, variant.type.b
    fitting = min(variant.buffer // nbytes(b, tile.n), variant.buffer // 4 * 8 // BITS[a])
    longest = min(variant.run or variant.longest_run, fitting)
    shares = (1,) if variant.run else _RUN_SHARES
    runs = [min(longest, variant.max_k), *(int(longest * share) for share in shares)]
    counts = {_ceil(tiles, max(1, run // tile.k)) for run in runs}
    if not variant.run and min(counts) > 1:  # so that the cores can share K
        counts.add(round_up(min(counts), variant.cores))
    return sorted({_ceil(tiles, _ceil(tiles, count)) for count in counts})


def _tilings(variant: Variant, matrix: BlockShape, chunks: int, count: int) -> Iterator[Tiling]:
    """Each layout, with the fewest parts that fit, and with a few more for the cores to share."""
    chip, type_, tile = variant.chip, variant.type, variant.tile
    k, tiles = _ceil(matrix.k // tile.k, chunks) * tile.k, matrix.n // tile.n
    most_bytes = variant.buffer // 4
    for native in variant.layouts:
        c_row = most_bytes if native else min(most_bytes, chip.speed.widest_c)
        widest = min(_MAX_N, c_row * 8 // BITS[type_.c], variant.buffer // nbytes(type_.b, k))
        fewest = _ceil(tiles, widest // tile.n)
        spare = 0 if count == variant.cores else variant.cores - 1  # a batch has whole matrices
        for width in dict.fromkeys(_ceil(tiles, fewest + more) for more in range(spare + 1)):
            n = width * tile.n
            small = variant.native is None and max(k, n) <= _SMALL_BLOCK
            block = BlockShape(chip, type_, k, n, native or small)
            rows = offered_rows(block, most_bytes)
            yield Tiling(block, chunks, _ceil(tiles, width), rows, variant.cores)


def _magnitudes(b: Array, tile_k: int) -> Array:
    """For int4 `b` [..., K, N]: row i has each column's sum of sizes over its first i tiles."""
    *batch, k, n = b.shape
    totals = np.zeros((_ceil(k, tile_k) + 1, *batch, n), np.int32)
    for index, top in enumerate(range(0, k, tile_k)):
        sizes = np.abs(b[..., top : top + tile_k, :]).sum(axis=-2, dtype=np.int16)
        np.add(totals[index], sizes, out=totals[index + 1])
    return totals


def _fits_int16(totals: Array, tiles: int) -> bool:
    """Whether no int4 A can saturate a sum over runs of so many tiles, given B's magnitudes."""
    edges = totals[[*range(0, len(totals) - 1, tiles), -1]]
    return bool(8 * np.diff(edges, axis=0).max() <= np.iinfo(np.int16).max)


def _ceil(value: int, step: int) -> int:
    return -(-value // step)
