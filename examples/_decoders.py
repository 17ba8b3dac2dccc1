"""Llama and GPT-2 in NumPy, with a KV cache. Each linear layer is a prepared weight."""

from functools import reduce

import numpy as np
from _hub import floats, progress, read_json
from _layers import attention, layer_norm

import npumat as nm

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
    """x @ weight.T + bias on a device, at one of the precisions."""

    def __init__(self, weight, precision, device, bias=None):
        # A few activations are far larger than the rest of their row, and would set its scale.
        self.rotated = precision == "int8"
        if precision == "int8":
            weight = rotate(weight)
        elif precision == "int8-weights":
            weight = nm.quantize(weight, "int8", axis=1)
        elif precision == "int4":
            weight = nm.quantize(weight, "int4", axis=1, group_size=32, symmetric=False)
        compute = {"float32": None, "int8": "int8"}.get(precision, "float16")
        self.prepared = nm.prepare(weight.T, bias=bias, compute=compute, device=device)

    def __call__(self, x):
        return self.prepared(rotate(x) if self.rotated else x)


class Decoder:
    """Feed it tokens. It remembers them until `forget`. A subclass adds `forward` and `layers`."""

    def __init__(self, config, head, precision, device, cache_shape, context):
        self.config, self.context, self.length = config, context, 0
        self.head = Linear(head, "int8-weights" if precision == "int4" else precision, device)
        self.device = self.head.prepared.device
        layers, heads, width = cache_shape
        self.cache = np.empty((layers, 2, heads, 0, width), np.float32)

    def forget(self):
        self.length = 0

    def feed(self, tokens):
        """The hidden state after each token. `head` turns one into logits."""
        self.reserve(self.length + len(tokens))
        states = []
        for start in range(0, len(tokens), CHUNK):
            states.append(self.forward(tokens[start : start + CHUNK]))
            self.length += len(states[-1])
        return np.concatenate(states)

    def reserve(self, length):
        limit, held = self.context, self.cache.shape[3]
        if length > limit:
            raise ValueError(f"{length} tokens are more than the model's context of {limit}")
        if length > held:
            more = min(max(length, 2 * held), limit) - held
            self.cache = np.pad(self.cache, [(0, 0)] * 3 + [(0, more), (0, 0)])

    def attend(self, qkv, cache, position=lambda x: x):
        count, (_, kv_heads, _, width) = len(qkv), cache.shape
        start, stop = self.length, self.length + count
        heads = qkv.reshape(count, -1, width).swapaxes(0, 1)
        q, k, v = np.split(heads, [-2 * kv_heads, -kv_heads])
        cache[0, :, start:stop], cache[1, :, start:stop] = position(k), v
        keys, values = cache[:, :, None, :stop]
        q = position(q).reshape(kv_heads, -1, count, width)
        mixed = attention(q, keys, values, np.arange(stop) <= np.arange(start, stop)[:, None])
        return mixed.reshape(-1, count, width).swapaxes(0, 1).reshape(count, -1)

    def close(self):
        for part in (self.head, *(part for layer in self.layers for part in layer)):
            if isinstance(part, Linear):
                part.prepared.close()


class Llama(Decoder):
    def __init__(self, folder, config, device, precision):
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        biased = config.get("attention_bias") or config.get("mlp_bias")
        scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
        if biased or scaled or config.get("hidden_act", "silu") != "silu":
            raise ValueError(f"{folder} is not a Llama model with SiLU, no biases and plain RoPE")
        heads = config["num_attention_heads"]
        width = config.get("head_dim") or config["hidden_size"] // heads
        theta = rope.get("rope_theta", config.get("rope_theta", 10000.0))
        self.frequencies = theta ** -(np.arange(0, width, 2) / width)
        tensors = nm.load(folder)

        def linear(prefix, *names):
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
        head = floats(self.embeddings if tied else tensors["lm_head.weight"])
        shape = len(self.layers), config.get("num_key_value_heads", heads), width
        super().__init__(config, head, precision, device, shape, config["max_position_embeddings"])

    def forward(self, tokens):
        x = floats(self.embeddings[tokens])
        angles = np.arange(self.length, self.length + len(tokens))[:, None] * self.frequencies
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

        def position(x):
            first, second = np.split(x, 2, axis=2)
            return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2)

        for cache, layer in zip(self.cache, self.layers, strict=True):
            attention_gain, qkv, mix, mlp_gain, gate_up, down = layer
            x += mix(self.attend(qkv(self.normalise(x, attention_gain)), cache, position))
            gate, up = np.split(gate_up(self.normalise(x, mlp_gain)), 2, axis=1)
            x += down(gate * (0.5 + 0.5 * np.tanh(0.5 * gate)) * up)
        return self.normalise(x, self.last_gain)

    def normalise(self, x, gain):
        return x * gain / np.sqrt((x * x).mean(axis=1, keepdims=True) + self.config["rms_norm_eps"])


class GPT2(Decoder):
    def __init__(self, folder, config, device, precision):
        plain = config.get("scale_attn_weights", True)
        by_layer = config.get("scale_attn_by_inverse_layer_idx")
        if by_layer or not plain or config["activation_function"] != "gelu_new":
            raise ValueError(f"{folder} is not a GPT-2 model with its usual GELU and attention")
        tensors = nm.load(folder)
        root = "transformer." if "transformer.wte.weight" in tensors else ""

        def pair(name):
            return [floats(tensors[f"{root}{name}.{part}"]) for part in ("weight", "bias")]

        def linear(name):
            weight, bias = pair(name)
            return Linear(weight.T, precision, device, bias)

        self.layers = [
            (
                pair(f"{name}ln_1"),
                linear(f"{name}attn.c_attn"),
                linear(f"{name}attn.c_proj"),
                pair(f"{name}ln_2"),
                linear(f"{name}mlp.c_fc"),
                linear(f"{name}mlp.c_proj"),
            )
            for name in progress([f"h.{i}." for i in range(config["n_layer"])])
        ]
        self.embeddings, self.places = tensors[f"{root}wte.weight"], tensors[f"{root}wpe.weight"]
        self.last_norm = pair("ln_f")
        head = floats(tensors.get("lm_head.weight", self.embeddings))
        shape = len(self.layers), config["n_head"], config["n_embd"] // config["n_head"]
        super().__init__(config, head, precision, device, shape, config["n_positions"])

    def forward(self, tokens):
        places = self.places[self.length : self.length + len(tokens)]
        x = floats(self.embeddings[tokens]) + floats(places)
        for cache, layer in zip(self.cache, self.layers, strict=True):
            attention_norm, qkv, mix, mlp_norm, up, down = layer
            x += mix(self.attend(qkv(self.normalise(x, *attention_norm)), cache))
            y = up(self.normalise(x, *mlp_norm))
            x += down(0.5 * y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y * y * y))))
        return self.normalise(x, *self.last_norm)

    def normalise(self, x, gain, bias):
        return layer_norm(x, gain, bias, self.config["layer_norm_epsilon"])


def load_model(folder, device=None, precision="float16"):
    config = read_json(folder / "config.json")
    kind = {"llama": Llama, "gpt2": GPT2}.get(config["model_type"])
    if kind is None:
        raise ValueError(f"{folder} is not a Llama or GPT-2 model")
    return kind(folder, config, device, precision)
