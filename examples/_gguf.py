"""A Llama model's config and weights from a GGUF file, as llama.cpp reads them."""

import reprlib
from itertools import groupby

import numpy as np
from _hub import floats, progress
from _weights import Checkpoint

import npumat as nm

#: The precision of a quantised file whose weights are left as they are.
AS_STORED = "as stored"
#: The metadata that every file has, by its name in config.json. Keys here lack their "llama.".
REQUIRED = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
}
#: The other keys that are read below, and those that change no result. Any more are refused.
KNOWN = {
    *REQUIRED.values(),
    *("attention.head_count_kv", "attention.key_length", "attention.sliding_window"),
    *("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"),
    *("rope.freq_base", "rope.scaling.factor", "rope.scale_linear"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),
    *("vocab_size", "tensor_data_layout", "expert_used_count"),
}


def is_gguf(path):
    """By its name or, as Ollama's files have no suffix, by its first bytes."""
    if not path.is_file():
        return path.suffix.lower() == ".gguf" and not path.exists()
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def open_llama(path):
    """The tensors, with their `metadata`."""
    tensors = nm.load(path)
    architecture = tensors.metadata.get("general.architecture")
    if architecture != "llama":
        raise refusal(path, "the architecture", architecture)
    return tensors


def refusal(path, what, value):
    return ValueError(f"{path} has {what} {quoted(value)}, which this example cannot run")


def quoted(value):
    """A value from a file, short and on one line."""
    short = reprlib.Repr()
    short.maxstring = 60
    return short.repr(value)


