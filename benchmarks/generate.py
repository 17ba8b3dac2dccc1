"""SmolLM2-135M in int4: examples/generate.py on `emu`, beside llama.cpp's Q4_0.

    pip install '.[examples]' gguf llama-cpp-python  # builds llama.cpp for this CPU, slowly
    python -m benchmarks.generate

Each side first saves its 4-bit weights, with an 8-bit output layer. Then they take turns, each turn
in a new Python process on Linux, with the same threads, prompt and number of greedy tokens. A first
round, not counted, fills the page cache and compiles the bytecode. llama.cpp has flash attention,
which makes it quicker, and reads its file rather than map it, which makes it smaller. A figure is
the best of the rounds, and covers the same on both sides:

- Prefill: the prompt's tokens, over the time from their ids to the first new token. It is the
  process's first pass, so it includes any warming up.
- Decode: the later tokens over their time, with the choice of each.
- Peak memory: the process's greatest resident set, with Python, NumPy and any mapped pages.
- First token: opening the weights and the tokenizer, tokenising, and prefill. It is given again
  from the launch of the process, so with Python's start and the imports.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# Nothing imports NumPy up here, since the example sets up its BLAS first.
sys.path.insert(0, str(ROOT / "examples"))

#: Each figure's format, whether more is better, and the target for our ratio to theirs.
FIGURES = {
    "Prefill, tokens/s": (".0f", True, 1.0),
    "Decode, tokens/s": (".0f", True, 0.7),
    "Peak memory, MB": (".0f", False, 1.5),
    "First token, s": (".2f", False, 5),
    "First token from launch, s": (".2f", False, 5),
}
#: The names of a layer's tensors in GGUF, and on Hugging Face.
GGUF_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}

#: Loads a model. Gives the prompt's ids, and the tokens that follow, not yet computed.
Start = Callable[[Path, str, int], tuple[list[int], Iterator[int]]]


def ours() -> Start:
    """The lazy imports come now, so that only the time from launch has them, as on their side."""
    import tokenizers  # noqa: F401
    from generate import generate, load_model, read_tokenizer

    from npumat import load, prepare  # noqa: F401

    def start(folder: Path, text: str, count: int) -> tuple[list[int], Iterator[int]]:
        prompt = read_tokenizer(folder / "int4").encode(text).ids
        return prompt, generate(load_model(folder / "int4", "emu"), prompt, count)

    return start


def theirs(threads: int, context: int) -> Start:
    import numpy as np
    from llama_cpp import Llama, llama_get_logits_ith

    def generate(model: Llama, tokens: list[int], count: int) -> Iterator[int]:
        for _ in range(count):
            model.eval(tokens)
            logits = llama_get_logits_ith(model.ctx, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            yield tokens[0]

    def start(folder: Path, text: str, count: int) -> tuple[list[int], Iterator[int]]:
        model = Llama(
            str(folder / "q4_0.gguf"),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=True,
            use_mmap=False,
            verbose=False,
        )
        prompt = model.tokenize(text.encode(), add_bos=False)
        return prompt, generate(model, prompt, count)

    return start


def turn(
    side: str, folder: str, text: str, count: int, context: int, threads: int, launched: float
) -> None:
    """One side's run, in a process of its own. Prints its figures as JSON."""
    start = ours() if side == "npumat" else theirs(threads, context)
    imported = time.monotonic()
    prompt, following = start(Path(folder), text, count)
    loaded = time.monotonic()
    tokens, times = zip(*((token, time.monotonic()) for token in following), strict=True)
    # Unlike ru_maxrss, this starts afresh at exec.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024e-6
    rates = len(prompt) / (times[0] - loaded), (count - 1) / (times[-1] - times[0])
    figures = [*rates, peak, times[0] - imported, times[0] - launched]
    print(json.dumps({"prompt": prompt, "tokens": tokens, "figures": figures}))


def launch(side: str, folder: Path, text: str, args: argparse.Namespace) -> dict[str, Any]:
    environment = os.environ | {
        **{f"{name}_NUM_THREADS": str(args.threads) for name in ("OMP", "OPENBLAS", "MKL")},
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
    }
    sizes = args.tokens, args.prompt + args.tokens, args.threads
    arguments = side, str(folder), text, *sizes, time.monotonic()
    command = sys.executable, "-c", f"from benchmarks.generate import turn; turn{arguments!r}"
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


