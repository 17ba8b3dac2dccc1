"""The types that a device offers, and the bounds within which each is planned."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rknpu import _types as types
from rknpu._chips import BITS, KNOWN_RUNTIME, TYPES, Chip, Tile, Type, Version, runtime_max_k

PAGE = 4096
_LARGEST_BUFFER = 8 << 20
#: Boards have been timed with several rows of A up to this K, and the plan stays within it.
_MEASURED_K = 2560
#: Longer rows of A than this leave so few on chip that the NPU mostly waits for B.
_LONGEST_ROW = 3072
_SAFE_K = 4096
#: 480 products of -8 and -8 are the most whole tiles that an int16 holds.
_INT4_K = 480


class Variant(NamedTuple):
    """One way to run one type on one device."""

    chip: Chip
    type: Type
    cores: int
    #: The longest K run that is right whatever the values.
    max_k: int
    #: Whether A and C are in the native layout; None leaves it to the plan.
    native: bool | None
    #: No block of B is larger. A run's A and C each get a quarter as much.
    buffer: int
    #: The K runs are as near to this as whole tiles allow; 0 leaves them to the plan.
    run: int = 0

    @property
    def tile(self) -> Tile:
        return self.chip.tiles[self.type.code]

    @property
    def layouts(self) -> tuple[bool, ...]:
        """The values that `native` may take."""
        return (False, True) if self.native is None else (self.native,)

    @property
    def longest_run(self) -> int:
        """The longest that the plan chooses by itself, if the values allow it."""
        return min(_MEASURED_K, _LONGEST_ROW * 8 // BITS[self.type.a])


def variants(chip: Chip, version: Version | None, cores: int, memory_limit: int) -> list[Variant]:
    """The types whose unscaled products are correct, each in its default form.

    The library's scales do nothing or give zeros, so no type that needs them is here. Nor is
    float16 x int4, which boards report wrong.
    """
    known = version == KNOWN_RUNTIME
    buffer = _LARGEST_BUFFER
    while 8 * cores * buffer > memory_limit and buffer > 2 * PAGE:
        buffer //= 4
    found = []
    for code in (
        (types.F16_F16_F32, types.I8_I8_I32, types.F16_I8_F32, types.I8_I4_I32, types.I4_I4_I16)
        if known
        else (types.F16_F16_F32, types.I8_I8_I32, types.I4_I4_I16)
    ):
        type_ = TYPES[code]
        if code not in chip.tiles or (version is not None and version < type_.since):
            continue
        max_k = chip.segment if known and chip.name == "rk3588" else _SAFE_K
        max_k, native = min(max_k, runtime_max_k(type_, version)), None if known else False
        if code == types.I4_I4_I16:  # with normal A and C the library submits one task for each row
            max_k, native = _INT4_K, True
        found.append(Variant(chip, type_, cores, max_k, native, buffer))
    return found


def alternatives(variant: Variant) -> Iterator[tuple[str, Variant]]:
    """What autotune may try besides `variant`: each layout on all cores and on one, and K runs."""
    for cores in dict.fromkeys((variant.cores, 1)):
        for native in variant.layouts:
            other = variant._replace(cores=cores, native=native)
            if other != variant:
                count = f"{cores} cores" if cores > 1 else "1 core"
                yield f"{'native' if native else 'normal'} A/C, {count}", other
    runs = (row * 8 // BITS[variant.type.a] for row in (1024, 2048, 4096))
    for run in dict.fromkeys(min(run, variant.max_k) for run in (*runs, variant.max_k)):
        yield f"K runs of {run}", variant._replace(run=run)
