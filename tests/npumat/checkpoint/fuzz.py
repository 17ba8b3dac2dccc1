"""Feeds the reader damaged checkpoints: python -m tests.npumat.checkpoint.fuzz --seconds 600

Each must load, or raise a ValueError or OSError that names its file, quickly, without a warning
and under a cap on memory. A failure prints its case number; --first N --cases 1 repeats it.
"""

import argparse
import faulthandler
import itertools
import json
import math
import random
import re
import resource
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import npumat as nm
from npumat._checkpoint.tensors import TYPES
from tests.npumat.checkpoint.gguf_files import (
    HALVES,
    add_every_kind_of_value,
    random_blocks,
    write_gguf,
)
from tests.npumat.checkpoint.models import GPTQ, e4m3, gptq_layer, powers, within, write_model
from tests.npumat.checkpoint.samples import file_bytes, our_arrays, peer_samples, write_shards
from tests.operands import CODED, coded

NUMBERS = [0, 1, 2, 3, 4, 7, 8, 16, 32, 33, -1, -2, 2**31, 2**32, 2**59, 2**63, 2**64, 10**400]
WORDS = ["", "\0", "\ud800", "x" * 5000, "gptq", "awq", "fp8", "int4", "int8", "mxint8", *TYPES]
ODD = [None, True, False, 0.5, 4.0, math.inf, math.nan, [], {}, [[]], [0], [1, 1], {"a": 1}]


def write_safetensors(folders):
    for sample in peer_samples().values():
        for sharded in (False, True):
            sample.write(folder := next(folders))
            if sharded:
                (folder / "model.safetensors").unlink()
                write_shards(folder, sample.tensors)
    ours = our_arrays() | {format: coded(format, (2, 35)) for format in CODED}
    for name, array in ours.items():
        nm.save(next(folders) / "model.safetensors", {name: array})


def write_layouts(folders):
    """The layouts that have no golden sample, with their configs."""

    def write(layer, config=None, **files):
        write_model(next(folders), within("l", layer), config, **files)

    one, scales = np.float32([0.5]), powers((2, 2))
    fp4, fp8, int8 = np.ones((2, 16), "u1"), e4m3(np.ones((2, 4))), np.ones((2, 4), "i1")
    own = {"l": {"quant_algo": "NVFP4", "group_size": 16}}
    mixed = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": own}}
    write(
        {"weight": fp4, "weight_scale": e4m3(scales), "weight_scale_2": one}, hf_quant_config=mixed
    )
    groups = {"a": {"targets": ["re:l.*"], "weights": {"type": "float", "num_bits": 4}}}
    packed = {"weight_packed": fp4, "weight_scale": e4m3(scales), "weight_global_scale": one}
    write(packed, {"config_groups": groups})
    mlx = {"bits": 4, "group_size": 32, "l": {"bits": 3, "group_size": 32}}
    words = np.ones((2, 6), "u4")
    write({"weight": words, "scales": scales, "biases": scales}, whole={"quantization": mlx})
    static = {"weight": int8, "deq_scale": np.int64([0x3C000000] * 2), "input_scale": one}
    write(static, quant_model_description={"l.weight": "W8A8"})
    dynamic = {"weight": int8, "weight_scale": scales, "weight_offset": 0 * scales}
    write(dynamic, quant_model_description={"l.weight": "W8A8_DYNAMIC"})
    mistral = {"quantization": {"qformat_weight": "fp8_e4m3"}}
    write({"weight": fp8, "qscale_weight": one}, params=mistral)
    blocks = {"quant_method": "fp8", "weight_block_size": [1, 2]}
    write({"up": fp8[None], "up_scale_inv": scales[None]}, blocks)
    write({"weight": fp4, "scale": np.uint8([[127], [128]])}, blocks)
    for overrides in ({"dynamic": {"+:(l|m)$": {"bits": 8}}}, {"extra_config": {"l": {"bits": 8}}}):
        method = {"quant_method": "auto-round"} if "extra_config" in overrides else {}
        nested = {"text_config": {"quantization_config": GPTQ | method | overrides}}
        write_model(next(folders), gptq_layer(bits=8)[0], whole=nested)


def write_ggufs(folders):
    for type in (*HALVES, "Q2_K"):
        tensors = {"w": (type, random_blocks(type, (1, 256))), "b": np.ones((2, 3), np.float16)}
        write_gguf(next(folders) / "model.gguf", tensors, add_every_kind_of_value)
        write_gguf(next(folders) / "model.gguf", tensors, lambda w: w.add_custom_alignment(8))
        write_gguf(next(folders) / "model.gguf", tensors, split_max_tensors=1)


WRITERS = {"safetensors": write_safetensors, "layouts": write_layouts, "gguf": write_ggufs}


def corpus(root, kinds):
    """Checkpoints, each as the contents of its files by name."""
    folders = (Path(tempfile.mkdtemp(prefix=f"{i:03}", dir=root)) for i in itertools.count())
    for kind in kinds:
        WRITERS[kind](folders)
    return [{f.name: f.read_bytes() for f in sorted(p.iterdir())} for p in sorted(root.iterdir())]


