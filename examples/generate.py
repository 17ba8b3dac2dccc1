"""Text from a Llama-style model in NumPy, with a KV cache. Each linear layer is a prepared weight.

python examples/generate.py "Why is the sky blue?" --device emu:rk3588 --precision int8
python examples/generate.py --perplexity examples/data/alice.txt --precision int4
"""

import argparse
import sys
import time
from functools import reduce
from pathlib import Path

import numpy as np
from _hub import describe, find_model, floats, progress, read, read_json, read_tokenizer, run

import npumat as nm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
PRECISIONS = {
    "float32": "the reference, for devices that have it",
    "float16": "float16 weights and activations",
    "int8": "int8 weights and activations, both rotated first",
    "int8-weights": "int8 weights, a scale a channel; float16 activations",
    "int4": "int4 weights in groups of 32, the output layer int8; float16 activations",
}
#: Tokens that go through the model at once, which bounds the memory of a long prompt.
CHUNK = 256
#: An orthogonal Hadamard matrix. It spreads one large activation over 64 columns.
ROTATION = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 6) / 8


def rotate(x):
    """`x` with its last axis rotated, so that rotate(x) @ rotate(w).T is x @ w.T."""
    if x.shape[-1] % len(ROTATION):
        return x
    return (x.reshape(-1, len(ROTATION)) @ ROTATION).reshape(x.shape)


class Linear:
    """x @ weight.T on a device, at one of the precisions."""

    def __init__(self, weight, precision, device):
        # A few activations are far larger than the rest of their row, and would set its scale.
        self.rotated = precision == "int8"
        if precision == "int8":
            weight = rotate(weight)
        elif precision == "int8-weights":
            weight = nm.quantize(weight, "int8", axis=1)
        elif precision == "int4":
            weight = nm.quantize(weight, "int4", axis=1, group_size=32, symmetric=False)
        compute = {"float32": None, "int8": "int8"}.get(precision, "float16")
        self.prepared = nm.prepare(weight.T, compute=compute, device=device)

    def __call__(self, x):
        return self.prepared(rotate(x) if self.rotated else x)


class Model:
    """Feed it tokens. It remembers them until `forget`."""

    def __init__(self, folder, device=None, precision="float16"):
        self.config = config = read_json(folder / "config.json")
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        biased = config.get("attention_bias") or config.get("mlp_bias")
        scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
        silu = config.get("hidden_act", "silu") == "silu"
        if config["model_type"] != "llama" or biased or scaled or not silu:
            raise ValueError(f"{folder} is not a Llama model with SiLU, no biases and plain RoPE")
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads", self.heads)
        width = config.get("head_dim") or config["hidden_size"] // self.heads
        theta = rope.get("rope_theta", config.get("rope_theta", 10000.0))
        self.frequencies = theta ** -(np.arange(0, width, 2) / width)
        tensors = nm.load(folder)

        def linear(prefix, *names, precision=precision):
            parts = [floats(tensors[f"{prefix}{name}.weight"]) for name in names]
            return Linear(np.concatenate(parts), precision, device)

        self.layers = [
            (
                floats(tensors[f"{name}input_layernorm.weight"]),
                linear(f"{name}self_attn.", "q_proj", "k_proj", "v_proj"),
                linear(f"{name}self_attn.", "o_proj"),
                floats(tensors[f"{name}post_attention_layernorm.weight"]),
                linear(f"{name}mlp.", "gate_proj", "up_proj"),
                linear(f"{name}mlp.", "down_proj"),
            )
            for name in progress([f"model.layers.{i}." for i in range(config["num_hidden_layers"])])
        ]
        self.embeddings = tensors["model.embed_tokens.weight"]
        self.last_gain = floats(tensors["model.norm.weight"])
        tied = config.get("tie_word_embeddings") and "lm_head.weight" not in tensors
        head = "model.embed_tokens" if tied else "lm_head"
        self.head = linear("", head, precision="int8-weights" if precision == "int4" else precision)
        self.device = self.head.prepared.device
        self.cache = np.empty((len(self.layers), 2, self.kv_heads, 0, width), np.float32)
        self.length = 0

    def forget(self):
        self.length = 0

    def feed(self, tokens):
        """The hidden state after each token. `head` turns one into logits."""
        self.reserve(self.length + len(tokens))
        chunks = [tokens[start : start + CHUNK] for start in range(0, len(tokens), CHUNK)]
        return np.concatenate([self.forward(chunk) for chunk in chunks])

    def reserve(self, length):
        limit, held = self.config["max_position_embeddings"], self.cache.shape[3]
        if length > limit:
            raise ValueError(f"{length} tokens are more than the model's context of {limit}")
        if length > held:
            more = min(max(length, 2 * held), limit) - held
            self.cache = np.pad(self.cache, [(0, 0)] * 3 + [(0, more), (0, 0)])

    def forward(self, tokens):
        x = floats(self.embeddings[tokens])
        angles = np.arange(self.length, self.length + len(tokens))[:, None] * self.frequencies
        turn = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        for cache, layer in zip(self.cache, self.layers, strict=True):
            attention_gain, qkv, mix, mlp_gain, gate_up, down = layer
            x += mix(self.attend(qkv(self.normalise(x, attention_gain)), turn, cache))
            gate, up = np.split(gate_up(self.normalise(x, mlp_gain)), 2, axis=1)
            x += down(gate * (0.5 + 0.5 * np.tanh(0.5 * gate)) * up)
        self.length += len(tokens)
        return self.normalise(x, self.last_gain)

    def attend(self, qkv, turn, cache):
        count, width = len(qkv), cache.shape[3]
        start, stop = self.length, self.length + count
        heads = qkv.reshape(count, -1, width).swapaxes(0, 1)
        q, k, v = np.split(heads, [self.heads, self.heads + self.kv_heads])
        cache[0, :, start:stop], cache[1, :, start:stop] = positioned(k, *turn), v
        keys, values = cache[:, :, None, :stop]
        q = positioned(q, *turn).reshape(self.kv_heads, -1, count, width)
        scores = q @ keys.swapaxes(2, 3) / width**0.5
        scores = np.where(np.arange(stop) <= np.arange(start, stop)[:, None], scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=3, keepdims=True))
        mixed = weights @ values / weights.sum(axis=3, keepdims=True)
        return mixed.reshape(self.heads, count, width).swapaxes(0, 1).reshape(count, -1)

    def normalise(self, x, gain):
        return x * gain / np.sqrt((x * x).mean(axis=1, keepdims=True) + self.config["rms_norm_eps"])

    def close(self):
        for part in (self.head, *(part for layer in self.layers for part in layer)):
            if isinstance(part, Linear):
                part.prepared.close()


