"""Where a config is found, which layers it speaks for, and when it is refused."""

import random
import re
from pathlib import Path

import numpy as np
import pytest

from npumat._checkpoint.config.patterns import Rules
from npumat._checkpoint.config.section import Statement
from tests.npumat.checkpoint.models import (
    GPTQ,
    assert_refused,
    assert_values,
    gptq_layer,
    load_model,
)

TENSORS, VALUES = gptq_layer()
V2 = GPTQ | {"checkpoint_format": "gptq_v2"}


def nest(keys, config):
    for key in reversed([*keys.split(), "quantization_config"]):
        config = {key: config}
    return config


@pytest.mark.parametrize("keys", ["llm_config", "thinker_config text_config", "decoder"])
def test_a_nested_config(keys, tmp_path):
    assert_values(load_model(tmp_path, TENSORS, whole=nest(keys, GPTQ))["l.weight"], VALUES, "int4")


def test_each_part_of_a_model_has_its_own_config(tmp_path):
    vision, values = gptq_layer("model.visual.blocks.0.qkv", version=2)
    whole = nest("text_config", GPTQ) | nest("vision_config", V2)
    loaded = load_model(tmp_path, TENSORS | vision, whole=whole)
    assert_values(loaded["l.weight"], VALUES, "int4")
    assert_values(loaded["model.visual.blocks.0.qkv.weight"], values, "int4")


def test_a_part_with_an_unknown_method_blocks_no_other(tmp_path):
    whole = nest("", GPTQ) | nest("vision_config", {"quant_method": "hqq"})
    loaded = load_model(tmp_path, TENSORS | gptq_layer("visual.l")[0], whole=whole)
    assert_values(loaded["l.weight"], VALUES, "int4")
    assert_refused(loaded, "quant_method is 'hqq'", "visual.l.weight")


def test_a_layer_that_looks_like_mlxs_does_not_hide_a_side_file(tmp_path):
    odd = {"m.weight": np.ones((1, 8), "u4"), "m.scales": np.float32([[1]])}
    loaded = load_model(tmp_path, TENSORS | odd, quantize_config={"bits": 4})
    assert_values(loaded["l.weight"], VALUES, "int4")
    assert_refused(loaded, "m.scales", "m.weight")


@pytest.mark.parametrize(
    ("files", "key"),
    [
        ({"config": GPTQ | {"format": "gptq_v2", "checkpoint_format": "gptq"}}, "format"),
        (
            {
                "config": GPTQ | {"format": "gptq_v2"},
                "quantize_config": {"checkpoint_format": "gptq"},
            },
            "format",
        ),
        ({"config": GPTQ, "quantize_config": {"bits": 8}}, "bits"),
        ({"config": GPTQ, "quantization_config": {"quant_method": "awq"}}, "quant_method"),
        ({"config": GPTQ, "quant_model_description": {}}, "quant_method"),
        ({"whole": nest("", GPTQ) | nest("text_config", GPTQ | {"group_size": 64})}, "group_size"),
        ({"whole": nest("llm_config", GPTQ) | nest("audio_config", GPTQ | {"bits": 8})}, "bits"),
    ],
)
def test_settings_that_contradict_each_other(files, key, tmp_path):
    with pytest.raises(ValueError, match=rf"config\.json: .*contradict.*{key} is .*{key} is"):
        load_model(tmp_path, TENSORS, **files)


@pytest.mark.parametrize(
    ("files", "key"),
    [
        ({"config": GPTQ | {"rotation": "hadamard"}}, "rotation"),
        ({"config": GPTQ, "quantize_config": {"bits": 4, "rotation": "random"}}, "rotation"),
        ({"config": GPTQ | {"meta": {"use_hadamard": True}}}, "use_hadamard"),
        ({"config": GPTQ | {"smooth_alpha": 0.5}}, "smooth_alpha"),
        ({"config": GPTQ | {"adapter": {"name": "lora", "rank": 8}}}, "adapter"),
        ({"config": {"quant_method": "auto-round", "spinquant_config": {"r1": 1}}}, "spinquant"),
        ({"config": {"quant_method": "auto-round", "packing_format": "new"}}, "packing_format"),
        ({"config": GPTQ | {"preprocess": "random_hadamard"}}, "preprocess"),
        ({"config": GPTQ | {"steps": [{"name": "gptq"}, {"name": "QuaRot"}]}}, "name"),
        ({"whole": {"quantization": {"bits": 4, "rotation": "hadamard"}}}, "rotation"),
        ({"config": {"quant_method": "awq", "pack_method": "order"}}, "pack_method"),
        ({"config": {"bits": 4}}, "quant_method"),
        ({"hf_quant_config": {"quantization": {"quant_algo": "W4A8_AWQ"}}}, "quant_algo"),
        ({"config": {"quant_algo": "NVFP4", "pre_quant_scale": True}}, "pre_quant_scale"),
        ({"quant_model_description": {"optional": {"quarot": {"rotation_map": {}}}}}, "quarot"),
        ({"quant_model_description": {"is_rot_used": True}}, "is_rot_used"),
    ],
)
def test_a_config_that_changes_the_numbers(files, key, tmp_path):
    with pytest.raises(ValueError, match=rf"\.json: unsupported layout: {key}.*raw=True"):
        load_model(tmp_path, TENSORS, **files)