def change_value(rng, value):
    """Replaces, drops or adds something, somewhere inside a JSON value."""
    if isinstance(value, str) and value.startswith("{") and rng.random() < 0.95:
        return json.dumps(change_value(rng, json.loads(value)))
    if not (value and isinstance(value, (dict, list))) or rng.random() < 0.05:
        alike = WORDS if isinstance(value, str) else NUMBERS
        return json.loads(json.dumps(rng.choice(alike if rng.random() < 0.6 else ODD)))
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    elif isinstance(value, list) and rng.random() < 0.2:
        value.insert(key, rng.choice(NUMBERS))
    else:
        value[key] = change_value(rng, value[key])
    return value


def change_tensor(rng, header, data):
    """Another type, shape or contents for one tensor, in a file that stays well formed."""
    entries = [entry for name, entry in header.items() if name != "__metadata__"]
    victim, rebuilt = rng.choice(entries), b""
    for entry in entries:
        contents = data[slice(*entry["data_offsets"])]
        if entry is victim:
            if rng.random() < 0.3:
                entry["dtype"] = rng.choice(list(TYPES))
            elif rng.random() < 0.7:
                sizes = [*entry["shape"], 0, 1, 1, 2, 8, 16]
                entry["shape"] = rng.choices(sizes, k=rng.randrange(4))
            if 0 in entry["shape"] and rng.random() < 0.5:
                entry["shape"].insert(rng.randrange(2), 2**40)
            contents = rng.randbytes(math.prod(entry["shape"]) * TYPES[entry["dtype"]][1] // 8)
        entry["data_offsets"] = [len(rebuilt), len(rebuilt) + len(contents)]
        rebuilt += contents
    return file_bytes(header, rebuilt)


def change_fields(rng, contents):
    """Writes numbers over a binary file, mostly over small ones: counts, sizes and types."""
    changed = bytearray(contents)
    fields = [match.start() for match in re.finditer(rb"(?s)(?=.\0\0\0)", contents)]
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.choice(fields) if rng.random() < 0.8 else rng.randrange(len(contents))
        size = rng.choice([1, 4, 8])
        number = rng.choice(NUMBERS) if rng.random() < 0.6 else rng.randrange(45)
        changed[start : start + size] = (number % 256**size).to_bytes(size, "little")
    return bytes(changed)


def change_file(rng, name, contents):
    kind = rng.random()
    if kind < 0.2:
        start = rng.randrange(min(len(contents), rng.choice([9, 500, 10**6])))
        stop = start + rng.choice([0, 1, 1, 1, 8, len(contents)])
        return contents[:start] + rng.randbytes(rng.choice([0, 1, 1, 1, 8])) + contents[stop:]
    if name.endswith(".gguf"):
        return change_fields(rng, contents)
    if name.endswith(".json"):
        return json.dumps(change_value(rng, json.loads(contents))).encode()
    end = 8 + int.from_bytes(contents[:8], "little")
    header, data = json.loads(contents[8:end]), contents[end:]
    if kind < 0.6:
        return change_tensor(rng, header, data)
    return file_bytes(change_value(rng, header), data)


def unless_refused(work, folder):
    """Its result, or None. A refusal must name a file, briefly and in printable text."""
    try:
        return work()
    except (ValueError, OSError) as error:
        if not (str(folder) in str(error) and str(error).isprintable() and len(str(error)) < 2000):
            raise
        return None


def survives(folder):
    """Whether all of it loaded. What loads must decode."""
    checkpoint = unless_refused(lambda: nm.load(folder), folder)
    if checkpoint is None:
        return False
    dict(checkpoint.metadata)
    values = [unless_refused(partial(checkpoint.get, name), folder) for name in checkpoint]
    for value in values:
        if hasattr(value, "dequantize"):
            assert value.T.dequantize().shape == value.T.codes.shape
    return all(value is not None for value in values)


def run_case(number, checkpoints, folder):
    rng = random.Random(number)
    files = dict(rng.choice(checkpoints))
    for name in rng.sample(list(files), min(len(files), rng.choice([1, 1, 1, 2]))):
        files[name] = None if rng.random() < 0.02 else change_file(rng, name, files[name])
    for path in folder.iterdir():
        path.unlink()
    for name, contents in files.items():
        if contents is not None:
            (folder / name).write_bytes(contents)
    faulthandler.dump_traceback_later(60, exit=True)
    try:
        return survives(folder)
    except BaseException:
        print(f"case {number} failed")
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()


def cap_memory(megabytes):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + megabytes * 2**20,) * 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--cases", type=int, default=10**12)
    parser.add_argument("--only", choices=WRITERS)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--megabytes", type=int, default=256, help="beyond what start-up maps")
    args = parser.parse_args()
    warnings.simplefilter("error")
    with tempfile.TemporaryDirectory() as root:
        checkpoints = corpus(Path(root), [args.only] if args.only else WRITERS)
        (folder := Path(root, "case")).mkdir()
        cap_memory(args.megabytes)
        start, count, loaded = time.monotonic(), 0, 0
        while count < args.cases and time.monotonic() - start < args.seconds:
            loaded += run_case(args.first + count, checkpoints, folder)
            count += 1
    seconds = time.monotonic() - start
    print(f"{count} cases in {seconds:.0f} s: {loaded} loaded, {count - loaded} refused, 0 failed")


if __name__ == "__main__":
    main()
