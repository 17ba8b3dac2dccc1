"""Text from a Llama or GPT-2 model in NumPy. Each linear layer is a prepared weight.

python examples/generate.py "Why is the sky blue?" --device emu:rk3588 --precision int8
python examples/generate.py --precision int4 --device "rknpu|emu"  # the quicker, call by call
python examples/generate.py --perplexity examples/data/ferry.txt --precision int4 --exact
python examples/generate.py "Once upon a time" --model distilbert/distilgpt2 --plain
python examples/generate.py --precision int4 --save smol-int4  # then --model smol-int4 is quick
python examples/generate.py --model Llama-3.2-1B-Instruct-Q4_K_M.gguf  # with its weights as stored

The linear layers, the output layer included, run on the device. Norms run in NumPy, and so does
attention while the context is short: from 3,641 tokens of SmolLM2, the keys and values move into
weights that grow. int8, int4 and a quantised GGUF run --fast by default, and the rest --exact.
"""

import argparse
import os
import sys
import time
from pathlib import Path

# After a product of attention, the threads of NumPy's BLAS would spin for tens of milliseconds, on
# the cores that the next linear layer needs. This cuts that to 2**16 cycles, if it precedes NumPy.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")

import _hub
import numpy as np
from _decoders import CHUNK, load_model
from _gguf import is_gguf
from _gguf_tokenizer import read_gguf_tokenizer
from _hub import describe, read, run
from _weights import PRECISIONS, open_weights, save

import npumat as nm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The default system prompt, quoted from that model's chat template.
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def find_model(name):
    """A GGUF file, a folder, or the snapshot of the Hugging Face model of that name."""
    path = Path(name).expanduser()
    if is_gguf(path):
        return path
    if path.is_file():
        raise ValueError(f"{name} is not a GGUF file; --model takes one, or a model's folder")
    folder = _hub.find_model(name)
    if not (folder / "tokenizer.json").exists() and (files := sorted(folder.glob("*.gguf"))):
        raise ValueError(f"{name} is a folder; --model takes a GGUF file, such as {files[0]}")
    return folder


def read_tokenizer(path):
    return read_gguf_tokenizer(path) if is_gguf(path) else _hub.read_tokenizer(path)


def generate(model, prompt, count):
    """Yields the `count` tokens that follow, each the likeliest."""
    model.forget()
    tokens = prompt
    for _ in range(count):
        tokens = [int(model.head(model.feed(tokens, only_last=True)).argmax())]
        yield tokens[0]


def perplexity(model, tokens):
    if len(tokens) < 2:
        raise ValueError("perplexity needs a text of at least two tokens")
    model.forget()
    states, loss = model.feed(tokens[:-1]), 0.0
    for start in range(0, len(states), CHUNK):
        logits = model.head(states[start : start + CHUNK])
        logits -= logits.max(axis=1, keepdims=True)
        chosen = logits[np.arange(len(logits)), tokens[start + 1 : start + CHUNK + 1]]
        loss += float((np.log(np.exp(logits).sum(axis=1)) - chosen).sum())
    return np.exp(loss / len(states))


def chat(prompt):
    turns = {"system": SYSTEM, "user": prompt}
    history = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns.items())
    return f"{history}<|im_start|>assistant\n"


def stream(model, tokenizer, prompt, count, ends):
    """Prints the text as it comes, up to any token of `ends`, and then the rates."""
    if not prompt:
        raise ValueError("the prompt is empty")
    tokens, shown, times, devices = [], 0, [time.perf_counter()], []
    for token in generate(model, prompt, count):
        times.append(time.perf_counter())
        devices.append(model.device)
        if token in ends:
            break
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # a character may span tokens
        print(text[shown:], end="", flush=True)
        shown = len(text)
    rates = f"Prefill: {len(prompt) / (times[1] - times[0]):.1f} tokens/s."
    if len(times) > 2:
        rates += f" Decode: {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s."
    if devices[0] is not devices[-1]:
        rates += f" Prefill ran on {devices[0]}, and decoding on {devices[-1]}."
    if all(device.emulated for device in devices):
        rates += " These are rates of this CPU."
    print(f"\n\n{rates}")


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?", help="what to ask")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name, a folder or a GGUF")
    parser.add_argument("--device", help='such as "rknpu|emu" or emu:rk3588; by default the best')
    meanings = ". ".join(f"{name}: {meaning}" for name, meaning in PRECISIONS.items())
    default = "By default that of a saved folder or a quantised GGUF, or else float16"
    parser.add_argument("--precision", choices=PRECISIONS, help=f"{meanings}. {default}")
    speed = parser.add_mutually_exclusive_group()
    flag = {"dest": "fast", "action": "store_const"}
    speed.add_argument("--fast", **flag, const=True, help='compute="fast" at any precision')
    speed.add_argument("--exact", **flag, const=False, help='never use compute="fast"')
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--plain", action="store_true", help="continue the prompt; do not chat")
    job = parser.add_mutually_exclusive_group()
    job.add_argument("--perplexity", type=Path, metavar="FILE", help="score a text instead")
    job.add_argument("--save", type=Path, metavar="FOLDER", help="only save weights, for --model")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    return args


def main():
    args = arguments()
    sys.stdout.reconfigure(errors="replace")
    nm.device(args.device)  # a wrong one fails before any download
    text = read(args.perplexity) if args.perplexity else args.prompt
    path = find_model(args.model)
    gguf, tokenizer = is_gguf(path), read_tokenizer(path)
    if args.save:
        if gguf:
            raise ValueError(f"--save is for checkpoints; {path} is ready to run as it is")
        weights = open_weights(path, args.precision)
        save(weights, args.save.expanduser())
        print(f"Saved {weights.precision} weights. Run them with --model {args.save}")
        return
    if not (args.perplexity or args.plain):
        if not gguf and '"<|im_start|>"' not in read(path / "tokenizer.json"):
            raise ValueError(f"{args.model} does not chat in SmolLM's format; pass --plain")
        text = tokenizer.chat(text) if gguf else chat(text)
    tokens = tokenizer.encode(text).ids
    model = load_model(path, args.device, args.precision, args.fast)
    fast = ', with compute="fast"' if model.compute == "fast" else ""
    print(f"{describe(model.device)} Precision: {model.precision}{fast}.\n")
    if args.perplexity:
        print(f"Perplexity: {perplexity(model, tokens):.3f} over {len(tokens)} tokens.")
    else:
        ends = tokenizer.ends if gguf else np.atleast_1d(model.config.get("eos_token_id"))
        stream(model, tokenizer, tokens, args.tokens, ends)


if __name__ == "__main__":
    run(main)
