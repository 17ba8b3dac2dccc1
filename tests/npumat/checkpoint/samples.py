"""Small checkpoints as the peers write them, made of golden tensors and without npumat's writer."""

import json
from typing import NamedTuple

import numpy as np

import npumat as nm
from npumat._dtypes import by_name
from npumat._quant.formats import MX_FORMATS
from tests.golden import arrays, cases, int4_weight

TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
TYPES |= {"int8": "I8", "int32": "I32", "int64": "I64", "uint8": "U8"}
NORM = {"norm.weight": np.arange(3, dtype=np.float16)}


class Sample(NamedTuple):
    config: dict
    tensors: dict
    #: The name of the one weight that the tensors stand for, and its values.
    name: str
    values: np.ndarray

    def write(self, folder, **changes):
        config = {"quantization_config": self.config | changes}
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        return write_file(folder / "model.safetensors", self.tensors | NORM).parent


def file_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def write_file(path, tensors):
    """Nothing is aligned, which the format allows."""
    header, data = {}, b""
    for name, x in tensors.items():
        offsets = [len(data), len(data) + x.nbytes]
        header[name] = {"dtype": TYPES[x.dtype.name], "shape": x.shape, "data_offsets": offsets}
        data += x.tobytes()
    path.write_bytes(file_bytes(header, data))
    return path


def write_shards(folder, tensors):
    """Two shards and their index. Neighbouring tensors land in different shards."""
    weight_map = {}
    for number in (1, 2):
        shard, names = f"model-0000{number}-of-00002.safetensors", list(tensors)[number - 1 :: 2]
        write_file(folder / shard, {name: tensors[name] for name in names})
        weight_map |= dict.fromkeys(names, shard)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return index


def compressed_config(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def from_golden(case):
    a, size = arrays(case), case.get("group_size")
    if case["layout"] == "gpt_oss_mxfp4":
        name = "mlp.experts.down_proj"
        tensors = {f"{name}_{part}": a[part] for part in ("blocks", "scales")}
        return Sample({"quant_method": "mxfp4"}, tensors, name, a["dequant"])
    if case["layout"] == "compressed_tensors":
        settings = {"strategy": case["strategy"], "symmetric": case["symmetric"]}
        config = compressed_config("pack-quantized", num_bits=4, group_size=size, **settings)
        parts, values = [name for name in a if name.startswith("weight_")], a["dequant"]
    else:
        config = {"quant_method": "awq", "version": "gemm", "zero_point": True}
        if case["layout"] == "gptq":
            config = {"quant_method": "gptq", "desc_act": case["desc_act"], "sym": case["sym"]}
        config |= {"bits": 4, "group_size": size}
        parts, values = sorted(a.keys() & {"qweight", "qzeros", "scales", "g_idx"}), a["dequant"].T
    return Sample(config, {f"fc.{part}": a[part] for part in parts}, "fc.weight", values)


def peer_samples():
    """One of each layout, by name."""
    layouts = {
        "awq": cases("int4", layout="awq_gemm", K=64, N=8),
        "gptq": cases("int4", layout="gptq", desc_act=True, K=96),
        "packed": cases("int4", layout="compressed_tensors", symmetric=False),
        "gpt-oss": cases("int4", layout="gpt_oss_mxfp4"),
    }
    samples = {name: from_golden(found[0]) for name, found in layouts.items()}

    def add(name, config, values, **parts):
        tensors = {f"fc.{role}": x for role, x in parts.items()}
        samples[name] = Sample(config, tensors, "fc.weight", values)

    codes = np.arange(-12, 12, dtype=np.int8).reshape(4, 6)
    scale, zero = np.float32([[1], [2], [4], [8]]), np.int8([[1], [0], [-1], [2]])
    config = compressed_config("int-quantized", num_bits=8, strategy="channel", symmetric=False)
    values = (codes - zero) * scale
    add("int8", config, values, weight=codes, weight_scale=scale, weight_zero_point=zero)
    fp8 = codes.astype(by_name("float8_e4m3fn"))
    config = compressed_config("float-quantized", num_bits=8, type="float", strategy="channel")
    add("fp8", config, codes * scale, weight=fp8, weight_scale=scale)
    config = {"quant_method": "fp8", "weight_block_size": [2, 4]}
    values = codes * np.kron(scale.reshape(2, 2), np.ones((2, 4), np.float32))[:, :6]
    add("fp8-blocks", config, values, weight=fp8, weight_scale_inv=scale.reshape(2, 2))
    for format, name in (("mxfp4_e2m1", "mxfp4-pack-quantized"), ("mxfp8_e4m3", "mxfp8-quantized")):
        a = arrays(cases("mx", op="quantize", format=format, input="normal")[0])
        config = compressed_config(name, num_bits=int(format[4]), type="float", group_size=32)
        data = {"weight_packed": a["packed"]} if "packed" in a else {"weight": a["codes"]}
        data = {role: x.view(fp8.dtype) if role == "weight" else x for role, x in data.items()}
        add(format, config, a["dequant"], **data, weight_scale=a["scale"])
    return samples


def our_arrays():
    """One of each kind that `save` stores. tests/data/checkpoint/version-1.safetensors has them."""
    x = (np.arange(3 * 9 * 35, dtype=np.float32).reshape(3, 9, 35) * 37 % 101 - 40) / 16
    half = x[0].astype(np.float16)
    return {
        **{format: nm.quantize(x[0, :2], format, axis=1) for format in MX_FORMATS},
        "experts": nm.quantize(x.swapaxes(1, 2), "mxfp4_e2m1", axis=1),
        "grouped.weight": nm.quantize(half, "int4", axis=1, group_size=16, symmetric=False),
        "channel.weight": nm.quantize(half.astype(by_name("bfloat16")), "int8", axis=0),
        "layer.weight": nm.quantize(x[:, :2, :3], "int4", axis=None, symmetric=False).T,
        "vector": nm.quantize(x[0, 0], "int8", axis=0, group_size=8, symmetric=False),
        "shuffled.weight": int4_weight(cases("int4", layout="gptq", desc_act=True, K=96)[0])[:3],
    }
