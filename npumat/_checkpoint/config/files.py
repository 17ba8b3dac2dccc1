"""Finds a model's quantisation configs, and decides which layers each one describes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from npumat._checkpoint.config.methods import ALIASES, METHODS, Layers, Lookup
from npumat._checkpoint.config.section import Section, Statement
from npumat._checkpoint.config.settings import Settings
from npumat._checkpoint.json_files import read_json
from npumat._checkpoint.tensors import Tensor

#: The words that mark a part of a model, in the keys of its config and the names of its layers.
Part = frozenset[str]

_WHOLE: Part = frozenset()
_KEYS = ("quantization_config", "compression_config", "quantization")
#: The language model is the bulk of a model, so its config counts as the whole one's.
_IDLE_WORDS = {"config", "cfg", "model", "text", "llm", "lm", "language", ""}
_SYNONYMS = {"visual": "vision", "vit": "vision", "image": "vision"}
_DEEPEST = 4

#: Files beside config.json, each with the methods that write it. The first is its default.
_SIDE_FILES = {
    "quantize_config.json": ("gptq", "awq", "auto-round"),
    "quant_config.json": ("awq", "gptq", "auto-round"),
    "quantization_config.json": ("", *METHODS),
    "hf_quant_config.json": ("modelopt",),
}
_DESCRIPTION = re.compile(r"quant_model_description(_\w+)?\.json")
#: A side file with none of these belongs to another program, such as ONNX Runtime.
_SIDE_KEYS = "quant_method quant_algo bits w_bit group_size q_group_size desc_act sym rotation"
_SIDE_KEYS += " format checkpoint_format is_marlin_format zero_point version"
#: Keys that tell the method of a config that does not name it.
_TELLING_KEYS = {
    "quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
    "qformat_weight": "mistral",
    "model_quant_type": "ascend",
}


class Config(NamedTuple):
    """The configs of a model's parts, the most specific first. It is empty if there are none."""

    parts: tuple[tuple[Part, Lookup], ...] = ()
    maybe_swizzled: bool = False

    def settings(self, layer: str) -> Settings:
        """Raises ValueError if the layer's own settings are ones that we cannot follow."""
        words = _leading_words(layer)
        found = next((lookup(layer) for part, lookup in self.parts if part <= words), Settings())
        return found._replace(maybe_swizzled=self.maybe_swizzled)


def read_config(folder: Path, tensors: Mapping[str, Tensor], *, has_codes: bool) -> Config:
    """The config of these tensors. Side files matter only to a checkpoint that has codes."""
    layers = {name.rpartition(".")[0] for name in tensors}
    # MLX's config names no method, and a shard may hold a layer's codes without its scales.
    mlx = any(
        x.type == "U32" or f"{name.removesuffix('weight')}scales" in tensors
        for name, x in tensors.items()
        if x.type in ("U32", "I32") and name.rpartition(".")[2] == "weight"
    )
    found = list(_nested(_read(folder / "config.json"), _WHOLE, mlx))
    if has_codes and not found:
        with suppress(ValueError):  # Mistral's name for its config, but also many a program's
            found = list(_nested(_read(folder / "params.json"), _WHOLE, mlx))
    parts = _by_part(found, layers)
    default = "mlx" if mlx and found else ""
    if has_codes:
        beside, default = _side_files(folder, parts.get(_WHOLE, []), default)
        parts[_WHOLE] = parts.get(_WHOLE, []) + beside
    ordered = sorted((part for part in parts if parts[part]), key=len, reverse=True)
    return Config(tuple((part, _of_part(part, parts[part], default, layers)) for part in ordered))


def _read(path: Path) -> Statement:
    return Statement(path, "the file", read_json(path) if os.path.lexists(path) else {})


def _words(name: str) -> Part:
    words = re.split("[._]", name.lower())
    return frozenset(_SYNONYMS.get(word, word) for word in words) - _IDLE_WORDS


def _leading_words(layer: str) -> Part:
    return _words(".".join(layer.split(".", 3)[:3]))


def _nested(
    holder: Statement, part: Part, mlx: bool, depth: int = 0
) -> Iterator[tuple[Part, Statement]]:
    """The configs in an object and in those inside it, each with the part that holds it."""
    for key, value in holder.object().items():
        inner = Statement(holder.path, key, value)
        if (name := key.strip().lower()) not in _KEYS:
            if isinstance(value, dict) and depth < _DEEPEST:
                yield from _nested(inner, part | _words(key), mlx, depth + 1)
        elif name != "quantization":
            if value is not None and list(Section([inner])):
                yield part, inner
        # Models use this key for other things too, such as the codebooks of an audio codec.
        elif isinstance(value, dict) and value:
            if mlx or _method(section := Section([inner]), ""):
                yield part, inner
            elif section.stated("bits"):
                section.refuse_changes()


def _by_part(found: list[tuple[Part, Statement]], layers: Layers) -> dict[Part, list[Statement]]:
    """A config whose part no layer's name shows could be any layer's, so it joins the whole's."""
    shown = {_leading_words(layer) for layer in layers} if any(x for x, _ in found) else set()
    parts: dict[Part, list[Statement]] = {}
    for part, config in found:
        known = part in parts or any(part <= words for words in shown)
        parts.setdefault(part if known else _WHOLE, []).append(config)
    return parts


def _side_files(folder: Path, main: list[Statement], default: str) -> tuple[list[Statement], str]:
    """The side files that speak of this model, and the method to assume if nothing names one."""
    method = default or _method(Section(main), "")
    names = [name for name in sorted(os.listdir(folder)) if _DESCRIPTION.fullmatch(name)]
    found = [_read(folder / name) for name in names]
    if found:
        found.append(Statement(found[0].path, "the file", {"quant_method": "ascend"}))
    for name, methods in _SIDE_FILES.items():
        side = _read(folder / name)
        if name == "hf_quant_config.json" and isinstance(side.value.get("quantization"), dict):
            side = side._replace(value=side.value["quantization"])
        section = Section([side])
        fits = section.stated("quant_method") or method in methods or (methods[0] and not method)
        if fits and section.stated(_SIDE_KEYS):
            found.append(side)
            method = method or _method(section, methods[0])
    return found, method


def _method(section: Section, default: str) -> str:
    def parse(statement: Statement) -> str:
        return ALIASES.get(str(statement.value).lower()) or statement.word(METHODS)

    told = next((method for key, method in _TELLING_KEYS.items() if section.stated(key)), default)
    return section.read("quant_method", parse, told)


def _of_part(part: Part, configs: list[Statement], default: str, layers: Layers) -> Lookup:
    """A part's config that we cannot follow is an error only for that part's quantised layers."""
    Section(configs).refuse_changes()  # these bear on float weights too
    try:
        return _lookup(configs, default, layers)
    except ValueError as error:
        if part == _WHOLE:
            raise
        return partial(_refuse, str(error))


def _refuse(message: str, layer: str) -> NoReturn:
    raise ValueError(message)


def _lookup(configs: list[Statement], default: str, layers: Layers) -> Lookup:
    section = Section(configs)
    if default == "mlx":
        # A conversion to MLX can leave behind the config of the model that it started from.
        own = [config for config in configs if not Section([config]).stated("quant_method")]
        section = Section(own) if own else section
    if not (method := _method(section, default)):
        Statement(configs[0].path, "quant_method", None).refuse(", ".join(METHODS))
    return METHODS[method](section, layers)
