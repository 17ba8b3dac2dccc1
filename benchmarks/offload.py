"""Real models through `offload` on an emulated RK3588: the NPU's share, the error and the memory.

pip install '.[speech]'
python -m benchmarks.offload  # downloads 1 GB, and prints two Markdown tables
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import soundfile
import soxr
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import npumat as nm
from npumat.torch import offload

ROOT = Path(__file__).resolve().parents[1]
NPU = "emu:rk3588"
WHISPER, GPT2 = "openai/whisper-tiny", "distilbert/distilgpt2"
IMAGE_MODELS = "google/vit-base-patch16-224", "microsoft/resnet-50"
NEW_TOKENS = 30


def models(text: torch.Tensor) -> Iterator[tuple[str, Any, torch.Tensor]]:
    """Each one's name, its class and its input."""
    sound = soxr.resample(*soundfile.read(ROOT / "tests" / "data" / "speech.wav"), 16_000)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    features = extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    yield WHISPER, transformers.AutoModelForSpeechSeq2Seq, features
    yield GPT2, transformers.AutoModelForCausalLM, text[:, :64]
    for name in IMAGE_MODELS:
        yield name, transformers.AutoModelForImageClassification, torch.randn(1, 3, 224, 224)


def run(model: Any, x: torch.Tensor) -> tuple[torch.Tensor, int, list[int] | None]:
    """Its logits, the operations that torch did for them, and the greedy tokens if it has any."""
    tokens = model.generate(x, max_new_tokens=NEW_TOKENS) if model.can_generate() else None
    more = {"decoder_input_ids": tokens} if getattr(model.config, "is_encoder_decoder", 0) else {}
    # The counter misses the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        logits = model(x, **more).logits.flatten().double()
    return logits, counter.get_total_flops(), None if tokens is None else tokens.tolist()


def row(name: str, model: Any, x: torch.Tensor) -> str:
    expected, total, tokens = run(model, x)
    with nm.device(NPU, cores=[0, 1, 2]) as device:  # a device of its own, to count its bytes
        offload(model, device=device, compute="float16", layers="all", keep_weights=False)
        found, left, own_tokens = run(model, x)
        held = device.stats()["bytes"] + sum(
            p.untyped_storage().nbytes() for p in model.parameters()
        )
    cosine = torch.cosine_similarity(found, expected, 0)
    same = "" if tokens is None else "the same" if own_tokens == tokens else "differ"
    memory = f"{held / 2**20:.0f} MiB ({held / (2 * model.num_parameters()):.2f})"
    return f"| {name} | {1 - left / total:.1%} | {cosine:.7f} | {same} | {memory} |"


def perplexity(text: torch.Tensor, device: str, compute: str | None) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    if compute:
        offload(model, device=device, compute=compute, layers="all")
    return float(model(text, labels=text).loss.exp())


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    story = (ROOT / "examples" / "data" / "ferry.txt").read_text(encoding="utf-8")
    text = transformers.AutoTokenizer.from_pretrained(GPT2)(story, return_tensors="pt").input_ids
    print('| `compute="float16"` | Multiply-adds on the NPU | Cosine | Greedy tokens | Memory |')
    print("|---" * 5 + "|")
    for name, kind, x in models(text):
        print(row(name, kind.from_pretrained(name), x))
    plain = perplexity(text, "emu", None)
    print(
        f'\n| Perplexity of distilgpt2; {plain:.2f} in torch | `"float16"` | `"fast"` | `"int8"` |'
    )
    print("|---" * 4 + "|")
    for device in (NPU, "emu"):
        found = [perplexity(text, device, compute) for compute in ("float16", "fast", "int8")]
        print(f"| `{device}` |", *(f"{x:.2f} ({x / plain - 1:+.1%}) |" for x in found))


if __name__ == "__main__":
    main()
