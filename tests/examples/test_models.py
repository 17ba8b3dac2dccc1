"""The examples that run real models, against transformers in float32."""

import importlib
import re
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pytest

from tests.support import ROOT, require, run_python

pytestmark = pytest.mark.model
EXAMPLES = ROOT / "examples"
NPU = "emu:rk3588"


def example(name):
    """The example's module, and the folder of its model."""
    require(all(map(find_spec, ("huggingface_hub", "tokenizers", "tqdm"))), "no examples extra")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        module = importlib.import_module(name)
    try:
        return module, module.find_model(module.MODEL)
    except OSError as error:
        return require(False, str(error))


def reference(kind, folder):
    """torch, a model from transformers, and its tokenizer."""
    require(find_spec("torch") and find_spec("transformers"), "no torch or transformers")
    import torch
    import transformers

    model = getattr(transformers, kind).from_pretrained(folder).float().requires_grad_(False)
    return torch, model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def embed():
    return example("embed")


@pytest.fixture(scope="module")
def generate():
    return example("generate")


def embeddings(embed, device, precision):
    module, folder = embed
    with closing(module.Encoder(folder, device, precision)) as encoder:
        assert encoder.device.name == device
        return encoder(module.SENTENCES)


def test_embeddings_on_the_npu_match_float32(embed):
    cosines = (embeddings(embed, NPU, "float16") * embeddings(embed, "emu", "float32")).sum(axis=1)
    assert cosines.min() >= 0.9999


def test_embeddings_on_the_npu_match_transformers(embed):
    module, folder = embed
    _, model, tokenizer = reference("AutoModel", folder)
    batch = tokenizer(module.SENTENCES, padding=True, return_tensors="pt")
    total = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1).numpy()
    cosines = (embeddings(embed, NPU, "float16") * total).sum(axis=1) / np.linalg.norm(
        total, axis=1
    )
    assert cosines.min() >= 0.9999


def test_embed_cuts_a_long_sentence_and_pads_a_short_one(embed):
    module, folder = embed
    with closing(module.Encoder(folder, "emu", "float32")) as encoder:
        short, cut, whole = encoder(["cat", "cat " * 254 + "dog " * 400, "cat " * 254])
        np.testing.assert_allclose(cut, whole, atol=1e-5)
        np.testing.assert_allclose(short, encoder(["cat"])[0], atol=1e-5)


def test_embed_finds_the_sentence_and_says_where_it_ran(embed):
    command = EXAMPLES / "embed.py", "Who got the goals?", "--model", embed[1], "--device", NPU
    printed = run_python(*command).stdout
    assert re.match(r"Device: emu:rk3588 \(emulated\)\. C kernels: (not )?in use", printed)
    assert "goals?\n" in printed
    assert "She scored twice" in printed.splitlines()[-3]
    refused = run_python(*command, "--precision", "float32", check=False)
    assert refused.returncode == 1
    assert "Traceback" not in refused.stderr


def test_greedy_float16_tokens_on_the_npu_equal_transformers(generate):
    module, folder = generate
    torch, theirs, tokenizer = reference("AutoModelForCausalLM", folder)
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    chat = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    assert module.chat(question[0]["content"]) == chat
    with closing(module.Model(folder, NPU, "float16")) as ours:
        assert ours.device.name == NPU
        for prompt in (chat, "Once upon a time, there was", "def fibonacci(n):"):
            tokens = module.read_tokenizer(folder).encode(prompt).ids
            assert tokens == tokenizer(prompt).input_ids
            output = theirs.generate(torch.tensor([tokens]), max_new_tokens=20, do_sample=False)
            assert list(module.generate(ours, tokens, 20)) == output[0, len(tokens) :].tolist()


def test_int8_perplexity_is_within_a_tenth_of_transformers_in_float32(generate):
    module, folder = generate
    text = (EXAMPLES / "data" / "alice.txt").read_text()
    tokens = module.read_tokenizer(folder).encode(text).ids[: module.CHUNK + 20]

    def perplexity(precision):
        with closing(module.Model(folder, "emu", precision)) as model:
            return module.perplexity(model, tokens)

    exact = perplexity("float32")
    assert perplexity("int8") < 1.1 * exact
    torch, theirs, _ = reference("AutoModelForCausalLM", folder)
    ids = torch.tensor([tokens])
    assert exact == pytest.approx(theirs(ids, labels=ids).loss.exp().item(), rel=1e-3)


def test_generate_streams_text_and_gives_its_rates(generate):
    options = "--model", generate[1], "--device", "emu", "--precision", "int4", "--tokens", 12
    done = run_python(EXAMPLES / "generate.py", "What is the capital of France?", *options)
    assert re.search(r"Paris.*Prefill: [\d.]+ tokens/s\. Decode: [\d.]+", done.stdout, re.S)
    assert "Preparing weights" in done.stderr
