"""Codes never pass for values, whoever wrote them, and plain tensors stay plain."""

import cProfile

import numpy as np
import pytest

import npumat as nm
from npumat._checkpoint.mapped_file import MappedFile
from tests.npumat.checkpoint.models import (
    GPTQ,
    assert_refused,
    assert_values,
    e4m3,
    gptq_layer,
    load_model,
    within,
    write_model,
)

FP8 = {"quant_method": "fp8"}
CODES = e4m3([[64, -32]])
SCALE = np.float32([1 / 64])
INT8, WORDS, FLOATS = (np.ones((2, 4), dtype) for dtype in (np.int8, np.int32, np.float32))


@pytest.mark.parametrize("config", [None, FP8, GPTQ], ids=["none", "fp8", "gptq"])
@pytest.mark.parametrize(
    "name",
    [
        "l.SCB",
        "l.alpha",
        "l.scale_weight",
        "l.weight.absmax",
        "l.weight_quantizer._scale",
        "l_scale",
    ],
)
def test_a_scale_under_an_unknown_name(name, config, tmp_path):
    loaded = load_model(tmp_path, {"l.weight": CODES, name: SCALE, "norm.weight": SCALE}, config)
    assert_refused(loaded, name)
    assert loaded["norm.weight"] == SCALE
    assert nm.load(tmp_path, raw=True)["l.weight"].tolist() == [[64, -32]]


@pytest.mark.parametrize(
    ("name", "codes", "companion"),
    [
        ("weight", INT8, "s"),
        ("l.weight", np.uint8([1, 2]), "l.absmax"),
        ("l.weight", INT8, "l.input_scale"),
        ("l.weight", WORDS, "l.step"),
        ("l.weight._data", INT8, "l.weight._scale"),
        ("l.weight._data._data", INT8, "l.weight._scale"),
        ("l.weight", FLOATS, "l.weight.absmax"),
        ("l.weight", INT8 > 0, "l.scale"),
        ("l.weight", INT8, "l.q_scale"),
        ("l.q_weight", WORDS, "l.q_scale"),
        ("l._weight_qdata", INT8, "l._weight_scale"),
        ("l.W_q", WORDS, "l.zero"),
        ("l.kernel", INT8, "l.multiplier"),
        ("l.indices", WORDS, "l.codebook"),
        ("e.up_proj", CODES, "e.up_proj_s"),
        ("e.up_proj", CODES, "e.scales"),
        ("table", INT8, "table_scale"),
        ("codes", INT8, "scales"),
    ],
)
def test_codes_of_unknown_writers(name, codes, companion, tmp_path):
    assert_refused(load_model(tmp_path, {name: codes, companion: SCALE}), companion, name)


@pytest.mark.parametrize(
    "name",
    [
        "l.pre_quant_scale",
        "l.smooth_scale",
        "l.lora_A",
        "l.lora_A.default.weight",
        "l.down.weight",
        "l.outlier_ids",
        "l.input_transform.weight",
        "l.weight",
        "l.weight_zp",
    ],
)
def test_a_known_layout_with_one_more_tensor(name, tmp_path):
    other, values = gptq_layer("m")
    loaded = load_model(tmp_path, gptq_layer()[0] | other | {name: FLOATS}, GPTQ)
    assert_refused(loaded, name)
    assert_values(loaded["m.weight"], values, "int4")


@pytest.mark.parametrize("quantised", [True, False])
@pytest.mark.parametrize(
    ("module", "name"), [("l", "l.pre_quant_scale"), ("l.linear", "l.div.mul_scale")]
)
def test_a_layer_whose_input_is_scaled_first(module, name, quantised, tmp_path):
    layer = gptq_layer(module)[0] if quantised else {f"{module}.weight": FLOATS}
    assert_refused(load_model(tmp_path, layer | {name: SCALE}, GPTQ), name, f"{module}.weight")


@pytest.mark.parametrize("inner", ["l.lora_A", "l.scale_proj"])
def test_a_quantised_layer_inside_one_that_is_refused(inner, tmp_path):
    layer = {"weight": CODES, "weight_scale": SCALE}
    loaded = load_model(tmp_path, within("l", layer) | within(inner, layer), FP8)
    assert_refused(loaded, inner)
    assert_values(loaded[f"{inner}.weight"], [[1, -0.5]])


def test_two_layouts_that_claim_one_name_block_no_other(tmp_path):
    other, values = gptq_layer("m")
    blocks = {"l.weight_blocks": np.ones((1, 1, 16), "u1"), "l.weight_scales": np.uint8([[127]])}
    loaded = load_model(tmp_path, gptq_layer()[0] | blocks | other, GPTQ)
    assert_refused(loaded, "l.qweight")
    assert_values(loaded["m.weight"], values, "int4")


