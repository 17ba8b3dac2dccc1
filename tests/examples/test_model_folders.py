"""The model examples on tiny made-up folders, sound and damaged. Nothing is downloaded."""

import json
from importlib.util import find_spec

import numpy as np
import pytest

import npumat as nm
from tests.support import ROOT, require, run_python

VOCABULARY = {"type": "WordLevel", "vocab": {"?": 0, "a": 1}, "unk_token": "?"}
SIZES = {"num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 16}
BERT = SIZES | {"model_type": "bert", "hidden_act": "gelu", "layer_norm_eps": 1e-12}
LLAMA = SIZES | {"model_type": "llama", "hidden_size": 16}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A BERT of one layer whose matrices are all int8."""
    require(all(map(find_spec, ("huggingface_hub", "tokenizers", "tqdm"))), "no examples extra")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    parts = [f"attention.self.{part}" for part in ("query", "key", "value")]
    parts += [f"{part}.dense" for part in ("attention.output", "intermediate", "output")]
    names = [f"encoder.layer.0.{part}" for part in parts]
    names += [f"embeddings.{part}_embeddings" for part in ("word", "position", "token_type")]
    rng, tensors = np.random.default_rng(0), {}
    for name in names:
        tensors[f"{name}.weight"] = nm.quantize(rng.standard_normal((16, 16)), "int8", axis=1)
        tensors[f"{name}.bias"] = np.zeros(16, np.float32)
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        tensors |= {f"{name}.LayerNorm.{part}": np.ones(16) for part in ("weight", "bias")}
    nm.save(tmp_path / "model.safetensors", tensors)
    (tmp_path / "config.json").write_text(json.dumps(BERT))
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": VOCABULARY}))
    return tmp_path


def run(script, folder, *options):
    command = ROOT / "examples" / f"{script}.py", "--model", folder, "--device", "emu", *options
    return run_python(*command, check=False)


def test_embed_reads_a_quantised_model(folder):
    (folder / "lines.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    printed = run("embed", folder, "a", "--sentences", folder / "lines.txt").stdout
    assert printed.splitlines()[-2] == "  1.000  a"


@pytest.mark.parametrize(
    ("script", "files", "options", "message"),
    [
        ("embed", {"tokenizer.json": "{"}, [], "tokenizer.json cannot be read"),
        ("embed", {"config.json": "version https"}, [], "config.json cannot be read"),
        ("embed", {"config.json": json.dumps(BERT | {"num_hidden_layers": 2})}, [], "no 'encoder"),
        ("embed", {}, ["--model", "./absent"], "./absent is not a folder"),
        ("embed", {}, ["--model", "./absent", "--device", "gpu"], "'gpu' is unknown"),
        ("generate", {}, [], "pass --plain"),
        ("generate", {}, ["--plain"], "not a Llama or GPT-2 model"),
        ("generate", {"config.json": json.dumps(LLAMA)}, ["--plain"], "no 'model.embed_tokens"),
    ],
)
def test_a_mistake_is_one_line(folder, script, files, options, message):
    for name, text in files.items():
        (folder / name).write_text(text)
    done = run(script, folder, *options)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert message in done.stderr.splitlines()[-1]
