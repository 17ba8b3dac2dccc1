"""generate.py on GGUF files: tiny ones with random weights, and one of SmolLM2."""

import re
import sys
from contextlib import closing

import numpy as np
import pytest

import npumat as nm
from benchmarks.generate import write_gguf
from tests.examples.gguf_files import MIXED, TOKENS, WIDTH, logits, plain, random_tensors, write
from tests.examples.test_models import EXAMPLES, NPU, example

PROMPT = [1, 260, 263, 7, 100, 264, 260, 267, 33, 261, 262, 5]
TENSORS = random_tensors(MIXED)
SLOWING = np.linspace(1, 8, WIDTH // 2)
#: That of SmolLM2's checkpoint by transformers in float32, over the first 160 tokens of ferry.txt.
FLOAT32_PERPLEXITY = 43.40


@pytest.fixture
def module():
    return example("generate")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def generate(module, monkeypatch, capsys):
    """Runs the script on a model, and gives what it printed."""

    def run(model, *options):
        arguments = ["generate.py", "--model", model, "--device", "emu", *options]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        module.run(module.main)
        return capsys.readouterr().out

    return run


def error_of(model, expected):
    """The relative error of its logits for PROMPT, of which the last token comes alone."""
    with closing(model):
        found = model.head(np.concatenate([model.feed(PROMPT[:-1]), model.feed(PROMPT[-1:])]))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("device", "options", "tolerance"),
    [
        ("emu", {"fast": False}, 3e-3),
        (NPU, {"fast": False}, 3e-3),
        ("emu", {}, 0.05),
        (NPU, {}, 0.08),
        ("emu", {"precision": "float32"}, 1e-5),
        ("emu", {"precision": "int8"}, 0.05),
    ],
)
def test_a_layer_may_mix_types(module, path, device, options, tolerance):
    model = module.load_model(write(path, TENSORS), device, **options)
    assert model.device.name == device
    assert error_of(model, logits(TENSORS, PROMPT)) < tolerance


@pytest.mark.parametrize("stored", ["F32", "BF16", "Q4_1", "Q5_0"])
def test_a_split_file_with_an_output_layer_of_its_own(module, path, stored):
    tensors = random_tensors({}, stored, tied=False)
    write(path, tensors, split_max_tensors=8)
    model = module.load_model(path.with_name("model-00002-of-00003.gguf"), "emu", fast=False)
    assert model.precision == ("float16" if "F" in stored else "as stored")
    assert error_of(model, logits(tensors, PROMPT)) < 3e-3


def test_weights_are_prepared_as_they_are_stored(module, path, monkeypatch):
    def prepare(b, prepare=nm.prepare, **options):
        prepared.append(b.T)
        return prepare(b, **options)

    prepared, stored = [], nm.load(write(path, TENSORS))
    monkeypatch.setattr(nm, "prepare", prepare)
    module.load_model(path, "emu").close()
    groups = [["attn_q", "attn_k"], ["attn_v"], ["attn_output"], ["ffn_gate"], ["ffn_up"]]
    for weight, names in zip(prepared[1:6], groups, strict=True):
        parts = [stored[f"blk.0.{name}.weight"] for name in names]
        assert (weight.format, weight.nbytes) == (parts[0].format, sum(x.nbytes for x in parts))
        np.testing.assert_array_equal(weight.codes, np.concatenate([x.codes for x in parts]))
        np.testing.assert_array_equal(weight.scales, np.concatenate([x.scales for x in parts]))


@pytest.mark.parametrize(
    ("more", "changes", "slowing"),
    [
        ({"rope_freqs.weight": plain(SLOWING)}, {}, SLOWING),
        ({}, {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}, 4),
        ({}, {"llama.rope.scale_linear": 2.0}, 2),
        ({}, {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}, 1),
    ],
)
def test_rope_is_scaled(module, path, more, changes, slowing):
    model = module.load_model(write(path, TENSORS | more, changes), "emu", "float32")
    assert error_of(model, logits(TENSORS, PROMPT, slowing)) < 1e-5


