"""Checkpoints in the peers' layouts, and their configs."""

import json

import numpy as np
import pytest

import npumat as nm
from tests.golden import each_case
from tests.npumat.checkpoint.samples import (
    NORM,
    compressed_config,
    from_golden,
    peer_samples,
    write_file,
    write_shards,
)
from tests.npumat.quant.helpers import assert_same, to_words

SAMPLES = peer_samples()
AWQ, GPTQ, PACKED = (SAMPLES[name] for name in ("awq", "gptq", "packed"))


def check(path, sample):
    tensors = nm.load(path)
    assert set(tensors) == {sample.name, *NORM}
    weight = tensors[sample.name]
    values = weight if isinstance(weight, np.ndarray) else weight.dequantize(sample.values.dtype)
    assert_same(values, sample.values)


@each_case("int4")
def test_golden_layers_read_like_unquantised_ones(case, tmp_path):
    sample = from_golden(case)
    check(sample.write(tmp_path), sample)


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_every_layout_from_a_folder_a_file_and_shards(sample, tmp_path):
    check(sample.write(tmp_path), sample)
    check(tmp_path / "model.safetensors", sample)
    assert set(nm.load(tmp_path, raw=True)) == {*sample.tensors, *NORM}
    (tmp_path / "model.safetensors").unlink()
    index = write_shards(tmp_path, sample.tensors | NORM)
    check(tmp_path, sample)
    check(index, sample)
    index.unlink()
    check(tmp_path, sample)


def check_refused(path, message):
    """The layer is listed and raises, and the rest of the checkpoint loads."""
    tensors = nm.load(path)
    assert_same(tensors["norm.weight"], NORM["norm.weight"])
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{message}.*raw=True"):
        tensors["fc.weight"]


def shouted(value):
    if isinstance(value, dict):
        return {key: shouted(item) for key, item in value.items()}
    return str(value).upper() if isinstance(value, (str, int)) else value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("sample", [AWQ, GPTQ, PACKED], ids=["awq", "gptq", "packed"])
def test_a_bom_crlf_letter_case_and_quoted_numbers_change_nothing(sample, encoding, tmp_path):
    (sample.write(tmp_path) / "model.safetensors").unlink()
    for path in (tmp_path / "config.json", write_shards(tmp_path, sample.tensors | NORM)):
        text = json.dumps(shouted(json.loads(path.read_text())), indent=1)
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    check(tmp_path, sample)


@pytest.mark.parametrize(
    ("sample", "name", "config"),
    [
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        (AWQ, "config.json", {"text_config": {"quantization_config": AWQ.config}}),
        (AWQ, "config.json", {}),
        (GPTQ, "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": True}),
        (GPTQ, "quantize_config.json", {"bits": 8, "dynamic": {"+:fc": {"bits": 4}}}),
        (PACKED, "config.json", {"compression_config": PACKED.config}),
        (PACKED, "config.json", {}),
    ],
)
def test_other_places_for_the_config(sample, name, config, tmp_path):
    (sample.write(tmp_path) / "config.json").unlink()
    (tmp_path / name).write_text(json.dumps(config))
    check(tmp_path, sample)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("format", "zero"), [("gptq", 4), ("gptq_v2", 3)])
def test_the_config_gives_gptqs_version_width_and_group_size(bits, format, zero, tmp_path):
    tensors = {
        "fc.qweight": to_words(np.full((8, 96), 5), bits).T,
        "fc.qzeros": to_words(np.full((2, 8), 3), bits),
        "fc.scales": np.float16([[1] * 8, [2] * 8]),
    }
    values = np.float32([[1] * 64 + [2] * 32] * 8) * (5 - zero)
    sample = GPTQ._replace(tensors=tensors, values=values)
    check(sample.write(tmp_path, bits=bits, checkpoint_format=format, desc_act=False), sample)


def test_gpt_oss_in_its_original_layout(tmp_path):
    sample = SAMPLES["gpt-oss"]
    names = "mlp1_weight.blocks", "mlp1_weight.scales"
    write_file(tmp_path / "a.safetensors", dict(zip(names, sample.tensors.values(), strict=True)))
    assert_same(nm.load(tmp_path)["mlp1_weight"].T.dequantize(sample.values.dtype), sample.values)


