"""Model folders of one layer or a few, packed here bit by bit and without npumat's help."""

import json

import numpy as np
import pytest

import npumat as nm
from npumat._checkpoint.tensors import TYPE_NAMES
from npumat._dtypes import by_name
from tests.npumat.checkpoint.samples import file_bytes

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def integers(shape, stop, start=0):
    return np.random.default_rng([stop, *shape]).integers(start, stop, shape)


def powers(shape):
    """Scales that keep every product exact."""
    return np.float32(2.0 ** integers(shape, 3, -3))


def e4m3(values):
    return np.float32(values).astype(by_name("float8_e4m3fn"))


def e8m0(values):
    return np.float32(values).astype(by_name("float8_e8m0fnu"))


def bit_stream(codes, bits, dtype):
    """Each row's codes end to end, the lowest bit first."""
    each = (np.asarray(codes)[..., None] >> np.arange(bits) & 1).astype(np.uint8)
    return np.packbits(each.reshape(*each.shape[:-2], -1), axis=-1, bitorder="little").view(dtype)


def spread(scales, shape, height=1, width=None):
    """A scale for each element, from one for each block."""
    width = width or shape[-1] // scales.shape[-1]
    return scales.repeat(height, -2).repeat(width, -1)[..., : shape[-2], : shape[-1]]


def within(module, tensors):
    return {f"{module}.{role}": x for role, x in tensors.items()}


def gptq_layer(module="l", bits=4, size=32, version=1, zeros=None, length=64):
    """Its tensors and its values."""
    shape, groups = (32, length), -(-length // size)
    codes, scales = integers(shape, 2**bits), powers((32, groups))
    zeros = integers(scales.shape, 2**bits, 1) if zeros is None else np.full(scales.shape, zeros)
    tensors = {
        "qweight": bit_stream(codes, bits, np.int32).T,
        "qzeros": bit_stream(zeros.T - (version == 1), bits, np.int32),
        "scales": scales.T.astype(np.float16),
    }
    values = (codes - spread(zeros, shape, width=size)) * spread(scales, shape, width=size)
    return within(module, tensors), values


def write_model(folder, tensors, config=None, metadata=None, **files):
    """`config` is the quantization_config. Each keyword is the stem of a JSON file to write."""
    header, size = {"__metadata__": metadata} if metadata else {}, 0
    for name, x in tensors.items():
        offsets = [size, size := size + x.nbytes]
        header[name] = {
            "dtype": TYPE_NAMES[x.dtype.name],
            "shape": x.shape,
            "data_offsets": offsets,
        }
    data = b"".join(x.tobytes() for x in tensors.values())
    (folder / "model.safetensors").write_bytes(file_bytes(header, data))
    if config is not None:
        files["config"] = {"quantization_config": config}
    if "whole" in files:
        files["config"] = files.pop("whole")
    for stem, contents in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(contents))
    return folder


def load_model(folder, tensors, config=None, **files):
    """As `write_model`, where `whole` is all of config.json."""
    return nm.load(write_model(folder, tensors, config, **files))


def assert_values(weight, values, format=None):
    """`format` is None for a plain array of float32."""
    assert getattr(weight, "format", None) == format
    found = weight.dequantize() if format else weight
    assert (found.dtype, found.shape) == (np.float32, np.shape(values))
    np.testing.assert_array_equal(found, values)


def assert_refused(tensors, message, name="l.weight"):
    assert name in tensors
    with pytest.raises(ValueError, match=rf"cannot read '{name}'.*{message}.*raw=True"):
        tensors[name]