@pytest.mark.parametrize(
    ("more", "changes", "words"),
    [
        ({}, {"general.architecture": "qwen2"}, "the architecture 'qwen2'"),
        ({}, {"general.architecture": "a\n" * 500}, r"the architecture 'a\\na"),
        ({}, {"tokenizer.ggml.model": "t5"}, "the tokenizer 't5'"),
        ({}, {"tokenizer.ggml.model": "gpt2"}, "the pre-tokenizer None"),
        ({}, {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "x"}, "pre-tokenizer 'x'"),
        ({}, {"tokenizer.ggml.scores": [0.0]}, r"tokenizer.ggml.scores \[0.0\]"),
        ({}, {"tokenizer.ggml.bos_token_id": 999}, "id of 999"),
        ({}, {"llama.rope.scaling.type": "yarn"}, "'llama.rope.scaling.type' = 'yarn'"),
        ({}, {"llama.rope.dimension_count": 16}, "'llama.rope.dimension_count' = 16"),
        ({}, {"llama.expert_count": 8}, "'llama.expert_count' = 8"),
        ({}, {"llama.attention.causal": False}, "'llama.attention.causal' = False"),
        ({}, {"llama.logit_scale": 2.0}, "'llama.logit_scale' = 2.0"),
        ({}, {"prism.hadamard.version": 1}, "'prism.hadamard.version' = 1"),
        ({}, {"llama.attention.head_count": [4, 2]}, r"head_count \[4, 2\]"),
        ({}, {"llama.attention.head_count_kv": 3}, r"heads.*\(4, 3, 32\)"),
        ({}, {"llama.attention.head_count_kv": 1}, r"attn_k.weight of shape \(64, 256\)"),
        ({}, {"llama.context_length": None}, "llama.context_length None"),
        ({}, {"llama.block_count": 1}, "the tensor 'blk.1."),
        ({}, {"llama.block_count": 2**31}, "no tensor blk.2.attn_norm"),
        ({"blk.1.attn_q.bias": plain(np.ones(128))}, {}, "the tensor 'blk.1.attn_q.bias'"),
        ({"rope_freqs.weight": plain([1])}, {}, r"rope_freqs.weight of shape \(1,\)"),
    ],
)
def test_what_it_cannot_run_is_refused_in_one_line(generate, path, more, changes, words):
    with pytest.raises(SystemExit, match=rf"^error: \S*model.gguf has .*{words}.{{0,150}}$"):
        generate(write(path, TENSORS | more, changes), "--plain", "a")


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({}, ["--save", "saved"], "--save is for checkpoints"),
        ({}, [], "no chat template; pass --plain"),
        ({"tokenizer.chat_template": "{{ raise_exception('No.') }}"}, [], "'No.'; pass --plain"),
        ({"tokenizer.chat_template": "{{ messages.pop() }}"}, [], "unsafe.*pass --plain"),
        ({"llama.attention.sliding_window": 3}, ["--plain", "a b c"], "context of 3"),
        ({}, ["--model", "absent.gguf"], "absent.gguf"),
        ({}, ["--model", "."], "takes a GGUF file, such as model.gguf"),
        ({}, ["--model", __file__], "is not a GGUF file"),
    ],
)
def test_a_mistake_ends_it(generate, path, monkeypatch, changes, options, words):
    monkeypatch.chdir(path.parent)
    with pytest.raises(SystemExit, match=f"^error: .*{words}"):
        generate(write(path, TENSORS, changes), *options)


def test_a_file_needs_no_suffix_and_a_reply_stops_at_its_end_of_turn(generate, tmp_path):
    path, first = tmp_path / "blob", int(logits(TENSORS, [1, 266])[-1].argmax())
    options = "a", "--plain", "--exact", "--tokens", 3
    assert "Decode" in generate(write(path, TENSORS), *options)
    write(path, TENSORS, {"tokenizer.ggml.eot_token_id": first})
    assert "Decode" not in generate(path, *options)