def test_packed_experts_whose_scales_are_in_another_shard(tmp_path):
    loaded = load_model(tmp_path, {"experts.up": np.ones((2, 2, 8), "u1")}, {"quant_algo": "NVFP4"})
    assert_refused(loaded, "missing", "experts.up")


def test_harmless_companions_stay_plain(tmp_path):
    roles = ["bias", "input_scale", "k_scale", "kv_cache_offset", "input_scale_ub", "norm.weight"]
    plain = within("l", dict.fromkeys(roles, SCALE) | {"weight_zero_point": e4m3([0])})
    loaded = load_model(tmp_path, {"l.weight": CODES, "l.weight_scale": SCALE} | plain, FP8)
    assert set(loaded) == {"l.weight", *plain}
    assert_values(loaded["l.weight"], [[1, -0.5]])


@pytest.mark.parametrize("config", [None, GPTQ], ids=["none", "gptq"])
@pytest.mark.parametrize(
    "tensors",
    [
        {"l.weight": INT8, "l.bias": SCALE},
        {"l.weight": CODES, "l.bias": e4m3([1]), "l.dense.weight": CODES, "l.norm.weight": SCALE},
        {"e.position_ids": WORDS, "e.position_ids_offset": SCALE, "e.embed_scale": SCALE},
        within("bn", {"weight": SCALE, "running_var": SCALE, "num_batches_tracked": np.int64(3)}),
        within("gate", {"weight": FLOATS, "tid2eid": WORDS, "routes": INT8, "scale": SCALE}),
        within("attn", {"relative_position_index": WORDS, "bias": INT8, "logit_scale": SCALE}),
        within("attn", {"in_proj_weight": CODES, "in_proj_bias": SCALE}),
        {"block.scale_shift_table": CODES, "block.norm.scale": e4m3([1]), "pos_embed": CODES[None]},
        {"text_projection": CODES, "logit_scale": e4m3(1)},
        {"pos_embed": CODES[None], "scale_shift_table": CODES},
        {"a": INT8, "w": INT8, "b": SCALE, "labels": WORDS},
        within("l", {"weight": FLOATS, "weight_scale": SCALE, "weight_zero_point": INT8}),
        within("l", {"weight": FLOATS, "weight_scale": SCALE, "weight_g_idx": WORDS[0]}),
        within("l", {"base_layer.weight": FLOATS, "lora_A.weight": FLOATS}),
    ],
)
def test_plain_tensors_come_as_they_are(tensors, config, tmp_path):
    loaded = load_model(tmp_path, tensors, config)
    assert list(loaded) == list(tensors)
    for name, x in tensors.items():
        assert (loaded[name].dtype, loaded[name].tobytes()) == (x.dtype, x.tobytes())


def test_what_was_saved_as_plain_tensors_stays_so_beside_another_writers_file(tmp_path):
    nm.save(tmp_path / "ours.safetensors", {"a.weight": INT8, "a.scale": SCALE})
    write_model(tmp_path, {"l.weight": INT8, "l.scale": SCALE})
    (tmp_path / "model.safetensors").rename(tmp_path / "theirs.safetensors")
    assert nm.load(tmp_path)["a.weight"].dtype == np.int8
    assert_refused(nm.load(tmp_path), "l.scale")


def test_names_in_a_refusal_are_escaped_and_short(tmp_path):
    module = "\x1b[2J" + "x" * 10**5
    for tensors in ({"qweight": WORDS}, {"weight": INT8} | {f"s{i}": SCALE for i in range(50)}):
        with pytest.raises(ValueError, match=r"\\x1b") as error:
            load_model(tmp_path, within(module, tensors), GPTQ)[f"{module}.weight"]
        assert "\x1b" not in str(error.value)
        assert len(str(error.value)) < 3000


@pytest.mark.parametrize(("codes", "scale"), [("e.{}.weight", "_scale"), ("e.w{}", "_scale_inv")])
def test_opening_reads_no_data_and_makes_linearly_many_calls(codes, scale, tmp_path, monkeypatch):
    def calls(count):
        names = [codes.format(index) for index in range(count)]
        write_model(tmp_path, dict.fromkeys(names, CODES) | {n + scale: SCALE for n in names}, FP8)
        with cProfile.Profile() as profile:
            assert len(nm.load(tmp_path)) == count
        return sum(function.callcount for function in profile.getstats())

    monkeypatch.delattr(MappedFile, "view")
    calls(1)  # the first load also imports
    few = calls(200)
    assert 5 * few < calls(2000) < 12 * few
