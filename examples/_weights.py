"""A decoder's weights, joined and quantised: from a checkpoint, or from a folder that `save` wrote.

They come in parts, each a mapping of tensors: `ends()` has the embeddings, the last norm and any
output layer of its own, and `layers()` yields the rest. Each part is read through its own
`nm.load`, so the pages of the file are unmapped when the part is dropped.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from _hub import floats, progress, read_json

import npumat as nm

PRECISIONS = {
    "float32": "the reference, for devices that have it",
    "float16": "float16 weights and activations",
    "int8": 'int8 weights in groups of 32, with compute="fast"',
    "int8-weights": "int8 weights, a scale a channel; float16 activations",
    "int4": 'int4 weights in groups of 32, the output layer int8, with compute="fast"',
}
QUANTISERS = {
    "int8": {"format": "int8", "group_size": 32},
    "int8-weights": {"format": "int8"},
    "int4": {"format": "int4", "group_size": 32, "symmetric": False},
}
#: The entry of config.json that marks a saved folder.
SAVED = "npumat_example"


class Checkpoint:
    """A model as Hugging Face stores it. A subclass adds `read_ends` and `read_layer`."""

    def __init__(self, folder, config, precision, depth):
        self.folder, self.config, self.precision, self.depth = folder, config, precision, depth
        self.converted_ends = None

    def ends(self):
        self.converted_ends = self.converted_ends or self.read_ends(nm.load(self.folder))
        return self.converted_ends

    def layers(self):
        for index in progress(range(self.depth)):
            yield self.read_layer(nm.load(self.folder), index)

    def matrix(self, weight, precision=None):
        """A float32 weight [N,K] at a precision, by default the model's."""
        precision = precision or self.precision
        if precision == "float32":
            return weight
        try:
            with np.errstate(over="raise"):
                weight = weight.astype(np.float16)  # which gives float16 scales
        except FloatingPointError:
            raise ValueError(f"{self.folder} has weights too large for float16") from None
        if precision == "float16":
            return weight
        return nm.quantize(weight, axis=1, **QUANTISERS[precision])

    def table(self, weight):
        """A matrix with a row for each token. int4 would cost too much accuracy here."""
        return self.matrix(floats(weight), "int8-weights" if self.precision == "int4" else None)


