"""generate.py's precisions, saved weights and bad input, on a tiny made-up Llama, in process."""

import json
import re
import sys

import numpy as np
import pytest

import npumat as nm
from tests.examples.test_models import NPU, example

WORDS = {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2}, "unk_token": "?"}
CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 16,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The folder `model`, in the current one, which also has `text`."""
    monkeypatch.chdir(tmp_path)
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"]
    matrices += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {"embed_tokens": (3, 64), "norm": (64,)}
    for layer in ("layers.0", "layers.1"):
        shapes |= {f"{layer}.{name}": (64, 64) for name in matrices}
        shapes |= {f"{layer}.{name}_layernorm": (64,) for name in ("input", "post_attention")}
    rng, folder = np.random.default_rng(0), tmp_path / "model"
    tensors = {f"model.{name}.weight": rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    folder.mkdir()
    nm.save(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = {"model": WORDS, "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "text").write_text("a b b a c a a b")
    return folder


@pytest.fixture
def generate(model, monkeypatch, capsys):
    """Runs the script with these options, and gives what it printed."""
    module = example("generate")

    def run(options):
        defaults = ["generate.py", "--model", "model", "--device", "emu"]
        monkeypatch.setattr(sys, "argv", defaults + options.split())
        module.run(module.main)
        return capsys.readouterr().out

    return run


def perplexity(printed):
    return float(re.search(r"Perplexity: ([\d.]+) over 8 tokens", printed)[1])


def scale(model, name, factor):
    tensors = dict(nm.load(model))
    nm.save(model / "model.safetensors", tensors | {name: tensors[name] * factor})


@pytest.mark.parametrize("options", ["--precision float32", f"--device {NPU}|emu"])
def test_a_cache_of_growing_weights_takes_over_without_change(generate, monkeypatch, options):
    def run():
        text = generate(f"a --plain --tokens 12 {options}").splitlines()[2]
        return text, perplexity(generate(f"--perplexity text {options}"))

    def prepare(b, prepare=nm.prepare, **options):
        grown.append(options.get("grow"))
        return prepare(b, **options)

    (text, expected), grown = run(), []
    monkeypatch.setattr(nm, "prepare", prepare)
    monkeypatch.setattr(example("_decoders"), "LONG_ATTENTION", 5 * 64)
    assert run() == (text, pytest.approx(expected, rel=0.01))
    assert grown.count("columns") == grown.count("rows") == 4


@pytest.mark.parametrize(
    ("precision", "device"),
    [("float32", "emu")]
    + [(p, d) for p in ("float16", "int8", "int8-weights", "int4") for d in ("emu", NPU)],
)
def test_each_precision_runs_either_way_and_saves_without_change(generate, precision, device):
    reference = perplexity(generate("--perplexity text --precision float32"))
    assert "--model saved" in generate(f"--precision {precision} --save saved")
    for flag, fast in {"": precision in ("int8", "int4"), "--fast": True, "--exact": False}.items():
        options = f"--perplexity text --device {device} {flag}"
        printed = generate(f"{options} --precision {precision}")
        assert f"Precision: {precision}" in printed
        assert ('compute="fast"' in printed) == fast
        tolerance = 0.25 if precision == "int4" else 0.05
        assert perplexity(printed) == pytest.approx(reference, rel=tolerance)
        assert generate(f"{options} --model saved") == printed


def test_a_huge_gate_gives_no_warning(generate, model):
    scale(model, "model.layers.0.mlp.gate_proj.weight", 1000)
    assert perplexity(generate("--perplexity text --precision float32")) >= 1


@pytest.mark.parametrize(
    "options", ["--fast --exact", "--save x --perplexity text", "--tokens 0", "--precision int2"]
)
def test_wrong_options_give_the_usage(generate, options, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        generate(options)
    assert "usage:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--save model", "model is in the way"),
        ("--save text", "text is in the way"),
        ("--save text/saved", "text"),
        ("--perplexity absent", "absent"),
        ("a --plain --tokens 17", "17 tokens are more than the model's context of 16"),
        (f"a --plain --precision float32 --device {NPU}", "float32"),
    ],
)
def test_a_mistake_ends_it_and_writes_nothing(generate, tmp_path, options, message):
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        generate(options)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_save_that_fails_part_way_leaves_nothing(generate, model, tmp_path):
    scale(model, UP, 1e6)
    with pytest.raises(SystemExit, match="too large for float16"):
        generate("--save saved")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "text"]


def test_saved_weights_keep_their_precision(generate, tmp_path):
    (tmp_path / "saved").mkdir()  # an empty folder will do
    generate("--precision int4 --save saved")
    assert "Prefill" in generate("a --plain --tokens 2 --model saved --precision int4")
    with pytest.raises(SystemExit, match="holds int4 weights, not int8"):
        generate("a --plain --model saved --precision int8")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("layer-1.safetensors", None, "layer-1.safetensors"),
        ("ends.safetensors", lambda data: data[:-10], "ends.safetensors"),
        ("config.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), "--save it"),
        ("config.json", lambda data: data.replace(b'"layers": 2', b'"layers": "2"'), "--save it"),
    ],
)
def test_a_damaged_saved_folder_is_named(generate, tmp_path, name, change, message):
    generate("--precision int4 --save saved")
    path = tmp_path / "saved" / name
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        generate("a --plain --model saved")
