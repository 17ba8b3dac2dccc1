"""Small GGUF files, written by the gguf package."""

import gguf
import numpy as np

TYPES = gguf.GGMLQuantizationType
#: Where each type's block has its float16 factors.
HALVES = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "MXFP4": [],
}


def random_blocks(type, shape):
    """The bytes of a tensor: any codes, under moderate scales of either sign."""
    length, size = gguf.GGML_QUANT_SIZES[TYPES[type]]
    rng = np.random.default_rng(shape)
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // length, size), np.uint8)
    for place in HALVES.get(type, []):
        halves = rng.normal(0, 0.01, (*blocks.shape[:-1], 1)).astype(np.float16)
        blocks[..., place : place + 2] = halves.view(np.uint8)
    if type == "MXFP4":
        blocks[..., 0] = rng.integers(120, 130, blocks.shape[:-1])
    return blocks.reshape(*shape[:-1], shape[-1] // length * size)


def write_gguf(path, tensors, add=None, **options):
    """A tensor is an array, or a type and its bytes. `add` gets the writer, to add metadata."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if add:
        add(writer)
    for name, value in tensors.items():
        type, array = value if isinstance(value, tuple) else (None, value)
        writer.add_tensor(name, array, raw_dtype=type and TYPES[type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


METADATA = {
    "uint8": 255,
    "int8": -128,
    "uint16": 65535,
    "int16": -2,
    "uint32": 2**32 - 1,
    "int32": -3,
    "uint64": 2**64 - 1,
    "int64": -(2**63),
    "float32": 0.5,
    "float64": 0.1,
    "bool": True,
    "string": "naïve\n",
}
ARRAYS = {"tokens": ["a", "", "▁日本"], "numbers": [1, -2], "nested": [["x"], ["y", "z"]]}


def add_every_kind_of_value(writer):
    for kind, value in METADATA.items():
        getattr(writer, f"add_{kind}")(kind, value)
    for key, values in ARRAYS.items():
        writer.add_array(key, values)
