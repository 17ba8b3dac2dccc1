"""The tensors of a file, as they are stored."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from npumat._checkpoint.mapped_file import MappedFile
from npumat._checkpoint.messages import quoted
from npumat._dtypes import Array, by_name
from npumat._quant.packing import unpack

#: Each type's dtype and bits, by its name in safetensors. Nothing defines the bit order of F6.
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


class Tensor(NamedTuple):
    """Where a tensor lies in a mapped file."""

    name: str
    #: One of TYPES or, in GGUF, a type of blocks.
    type: str
    shape: tuple[int, ...]
    start: int
    stop: int
    file: MappedFile

    @property
    def path(self) -> Path:
        return self.file.path

    def raw(self) -> Array:
        """Its bytes, as a read-only view of the file."""
        return self.file.view(self.start, self.stop)

    def bits(self) -> Array:
        """A one-byte type as uint8, which needs no ml_dtypes."""
        return self.raw().reshape(self.shape)

    def array(self) -> Array:
        """Its values, read-only. All but F4, which is unpacked, are views of the file."""
        dtype, raw = TYPES[self.type][0], self.raw()
        if dtype is None:
            name = quoted(self.name)
            raise ValueError(f"{name} is {self.type}, whose packing safetensors leaves open")
        if self.type == "F4":
            pairs = raw.reshape(-1, math.gcd(raw.size, 4096))
            raw = unpack(pairs, "mxfp4_e2m1", 2 * pairs.shape[1])
            raw.flags.writeable = False
        return raw.view(by_name(dtype)).reshape(self.shape)


class File(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]
    metadata: Mapping[str, Any]


def check_coverage(file: MappedFile, tensors: list[Tensor], start: int, alignment: int = 1) -> None:
    """Each byte from `start` must belong to exactly one tensor, or pad one to the `alignment`."""
    path, size, position = file.path, file.size, start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.stop)):
        if tensor.stop > size:
            raise ValueError(
                f"{path} is truncated, or its header is wrong: it has {size:,} bytes, "
                f"but tensor {quoted(tensor.name)} ends at byte {tensor.stop:,}"
            )
        if tensor.start != position:
            fault = "overlaps another" if tensor.start < position else "follows a gap"
            raise ValueError(f"{path}: the header is wrong: tensor {quoted(tensor.name)} {fault}")
        position = tensor.stop + -tensor.stop % alignment
    if position < size:
        raise ValueError(f"{path} has {size - position:,} bytes that its header does not describe")
