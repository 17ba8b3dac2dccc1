"""How a product is cut up for a chip. Pure functions of the chip table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from npumat._arrays import round_up
from rknpu._chips import (
    BITS,
    KNOWN_RUNTIME,
    TYPES,
    Chip,
    Tile,
    Type,
    Version,
    nbytes,
    runtime_max_k,
)

PAGE = 4096
#: The most that one run reads of A, or writes of C. With MAX_N it bounds a run's time too.
SCRATCH = 4 << 20
MAX_N = 4096
#: The M of a context's shapes. Each costs a file descriptor.
ROWS = (1, 4, 16, 32, 64, 128, 256, 512)
#: Up to about this many rows, reading B dominates a run, so padding is cheaper than another run.
_CHEAP_PADDING_ROWS = 64
#: The fewest elements of B that are worth waking another core for.
_LEAST_ELEMENTS_PER_CORE = 4096
_SAFE_K = 4096
#: 480 products of -8 and -8 are the most whole tiles that an int16 holds.
_INT4_K = 480


class Variant(NamedTuple):
    """One way to run one type on one device."""

    type: Type
    tile: Tile
    cores: tuple[int, ...]
    max_k: int
    #: Whether A and C are in the native layout; None leaves it to the shape.
    native: bool | None
    scratch: int = SCRATCH


class Part(NamedTuple):
    """Columns `column` to `column + n` of B, padding included, and the core that has them."""

    core: int
    column: int
    n: int


@dataclass(frozen=True)
class Tiling:
    """B as `chunks` runs of `k` rows, each cut into `parts`. One core's parts are equally wide."""

    type: Type
    tile: Tile
    native: bool
    k: int
    chunks: int
    parts: tuple[Part, ...]
    rows: tuple[int, ...]

    def block_bytes(self, part: Part) -> int:
        return nbytes(self.type.b, self.k * part.n)

    @cached_property
    def weight_bytes(self) -> int:
        return self.chunks * sum(round_up(self.block_bytes(part), PAGE) for part in self.parts)

    @cached_property
    def total_bytes(self) -> int:
        return self.weight_bytes + sum(self.scratch.values())

    @cached_property
    def scratch(self) -> dict[int | None, int]:
        """The size of the buffer for A (under None), which cores share, and of each core's C."""
        m = self.rows[-1]
        sizes: dict[int | None, int] = {None: nbytes(self.type.a, m * self.k)}
        sizes.update((part.core, nbytes(self.type.c, m * part.n)) for part in self.parts)
        return {slot: _size_class(size) for slot, size in sizes.items()}


def variants(
    chip: Chip, version: Version | None, cores: tuple[int, ...], memory_limit: int
) -> list[Variant]:
    """The types whose unscaled products are correct, each in its default form.

    The library's scales do nothing or give zeros, so no type that needs them is here. Nor is
    float16 x int4, which boards report wrong.
    """
    known = version == KNOWN_RUNTIME
    scratch = SCRATCH
    while scratch > PAGE and 16 * scratch > memory_limit:
        scratch //= 4
    found = []
    for code in (1, 2, 5, 11, 10) if known else (1, 2, 10):
        type_ = TYPES[code]
        if code not in chip.tiles or (version is not None and version < type_.since):
            continue
        max_k = chip.segment if known and chip.name == "rk3588" else _SAFE_K
        max_k, native = min(max_k, runtime_max_k(type_, version)), None if known else False
        if code == 10:  # with normal A and C the library submits one task for each row
            max_k, native = _INT4_K, True
        found.append(Variant(type_, chip.tiles[code], cores, max_k, native, scratch))
    return found


def alternatives(variant: Variant) -> Iterator[tuple[str, Variant]]:
    """What autotune may try besides `variant`: each A/C layout, on every core and on one."""
    layouts = (False, True) if variant.native is None else (variant.native,)
    for cores in dict.fromkeys((variant.cores, variant.cores[:1])):
        for native in layouts:
            other = variant._replace(cores=cores, native=native)
            if other != variant:
                count = f"{len(cores)} cores" if len(cores) > 1 else "1 core"
                yield f"{'native' if native else 'normal'} A/C, {count}", other


def tile_matrix(variant: Variant, k: int, n: int) -> Tiling:
    """The tiling for a B of `k` rows and `n` columns."""
    return _tiling(variant, _ceil(k, variant.tile.k), _ceil(n, variant.tile.n))


@lru_cache(maxsize=256)
def _tiling(variant: Variant, k_tiles: int, n_tiles: int) -> Tiling:
    type_, tile = variant.type, variant.tile
    max_k = min(variant.max_k, variant.scratch * 8 // BITS[type_.a])
    chunks = _ceil(k_tiles, max_k // tile.k)
    k = _ceil(k_tiles, chunks) * tile.k
    parts = tuple(_parts(variant, k, n_tiles))
    widest = max(part.n for part in parts)
    row = max(nbytes(type_.a, k), nbytes(type_.c, widest))
    rows = tuple(m for m in ROWS if m * row <= variant.scratch)
    # RK3588 boards run 2048x2048 a quarter faster with normal A and C, and 1024x8192 three
    # times as fast with native ones.
    native = widest > 2 * k if variant.native is None else variant.native
    return Tiling(type_, tile, native, k, chunks, parts, rows)


def _parts(variant: Variant, k: int, tiles: int) -> Iterator[Part]:
    width = variant.tile.n
    most = min(MAX_N, variant.scratch * 8 // BITS[variant.type.c]) // width
    cores = variant.cores[: max(1, min(tiles, k * tiles * width // _LEAST_ELEMENTS_PER_CORE))]
    done = 0
    for index, core in enumerate(cores):
        if done >= tiles:
            return
        share = _ceil(tiles - done, len(cores) - index)
        passes = _ceil(share, most)
        each = _ceil(share, passes)
        for _ in range(passes):
            yield Part(core, done * width, each * width)
            done += each


@lru_cache(maxsize=64)
def row_tiles(m: int, rows: tuple[int, ...]) -> tuple[tuple[int, int, int], ...]:
    """Covers `m` rows with (first row, end, the shape's M that they are padded to)."""
    start, tiles = 0, []
    while start < m:
        left = m - start
        size = next((size for size in rows if size >= left), rows[-1])
        if size - left > _CHEAP_PADDING_ROWS:
            size = rows[rows.index(size) - 1]
        tiles.append((start, min(m, start + size), size))
        start += size
    return tuple(tiles)


def _ceil(value: int, step: int) -> int:
    return -(-value // step)


def _size_class(size: int) -> int:
    """Scratch buffers come in a few sizes, so that weights of any shape share them."""
    found = PAGE
    while found < size:
        found *= 4
    return found
