"""Reads each writer's config into the settings of its layers.

What holds for the whole model is checked at once. What is wrong with one layer's own settings is
raised when they are asked for, so that the other layers still load.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from npumat._checkpoint.config.patterns import Rules
from npumat._checkpoint.config.section import Section, Statement, contradiction
from npumat._checkpoint.config.settings import Settings
from npumat._checkpoint.messages import quoted

#: From the name of a layer, such as model.layers.0.mlp.up_proj, its settings.
Lookup = Callable[[str], Settings]
#: The names of all the checkpoint's layers.
Layers = Collection[str]

_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "naive-quantized",
    "float-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
)
#: How each of AutoRound's packing formats stores integer layers.
_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
    **dict.fromkeys(("auto_round:mlx", "mlx"), "mlx-affine"),
    **{f"auto_round:{name}": "" for name in ("llm_compressor", "fp8", "fp8_static", "fake")},
}
_AUTO_ROUND_TYPES = {
    **dict.fromkeys(("int", "int_sym", "int_asym", "int4", "int8"), "int"),
    **dict.fromkeys(("fp", "fp8", "fp8_sym", "fp8_e4m3", "fp8_e5m2"), "fp8"),
    **dict.fromkeys(("mx_fp", "mx_fp4", "mx_fp8", "mx_fp_rceil", "nv_fp", "nv_fp4"), "ct-float"),
}
_MODELOPT_ALGORITHMS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), "modelopt-fp8"),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), "modelopt-nvfp4"),
    "MXFP8": "mxfp8",
}
#: The bits and the group size that each of MLX's modes has by default.
_MLX_MODES = {"affine": (4, 64), "mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}
_MSMODELSLIM_TYPES = ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "FLOAT")


def _sizes(section: Section, scheme: str) -> Settings:
    return Settings(
        (scheme,),
        bits=(section.read("bits w_bit wbits", Statement.integer, 4),),
        group_sizes=section.read("group_size q_group_size", Statement.group_size, ()),
        symmetric=section.flag("sym", None),
    )


def _awq(section: Section) -> Settings:
    section.word("version format checkpoint_format", ("gemm",), "gemm")
    for backend in section.stated("backend"):
        if "llm" in str(backend.value).lower():
            backend.refuse("AutoAWQ's GEMM layout")
    section.word("pack_method", ("reorder",), None)  # Quark can pack in plain order
    settings = _sizes(section, "awq")
    # Early AWQ files of GPTQModel have its default `sym: true` beside real zero points.
    if (zero_points := section.flag("zero_point", None)) is None or settings.symmetric is False:
        return settings
    return settings._replace(symmetric=not zero_points)


def _gptq(section: Section) -> Settings:
    for marlin in section.stated("is_marlin_format"):
        if marlin.flag():
            marlin.refuse("gptq, gptq_v2")
    format = section.word("format checkpoint_format", ("gptq", "gptq_v2"), "gptq")
    settings = _sizes(section, "gptq")._replace(gptq_version=1 if format == "gptq" else 2)
    shuffled = section.flag("desc_act", False) and not section.flag("static_groups", False)
    return settings._replace(needs=("g_idx",) * (shuffled and settings.group_sizes != (None,)))


def _fp8(section: Section) -> Settings:
    # Only GPTQModel states the semantics. Its weight_scale_inv is the reciprocal of the others'.
    divides = section.word("weight_scale_semantics", ("inverse",), None) is not None
    blocks = section.read("weight_block_size", Statement.block, ())
    return Settings(("fp8",), blocks=blocks, divides=divides)


def _fbgemm(section: Section) -> Settings:
    return _fp8(section)._replace(schemes=("fp8", "fbgemm"))


def _mistral(section: Section) -> Settings:
    section.word("qformat_weight", ("fp8_e4m3",), None)
    if section.word("qscheme_weight", ("tensor", "block"), "tensor") == "tensor":
        return Settings(("fp8",))
    rows, columns = (
        section.read(f"block_size_{x}", Statement.group_size, ()) for x in ("out", "in")
    )
    blocks = tuple((n, k) for n in rows for k in columns if n and k)
    return Settings(("fp8",), blocks=blocks)


def _by_layer(section: Section, key: str) -> dict[str, Statement]:
    """An object whose keys are layers or patterns, which keep their letter case."""
    stated = [x for x in section.stated(key) if x.value and x.value is not True]
    for other in stated[1:]:
        if other.value != stated[0].value:
            contradiction(stated[0], other)
    return {k: Statement(x.path, k, v) for x in stated[:1] for k, v in x.object().items()}


def _dynamic(read: Callable[[Section], Settings], section: Section, layers: Layers) -> Lookup:
    """GPTQModel's overrides: "-:" patterns exclude a layer, then the first other match counts."""
    default = read(section)
    overrides = sorted(_by_layer(section, "dynamic").values(), key=lambda x: x.key[:2] != "-:")
    rules = Rules(
        (Statement(x.path, "dynamic", x.key[2:] if x.key[:2] in ("-:", "+:") else x.key), x)
        for x in overrides
    )

    def lookup(layer: str) -> Settings:
        if not (found := rules.matching(layer)):
            return default
        if found[0].key.startswith("-:"):
            raise ValueError(f"it is quantised, but dynamic excludes it by {quoted(found[0].key)}")
        return read(section.overridden(found[0]))

    return lookup


