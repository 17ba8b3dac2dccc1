"""Reads the kernels of a SPIR-V module: their parameters and required group sizes."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from emu._runtime import Misuse

#: In `Entry.parameters`; any other value is the size of a scalar.
POINTER = 0

_OPCODES = {
    15: "entry",
    16: "mode",
    21: "scalar",
    22: "scalar",
    32: "pointer",
    33: "signature",
    54: "function",
    56: "end",
}
_LOCAL_SIZE, _SUBGROUP_SIZE = 17, 35


class Entry(NamedTuple):
    name: str
    parameters: tuple[int, ...]
    #: What the kernel requires, or () and 0.
    group_size: tuple[int, ...]
    sub_group_size: int
    #: Whether its module uses the matrix unit.
    dpas: bool


@lru_cache(maxsize=64)
def read_entries(spirv: bytes) -> dict[str, Entry]:
    if spirv[:4] != b"\x03\x02\x23\x07" or len(spirv) % 4:
        raise Misuse("the module is not SPIR-V; the real driver exits the process")
    try:
        return _entries(_instructions_by_kind(np.frombuffer(spirv, "<u4")[5:].tolist()), spirv)
    except (KeyError, IndexError, ValueError):
        raise Misuse("the SPIR-V is damaged; the real driver may exit the process") from None


def _instructions_by_kind(words: list[int]) -> dict[str, list[list[int]]]:
    found = defaultdict(list)
    position = 0
    while position < len(words):
        end = position + (words[position] >> 16)
        if not position < end <= len(words):
            raise ValueError
        found[_OPCODES.get(words[position] & 0xFFFF, "")].append(words[position + 1 : end])
        position = end
    if len(found["end"]) != len(found["function"]):
        raise ValueError
    return found


def _entries(found: dict[str, list[list[int]]], spirv: bytes) -> dict[str, Entry]:
    sizes = {scalar[0]: scalar[1] // 8 for scalar in found["scalar"]}
    sizes.update((pointer[0], POINTER) for pointer in found["pointer"])
    signatures = {signature[0]: signature[2:] for signature in found["signature"]}
    functions = {function[1]: signatures[function[3]] for function in found["function"]}
    modes = {(function, mode): tuple(values) for function, mode, *values in found["mode"]}
    entries = {}
    for _, function, *text in found["entry"]:
        name = np.array(text, "<u4").tobytes().split(b"\0")[0].decode()
        entries[name] = Entry(
            name,
            tuple(sizes.get(kind, -1) for kind in functions[function]),
            modes.get((function, _LOCAL_SIZE), ()),
            modes.get((function, _SUBGROUP_SIZE), (0,))[0],
            b"matrix_mad" in spirv,
        )
    return entries
