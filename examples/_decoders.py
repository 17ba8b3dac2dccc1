"""Llama and GPT-2 in NumPy, with a KV cache. Each linear layer is a prepared weight.

For one token, a call of NumPy costs more than its arithmetic, so the calls are few and work in
place. The weights come with attention's scale and SiLU's signs already in them.
"""

import numpy as np
from _attention import ArrayCache, PreparedCache
from _gguf import AS_STORED, GgufCheckpoint, is_gguf
from _hub import floats
from _layers import layer_norm, rms_norm
from _weights import open_weights

import npumat as nm

#: Tokens that go through the model at once, which bounds the memory of a long prompt.
CHUNK = 256
#: From this many multiply-adds for a token's scores in a layer, a PreparedCache is quicker.
LONG_ATTENTION = 2**21
GELU_SLOPE = -((8 / np.pi) ** 0.5)


def times_sigmoid(x, exp):
    """x / (1 + exp), in the memory of `exp`. NumPy's exp is quicker than its tanh."""
    exp += 1
    return np.divide(x, exp, out=exp)


class SideBySide:
    """A linear layer whose columns are of several types, and so in several prepared weights."""

    def __init__(self, weights):
        self.weights = weights

    def __call__(self, x):
        return np.concatenate([weight(x) for weight in self.weights], axis=1)

    @property
    def device(self):
        return self.weights[0].device

    def close(self):
        for weight in self.weights:
            weight.close()


class Decoder:
    """Feed it tokens. It remembers them until `forget`.

    A subclass adds `norm`, `embed` and `activate`.
    """

    def __init__(self, weights, device, compute, context, heads, kv_heads, width):
        self.config, self.precision, self.compute = weights.config, weights.precision, compute
        self.choice, self.context = device, context
        self.heads, self.kv_heads, self.width = heads, kv_heads, width
        ends = weights.ends()
        self.head = self.linear(ends, "head" if "head" in ends else "embeddings")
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
        self.caches = []
        self.forget()

    @property
    def device(self):
        """Where the first layer's largest product ran last."""
        return self.layers[0][4].device

    @property
    def length(self):
        return self.caches[0].length

    def linear(self, part, name):
        weight, options = part[name], {"compute": self.compute, "device": self.choice}
        if isinstance(weight, list):
            return SideBySide([nm.prepare(each.T, **options) for each in weight])
        return nm.prepare(weight.T, bias=part.get(f"{name}.bias"), **options)

    def forget(self):
        for cache in self.caches:
            cache.close()
        self.caches = [ArrayCache(self.kv_heads, self.width) for _ in self.layers]

    def make_room(self, total):
        """For that many tokens. A long context goes to the CPU or the device, as is quicker."""
        for index, cache in enumerate(self.caches):
            if isinstance(cache, PreparedCache):
                return
            if total * self.heads * self.width < LONG_ATTENTION:
                cache.reserve(total)
                continue
            compute = None if self.precision == "float32" else "float16"
            device = f"emu|{self.choice or nm.device()}"
            self.caches[index] = PreparedCache(cache, compute=compute, device=device)

    def feed(self, tokens, only_last=False):
        """The hidden state after each token, or after the last. `head` turns one into logits."""
        total = self.length + len(tokens)
        if total > self.context:
            raise ValueError(f"{total} tokens are more than the model's context of {self.context}")
        self.make_room(total)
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
                heads.view(np.complex64)[:, : -self.kv_heads] *= turns
            if only_last and layer is self.layers[-1]:
                x = x[-1:]  # of the other tokens, only the keys and values are needed
            x += mix(cache.attend(heads, len(x)))
            x += down(self.activate(up(mlp_norm(x))))
        return self.last_norm(x)

    def close(self):
        self.forget()
        for part in (self.head, *(part for layer in self.layers for part in layer)):
            if isinstance(part, (nm.Prepared, SideBySide)):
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
        super().__init__(weights, device, compute, context, heads, kv_heads, width)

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


class GgufLlama(Llama):
    """Its queries' weights lack attention's scale, so RoPE applies that."""

    def __init__(self, weights, device, compute):
        super().__init__(weights, device, compute)
        self.frequencies /= weights.rope_divisors

    def embed(self, tokens, start):
        x, turns = super().embed(tokens, start)
        turns *= self.width**-0.25  # once for the query and once for the key
        return x, turns


class GPT2(Decoder):
    def __init__(self, weights, device, compute):
        heads, size = weights.config["n_head"], weights.config["n_embd"]
        context = weights.config["n_positions"]
        super().__init__(weights, device, compute, context, heads, heads, size // heads)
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


def load_model(path, device=None, precision=None, fast=None):
    """From a folder or a GGUF file.

    `fast` chooses compute="fast". By default, int8, int4 and a quantised GGUF have it.
    """
    if is_gguf(path):
        kind, weights = GgufLlama, GgufCheckpoint(path, precision)
    else:
        weights = open_weights(path, precision)
        kind = {"llama": Llama, "gpt2": GPT2}[weights.config["model_type"]]
    if fast is None:
        fast = weights.precision in ("int8", "int4", AS_STORED)
    exact = None if weights.precision == "float32" else "float16"
    return kind(weights, device, "fast" if fast else exact)
