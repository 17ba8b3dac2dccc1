"""What each chip and each runtime version can do, as librknnrt 2.3.2 shows it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from npumat.backend import Cpu
from rknpu import _types as types

Version = tuple[int, int, int]

#: The runtime that the tables below describe. Any other gets the subset that all of them share.
KNOWN_RUNTIME: Version = (2, 3, 2)
#: Earlier ones abort, or have crashed boards.
OLDEST_RUNTIME: Version = (1, 5, 2)
#: The runtimes that were seen to take B through a window that is shorter than B, and to switch
#: A and C between two buffers. Neither is documented.
REBINDING_RUNTIMES: tuple[Version, ...] = ((1, 6, 0), KNOWN_RUNTIME)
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
        Type(types.F16_F16_F32, "float16", "float16", "float32", (0, 0, 0)),
        Type(types.I8_I8_I32, "int8", "int8", "int32", (0, 0, 0)),
        Type(types.I8_I8_I8, "int8", "int8", "int8", (2, 0, 0)),
        Type(types.F16_F16_F16, "float16", "float16", "float16", (2, 0, 0)),
        Type(types.F16_I8_F32, "float16", "int8", "float32", (2, 0, 0)),
        Type(types.F16_I8_F16, "float16", "int8", "float16", (2, 0, 0)),
        Type(types.F16_I4_F32, "float16", "int4", "float32", (2, 0, 0)),
        Type(types.F16_I4_F16, "float16", "int4", "float16", (2, 0, 0)),
        Type(types.I8_I8_F32, "int8", "int8", "float32", (2, 1, 0)),
        Type(types.I4_I4_I16, "int4", "int4", "int16", (1, 6, 0)),
        Type(types.I8_I4_I32, "int8", "int4", "int32", (2, 0, 0)),
        Type(types.F16_I4_BF16, "float16", "int4", "bfloat16", (2, 3, 0)),
        Type(types.I8_I4_F16, "int8", "int4", "float16", (2, 3, 2)),
    )
}


class Tile(NamedTuple):
    """A tile of native B. N must be a multiple of `n` and K of `k`, in every layout."""

    n: int
    k: int


class Speed(NamedTuple):
    """The constants of the cost model, `rknpu._backend.cost`."""

    #: int8 multiply-adds a second, on one core. float16 has half as many, and int4 twice.
    arithmetic: float
    #: Bytes of B a second, that one core reads, and that all of them read together.
    core_bandwidth: float
    bandwidth: float
    #: The bytes of A that a task keeps on chip, when A is row-major and when it is native.
    normal_a: int
    native_a: int
    #: The size of the on-chip buffer, if long columns of B take room from a row-major A.
    shared_buffer: int = 0
    #: Seconds for each run, for each further core that a product wakes, and for each element of C
    #: that the host adds.
    submit: float = 30e-6
    wake: float = 3e-6
    host_add: float = 0.3e-9
    #: Row-major C with rows of more than this many bytes is written at `slow_c` bytes a second.
    widest_c: int = 8192
    slow_c: float = 1.08e9


# The on-chip sizes are observed, from the tasks that the library makes. The RK3588's rates are
# fitted to published board timings, except for `wake`, which is guessed. The other chips' rates are
# all guessed: the RK3588's, scaled by their makers' figures and their memory's width.
_KIB = 1024
_RK3588_SPEED = Speed(0.925e12, 11.2e9, 31e9, 320 * _KIB, 128 * _KIB, shared_buffer=384 * _KIB)
_RK3576_SPEED = Speed(1.4e12, 11.2e9, 15e9, 320 * _KIB, 320 * _KIB)
_ONE_CORE_SPEED = Speed(0.45e12, 6e9, 6e9, 192 * _KIB, 192 * _KIB)
# Likewise guessed, for all but the RK3588: four Cortex-A72, A55 and A53 cores, each as a share of
# a Cortex-A76 at its clock.
_A72 = Cpu(4 * 2.2e9 * 0.5, 12e9, dot_products=False)
_A55 = Cpu(4 * 1.8e9 * 0.4, 6e9)
_A53 = Cpu(4 * 2.0e9 * 0.3, 5e9, dot_products=False)


@dataclass(frozen=True, eq=False)
class Chip:
    name: str
    cores: int
    speed: Speed
    cpu: Cpu
    #: The types that it accepts.
    tiles: Mapping[int, Tile]
    #: Native B is tiled separately for each run of this many rows.
    segment: int
    #: The largest K that is known to be accepted.
    max_k: int = 131072


def _tiles(*groups: tuple[tuple[int, ...], int, int]) -> dict[int, Tile]:
    return {code: Tile(n, k) for codes, n, k in groups for code in codes}


_RK3588 = _tiles(((1, 4), 16, 32), ((2, 3, 9), 32, 32), ((10,), 64, 32))
_RK3576 = _tiles(((1, 4, 5, 7, 8, 12), 16, 32), ((2, 11), 32, 32))
_RK3562 = _tiles(((1, 4, 8), 8, 32), ((2, 15), 16, 32))
_RK356X = _tiles(((1,), 8, 16), ((2,), 16, 32))
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("rk3588", 3, _RK3588_SPEED, Cpu(), _RK3588, 8192),
        Chip("rk3576", 2, _RK3576_SPEED, _A72, _RK3576, 4096),
        Chip("rk3562", 1, _ONE_CORE_SPEED, _A53, _RK3562, 4096),
        Chip("rk3566", 1, _ONE_CORE_SPEED, _A55, _RK356X, 14336, max_k=14336),
        Chip("rk3568", 1, _ONE_CORE_SPEED, _A55, _RK356X, 14336, max_k=14336),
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
