"""Reads a GGUF header: counts, metadata, then a record for each tensor.

The gguf package (0.19) makes an array for every token, so it takes seconds to open a model.
"""

from __future__ import annotations

import math
from bisect import bisect_right

from npumat._checkpoint.gguf.metadata import MOST_ITEMS, Cursor, Metadata
from npumat._checkpoint.gguf.types import BY_NUMBER
from npumat._checkpoint.json_files import is_shape
from npumat._checkpoint.mapped_file import MappedFile
from npumat._checkpoint.messages import quoted
from npumat._checkpoint.tensors import File, Tensor, check_coverage

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MOST_AXES = 32


def read_gguf(file: MappedFile) -> File:
    """Checks the header. No tensor is read."""
    cursor = Cursor(file, len(MAGIC))
    _check_version(file, *cursor.numbers("I"))
    tensor_count, key_count = cursor.numbers("Q", 2)
    if max(tensor_count, key_count) > MOST_ITEMS:
        claim = f"claims {tensor_count:,} tensors and {key_count:,} keys"
        raise cursor.error(f"{claim}, and the most allowed is {MOST_ITEMS:,} of each")
    metadata = Metadata(cursor, key_count)
    records = [_record(cursor, index) for index in range(tensor_count)]
    file.watch_header(cursor.position)

    alignment = metadata.count("general.alignment", 32)
    if alignment.bit_count() != 1:
        raise ValueError(f"{file.path}: general.alignment is {alignment}, not a power of two")
    base = cursor.position + -cursor.position % alignment
    starts = sorted(base + record.start for record in records)
    tensors: dict[str, Tensor] = {}
    for record in records:
        start, stop = base + record.start, base + record.stop
        if stop < start:  # its type is unknown, so it is taken to reach the next one
            following = bisect_right(starts, start)
            stop = starts[following] if following < len(starts) else max(file.size, start + 1)
        if record.name in tensors:
            cursor.subject = f"tensor {quoted(record.name)}"
            raise cursor.error("appears twice")
        tensors[record.name] = record._replace(start=start, stop=stop)
    check_coverage(file, list(tensors.values()), base, alignment)
    return File(file.path, tensors, metadata)


def _check_version(file: MappedFile, version: int) -> None:
    if version in (each << 24 for each in _VERSIONS):
        raise ValueError(f"{file.path} is big-endian GGUF; gguf-convert-endian converts it")
    if version not in _VERSIONS:
        raise ValueError(f"{file.path} is in version {version} of GGUF, and npumat reads 2 and 3")


def _record(cursor: Cursor, index: int) -> Tensor:
    """The next tensor, placed within the data. It stops at -1 if its size is unknown."""
    cursor.subject = f"tensor {index}"
    name = cursor.text()
    cursor.subject = f"tensor {quoted(name)}"
    [axes] = cursor.numbers("I")
    if axes > _MOST_AXES:
        raise cursor.error(f"has {axes:,} axes")
    shape = cursor.numbers("Q", axes)[::-1]  # GGUF lists the contiguous axis first
    [number], [start] = cursor.numbers("I"), cursor.numbers("Q")
    if not is_shape(list(shape)):
        raise cursor.error(f"has an impossible shape, {shape}")
    if number not in BY_NUMBER:
        stop = start if 0 in shape else -1
        return Tensor(name, f"type {number}", shape, start, stop, cursor.file)
    type = BY_NUMBER[number]
    if math.prod(shape[-1:]) % type.length:
        raise cursor.error(f"is {type.name} of shape {shape}, but a block has {type.length} values")
    size = math.prod(shape) // type.length * type.nbytes
    return Tensor(name, type.name, shape, start, start + size, cursor.file)
