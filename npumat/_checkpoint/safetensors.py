"""Reads safetensors: an 8-byte length, a JSON header, then the tensors' bytes.

The safetensors package (0.8) gives NumPy copies, not views of a mapped file, and fails on FP8.
"""

from __future__ import annotations

import math
import re
from typing import Any

from npumat._checkpoint.json_files import is_count, is_shape, parse_object
from npumat._checkpoint.mapped_file import MOST_HEADER_BYTES, MappedFile
from npumat._checkpoint.messages import brief, quoted
from npumat._checkpoint.tensors import TYPES, File, Tensor, check_coverage

#: What a file is, by how it starts.
_OTHER_FILES = {
    rb"PK\x03\x04|\x80[\x02-\x05]": "a pickle or a zip archive, which is never loaded",
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": "an ONNX model",
    rb"GGUF": "a GGUF file under another name; pass that file itself",
    rb"RKNN": "a compiled RKNN model",
    rb"lmgg|fmgg|tjgg": "in the GGML format that came before GGUF",
    rb"\x93NUMPY": "a NumPy file",
    rb"<": "an HTML or XML page (a failed download?)",
}


def read_safetensors(file: MappedFile) -> File:
    """Checks the header. No tensor is read."""
    path, end = file.path, 8 + _header_length(file)
    file.watch_header(end)
    header = parse_object(file.memory[8:end], f"the header of {path}", unique=True)
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError(f"{path}: __metadata__ must map names to text, not {brief(metadata)}")
    tensors = {
        name: Tensor(name, *_entry(f"{path}: tensor {quoted(name)}", entry, end), file)
        for name, entry in header.items()
    }
    check_coverage(file, list(tensors.values()), end)
    return File(path, tensors, metadata)


def _header_length(file: MappedFile) -> int:
    start = file.memory[:9]
    length = int.from_bytes(start[:8], "little")
    if length <= min(file.size - 8, MOST_HEADER_BYTES):
        return length
    if start[8:] != b"{":
        for magic, kind in _OTHER_FILES.items():
            if re.match(magic, start):
                raise ValueError(f"{file.path} is {kind}; npumat reads safetensors and GGUF")
    raise ValueError(
        f"{file.path} is truncated, or not safetensors or GGUF: it has {file.size:,} bytes and "
        f"claims a header of {length:,} (the most allowed is {MOST_HEADER_BYTES:,})"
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