def _auto_round_layer(section: Section) -> Settings:
    # Early versions name the packing format `backend`.
    key = "packing_format" if section.stated("packing_format") else "backend"
    packing = section.read(key, lambda x: _PACKINGS[x.word(_PACKINGS)], "gptq")
    kind = section.read("data_type", lambda x: _AUTO_ROUND_TYPES[x.word(_AUTO_ROUND_TYPES)], "int")
    if kind == "fp8":
        blocks = [x.block()[0] for x in section.stated("group_size") if isinstance(x.value, list)]
        return Settings(("fp8",), blocks=tuple(blocks))
    if kind != "int":
        return _sizes(section, kind)
    version = 2 if packing == "gptq_v2" else 1
    return _sizes(section, packing.removesuffix("_v2"))._replace(gptq_version=version)


def _auto_round(section: Section, layers: Layers) -> Lookup:
    """A key of extra_config is a layer's name, or else a pattern to search the names for."""
    default, extra = _auto_round_layer(section), _by_layer(section, "extra_config")
    patterns = [
        (Statement(x.path, "extra_config", key), x)
        for key, x in extra.items()
        if key not in layers and x.value and x.object().get("bits") not in (16, 32)
    ]
    rules = Rules(patterns, anywhere=True)

    def lookup(layer: str) -> Settings:
        found = [extra[layer]] if layer in extra else rules.matching(layer)
        return _auto_round_layer(section.overridden(found[0])) if found else default

    return lookup


def _compressed_group(group: Section) -> Settings:
    group.word("format", _COMPRESSED_FORMATS, "dense")
    weights = group.section("weights")
    kind = weights.word("type", ("int", "float"), None)
    blocked = ("block", "tensor_group") if kind == "float" else ()
    weights.word("strategy", ("group", "channel", "tensor", *blocked), "group")
    symmetric = weights.flag("symmetric", None)
    order = weights.read("actorder", lambda x: str(x.value).lower(), "")
    needs = ("weight_zero_point",) * (symmetric is False)
    return Settings(
        (f"ct-{kind}",) if kind else ("ct-int", "ct-float"),
        bits=(weights.read("num_bits", Statement.integer, 8),),
        group_sizes=weights.read("group_size", Statement.group_size, (None,)),
        blocks=weights.read("block_structure", Statement.block, ()),
        symmetric=symmetric,
        needs=needs + ("weight_g_idx",) * (order in ("group", "dynamic", "true")),
    )


def _any_of(choices: list[Settings]) -> Settings:
    """The settings of a layer that has one of these."""
    if not choices:
        return Settings(("ct-int", "ct-float"))
    first = choices[0]
    return Settings(
        tuple(dict.fromkeys(scheme for x in choices for scheme in x.schemes)),
        bits=tuple(dict.fromkeys(bits for x in choices for bits in x.bits)),
        group_sizes=tuple(size for x in choices for size in x.group_sizes),
        blocks=tuple(block for x in choices for block in x.blocks),
        symmetric=first.symmetric if all(x.symmetric == first.symmetric for x in choices) else None,
        needs=tuple(role for role in first.needs if all(role in x.needs for x in choices)),
    )


