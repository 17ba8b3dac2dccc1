"""Reads a SPIR-V module's version and kernel signatures, which the driver takes on trust."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

POINTER = "pointer"
OTHER = "other"

_MAGIC = 0x07230203
_HEADER_WORDS = 5
_ENTRY_POINT, _TYPE_INT, _TYPE_FLOAT, _TYPE_POINTER = 15, 21, 22, 32
_TYPE_FUNCTION, _FUNCTION, _FUNCTION_END = 33, 54, 56
_GLOBAL_STORAGE = (0, 5)  # constant and global
_MEMORY_MODEL, _OPENCL_64_BIT = 14, (2, 2)


class Interface(NamedTuple):
    #: Major and minor.
    version: tuple[int, int]
    #: Each kernel's parameters: POINTER, a scalar such as "int32" (signless), or OTHER.
    kernels: dict[str, tuple[str, ...]]


def read_interface(spirv: bytes) -> Interface:
    """Raises ValueError for what is not a whole module. A driver may exit the process instead."""
    words = struct.unpack_from(f"<{len(spirv) // 4}I", spirv)
    if len(spirv) % 4 or len(words) <= _HEADER_WORDS or words[0] != _MAGIC:
        raise ValueError("spirv is not a SPIR-V module")
    if words[1] & ~0xFF00 != 1 << 16 or words[4]:
        raise ValueError("spirv has a damaged header, or is not of version 1.x")
    try:
        kernels = _kernels(words)
    except (KeyError, IndexError):
        raise ValueError("spirv is a truncated or damaged SPIR-V module") from None
    return Interface((words[1] >> 16 & 255, words[1] >> 8 & 255), kernels)


def _instructions(words: tuple[int, ...]) -> Iterator[tuple[int, tuple[int, ...]]]:
    at, opcode = _HEADER_WORDS, 0
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        if length == 0 or at + length > len(words):
            raise IndexError(at)
        yield opcode, words[at + 1 : at + length]
        at += length
    if opcode != _FUNCTION_END:
        raise IndexError(at)


def _kernels(words: tuple[int, ...]) -> dict[str, tuple[str, ...]]:
    entries: dict[str, int] = {}
    types: dict[int, str] = {}
    signatures: dict[int, tuple[str, ...]] = {}
    for opcode, operands in _instructions(words):
        if opcode == _MEMORY_MODEL and operands != _OPENCL_64_BIT:
            raise ValueError("spirv must hold 64-bit OpenCL kernels, not shaders or 32-bit ones")
        if opcode == _ENTRY_POINT:
            text = b"".join(word.to_bytes(4, "little") for word in operands[2:])
            entries[text.partition(b"\0")[0].decode(errors="replace")] = operands[1]
        elif opcode in (_TYPE_INT, _TYPE_FLOAT):
            types[operands[0]] = f"{'int' if opcode == _TYPE_INT else 'float'}{operands[1]}"
        elif opcode == _TYPE_POINTER and operands[1] in _GLOBAL_STORAGE:
            types[operands[0]] = POINTER
        elif opcode == _TYPE_FUNCTION:
            signatures[operands[0]] = tuple(types.get(each, OTHER) for each in operands[2:])
        elif opcode == _FUNCTION:
            signatures[operands[1]] = signatures[operands[3]]
    return {name: signatures[function] for name, function in entries.items()}
