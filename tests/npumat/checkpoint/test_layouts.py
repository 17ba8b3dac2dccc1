"""Each writer's layout, against values worked out from its codes."""

import numpy as np
import pytest

from tests.npumat.checkpoint.models import (
    E2M1,
    assert_refused,
    assert_values,
    bit_stream,
    e4m3,
    e8m0,
    gptq_layer,
    integers,
    load_model,
    powers,
    spread,
    within,
)
from tests.npumat.checkpoint.samples import compressed_config

AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [2, 4]}
NVFP4 = compressed_config("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group")
W8A8 = {"quant_model_description": {"l.weight": "W8A8"}}
CODES = integers((5, 6), 8, -8)


def modelopt(algorithm, **settings):
    return {"hf_quant_config": {"quantization": {"quant_algo": algorithm, **settings}}}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("packing", "version"),
    [("auto_round:auto_gptq", 1), (None, 1), ("auto_round", 2), ("auto_round:gptqmodel", 2)],
)
def test_auto_round_stores_zero_points_as_its_packing_says(packing, version, bits, tmp_path):
    tensors, values = gptq_layer(bits=bits, version=version)
    config = AUTO_ROUND | {"packing_format": packing, "bits": bits}
    assert_values(load_model(tmp_path, tensors, config)["l.weight"], values, f"int{bits}")


@pytest.mark.parametrize(
    "config",
    [
        AUTO_ROUND | {"packing_format": "auto_round:auto_awq"},
        {"quant_method": "awq", "sym": True, "zero_point": True},
        {"quant_method": "awq", "pack_method": "reorder"},
    ],
    ids=["AutoRound", "GPTQModel", "Quark"],
)
def test_awqs_packing_from_other_writers(config, tmp_path):
    codes, zeros, order = integers((32, 8), 16), integers((1, 8), 16), [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {
        "l.qweight": bit_stream(codes[:, order], 4, np.int32),
        "l.qzeros": bit_stream(zeros[:, order], 4, np.int32),
        "l.scales": np.full((1, 8), 2, np.float16),
    }
    assert_values(load_model(tmp_path, tensors, config)["l.weight"], 2 * (codes - zeros).T, "int4")


def test_auto_round_by_layer(tmp_path):
    own = {
        "a.up": (8, 32),
        "a.up_proj": (4, 32),
        "b.down": (4, 64),
        "c.down": (8, 32),
        "d": (2, 32),
    }
    layers = {name: gptq_layer(name, *sizes) for name, sizes in own.items()}
    tensors = {name: x for parts, _ in layers.values() for name, x in parts.items()}
    tensors |= {"e.weight": e4m3(CODES), "e.weight_scale": np.float32([2] * 5)}
    extra = {"down$": {"group_size": 64}, "a.up": {"bits": 8}, "c.down": {"bits": 8}}
    extra |= {"d": {"bits": 2}, "e": {"bits": 8, "data_type": "fp"}}
    loaded = load_model(tmp_path, tensors, AUTO_ROUND | {"extra_config": extra})
    for name in own.keys() - {"d"}:
        assert_values(loaded[f"{name}.weight"], layers[name][1], f"int{own[name][0]}")
    assert_values(loaded["e.weight"], 2 * CODES)
    assert_refused(loaded, "2 bits", "d.weight")


def test_auto_rounds_integer_mx_is_not_taken_for_mxfp4(tmp_path):
    tensors = {"l.weight_packed": np.ones((1, 16), "u1"), "l.weight_scale": np.uint8([[127]])}
    config = AUTO_ROUND | {"packing_format": "auto_round:llm_compressor", "data_type": "mx_fp"}
    assert_values(load_model(tmp_path, tensors, config)["l.weight"], [[0.5, 0] * 16], "mxfp4_e2m1")
    with pytest.raises(ValueError, match="data_type is 'mx_int'"):
        load_model(tmp_path, tensors, config | {"data_type": "mx_int"})


@pytest.mark.parametrize("files", [W8A8, {}], ids=["described", "alone"])
@pytest.mark.parametrize("deq_scale", [np.float32([1 / 128]), np.int64([0x3C000000])])
def test_static_w8a8(deq_scale, files, tmp_path):
    plain = {"input_scale": np.float32([0.5]), "input_offset": np.float32([3])}
    plain |= {"quant_bias": np.int32([-96]), "bias": np.float32([0])}
    layer = {"weight": np.int8([[64, -32]]), "deq_scale": deq_scale}
    loaded = load_model(tmp_path, within("l", layer | plain), **files)
    assert_values(loaded["l.weight"], [[1, -0.5]], "int8")
    assert set(loaded) == {"l.weight", *within("l", plain)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale": np.float32([[1 / 64]])}, None),
        ({"weight_scale": np.float32([[1 / 32]])}, "not weight_scale times input_scale"),
        ({"deq_scale": np.int64([1 << 46 | 0x3C000000])}, "more than the bits"),
        ({"input_scale": np.float32([0.5, 1])}, "one positive number"),
        ({"input_scale": np.float32([0])}, "one positive number"),
        ({"weight_offset": np.float32([[0.5]])}, "whole numbers"),
    ],
)
def test_static_w8a8s_parts_must_agree(changes, message, tmp_path):
    layer = {"weight": np.int8([[64, -32]]), "deq_scale": np.float32([1 / 128])}
    layer |= {"input_scale": np.float32([0.5])} | changes
    loaded = load_model(tmp_path, within("l", layer), **W8A8)
    if message:
        assert_refused(loaded, message)
    else:
        assert_values(loaded["l.weight"], [[1, -0.5]], "int8")


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("stem", ["quant_model_description", "quant_model_description_w8a8"])
def test_dynamic_w8a8_beside_a_type_that_is_refused(stem, groups, tmp_path):
    scale, offset = powers((5, groups)), np.float32(integers((5, groups), 9, -9))
    layer = {"weight": np.int8(CODES), "weight_scale": scale, "weight_offset": offset}
    description = {"L.weight": "W8A8_DYNAMIC", "m.weight": "W4A8_DYNAMIC", "optional": {}}
    loaded = load_model(tmp_path, within("L", layer) | within("m", layer), **{stem: description})
    values = (CODES - spread(offset, (5, 6))) * spread(scale, (5, 6))
    assert_values(loaded["L.weight"], values, "int8")
    assert_refused(loaded, "W4A8_DYNAMIC", "m.weight")