@pytest.mark.parametrize(
    ("sample", "changes", "message"),
    [
        (AWQ, {"version": "GEMV"}, "version is 'GEMV'"),
        (AWQ, {"version": "marlin"}, "version is 'marlin'"),
        (AWQ, {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        (AWQ, {"bits": "four"}, "bits must be an integer"),
        (AWQ, {"group_size": 0}, "group_size must be positive"),
        (AWQ, {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        (GPTQ, {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ, {"is_marlin_format": True}, "is_marlin_format"),
        (PACKED, {"format": "marlin-24"}, "format is 'marlin-24'"),
        (PACKED, {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        (PACKED, {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_unsupported_layouts_are_refused_at_once(sample, changes, message, tmp_path):
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        nm.load(sample.write(tmp_path, **changes))


@pytest.mark.parametrize(
    ("sample", "missing"),
    [
        (AWQ, "fc.qzeros"),
        (GPTQ, "fc.g_idx"),
        (GPTQ._replace(config=GPTQ.config | {"dynamic": {"-:head": {}}}), "fc.g_idx"),
        (PACKED, "fc.weight_zero_point"),
        (PACKED._replace(config=compressed_config("dense", actorder=True)), "fc.weight_g_idx"),
        (SAMPLES["int8"], "fc.weight_scale"),
        (SAMPLES["fp8"], "fc.weight_scale"),
    ],
)
def test_a_missing_part_is_not_taken_as_a_default(sample, missing, tmp_path):
    tensors = {name: x for name, x in sample.tensors.items() if name != missing}
    check_refused(sample._replace(tensors=tensors).write(tmp_path), f"{missing}', which is missing")


@pytest.mark.parametrize(
    ("sample", "changes", "message"),
    [
        (AWQ, {"bits": 3}, "3 bits"),
        (AWQ, {"group_size": 16}, "group_size is 16"),
        (AWQ, {"zero_point": False}, "symmetric"),
        (GPTQ, {"bits": 2}, "2 bits"),
        (GPTQ, {"bits": 8}, "bits is 8"),
        (PACKED, compressed_config("pack-quantized", num_bits=3), "3 bits"),
        (PACKED, compressed_config("pack-quantized", strategy="block"), "strategy is 'block'"),
        (SAMPLES["int8"], compressed_config("int-quantized", symmetric=True), "symmetric"),
        (SAMPLES["int8"], compressed_config("dense", type="float"), "config does not describe"),
        (SAMPLES["mxfp4_e2m1"], compressed_config("dense", type="int"), "config does not describe"),
        (SAMPLES["mxfp4_e2m1"], compressed_config("dense", type="float", num_bits=6), "bits is 6"),
    ],
)
def test_settings_that_a_layer_cannot_be_read_with(sample, changes, message, tmp_path):
    check_refused(sample.write(tmp_path, **changes), message)


def test_gptq_without_its_config_is_not_guessed(tmp_path):
    (GPTQ.write(tmp_path) / "config.json").unlink()
    check_refused(tmp_path, "layout is unknown")


@pytest.mark.parametrize("layout", ["int8", "fp8", "fp8-blocks", "mxfp8_e4m3"])
def test_codes_without_their_config_do_not_pass_for_the_weight(layout, tmp_path):
    (SAMPLES[layout].write(tmp_path) / "config.json").unlink()
    check_refused(tmp_path, r"fc\.weight_scale.*no config")


@pytest.mark.parametrize(("sample", "name"), [(AWQ, "quant"), (GPTQ, "quantize")])
def test_the_file_beside_the_config_fills_its_gaps(sample, name, tmp_path):
    side = tmp_path / f"{name}_config.json"
    side.write_text('{"bits": 4}')
    check(sample.write(tmp_path, quant_method=None), sample)
    side.write_text('{"format": "marlin"}')
    with pytest.raises(ValueError, match="format is 'marlin'"):
        nm.load(sample.write(tmp_path))


def test_activation_order_with_one_group_needs_no_g_idx(tmp_path):
    words = {
        "fc.qweight": to_words(np.full((8, 8), 9)).T,
        "fc.qzeros": to_words(np.full((1, 8), 7)),
    }
    tensors = words | {"fc.scales": np.ones((1, 8), np.float16)}
    sample = GPTQ._replace(tensors=tensors, values=np.ones((8, 8), np.float16))
    check(sample.write(tmp_path, group_size=-1), sample)


def test_a_file_of_floats_ignores_the_config_beside_it(tmp_path):
    AWQ.write(tmp_path, version="gemv")
    assert list(nm.load(write_file(tmp_path / "adapter.safetensors", NORM))) == list(NORM)
