"""Llama and GPT-2 in NumPy, with a KV cache. Each linear layer is a prepared weight.

For one token, a call of NumPy costs more than its arithmetic, so the calls are few and work in
place. The weights come with attention's scale and SiLU's signs already in them.
"""

import numpy as np
from _hub import floats
from _layers import layer_norm, rms_norm
from _weights import open_weights

import npumat as nm

#: Tokens that go through the model at once, which bounds the memory of a long prompt.
CHUNK = 256
#: Tokens that attend at once. Each block skips the keys that follow it.
BLOCK = 64
#: Added to a block's last scores, this hides from each token those that follow it.
FUTURE = np.triu(np.full((BLOCK, BLOCK), -np.inf, np.float32), 1)
GELU_SLOPE = -((8 / np.pi) ** 0.5)


def times_sigmoid(x, exp):
    """x / (1 + exp), in the memory of `exp`. NumPy's exp is quicker than its tanh."""
    exp += 1
    return np.divide(x, exp, out=exp)


class Cache:
    """The keys and values of one layer, and attention over them."""

    def __init__(self, heads, width):
        self.keys = np.empty((heads, width, 0), np.float32)
        self.values = np.empty((heads, 0, width), np.float32)

    def reserve(self, length):
        heads, held, width = self.values.shape
        if length > held:
            # An odd number of cache lines, so that the rows of the keys do not evict each other.
            room = max(length + 64, 2 * held) // 16 * 16 | 16
            keys = np.empty((heads, width, room), np.float32)
            values = np.empty((heads, room, width), np.float32)
            keys[..., :held], values[:, :held] = self.keys, self.values
            self.keys, self.values = keys, values

    def attend(self, heads, start, wanted):
        """Stores new tokens from place `start`, and gives the attention of the last `wanted`.

        `heads` is [tokens, heads, width]: the queries, then the keys, then the values.
        """
        shared, stop = len(self.keys), start + len(heads)
        self.keys[..., start:stop] = heads[:, -2 * shared : -shared].transpose(1, 2, 0)
        self.values[:, start:stop] = heads[:, -shared:].swapaxes(0, 1)
        queries = heads[-wanted:, : -2 * shared]
        if wanted <= BLOCK:
            return self.mix(queries, stop - wanted)
        starts = range(0, wanted, BLOCK)
        return np.concatenate([self.mix(queries[i : i + BLOCK], stop - wanted + i) for i in starts])

    def mix(self, queries, start):
        """The attention of a block of tokens, the first of them at place `start`."""
        count, _, width = queries.shape
        stop = start + count
        queries = queries.swapaxes(0, 1).reshape(len(self.keys), -1, count, width)
        scores = queries @ self.keys[:, None, :, :stop]
        if count > 1:
            scores[..., start:] += FUTURE[:count, :count]
        scores -= scores.max(axis=3, keepdims=True)
        np.exp(scores, out=scores)
        mixed = scores @ self.values[:, None, :stop]
        mixed /= scores.sum(axis=3, keepdims=True)
        return mixed.transpose(2, 0, 1, 3).reshape(count, -1)


