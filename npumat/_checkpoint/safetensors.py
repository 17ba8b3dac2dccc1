"""Reads safetensors: an 8-byte length, a JSON header, then the tensors' bytes.

The safetensors package (0.8) gives NumPy copies, not views of a mapped file, and fails on FP8.
"""

from __future__ import annotations

import math
import mmap
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npumat._checkpoint.json_files import (
    MOST_JSON_BYTES,
    brief,
    is_count,
    is_shape,
    open_file,
    parse_object,
)
from npumat._dtypes import Array, by_name
from npumat._quant.packing import unpack

#: Each type's dtype and bits. The order of the bits of the F6 types is not defined anywhere.
TYPES: dict[str, tuple[str | None, int]] = {
    "BOOL": ("bool", 8),
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F4": ("float4_e2m1fn", 4),
    "F6_E2M3": (None, 6),
    "F6_E3M2": (None, 6),
}
TYPE_NAMES = {dtype: name for name, (dtype, _) in TYPES.items() if dtype}

_PICKLE = "a pickle or a zip archive, which is never loaded; convert it to safetensors"
_OTHER_FILES = {
    b"PK\x03\x04": _PICKLE,
    **{bytes([0x80, protocol]): _PICKLE for protocol in (2, 3, 4, 5)},
    b"GGUF": "a GGUF file, not safetensors",
    b"\x93NUMPY": "a NumPy file, not safetensors",
    b"<": "an HTML or XML page (a failed download?), not safetensors",
}


class Tensor(NamedTuple):
    """Where a tensor lies in a mapped file."""

    name: str
    type: str
    shape: tuple[int, ...]
    start: int
    stop: int
    path: Path
    memory: mmap.mmap

    def raw(self) -> Array:
        """Its bytes, as a read-only view of the file."""
        if self.memory.size() < self.stop:  # touching the missing pages would kill the process
            raise ValueError(f"{self.path} has been truncated since it was opened")
        return np.frombuffer(self.memory, np.uint8, self.stop - self.start, self.start)

    def bits(self) -> Array:
        """A one-byte type as uint8, which needs no ml_dtypes."""
        return self.raw().reshape(self.shape)

    def array(self) -> Array:
        """Its values, read-only. All but F4, which is unpacked, are views of the file."""
        dtype, raw = TYPES[self.type][0], self.raw()
        if dtype is None:
            raise ValueError(f"{self.name} is {self.type}, whose packing safetensors leaves open")
        if self.type == "F4":
            pairs = raw.reshape(-1, math.gcd(raw.size, 4096))
            raw = unpack(pairs, "mxfp4_e2m1", 2 * pairs.shape[1])
            raw.flags.writeable = False
        return raw.view(by_name(dtype)).reshape(self.shape)


class File(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def read_file(path: Path) -> File:
    """Maps a file and checks its header. No tensor is read."""
    with open_file(path) as file:
        size = os.fstat(file.fileno()).st_size
        length = _header_length(path, file.read(9), size)
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    header = parse_object(memory[8 : 8 + length], f"the header of {path}", unique=True)
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError(f"{path}: __metadata__ must map names to text, not {brief(metadata)}")
    tensors = {
        name: Tensor(name, *_entry(f"{path}: tensor {name!r}", entry, 8 + length), path, memory)
        for name, entry in header.items()
    }
    _check_coverage(path, list(tensors.values()), 8 + length, size)
    return File(path, tensors, metadata)


def _header_length(path: Path, start: bytes, size: int) -> int:
    length = int.from_bytes(start[:8], "little")
    if size >= 8 and length <= min(size - 8, MOST_JSON_BYTES):
        return length
    if start[8:] != b"{":
        for magic, kind in _OTHER_FILES.items():
            if start.startswith(magic):
                raise ValueError(f"{path} is {kind}")
    if size < 8:
        raise ValueError(f"{path} is empty or truncated: it has only {size} bytes")
    raise ValueError(
        f"{path} is truncated or not safetensors: it has {size:,} bytes and claims a header of "
        f"{length:,} (the most allowed is {MOST_JSON_BYTES:,})"
    )


def _entry(what: str, entry: Any, base: int) -> tuple[str, tuple[int, ...], int, int]:
    if not isinstance(entry, dict):
        raise ValueError(f"{what} must be a JSON object in the header, not {brief(entry)}")
    type, shape, offsets = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
    if not isinstance(type, str) or type not in TYPES:
        raise ValueError(f"{what} has an unknown dtype, {brief(type)}")
    if shape is None or not is_shape(shape):
        raise ValueError(f"{what} has an impossible shape, {brief(shape)}")
    if not (isinstance(offsets, list) and len(offsets) == 2 and all(map(is_count, offsets))):
        raise ValueError(f"{what} has impossible data_offsets, {brief(offsets)}")
    bits = math.prod(shape) * TYPES[type][1]
    if bits != 8 * (offsets[1] - offsets[0]):
        raise ValueError(
            f"{what} is {type} of shape {shape}, which takes {bits / 8:,.15g} bytes, "
            f"but its data_offsets are {offsets}"
        )
    return type, tuple(shape), base + offsets[0], base + offsets[1]


def _check_coverage(path: Path, tensors: list[Tensor], position: int, size: int) -> None:
    """The format has each byte after the header belong to exactly one tensor."""
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.stop)):
        if tensor.stop > size:
            raise ValueError(
                f"{path} is truncated, or its header is wrong: it has {size:,} bytes, "
                f"but tensor {tensor.name!r} ends at byte {tensor.stop:,}"
            )
        if tensor.start != position:
            fault = "overlaps another" if tensor.start < position else "follows a gap"
            raise ValueError(f"{path}: the header is wrong: tensor {tensor.name!r} {fault}")
        position = tensor.stop
    if position != size:
        raise ValueError(f"{path} has {size - position:,} bytes that its header does not describe")
