"""What each chip and each runtime version can do, as librknnrt 2.3.2 shows it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

Version = tuple[int, int, int]

#: The runtime that the tables below describe. Any other gets the subset that all of them share.
KNOWN_RUNTIME: Version = (2, 3, 2)
OLDEST_DRIVER: Version = (0, 7, 0)
DOMAINS = 16
DOMAIN_BYTES = 2**32
BITS = {
    "int4": 4,
    "int8": 8,
    "int16": 16,
    "int32": 32,
    "float16": 16,
    "bfloat16": 16,
    "float32": 32,
}


class Type(NamedTuple):
    """One `rknn_matmul_type`."""

    code: int
    a: str
    b: str
    c: str
    since: Version

    @property
    def name(self) -> str:
        return f"RKNN_{self.a}_MM_{self.b}_TO_{self.c}".upper()

    def sizes(self, m: int, k: int, n: int) -> dict[str, int]:
        """The bytes of A, B and C."""
        return {"A": nbytes(self.a, m * k), "B": nbytes(self.b, k * n), "C": nbytes(self.c, m * n)}


TYPES = {
    type_.code: type_
    for type_ in (
        Type(1, "float16", "float16", "float32", (0, 0, 0)),
        Type(2, "int8", "int8", "int32", (0, 0, 0)),
        Type(3, "int8", "int8", "int8", (2, 0, 0)),
        Type(4, "float16", "float16", "float16", (2, 0, 0)),
        Type(5, "float16", "int8", "float32", (2, 0, 0)),
        Type(6, "float16", "int8", "float16", (2, 0, 0)),
        Type(7, "float16", "int4", "float32", (2, 0, 0)),
        Type(8, "float16", "int4", "float16", (2, 0, 0)),
        Type(9, "int8", "int8", "float32", (2, 1, 0)),
        Type(10, "int4", "int4", "int16", (1, 6, 0)),
        Type(11, "int8", "int4", "int32", (2, 0, 0)),
        Type(12, "float16", "int4", "bfloat16", (2, 3, 0)),
        Type(15, "int8", "int4", "float16", (2, 3, 2)),
    )
}


class Tile(NamedTuple):
    """A tile of native B. N must be a multiple of `n` and K of `k`, in every layout."""

    n: int
    k: int


@dataclass(frozen=True, eq=False)
class Chip:
    name: str
    cores: int
    #: The types that it accepts.
    tiles: Mapping[int, Tile]
    #: Native B is tiled separately for each run of this many rows.
    segment: int
    #: The largest K that is known to be accepted.
    max_k: int = 131072


def _tiles(*groups: tuple[tuple[int, ...], int, int]) -> dict[int, Tile]:
    return {code: Tile(n, k) for codes, n, k in groups for code in codes}


_RK356X = _tiles(((1,), 8, 16), ((2,), 16, 32))
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("rk3588", 3, _tiles(((1, 4), 16, 32), ((2, 3, 9), 32, 32), ((10,), 64, 32)), 8192),
        Chip("rk3576", 2, _tiles(((1, 4, 5, 7, 8, 12), 16, 32), ((2, 11), 32, 32)), 4096),
        Chip("rk3562", 1, _tiles(((1, 4, 8), 8, 32), ((2, 15), 16, 32)), 4096),
        Chip("rk3566", 1, _RK356X, 14336, max_k=14336),
        Chip("rk3568", 1, _RK356X, 14336, max_k=14336),
    )
}


def chip_named(name: str) -> Chip | None:
    """The chip of a name such as "RK3588S"; a letter after the number leaves the NPU the same."""
    match = re.fullmatch(r"(rk\d{4})([a-z]\w?)?", name.strip().lower())
    return CHIPS.get(match[1]) if match else None


def parse_version(text: str) -> Version | None:
    """The first x.y.z in `text`."""
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2]), int(match[3])) if match else None


def runtime_max_k(type_: Type, version: Version | None) -> int:
    """Before 1.6.0 a row of A may have 4096 bytes."""
    return 4096 * 8 // BITS[type_.a] if version is not None and version < (1, 6, 0) else 2**31


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def nbytes(element: str, count: int) -> int:
    return count * BITS[element] // 8