def positioned(x, cos, sin):
    first, second = np.split(x, 2, axis=2)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2)


def generate(model, prompt, count):
    """Yields the `count` tokens that follow, each the likeliest."""
    model.forget()
    tokens = prompt
    for _ in range(count):
        tokens = [int(model.head(model.feed(tokens)[-1]).argmax())]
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


def stream(model, tokenizer, prompt, count):
    """Prints the text as it comes, then the rates."""
    if not prompt:
        raise ValueError("the prompt is empty")
    ends = np.atleast_1d(model.config.get("eos_token_id"))
    tokens, shown, times = [], 0, [time.perf_counter()]
    for token in generate(model, prompt, count):
        times.append(time.perf_counter())
        if token in ends:
            break
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # a character may span tokens
        print(text[shown:], end="", flush=True)
        shown = len(text)
    rates = f"Prefill: {len(prompt) / (times[1] - times[0]):.1f} tokens/s."
    if len(times) > 2:
        rates += f" Decode: {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s."
    print(f"\n\n{rates}{' These are rates of this CPU.' if model.device.emulated else ''}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?", help="what to ask")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--device", help="such as rknpu or emu:rk3588; by default the best here")
    meanings = ". ".join(f"{name}: {meaning}" for name, meaning in PRECISIONS.items())
    parser.add_argument("--precision", choices=PRECISIONS, default="float16", help=meanings)
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--plain", action="store_true", help="continue the prompt; do not chat")
    parser.add_argument("--perplexity", type=Path, metavar="FILE", help="score a text instead")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    sys.stdout.reconfigure(errors="replace")
    nm.device(args.device)  # a wrong one fails before any download
    text = read(args.perplexity) if args.perplexity else args.prompt
    folder = find_model(args.model)
    tokenizer = read_tokenizer(folder)
    if not (args.perplexity or args.plain):
        if "<|im_start|>" not in tokenizer.get_vocab():
            raise ValueError(f"{args.model} does not chat in SmolLM's format; pass --plain")
        text = chat(text)
    tokens, model = tokenizer.encode(text).ids, Model(folder, args.device, args.precision)
    print(f"{describe(model.device)} Precision: {args.precision}.\n")
    if args.perplexity:
        print(f"Perplexity: {perplexity(model, tokens):.3f} over {len(tokens)} tokens.")
    else:
        stream(model, tokenizer, tokens, args.tokens)


if __name__ == "__main__":
    run(main)