def read_config(path, metadata):
    """As config.json would have it."""

    def number(key, default=None, kinds=(int,)):
        value = metadata.get(f"llama.{key}", default)
        if type(value) not in kinds or not 0 < value < np.inf:
            raise refusal(path, f"llama.{key}", value)
        return value

    config = {name: number(key) for name, key in REQUIRED.items()}
    heads, context = config["num_attention_heads"], config["max_position_embeddings"]
    kv_heads = number("attention.head_count_kv", heads)
    width = number("attention.key_length", config["hidden_size"] // heads)
    if heads % kv_heads or width % 2:
        raise refusal(path, "heads, shared heads and a width of", (heads, kv_heads, width))
    check_settings(path, metadata, width)
    return config | {
        "model_type": "llama",
        "num_key_value_heads": kv_heads,
        "head_dim": width,
        # A sliding window hides nothing until the text is longer than it is.
        "max_position_embeddings": min(context, number("attention.sliding_window", context)),
        "rms_norm_eps": number("attention.layer_norm_rms_epsilon", None, (int, float)),
        "rope_theta": number("rope.freq_base", 10000.0, (int, float)),
    }


def check_settings(path, metadata, width):
    """Refuses what would need other arithmetic than plain Llama's."""
    allowed = {
        "expert_count": [0],
        "attention.causal": [True],
        "attention.value_length": [width],
        "rope.dimension_count": [width],
        "rope.scaling.type": ["none", "linear"],
        "rope.scaling.attn_factor": [1],
    }
    for key in metadata:
        name = key.removeprefix("llama.")
        # The second family says that the weights are stored rotated.
        matters = key.startswith(("llama.", "prism.hadamard.")) and name not in KNOWN
        if matters and metadata[key] not in allowed.get(name, []):
            raise refusal(path, f"the setting {quoted(key)} =", metadata[key])


def linear_scaling(path, metadata):
    """What RoPE divides every position by. A factor of 0 stands for none."""
    factor = metadata.get("llama.rope.scaling.factor", metadata.get("llama.rope.scale_linear", 0))
    if type(factor) not in (int, float) or not 0 <= factor < np.inf:
        raise refusal(path, "a RoPE scaling factor of", factor)
    return 1 if factor == 0 or metadata.get("llama.rope.scaling.type") == "none" else factor


def tensor_shapes(config, tokens):
    """Those of the tensors outside the layers, and those of one layer's."""
    size, inner, width = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * width, config["num_key_value_heads"] * width
    ends = {"token_embd": (tokens, size), "output": (tokens, size), "output_norm": (size,)}
    return ends | {"rope_freqs": (width // 2,)}, {
        "attn_norm": (size,),
        "attn_q": (queries, size),
        "attn_k": (keys, size),
        "attn_v": (keys, size),
        "attn_output": (size, queries),
        "ffn_norm": (size,),
        "ffn_gate": (inner, size),
        "ffn_up": (inner, size),
        "ffn_down": (size, inner),
    }


class GgufCheckpoint(Checkpoint):
    """Without a precision, no weight changes: what would be folded into them goes elsewhere."""

    def __init__(self, path, precision):
        self.tensors = tensors = open_llama(path)
        config = read_config(path, tensors.metadata)
        super().__init__(path, config, precision, config["num_hidden_layers"])
        tokens = len(tensors.metadata["tokenizer.ggml.tokens"])
        ends, layer = tensor_shapes(config, tokens)
        self.shapes = {f"{name}.weight": shape for name, shape in ends.items()}
        for index in range(min(self.depth, len(tensors))):  # in case the count is absurd
            self.shapes |= {f"blk.{index}.{name}.weight": shape for name, shape in layer.items()}
        for name in tensors:
            if name not in self.shapes:  # a bias, say, or experts
                raise refusal(path, "the tensor", name)
        self.converts = precision is not None
        if precision is None:
            plain = all(isinstance(self.tensor(f"blk.0.{name}"), np.ndarray) for name in layer)
            self.precision = "float16" if plain else AS_STORED  # compute= does that rounding
        #: What RoPE divides its frequencies by. Llama 3.1 and later slow the low ones down.
        self.rope_divisors = linear_scaling(path, tensors.metadata)
        if "rope_freqs.weight" in tensors:
            self.rope_divisors = self.rope_divisors * floats(self.tensor("rope_freqs"))

    def tensor(self, name):
        name = f"{name}.weight"
        if name not in self.tensors:
            raise ValueError(f"{self.folder} has no tensor {name}")
        tensor = self.tensors[name]
        if tensor.shape != self.shapes[name]:
            raise ValueError(
                f"{self.folder} has {name} of shape {tensor.shape}, but its metadata needs "
                f"{self.shapes[name]}"
            )
        return tensor

    def ends(self):
        self.converted_ends = self.converted_ends or self.read_ends()
        return self.converted_ends

    def layers(self):
        return map(self.read_layer, progress(range(self.depth)))

    def read_ends(self):
        names = {"embeddings": "token_embd"}
        if "output.weight" in self.tensors:  # otherwise the embeddings serve for both
            names["head"] = "output"
        ends = {ours: self.tensor(theirs) for ours, theirs in names.items()}
        if self.converts:
            ends = {name: self.table(weight) for name, weight in ends.items()}
        return ends | {"norm": self.tensor("output_norm")}

    def read_layer(self, index):
        def tensor(name):
            return self.tensor(f"blk.{index}.{name}")

        def linear(*names):
            weights = [tensor(name) for name in names]
            if self.converts:
                return self.matrix(np.concatenate([floats(weight) for weight in weights]))
            runs = [join(list(run)) for _, run in groupby(weights, storage)]
            return runs if len(runs) > 1 else runs[0]

        return {
            "attention_norm": tensor("attn_norm"),
            # The columns that RoPE turns together are already side by side.
            "qkv": linear("attn_q", "attn_k", "attn_v"),
            "mix": linear("attn_output"),
            "mlp_norm": -floats(tensor("ffn_norm")),  # which negates the gate and the values
            "up": linear("ffn_gate", "ffn_up"),
            "down": linear("ffn_down"),
        }


def storage(weight):
    """Weights that agree in this can be joined as they are. A layer often has two types."""
    if isinstance(weight, np.ndarray):
        return weight.dtype.name
    rows = weight.rows(1)
    return rows.format, rows.group_size, rows.scales.dtype.name, rows.zero_points is None


def join(weights):
    """Matrices [N,K] of one `storage`, one below another. Their codes and scales are copied."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if isinstance(first, np.ndarray):
        return np.concatenate(weights)
    parts = [weight.rows(1) for weight in weights]
    joined = {
        field: np.concatenate([getattr(part, field) for part in parts])
        for field in ("data", "scales", "zero_points")
        if getattr(parts[0], field) is not None
    }
    return type(first).from_rows(parts[0]._replace(**joined))
