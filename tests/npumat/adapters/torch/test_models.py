"""Small forms of real architectures with random weights, and one real model."""

import pytest

import npumat as nm
from tests.npumat.adapters.torch.support import NPU, offload, report, torch
from tests.support import require, required

transformers = required("transformers")
flop_counter = required("torch.utils.flop_counter")

TOKENS = torch.arange(3, 27).reshape(2, 12)
TEXT = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
WHISPER = {"d_model": 32, "max_source_positions": 20, "decoder_start_token_id": 1}
WHISPER |= {"begin_suppress_tokens": None, "init_std": 0.2}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
LLAMA = {"intermediate_size": 64, "num_key_value_heads": 1, "initializer_range": 0.2}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 3}  # rounding could tip a choice of fewer
#: The class, its config, and the shape of its input if that is not tokens.
MODELS = {
    "whisper": ("WhisperForConditionalGeneration", TEXT | WHISPER, (2, 80, 40)),
    "gpt2": ("GPT2LMHeadModel", TEXT | SIZES | {"initializer_range": 0.2}, None),
    "llama": ("LlamaForCausalLM", TEXT | SIZES | LLAMA, None),
    "mixtral": ("MixtralForCausalLM", TEXT | SIZES | LLAMA | EXPERTS, None),
    "vit": ("ViTForImageClassification", SIZES | {"image_size": 48}, (2, 3, 48, 48)),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        (2, 3, 32, 32),
    ),
}


def logits_and_flops(model, x, **more):
    with torch.no_grad(), flop_counter.FlopCounterMode(display=False) as counter:
        return model(x, **more).logits.flatten().double(), counter.get_total_flops()


@pytest.mark.parametrize(("attention", "keep"), [("eager", True), ("sdpa", False)])
@pytest.mark.parametrize("name", MODELS)
def test_an_architecture_runs_on_the_npu(name, attention, keep):
    kind, settings, shape = MODELS[name]
    kind, x = getattr(transformers, kind), torch.randn(shape) if shape else TOKENS
    chosen = {} if name == "resnet" else {"attn_implementation": attention}
    model = kind(kind.config_class(**settings, **chosen)).eval()
    more = {"decoder_input_ids": TOKENS} if name == "whisper" else {}

    def generate():
        return model.can_generate() and model.generate(x, max_new_tokens=4).tolist()

    (expected, flops), tokens = logits_and_flops(model, x, **more), generate()
    total = sum(row.multiply_adds for row in report(model, x, **more).rows)
    offload(model, **NPU, layers="all", keep_weights=keep)
    found, left = logits_and_flops(model, x, **more)
    assert left <= 0.001 * flops
    assert torch.cosine_similarity(found, expected, 0) >= 0.9999
    assert generate() == tokens
    table = report(model, x, **more)
    assert sum(row.multiply_adds for row in table.rows) == total >= flops / 2
    assert table.shares["emu:rk3588"] >= 0.999
    assert name != "mixtral" or "model.layers.0.mlp.experts" in str(table)


@pytest.mark.model
def test_minilm_on_an_rk3588():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        model = transformers.AutoModel.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        require(False, f"{name} cannot be downloaded: {error}")
    texts = [
        "The kettle has boiled.",
        "The board multiplies matrices on three cores.",
        "Rain.",
    ]
    batch = tokenizer(texts, padding=True, return_tensors="pt")

    def embed():
        with torch.no_grad():
            states = model(**batch).last_hidden_state
        return (states * batch["attention_mask"][..., None]).sum(1).double()

    expected = embed()
    with nm.device("emu:rk3588", cores=[0, 1, 2]) as device:
        for options in ({}, {"layers": "all", "keep_weights": False}):
            offload(model, device=device, compute="float16", **options)
            assert device.stats()["weights"] == 37
            assert torch.cosine_similarity(embed(), expected).min() >= 0.9999
        assert report(model, **batch).shares == {device.name: 1}