def test_keys_that_change_nothing(tmp_path):
    idle = {"rotation": None, "hadamard": "none", "smooth": False, "transformers_version": "5"}
    idle |= {
        "meta": {"fallback": {"smooth": {"type": "mad"}}},
        "rotation_config": {"enabled": False, "type": "hadamard"},
        "model_name_or_path": "models/no_rotation",
    }
    idle |= {"dynamic": {"-:.*rotation.*": {"bits": 16}}, "modules_to_not_convert": ["adapter"]}
    loaded = load_model(
        tmp_path, TENSORS, GPTQ | idle, quantize_config={"bits": "4", "dynamic": {}}
    )
    assert_values(loaded["l.weight"], VALUES, "int4")


@pytest.mark.parametrize("ids", [np.int64, np.int32])
def test_other_programs_files_do_not_block_floats(ids, tmp_path):
    tensors = {"l.weight": np.float32([[1]]), "position_ids": ids([[0]])}
    onnx = {"per_channel": True, "per_model_config": {"model": {"smooth_quant": True}}}
    whole = {"quantization": {"codebooks": 8, "rotation_trick": True}}
    loaded = load_model(tmp_path, tensors, quantize_config=onnx, params=[], whole=whole)
    assert_values(loaded["l.weight"], [[1]])


def test_symmetric_gptq_whose_version_is_mislabelled(tmp_path):
    tensors, values = gptq_layer(version=2, zeros=8)
    assert_refused(load_model(tmp_path, tensors, GPTQ | {"sym": True}), "symmetric.*version 1")
    assert_values(load_model(tmp_path, tensors, V2 | {"sym": True})["l.weight"], values, "int4")


def test_dynamic_overrides(tmp_path):
    own = {"a.up": (8, 32), "b.up": (4, 64), "x.a.up": (4, 64), "c": (4, 32), "d": (3, 32)}
    layers = {name: gptq_layer(name, *sizes, length=96) for name, sizes in own.items()}
    tensors = {name: x for parts, _ in layers.values() for name, x in parts.items()}
    tensors |= gptq_layer("e.up")[0] | gptq_layer("f")[0]
    dynamic = {r"+:a\.": {"bits": 8}, ".*(up|down)$": {"group_size": 64}, r"^b\.up$": {"bits": 2}}
    dynamic |= {"+:^d$": {"bits": 3}, "-:e": {}, "f": {"rotation": "hadamard"}}
    loaded = load_model(tmp_path, tensors, GPTQ | {"dynamic": dynamic})
    for name in own.keys() - {"d"}:
        assert_values(loaded[f"{name}.weight"], layers[name][1], f"int{own[name][0]}")
    assert_refused(loaded, "3 bits", "d.weight")
    assert_refused(loaded, "excludes it by '-:e'", "e.up.weight")
    assert_refused(loaded, "rotation", "f.weight")


@pytest.mark.parametrize("pattern", ["(", "a{99999999999}", r"(a)\1", "(" * 99 + ")" * 99])
def test_a_bad_pattern(pattern, tmp_path):
    with pytest.raises(ValueError, match=r"config\.json: the pattern .* in dynamic"):
        load_model(tmp_path, TENSORS, GPTQ | {"dynamic": {pattern: {}}})


def test_no_pattern_hangs(tmp_path):
    tensors, values = gptq_layer(name := "a" * 80)
    dynamic = {f"-:{pattern}": {} for pattern in ("(a+)+b", "(.*)*x", ".*" * 30 + "x", "(a|aa)*c")}
    loaded = load_model(tmp_path, tensors, GPTQ | {"dynamic": dynamic})
    assert_values(loaded[f"{name}.weight"], values, "int4")
    loaded = load_model(tmp_path, tensors, GPTQ | {"dynamic": {"((a?){9999}){9999}": {}}})
    assert_refused(loaded, "takes too long", f"{name}.weight")


def random_pattern(rng, depth=2):
    def piece():
        if rng.random() < 0.15:
            return rng.choice(["^", "$", r"\b", "(?<!a)", r"(?<=\.)"])
        atom = rng.choice(["a", "b", ".", r"\.", r"\d", "[^a]", "[]a-b]", "A"])
        if depth and rng.random() < 0.3:
            atom = f"({rng.choice(['', '?:', '?!', '?='])}{random_pattern(rng, depth - 1)})"
        return atom + rng.choice(["", "", "", "*", "+", "?", "*?", "{2}", "{1,2}", "{,2}", "{2,}"])

    branches = [
        "".join(piece() for _ in range(rng.randrange(4))) for _ in range(rng.choice([1, 2]))
    ]
    return "|".join(branches)


@pytest.mark.parametrize("anywhere", [False, True])
def test_patterns_match_what_re_matches(anywhere):
    rng = random.Random(0)
    patterns = [rng.choice(["", "", "(?i)"]) + random_pattern(rng) + "$" for _ in range(300)]
    rules = Rules([(Statement(Path(), "", x), x) for x in patterns], anywhere=anywhere)
    for _ in range(30):
        name = "".join(rng.choices("ab.1", k=rng.randrange(1, 7)))
        found = [x for x in patterns if (re.search if anywhere else re.match)(x, name)]
        assert rules.matching(name) == found