@pytest.mark.parametrize(
    ("text", "changes", "pieces", "decoded"),
    [
        ("abc", {}, "<s>|▁abc", " abc"),
        ("cabc", {}, "<s>|▁|c|a|bc", " cabc"),
        ("caaa", {}, "<s>|▁|c|aa|a", " caaa"),
        ("é\n", {}, "<s>|▁|<0xC3>|<0xA9>|<0x0A>", " é\n"),
        ("<s>a</s>b<x y>", {}, "<s>|▁a|</s>|▁|b|<x y>", " a b<x y>"),
        ("a  a", {"add_bos_token": False, "add_space_prefix": False}, "a|▁|▁a", "a  a"),
    ],
)
def test_sentencepiece(module, path, text, changes, pieces, decoded):
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    tokenizer = module.read_tokenizer(write(path, {}, changes))
    ids = tokenizer.encode(text).ids
    assert ("|".join(TOKENS[index] for index in ids), tokenizer.decode(ids)) == (pieces, decoded)


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("llama-bpe", "<b>|111|1|Ġ|1|Ġab|.Ċ"),
        ("smollm", "1|1|1|1|Ġ|1|Ġ|a|b|.|Ċ"),
        ("gpt-2", "11|11|Ġ1|Ġ|a|b|.|Ċ"),
    ],
)
def test_byte_level_bpe(module, path, pre, pieces):
    """Llama 3 alone begins with a special token, and takes a word that no merges would make."""
    tokens = ["<b>", *"1ab.ĠĊ", "11", "111", "Ġ1", ".Ċ", "Ġab"]
    settings = {"model": "gpt2", "pre": pre, "tokens": tokens, "bos_token_id": 0, "scores": None}
    settings |= {"merges": ["1 1", "11 1", "Ġ 1", ". Ċ"], "token_type": [3] + [1] * 11}
    changes = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    tokenizer = module.read_tokenizer(write(path, {}, changes))
    ids = tokenizer.encode("1111 1 ab.\n").ids
    assert "|".join(tokens[index] for index in ids) == pieces
    assert tokenizer.decode(ids) == "1111 1 ab.\n"
    assert tokenizer.encode("a\udcff").ids == tokenizer.encode("a\ufffd").ids  # not UTF-8


def test_a_chat_template_gets_the_special_tokens_and_loses_its_indents(module, path):
    template = """{% for message in messages %}
  {% if message.role == 'user' %}
{{ bos_token + message.content + eos_token }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}b{% endif %}"""
    tokenizer = module.read_tokenizer(write(path, {}, {"tokenizer.chat_template": template}))
    assert tokenizer.chat("a") == "<s>a</s>b"


@pytest.mark.model
def test_smollm2(module, generate, path):
    try:
        folder = module.find_model(module.MODEL)
    except OSError as error:  # a mirror of the hub may lack it
        pytest.skip(str(error))
    write_gguf(folder, path, lambda name: "F16" if name.endswith("attn_v") else "Q8_0")
    ours, theirs = module.read_tokenizer(path), module.read_tokenizer(folder)
    question = "What is the capital of France?"
    assert ours.chat(question) == module.chat(question)
    text = module.read(EXAMPLES / "data" / "ferry.txt") + module.chat(
        "In  1865,\t½ é 中 🙂 \n\n I'M"
    )
    ids = theirs.encode(text).ids
    assert (ours.encode(text).ids, ours.decode(ids)) == (ids, theirs.decode(ids))

    printed = generate(path, question, "--tokens", 8)
    assert re.search(r'as stored, with compute="fast"\.\n\n[\w ]*Paris', printed)
    with closing(module.load_model(path, "emu")) as model:
        assert module.perplexity(model, ids[:160]) == pytest.approx(FLOAT32_PERPLEXITY, rel=0.03)
    path.unlink()