def write_gguf(model: Path, path: Path, type_of: Callable[[str], str] = lambda _: "F32") -> None:
    """The checkpoint, by default in float32, as llama.cpp's quantiser takes it.

    `type_of` gives each matrix its type, such as "Q8_0", by its name, such as "blk.0.attn_q".
    """
    import gguf
    import numpy as np

    import npumat as nm

    config = json.loads((model / "config.json").read_bytes())
    width = config["hidden_size"] // config["num_attention_heads"]
    file = gguf.GGUFWriter(path, "llama")
    file.add_block_count(config["num_hidden_layers"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(config["num_attention_heads"])
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_freq_base(config["rope_theta"])

    vocabulary = json.loads((model / "tokenizer.json").read_bytes())
    ids = vocabulary["model"]["vocab"]
    special = {token["id"] for token in vocabulary["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(sorted(ids, key=ids.get))
    file.add_token_types([kinds[index in special] for index in range(len(ids))])
    gguf.SpecialVocab(model, load_merges=True).add_to_gguf(file, quiet=True)

    names = {"token_embd": "embed_tokens", "output_norm": "norm"}
    for i in range(config["num_hidden_layers"]):
        names |= {f"blk.{i}.{new}": f"layers.{i}.{old}" for new, old in GGUF_NAMES.items()}
    tensors = nm.load(model)
    for new, old in names.items():
        x = tensors[f"model.{old}.weight"].astype(np.float32)
        if new.endswith(("attn_q", "attn_k")):  # its RoPE turns neighbouring columns
            x = x.reshape(-1, 2, width // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        stored = gguf.GGMLQuantizationType[type_of(new) if x.ndim == 2 else "F32"]
        file.add_tensor(f"{new}.weight", gguf.quantize(x, stored), raw_dtype=stored)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def save_both(model: Path, folder: Path) -> None:
    import llama_cpp
    from generate import open_weights, save

    save(open_weights(model, "int4"), folder / "int4")
    source, target = folder / "float32.gguf", folder / "q4_0.gguf"
    write_gguf(model, source)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    with llama_cpp.suppress_stdout_stderr(disable=False):
        failed = llama_cpp.llama_model_quantize(bytes(source), bytes(target), options)
    if failed:
        raise SystemExit(f"llama.cpp could not quantise {source}")
    source.unlink()
    os.sync()  # or the writing would go on beside the first rounds


def table(runs: dict[str, list[dict[str, Any]]]) -> str:
    titles = "SmolLM2-135M, 4 bits", *runs, "Ratio", "Ratio of medians", "Target"
    rows = [titles, ["---"] * len(titles)]
    for index, (name, (style, more, target)) in enumerate(FIGURES.items()):
        a, b = ([run["figures"][index] for run in side] for side in runs.values())
        best = max if more else min
        ratios = [
            f"{ratio:.2f}{' (missed)' if (ratio < target if more else ratio > target) else ''}"
            for ratio in (best(a) / best(b), statistics.median(a) / statistics.median(b))
        ]
        bound = f"at {'least' if more else 'most'} {target}"
        rows.append([name, f"{best(a):{style}}", f"{best(b):{style}}", *ratios, bound])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.generate",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--rounds", type=int, default=5, help="interleaved rounds (default: 5)")
    parser.add_argument("--prompt", type=int, default=128, help="its tokens (default: 128)")
    parser.add_argument("--tokens", type=int, default=64, help="to generate (default: 64)")
    parser.add_argument("--threads", type=int, default=2, help="for each side (default: 2)")
    args = parser.parse_args()
    if min(args.rounds, args.prompt, args.tokens - 1) < 1:
        parser.error("--rounds and --prompt must be at least 1, and --tokens at least 2")
    if sys.platform != "linux":
        parser.error("it reads the peak memory from Linux's /proc")
    if not 1 <= args.threads <= (cores := len(os.sched_getaffinity(0))):
        parser.error(f"--threads must be from 1 to {cores}, the cores here")
    try:
        versions = {name: metadata.version(name) for name in ("numpy", "gguf", "llama-cpp-python")}
    except metadata.PackageNotFoundError as error:
        raise SystemExit(f"{error.name} is missing; run: pip install {error.name}") from None

    from generate import MODEL, find_model, read, read_tokenizer

    from benchmarks.__main__ import machine

    facts = {name: machine()[name] for name in ("cpu", "kernels", "python")}
    facts |= {"threads": args.threads} | versions
    model = find_model(MODEL)
    tokenizer = read_tokenizer(model)
    prompt = tokenizer.encode(read(ROOT / "examples/data/ferry.txt")).ids[: args.prompt]
    if len(prompt) < args.prompt:
        parser.error(f"--prompt must be at most {len(prompt)}, the length of the text")
    runs: dict[str, list[dict[str, Any]]] = {"npumat": [], "llama.cpp": []}
    with TemporaryDirectory() as temporary:
        folder, text = Path(temporary), tokenizer.decode(prompt)
        save_both(model, folder)
        for side in runs:
            if launch(side, folder, text, args)["prompt"] != prompt:
                raise SystemExit(f"{side} read the prompt as other tokens")
        for _ in range(args.rounds):
            for side, done in runs.items():
                done.append(launch(side, folder, text, args))
    print(", ".join(f"{name}: {value}" for name, value in facts.items()))
    print(f"\n{len(prompt)} tokens of prompt, and {args.tokens} more.\n\n{table(runs)}\n")
    for side, done in runs.items():
        print(f"- {side} wrote: {tokenizer.decode(done[0]['tokens'])!r}")


if __name__ == "__main__":
    main()