class Decoder:
    """Feed it tokens. It remembers them until `forget`.

    A subclass adds `norm`, `embed` and `activate`.
    """

    def __init__(self, weights, device, compute, context, kv_heads, width):
        self.config, self.precision, self.compute = weights.config, weights.precision, compute
        self.device, self.context, self.width, self.length = device, context, width, 0
        ends = weights.ends()
        self.head = self.linear(ends, "head" if "head" in ends else "embeddings")
        self.device = self.head.device
        # Mapped afresh, a saved table takes memory only for the rows that are looked up.
        ends = weights.ends()
        self.embeddings, self.last_norm = ends["embeddings"], self.norm(ends, "norm")
        self.layers = [
            (
                self.norm(layer, "attention_norm"),
                self.linear(layer, "qkv"),
                self.linear(layer, "mix"),
                self.norm(layer, "mlp_norm"),
                self.linear(layer, "up"),
                self.linear(layer, "down"),
            )
            for layer in weights.layers()
        ]
        self.caches = [Cache(kv_heads, width) for _ in self.layers]

    def linear(self, part, name):
        bias = part.get(f"{name}.bias")
        return nm.prepare(part[name].T, bias=bias, compute=self.compute, device=self.device)

    def forget(self):
        self.length = 0

    def feed(self, tokens, only_last=False):
        """The hidden state after each token, or after the last. `head` turns one into logits."""
        total = self.length + len(tokens)
        if total > self.context:
            raise ValueError(f"{total} tokens are more than the model's context of {self.context}")
        for cache in self.caches:
            cache.reserve(total)
        chunks = (tokens[i : i + CHUNK] for i in range(0, len(tokens), CHUNK))
        with np.errstate(over="ignore"):  # `activate` may divide by an infinite exp, to give 0
            states = [self.forward(chunk, only_last) for chunk in chunks]
        return states[-1] if only_last else np.concatenate(states)

    def forward(self, tokens, only_last):
        start, count = self.length, len(tokens)
        x, turns = self.embed(tokens, start)
        for layer, cache in zip(self.layers, self.caches, strict=True):
            attention_norm, qkv, mix, mlp_norm, up, down = layer
            heads = qkv(attention_norm(x)).reshape(count, -1, self.width)
            if turns is not None:
                heads.view(np.complex64)[:, : -len(cache.keys)] *= turns
            if only_last and layer is self.layers[-1]:
                x = x[-1:]  # of the other tokens, only the keys and values are needed
            x += mix(cache.attend(heads, start, len(x)))
            x += down(self.activate(up(mlp_norm(x))))
        self.length += count
        return self.last_norm(x)

    def close(self):
        for part in (self.head, *(part for layer in self.layers for part in layer)):
            if isinstance(part, nm.Prepared):
                part.close()


class Llama(Decoder):
    def __init__(self, weights, device, compute):
        config = weights.config
        heads, context = config["num_attention_heads"], config["max_position_embeddings"]
        width = config.get("head_dim") or config["hidden_size"] // heads
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        theta = rope.get("rope_theta", config.get("rope_theta", 10000.0))
        self.frequencies = 1j * theta ** -(np.arange(0, width, 2) / width)
        kv_heads = config.get("num_key_value_heads", heads)
        super().__init__(weights, device, compute, context, kv_heads, width)

    def norm(self, part, name):
        gain, epsilon = floats(part[name]), self.config["rms_norm_eps"]
        return lambda x: rms_norm(x, gain, epsilon)

    def embed(self, tokens, start):
        """The tokens' vectors, and the complex factors by which RoPE turns queries and keys."""
        turns = np.exp(np.arange(start, start + len(tokens))[:, None, None] * self.frequencies)
        return floats(self.embeddings[tokens]), turns.astype(np.complex64)

    @staticmethod
    def activate(both):
        """SwiGLU, from the negatives of the gate and of the values."""
        middle = both.shape[1] // 2
        y = times_sigmoid(both[:, :middle], np.exp(both[:, :middle]))
        y *= both[:, middle:]
        return y


class GPT2(Decoder):
    def __init__(self, weights, device, compute):
        heads, size = weights.config["n_head"], weights.config["n_embd"]
        super().__init__(
            weights, device, compute, weights.config["n_positions"], heads, size // heads
        )
        self.places = weights.ends()["places"]

    def norm(self, part, name):
        gain, bias = floats(part[name]), floats(part[f"{name}.bias"])
        epsilon = self.config["layer_norm_epsilon"]
        return lambda x: layer_norm(x, gain, bias, epsilon)

    def embed(self, tokens, start):
        return floats(self.embeddings[tokens]) + self.places[start : start + len(tokens)], None

    @staticmethod
    def activate(x):
        """GELU as GPT-2 has it, with its tanh written as a sigmoid."""
        y = x * x
        y *= 0.044715 * GELU_SLOPE
        y += GELU_SLOPE
        y *= x
        return times_sigmoid(x, np.exp(y, out=y))


def load_model(folder, device=None, precision=None, fast=None):
    """`fast` chooses compute="fast". By default, int8 and int4 have it."""
    weights = open_weights(folder, precision)
    if fast is None:
        fast = weights.precision in ("int8", "int4")
    exact = None if weights.precision == "float32" else "float16"
    kind = {"llama": Llama, "gpt2": GPT2}[weights.config["model_type"]]
    return kind(weights, device, "fast" if fast else exact)