def _compressed(section: Section, layers: Layers) -> Lookup:
    """A group's targets are layers, "re:" patterns, or classes, which tensors do not show."""
    section.word("format", _COMPRESSED_FORMATS, "dense")
    section.section("sparsity_config").word("format", ("dense",), "dense")
    listed = section.section("config_groups")
    by_name: dict[str, list[Section]] = {}
    patterns, by_class, readable = [], [], []
    for key in listed:
        if any(isinstance(x.value, list) for x in listed.stated(key)):
            continue  # the name of a preset, with its targets
        if not list((group := listed.section(key)).section("weights")):
            continue
        group.refuse_changes()
        with suppress(ValueError):  # it is raised for the layers of this group
            readable.append(_compressed_group(group))
        targets = [(x.path, str(name)) for x in group.stated("targets") for name in _list(x.value)]
        for path, name in targets:
            if name.startswith("re:"):
                patterns.append((Statement(path, "targets", name[3:]), group))
            by_name.setdefault(name, []).append(group)
        if not targets or any(name.isalnum() and name[0].isupper() for _, name in targets):
            by_class.append(group)
    rules = Rules(patterns)

    def lookup(layer: str) -> Settings:
        if groups := by_name.get(layer) or rules.matching(layer):
            return _any_of([_compressed_group(group) for group in groups])
        # Layers can be renamed on saving, so one that no target names may be in any group.
        return _any_of([_compressed_group(group) for group in by_class] + readable)

    return lookup


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _modelopt_layer(section: Section) -> Settings:
    algorithm = section.word("quant_algo", (*_MODELOPT_ALGORITHMS, "MIXED_PRECISION"), None)
    if algorithm not in _MODELOPT_ALGORITHMS:
        return Settings(tuple(dict.fromkeys(_MODELOPT_ALGORITHMS.values())))
    settings = Settings((_MODELOPT_ALGORITHMS[algorithm],))
    sizes = section.read("group_size", Statement.group_size, ())
    if algorithm == "FP8_PB_WO":
        return settings._replace(blocks=tuple((size, size) for size in sizes or [128] if size))
    return settings if algorithm.startswith("FP8") else settings._replace(group_sizes=sizes)


def _modelopt(section: Section, layers: Layers) -> Lookup:
    default, own = _modelopt_layer(section), _by_layer(section, "quantized_layers")

    def lookup(layer: str) -> Settings:
        for up in range(3):  # experts are listed together, under the module that holds them
            if found := own.get(layer.rsplit(".", up)[0]):
                return _modelopt_layer(section.overridden(found))
        return default

    return lookup


def _mlx_layer(section: Section) -> Settings:
    mode = section.word("mode", _MLX_MODES, "affine")
    bits, size = _MLX_MODES[mode]
    return Settings(
        (f"mlx-{mode}",),
        bits=(section.read("bits", Statement.integer, bits),),
        group_sizes=section.read("group_size", Statement.group_size, (size,)),
    )


def _mlx(section: Section, layers: Layers) -> Lookup:
    """A layer's own settings lie beside the model's, and inherit nothing from them."""
    # MLX states these. Its defaults would be a guess: 4 bits by 64 has the shapes of 8 by 32.
    default = _mlx_layer(section) if section.stated("bits group_size mode") else Settings(())

    def lookup(layer: str) -> Settings:
        stated = section.stated(layer.lower())
        if any(x.value is False for x in stated):
            raise ValueError("it is quantised, but the config says that it is not")
        own = [x for x in stated if x.value is not True]
        return _mlx_layer(Section(own)) if own else default

    return lookup


def _msmodelslim(section: Section, layers: Layers) -> Lookup:
    """The description gives the type of each tensor by its name."""

    def lookup(layer: str) -> Settings:
        key = f"{layer}.weight".lower()
        kind = section.word(
            key if section.stated(key) else "model_quant_type", _MSMODELSLIM_TYPES, ""
        )
        # Packed W4A8 has the tensors of dynamic W8A8, so a layer without a type has no config.
        return Settings(() if kind == "FLOAT" else ("msmodelslim",)) if kind else Settings()

    return lookup


#: The reader of each `quant_method`.
METHODS: dict[str, Callable[[Section, Layers], Lookup]] = {
    "awq": partial(_dynamic, _awq),
    "gptq": partial(_dynamic, _gptq),
    "auto-round": _auto_round,
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
    "fp8": partial(_dynamic, _fp8),
    "fbgemm_fp8": partial(_dynamic, _fbgemm),
    "mistral": partial(_dynamic, _mistral),
    "mxfp4": partial(_dynamic, lambda section: Settings(("mxfp4",))),
    "mxfp8": partial(_dynamic, lambda section: Settings(("mxfp8",))),
    "mlx": _mlx,
    "ascend": _msmodelslim,
}
#: Other spellings of those methods.
ALIASES = {"intel/auto-round": "auto-round", "modelopt_fp4": "modelopt", "msmodelslim": "ascend"}