@pytest.mark.parametrize("mindie", [False, True])
def test_msmodelslims_record_of_its_options_changes_nothing(mindie, tmp_path):
    options = {"group_size": 0, "anti_method": "m4", "do_smooth": False, "open_outlier": True}
    layer = within("l", {"weight": np.int8([[64, -32]]), "weight_scale": np.float32([[1 / 64]])})
    description = {"l.weight": "W8A8_DYNAMIC"} | options
    config = options if mindie else None
    loaded = load_model(tmp_path, layer, config, quant_model_description=description)
    assert_values(loaded["l.weight"], [[1, -0.5]], "int8")


def test_a_layer_that_msmodelslim_does_not_describe_is_not_taken_for_w8a8(tmp_path):
    layer = within("l", {"weight": np.int8(CODES), "weight_scale": powers((5, 1))})
    loaded = load_model(tmp_path, layer, quant_model_description={"m.weight": "W4A8_DYNAMIC"})
    assert_refused(loaded, "l.weight_scale")


def test_nvfp4s_global_scale_multiplies_in_modelopt_and_divides_in_compressed_tensors(tmp_path):
    data, scale, half = np.full((1, 8), 0x21, np.uint8), e4m3([[4]]), np.float32([0.5])
    theirs = {"weight": data, "weight_scale": scale, "weight_scale_2": half.reshape(())}
    loaded = load_model(tmp_path, within("l", theirs), **modelopt("NVFP4", group_size=16))
    assert_values(loaded["l.weight"], [[1, 2] * 8], "nvfp4")
    others = {"weight_packed": data, "weight_scale": scale, "weight_global_scale": half}
    loaded = load_model(tmp_path, within("l", others), NVFP4)
    assert_values(loaded["l.weight"], [[4, 8] * 8], "nvfp4")
    others["weight_global_scale"] = np.float32([0])
    assert_refused(load_model(tmp_path, within("l", others), NVFP4), "positive")


@pytest.mark.parametrize("axes", [(1, 2), (2, 1)], ids=["E,N,K", "E,K,N"])
def test_modelopts_nvfp4_experts_keep_their_orientation(axes, tmp_path):
    codes, scales, factors = integers((2, 4, 32), 16), powers((2, 4, 2)), np.float32([2, 8])
    tensors = {
        "e.up": bit_stream(codes, 4, np.uint8).transpose(0, *axes),
        "e.up_weight_scale": e4m3(scales).transpose(0, *axes),
        "e.up_weight_scale_2": factors,
    }
    values = E2M1[codes] * spread(scales, codes.shape) * factors[:, None, None]
    weight = load_model(tmp_path, tensors, **modelopt("NVFP4"))["e.up"]
    assert_values(weight, values.transpose(0, *axes), "nvfp4")


