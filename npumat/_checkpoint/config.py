"""Reads a model's quantisation config, and refuses the layouts that we would misread."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from npumat._checkpoint.json_files import read_json
from npumat._checkpoint.messages import RAW, brief

_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "naive-quantized",
    "float-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
)


class Config(NamedTuple):
    """The settings that the tensors do not show. An empty tuple means: infer from the shapes."""

    #: "awq", "gptq", "compressed-tensors", "fp8", "mxfp4", or None if there is no config.
    method: str | None = None
    bits: tuple[int, ...] = ()
    #: The sizes that some layer uses; None stands for one group.
    group_sizes: tuple[int | None, ...] = ()
    gptq_version: int = 1
    needs_g_idx: bool = False
    needs_zero_points: bool = False
    #: The rows and columns that share an FP8 scale.
    block: tuple[int, int] | None = None


class _Section:
    """A JSON object, read whatever the letter case and however its numbers are spelled."""

    def __init__(self, path: Path, name: str, values: Any) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{path}: {name} must be a JSON object, not {brief(values)}")
        self.path = path
        self.values = {key.strip().lower(): v for key, v in values.items() if v is not None}

    def section(self, key: str) -> _Section:
        return _Section(self.path, key, self.values.get(key, {}))

    def refuse(self, key: str, supported: str) -> NoReturn:
        raise ValueError(
            f"{self.path}: unsupported layout: {key} is {brief(self.values.get(key))}, and npumat "
            f"reads {supported}; {RAW}"
        )

    def word(self, key: str, choices: Collection[str], default: str) -> str:
        given = str(self.values.get(key, default)).strip().lower().replace("_", "-")
        found = [choice for choice in choices if choice.replace("_", "-") == given]
        return found[0] if found else self.refuse(key, ", ".join(choices))

    def flag(self, key: str, default: bool) -> bool:
        return self.word(key, ("true", "false", "1", "0"), str(default)) in ("true", "1")

    def integer(self, key: str, value: Any) -> int:
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, bool) and float(value).is_integer():
                return int(float(value))
        raise ValueError(f"{self.path}: {key} must be an integer, not {brief(value)}")

    def bits(self, keys: tuple[str, ...], choices: tuple[int, ...]) -> int:
        for key in keys:
            if key in self.values:
                bits = self.integer(key, self.values[key])
                return bits if bits in choices else self.refuse(key, " or ".join(map(str, choices)))
        return choices[0]

    def group_sizes(self, *keys: str) -> tuple[int | None, ...]:
        for key in keys:
            if key in self.values:
                size = self.integer(key, self.values[key])
                if size < 1 and size != -1:
                    raise ValueError(f"{self.path}: {key} must be positive or -1, not {size}")
                return (None if size == -1 else size,)
        return ()

    def block(self, key: str) -> tuple[int, int] | None:
        value = self.values.get(key)
        if value is None:
            return None
        sizes = value.lower().split("x") if isinstance(value, str) else value
        if isinstance(sizes, list) and len(sizes) == 2:
            rows, columns = (self.integer(key, size) for size in sizes)
            if min(rows, columns) > 0:
                return rows, columns
        raise ValueError(f"{self.path}: {key} must be two positive sizes, not {brief(value)}")


def read_config(folder: Path) -> Config:
    """From config.json, else from the file that AutoGPTQ or AutoAWQ leaves beside it."""
    main = _read(folder / "config.json")
    side_files = {"gptq": folder / "quantize_config.json", "awq": folder / "quant_config.json"}
    default = next((method for method, path in side_files.items() if os.path.lexists(path)), "")
    for holder in (main, main.section("text_config")):
        for key in ("quantization_config", "compression_config"):
            if (section := holder.section(key)).values:
                default = "compressed-tensors" if "config_groups" in section.values else default
                if (method := section.word("quant_method", _READERS, default)) in side_files:
                    section.values = _read(side_files[method]).values | section.values
                return _READERS[method](section)
    if default and (section := _read(side_files[default])).values:
        return _READERS[section.word("quant_method", _READERS, default)](section)
    return Config()


def _read(path: Path) -> _Section:
    return _Section(path, "the file", read_json(path) if os.path.lexists(path) else {})


def _awq(section: _Section) -> Config:
    for key in ("version", "format", "checkpoint_format"):
        section.word(key, ("gemm",), "gemm")
    if "llm" in str(section.values.get("backend")).lower():
        section.refuse("backend", "AutoAWQ's GEMM layout")
    bits = section.bits(("bits", "w_bit"), (4,))
    return Config("awq", (bits,), section.group_sizes("group_size", "q_group_size"))


def _gptq(section: _Section) -> Config:
    if section.flag("is_marlin_format", False):
        section.refuse("is_marlin_format", "gptq, gptq_v2")
    format = section.word("format", ("gptq", "gptq_v2"), "gptq")
    format = section.word("checkpoint_format", ("gptq", "gptq_v2"), format)
    bits, sizes = section.bits(("bits",), (4, 8)), section.group_sizes("group_size")
    shuffled = section.flag("desc_act", False) and not section.flag("static_groups", False)
    needs_g_idx = shuffled and sizes != (None,)
    config = Config("gptq", gptq_version=1 if format == "gptq" else 2, needs_g_idx=needs_g_idx)
    if section.values.get("dynamic"):  # some layers have settings of their own
        return config
    return config._replace(bits=(bits,), group_sizes=sizes)


def _compressed(section: _Section) -> Config:
    section.word("format", _COMPRESSED_FORMATS, "dense")
    section.section("sparsity_config").word("format", ("dense",), "dense")
    if section.values.get("transform_config"):
        section.refuse("transform_config", "weights that need no rotation")
    groups = section.section("config_groups")
    schemes = [groups.section(k) for k, v in groups.values.items() if not isinstance(v, list)]
    for scheme in schemes:
        scheme.word("format", _COMPRESSED_FORMATS, "dense")
    weights = [found for scheme in schemes if (found := scheme.section("weights")).values]
    sizes: list[int | None] = []
    for weight in weights:
        blocked = ("block",) if weight.word("type", ("int", "float"), "int") == "float" else ()
        weight.word("strategy", ("group", "channel", "tensor", *blocked), "group")
        sizes += weight.group_sizes("group_size") or [None]
    blocks = [block for weight in weights if (block := weight.block("block_structure"))]
    orders = [str(weight.values.get("actorder")).lower() for weight in weights]
    return Config(
        "compressed-tensors",
        bits=tuple(weight.bits(("num_bits",), (8, 4)) for weight in weights),
        group_sizes=tuple(sizes),
        needs_g_idx=bool(orders) and all(order in ("group", "dynamic", "true") for order in orders),
        needs_zero_points=bool(weights) and not any(w.flag("symmetric", True) for w in weights),
        block=blocks[0] if blocks else None,
    )


def _fp8(section: _Section) -> Config:
    return Config("fp8", block=section.block("weight_block_size"))


_READERS = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed,
    "mxfp4": lambda section: Config("mxfp4"),
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
}
