"""The examples that run real models, against transformers in float32."""

import importlib
import json
import re
import shutil
import warnings
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pytest

from tests.support import ROOT, require, run_python

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("default:testing with")]
EXAMPLES = ROOT / "examples"
NPU = "emu:rk3588"
#: For where the hub, or a mirror of it, lacks generate.py's default model.
SECOND_CHOICE = "distilbert/distilgpt2"


def example(name):
    require(all(map(find_spec, ("huggingface_hub", "tokenizers", "tqdm"))), "no examples extra")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module(name)


def with_model(module, *others):
    """The module, and the folder of its own model or else of the first other that can be had."""
    errors = []
    for name in (module.MODEL, *others):
        try:
            folder = module.find_model(name)
        except OSError as error:
            errors.append(str(error))
            continue
        if errors:
            warnings.warn(f"testing with {name}, since {errors[0]}", stacklevel=1)
        return module, folder
    return require(False, "; ".join(errors))


def chats(folder):
    return "<|im_start|>" in (folder / "tokenizer.json").read_text(encoding="utf-8")


def torch_and_transformers():
    require(find_spec("torch") and find_spec("transformers"), "no torch or transformers")
    import torch
    import transformers

    return torch, transformers


def reference(kind, folder):
    """torch, a model from transformers, and its tokenizer."""
    torch, transformers = torch_and_transformers()
    model = getattr(transformers, kind).from_pretrained(folder).float().requires_grad_(False)
    return torch, model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def embed():
    return with_model(example("embed"))


@pytest.fixture(scope="module")
def generate():
    return with_model(example("generate"), SECOND_CHOICE)


@pytest.fixture(scope="module", params=["default", SECOND_CHOICE])
def saved_int4(request, tmp_path_factory):
    """generate.py, and a folder of int4 weights that it saved."""
    module = example("generate")
    name = module.MODEL if request.param == "default" else request.param
    try:
        source = module.find_model(name)
    except OSError as error:
        if name != SECOND_CHOICE:  # a mirror may lack it, as above
            pytest.skip(str(error))
        require(False, str(error))
    folder = tmp_path_factory.mktemp("saved")
    module.save(module.open_weights(source, "int4"), folder)
    yield module, folder
    shutil.rmtree(folder)


def first_tokens(module, folder, count):
    text = module.read(EXAMPLES / "data" / "ferry.txt")
    return module.read_tokenizer(folder).encode(text).ids[:count]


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
    question = "Why is the sky blue?"
    if chats(folder):
        turns = [{"role": "user", "content": question}]
        question = module.chat(question)
        assert question == tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True
        )
    with closing(module.load_model(folder, NPU, "float16")) as ours:
        assert ours.device.name == NPU
        for prompt in (question, "Once upon a time, there was", "def fibonacci(n):"):
            tokens = module.read_tokenizer(folder).encode(prompt).ids
            assert tokens == tokenizer(prompt).input_ids
            output = theirs.generate(torch.tensor([tokens]), max_new_tokens=10, do_sample=False)
            assert list(module.generate(ours, tokens, 10)) == output[0, len(tokens) :].tolist()


def test_int8_perplexity_is_within_5_percent_of_transformers_in_float32(generate):
    module, folder = generate
    tokens = first_tokens(module, folder, module.CHUNK + 20)

    def perplexity(precision):
        with closing(module.load_model(folder, "emu", precision)) as model:
            return module.perplexity(model, tokens)

    exact = perplexity("float32")
    assert perplexity("int8") == pytest.approx(exact, rel=0.05)
    torch, theirs, _ = reference("AutoModelForCausalLM", folder)
    ids = torch.tensor([tokens])
    assert exact == pytest.approx(theirs(ids, labels=ids).loss.exp().item(), rel=1e-3)


@pytest.mark.parametrize("device", ["emu", NPU])
def test_fast_keeps_perplexity_within_5_percent(saved_int4, device):
    module, folder = saved_int4
    tokens = first_tokens(module, folder, 160)

    def perplexity(fast):
        with closing(module.load_model(folder, device, fast=fast)) as model:
            assert model.device.name == device
            return module.perplexity(model, tokens)

    exact, fast = perplexity(False), perplexity(True)
    assert fast != exact
    assert fast == pytest.approx(exact, rel=0.05)


def test_generate_streams_text_from_saved_weights_and_gives_its_rates(saved_int4):
    _, folder = saved_int4
    if chats(folder):
        prompt, answer = ["What is the capital of France?"], "Paris"
    else:
        prompt, answer = ["One, two, three, four,", "--plain"], "five, six"
    options = "--model", folder, "--device", "emu", "--tokens", 12
    done = run_python(EXAMPLES / "generate.py", *prompt, *options)
    assert 'Precision: int4, with compute="fast".' in done.stdout
    assert re.search(rf"{answer}.*Prefill: [\d.]+ tokens/s\. Decode: [\d.]+", done.stdout, re.S)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"num_key_value_heads": 2, "intermediate_size": 96, "tie_word_embeddings": True}),
        ("llama", {"head_dim": 8, "intermediate_size": 64, "tie_word_embeddings": False}),
        ("gpt2", {"bos_token_id": 0, "eos_token_id": 0}),
    ],
)
def test_a_random_model_has_the_logits_of_transformers(kind, settings, tmp_path):
    """Both architectures, whichever trained model the other tests found."""
    module = example("generate")
    torch, transformers = torch_and_transformers()
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    rng = np.random.default_rng(0)
    for parameter in theirs.parameters():  # gains and biases too, which start as ones and zeros
        spread = 0.15 if parameter.ndim == 2 else 0.7
        parameter.copy_(torch.from_numpy(rng.normal(0, spread, tuple(parameter.shape))))
    theirs.save_pretrained(tmp_path)
    tokens = rng.integers(0, 50, module.CHUNK + 20).tolist()
    expected = theirs(torch.tensor([tokens])).logits[0].numpy()
    for device, precision, tolerance in (("emu", "float32", 1e-4), (NPU, "float16", 1e-2)):
        with closing(module.load_model(tmp_path, device, precision)) as ours:
            states = np.concatenate([ours.feed(tokens[:-1]), ours.feed(tokens[-1:])])
            np.testing.assert_allclose(ours.head(states), expected, atol=tolerance)
            ours.forget()
            ours.feed(tokens[:3], only_last=True)  # the cache keeps what this skips
            last = ours.feed(tokens[3:], only_last=True)
            np.testing.assert_allclose(ours.head(last), expected[-1:], atol=tolerance)

    words = {"type": "WordLevel", "vocab": {"?": 0, "<|im_start|>": 1}, "unk_token": "?"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": words}))
    done = run_python(EXAMPLES / "generate.py", "--model", tmp_path, "--device", NPU)
    assert "Preparing weights" in done.stderr
    assert re.match(
        r"Device: emu:rk3588 .*float16\.\n.*Prefill: [\d.]+ tokens/s", done.stdout, re.S
    )