def test_modelopts_nvfp4_for_comfyui_may_be_swizzled(tmp_path):
    layer = {"weight": np.ones((128, 32), "u1"), "weight_scale": e4m3(powers((128, 4)))}
    tensors = within("l", layer | {"weight_scale_2": np.float32(1)})
    tensors |= {"m.weight": e4m3(CODES), "m.weight_scale": np.float32(2)}
    config = {"quant_algo": "MIXED_PRECISION"}
    loaded = load_model(tmp_path, tensors, config, metadata={"quantization_config": "{}"})
    assert_refused(loaded, "swizzled")
    assert_values(loaded["m.weight"], 2 * CODES)


def test_modelopt_by_layer(tmp_path):
    layer = {"weight": e4m3(CODES), "weight_scale": np.float32(2), "input_scale": np.float32(3)}
    scales = powers((3, 3))
    tensors = within("experts.0.up", layer) | within("l", layer)
    tensors |= {"b.weight": e4m3(CODES), "b.weight_scale": scales[:, None, :, None]}
    own = {"experts": {"quant_algo": "FP8"}, "l": {"quant_algo": "W4A16_AWQ"}}
    own["b"] = {"quant_algo": "FP8_PB_WO", "group_size": 2}
    loaded = load_model(tmp_path, tensors, **modelopt("MIXED_PRECISION", quantized_layers=own))
    assert_values(loaded["experts.0.up.weight"], 2 * CODES)
    assert_values(loaded["b.weight"], CODES * spread(scales, (5, 6), 2, 2))
    assert_refused(loaded, "W4A16_AWQ")


@pytest.mark.parametrize("blocks", [False, True])
def test_mistrals_fp8(blocks, tmp_path):
    settings, scale = {"qformat_weight": "fp8_e4m3"}, np.float32([[4]])
    if blocks:
        settings |= {"qscheme_weight": "BLOCK", "block_size_out": 2, "block_size_in": 4}
        scale = powers((3, 2))
    layer = {"weight": e4m3(CODES), "qscale_weight": scale, "qscale_act": np.float32(9)}
    loaded = load_model(tmp_path, within("l", layer), params={"quantization": settings})
    assert set(loaded) == {"l.weight", "l.qscale_act"}
    assert_values(loaded["l.weight"], CODES * (spread(scale, (5, 6), 2, 4) if blocks else 4))


@pytest.mark.parametrize("role", ["scale", "weight_scale_inv"])
@pytest.mark.parametrize("stored", [e8m0, lambda x: e8m0(x).view(np.uint8)], ids=["E8M0", "U8"])
def test_deepseeks_fp8_and_mxfp4(stored, role, tmp_path):
    blocks, codes, scales = powers((3, 2)), integers((3, 64), 16), powers((3, 2))
    tensors = within("l", {"weight": e4m3(CODES), role: stored(blocks)})
    tensors |= within("e", {"weight": bit_stream(codes, 4, np.int8), role: stored(scales)})
    loaded = load_model(tmp_path, tensors, BLOCK_FP8)
    assert_values(loaded["l.weight"], CODES * spread(blocks, (5, 6), 2, 4))
    assert_values(loaded["e.weight"], E2M1[codes] * spread(scales, codes.shape), "mxfp4_e2m1")


def test_gptqmodels_fp8_divides_by_its_scale(tmp_path):
    tensors = {"l.weight": e4m3(CODES), "l.weight_scale_inv": powers((5,))}
    config = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
    assert_values(load_model(tmp_path, tensors, config)["l.weight"], CODES / powers((5,))[:, None])


@pytest.mark.parametrize(
    ("config", "stored", "grid", "block"),
    [
        (BLOCK_FP8, (2, 3, 2), (2, 3, 2), (2, 4)),
        ({"quant_method": "fp8"}, (2,), (2, 1, 1), (5, 6)),
        ({"quant_method": "fp8"}, (2, 1, 1), (2, 1, 1), (5, 6)),
        ({"quant_method": "fp8"}, (2, 5), (2, 5, 1), (1, 6)),
        ({"quant_method": "fbgemm_fp8"}, (2, 1, 6), (2, 1, 6), (5, 1)),
    ],
)
def test_stacked_fp8_experts(config, stored, grid, block, tmp_path):
    codes, scales = integers((2, 5, 6), 8, -8), powers(grid)
    tensors = {"e.up": e4m3(codes), "e.up_scale_inv": scales.reshape(stored)}
    tensors |= {"e.up_bias": np.float32([1]), "e.down": e4m3(codes), "e.down_scale": np.float32(2)}
    loaded = load_model(tmp_path, tensors, config)
    assert set(loaded) == {"e.up", "e.up_bias", "e.down"}
    assert_values(loaded["e.up"], codes * spread(scales, codes.shape, *block))
    assert_values(loaded["e.down"], 2 * codes)