class LlamaCheckpoint(Checkpoint):
    def __init__(self, folder, config, precision):
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        biased = config.get("attention_bias") or config.get("mlp_bias")
        scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
        if biased or scaled or config.get("hidden_act", "silu") != "silu":
            raise ValueError(f"{folder} is not a Llama model with SiLU, no biases and plain RoPE")
        super().__init__(folder, config, precision, config["num_hidden_layers"])

    def read_ends(self, tensors):
        ends = {"embeddings": self.table(tensors["model.embed_tokens.weight"])}
        if "lm_head.weight" in tensors or not self.config.get("tie_word_embeddings"):
            ends["head"] = self.table(tensors["lm_head.weight"])
        return ends | {"norm": floats(tensors["model.norm.weight"])}

    def read_layer(self, tensors, index):
        def weight(name):
            return floats(tensors[f"model.layers.{index}.{name}.weight"])

        q, k, v, mix = (weight(f"self_attn.{name}_proj") for name in "qkvo")
        gate, up, down = (weight(f"mlp.{name}_proj") for name in ("gate", "up", "down"))
        # RoPE turns columns i and i + width / 2 together. Side by side, they are a complex number.
        width = len(q) // self.config["num_attention_heads"]
        q, k = (x.reshape(-1, 2, width // 2, x.shape[1]).swapaxes(1, 2) for x in (q, k))
        qkv = np.concatenate([x.reshape(-1, v.shape[1]) for x in (q / width**0.5, k, v)])
        return {
            "attention_norm": weight("input_layernorm"),
            "qkv": self.matrix(qkv),
            "mix": self.matrix(mix),
            "mlp_norm": weight("post_attention_layernorm"),
            "up": self.matrix(-np.concatenate([gate, up])),  # SiLU needs exp(-gate)
            "down": self.matrix(down),
        }


class GPT2Checkpoint(Checkpoint):
    def __init__(self, folder, config, precision):
        plain = config.get("scale_attn_weights", True)
        by_layer = config.get("scale_attn_by_inverse_layer_idx")
        if by_layer or not plain or config["activation_function"] != "gelu_new":
            raise ValueError(f"{folder} is not a GPT-2 model with its usual GELU and attention")
        super().__init__(folder, config, precision, config["n_layer"])

    @staticmethod
    def find(tensors, name):
        return floats(tensors[name if name in tensors else f"transformer.{name}"])

    def read_ends(self, tensors):
        ends = {
            "embeddings": self.table(self.find(tensors, "wte.weight")),
            "places": self.find(tensors, "wpe.weight"),
            "norm": self.find(tensors, "ln_f.weight"),
            "norm.bias": self.find(tensors, "ln_f.bias"),
        }
        if "lm_head.weight" in tensors:
            ends["head"] = self.table(tensors["lm_head.weight"])
        return ends

    def read_layer(self, tensors, index):
        names = {"attention_norm": "ln_1", "qkv": "attn.c_attn", "mix": "attn.c_proj"}
        names |= {"mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"}
        layer, size = {}, self.config["n_embd"]
        for ours, theirs in names.items():
            weight = self.find(tensors, f"h.{index}.{theirs}.weight")
            bias = self.find(tensors, f"h.{index}.{theirs}.bias")
            if ours == "qkv":
                for x in (weight, bias):
                    x[..., :size] /= (size / self.config["n_head"]) ** 0.5
            layer[ours] = self.matrix(weight.T) if weight.ndim == 2 else weight
            layer[f"{ours}.bias"] = bias
        return layer


class Saved:
    """A folder that `save` wrote."""

    def __init__(self, folder, config, precision):
        self.folder, self.config = folder, config
        match config[SAVED]:
            case {"version": 1, "precision": str(saved), "layers": int(depth)} if depth > 0:
                self.precision, self.depth = saved, depth
            case _:
                raise ValueError(f"{folder} was not saved by this generate.py; --save it again")
        if precision not in (None, saved):
            raise ValueError(f"{folder} holds {saved} weights, not {precision}")

    def ends(self):
        return nm.load(self.folder / "ends.safetensors")

    def layers(self):
        return (nm.load(self.folder / f"layer-{index}.safetensors") for index in range(self.depth))


def open_weights(folder, precision=None):
    """The precision is by default that of a saved folder, and otherwise float16."""
    config = read_json(folder / "config.json")
    kind = {"llama": LlamaCheckpoint, "gpt2": GPT2Checkpoint}.get(config["model_type"])
    if kind is None:
        raise ValueError(f"{folder} is not a Llama or GPT-2 model")
    if SAVED in config:
        return Saved(folder, config, precision)
    return kind(folder, config, precision or "float16")


def save(weights, folder):
    """Writes a new folder, or fills an empty one. A failure leaves nothing behind."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FileExistsError(f"{folder} is in the way; --save takes a new or empty folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    note = {"version": 1, "precision": weights.precision, "layers": weights.depth}
    config = weights.config | {SAVED: note}
    config.pop("quantization_config", None)  # it describes the checkpoint's layout
    with TemporaryDirectory(dir=folder.parent) as temporary:
        draft = Path(temporary, "model")
        draft.mkdir()
        shutil.copyfile(weights.folder / "tokenizer.json", draft / "tokenizer.json")
        for index, layer in enumerate(weights.layers()):
            nm.save(draft / f"layer-{index}.safetensors", layer)
        nm.save(draft / "ends.safetensors", weights.ends())
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        draft.rename(folder)  # which replaces no folder that has files