@pytest.mark.parametrize(
    ("method", "shape", "message"),
    [
        ("fp8", (2, 4), "more than one way"),
        ("fp8", (2, 2, 2), "no block size"),
        ("fbgemm_fp8", (2, 4, 1), "do not fit"),
        ("fp8", None, "'e.up_scale', which is missing"),
    ],
)
def test_the_scales_of_square_experts_are_not_guessed(method, shape, message, tmp_path):
    tensors = {"e.up": e4m3(np.ones((2, 4, 4)))} | ({"e.up_scale": powers(shape)} if shape else {})
    assert_refused(load_model(tmp_path, tensors, {"quant_method": method}), message, "e.up")


def test_mlx_adds_its_bias(tmp_path):
    layer = {"weight": np.full((1, 4), 0x21212121, np.uint32)}
    layer |= {"scales": np.float16([[0.5]]), "biases": np.float16([[-1]])}
    whole = {"quantization": {"bits": 4, "group_size": 32}}
    weight = load_model(tmp_path, within("l", layer), whole=whole)["l.weight"]
    assert_values(weight, [[-0.5, 0] * 16], "uint4")


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("shape", [(3, 64), (2, 3, 96)], ids=["matrix", "experts"])
def test_mlx_affine_as_one_layers_own_setting(shape, bits, tmp_path):
    codes, scales = integers(shape, 2**bits), powers((*shape[:-1], shape[-1] // 32))
    layer = {"weight": bit_stream(codes, bits, np.uint32), "scales": scales, "biases": -3 * scales}
    settings = {"bits": 4, "group_size": 32, "mode": "mxfp4", "L": {"bits": bits, "group_size": 32}}
    whole = {"quantization": settings, "quantization_config": settings}
    loaded = load_model(tmp_path, within("L", layer) | within("l2", layer), whole=whole)
    values = (codes - 3) * spread(scales, shape)
    assert_values(loaded["L.weight"], values, "uint4" if bits <= 4 else "uint8")
    assert_refused(loaded, "config does not describe", "l2.weight")


@pytest.mark.parametrize(
    ("mode", "size", "format"),
    [("mxfp4", 32, "mxfp4_e2m1"), ("nvfp4", 16, "nvfp4"), ("mxfp8", 32, "mxfp8_e4m3")],
)
def test_mlx_floats(mode, size, format, tmp_path):
    codes, scales = integers((3, 64), 16), powers((3, 64 // size))
    words = e4m3(E2M1[codes]).view("u4") if mode == "mxfp8" else bit_stream(codes, 4, np.uint32)
    stored = (e4m3 if mode == "nvfp4" else e8m0)(scales).view(np.uint8)
    whole = {"quantization": {"mode": mode}, "quantization_config": {"quant_method": "fp8"}}
    loaded = load_model(tmp_path, {"l.weight": words, "l.scales": stored}, whole=whole)
    assert_values(loaded["l.weight"], E2M1[codes] * spread(scales, codes.shape), format)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"bits": 8}, "bits is 8"), ({"bits": 7}, "7 bits"), ({"l": False}, "says that it is not")],
)
def test_mlx_settings_that_contradict_the_layer(settings, message, tmp_path):
    layer = {"weight": np.ones((1, 8), "u4"), "scales": powers((1, 2)), "biases": powers((1, 2))}
    whole = {"quantization": {"bits": 4, "group_size": 32} | settings}
    assert_refused(load_model(tmp_path, within("l", layer), whole=whole), message)


def test_mlxs_sizes_and_scales_are_not_guessed(tmp_path):
    codes = {"l.weight": np.ones((1, 8), "u4")}
    rest = {"l.scales": powers((1, 1)), "l.biases": powers((1, 1))}
    assert_refused(load_model(tmp_path, codes | rest, {"writer": "new"}), "does not describe")
    whole = {"quantization": {"bits": 4, "group_size": 64}}
    assert_refused(load_model(tmp_path, codes, whole=whole), "'l.scales', which is missing")


def test_compressed_tensors_by_target(tmp_path):
    codes, scale = integers((4, 32), 16), powers((4, 1))
    layer = {"weight_packed": bit_stream(codes, 4, np.int32), "weight_scale": scale}
    layer |= {"weight_shape": np.int64([4, 32])}
    groups = {
        "a": {"targets": ["Linear"], "weights": {"num_bits": 4}},
        "b": {"targets": ["re:.*attn"], "weights": {"num_bits": 4, "symmetric": False}},
        "c": {"targets": ["l"], "format": "lut-b", "weights": {"num_bits": 4}},
    }
    tensors = within("mlp", layer) | within("self_attn", layer) | within("l", layer)
    loaded = load_model(tmp_path, tensors, {"format": "mixed-precision", "config_groups": groups})
    assert_values(loaded["mlp.weight"], (codes - 8) * scale, "int4")
    assert_refused(loaded, "weight_zero_point', which is missing", "self_attn.weight")
    assert_refused(loaded, "lut-b")
