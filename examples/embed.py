"""Sentence search with a BERT model in NumPy. Each linear layer is a prepared weight.

python examples/embed.py "How do I bake bread?" --device emu:rk3588
"""

import argparse
import time
from pathlib import Path

import numpy as np
from _hub import describe, find_model, floats, progress, read, read_json, read_tokenizer, run
from _layers import attention, layer_norm

import npumat as nm

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
COMPUTE = {"float32": None, "float16": "float16", "int8": "int8"}
ARCHITECTURE = ("bert", "gelu", "absolute")
BATCH = 32
SENTENCES = [
    "Knead the dough, let it rise, and put the loaf in a hot oven.",
    "The RK3588 has a neural processor with three cores.",
    "A cat is asleep on the windowsill.",
    "Interest rates rose for the third time this year.",
    "The night train to Vienna leaves from platform nine.",
    "Matrix products take most of a transformer's time.",
    "She scored twice in the second half.",
    "Water the tomatoes in the morning, before it gets hot.",
]


class Encoder:
    """Turns sentences into unit vectors: the mean of BERT's last hidden states."""

    def __init__(self, folder, device=None, precision="float16"):
        config = read_json(folder / "config.json")
        positions = config.get("position_embedding_type", "absolute")
        if (config["model_type"], config.get("hidden_act"), positions) != ARCHITECTURE:
            raise ValueError(f"{folder} is not a BERT model with GELU and absolute positions")
        self.heads, self.epsilon = config["num_attention_heads"], config["layer_norm_eps"]
        self.tokenizer = read_tokenizer(folder, longest_sentence(folder, config))
        self.tensors = {name.removeprefix("bert."): x for name, x in nm.load(folder).items()}

        def linear(*names):
            weight = np.concatenate([self.tensor(f"{name}.weight") for name in names])
            bias = np.concatenate([self.tensor(f"{name}.bias") for name in names])
            return nm.prepare(weight.T, bias=bias, compute=COMPUTE[precision], device=device)

        self.layers = {
            name: (
                linear(*(f"{name}.attention.self.{part}" for part in ("query", "key", "value"))),
                linear(f"{name}.attention.output.dense"),
                linear(f"{name}.intermediate.dense"),
                linear(f"{name}.output.dense"),
            )
            for name in progress([f"encoder.layer.{i}" for i in range(config["num_hidden_layers"])])
        }
        self.device = self.layers["encoder.layer.0"][0].device

    def tensor(self, name, rows=...):
        return floats(self.tensors[name][rows])

    def __call__(self, sentences):
        starts = range(0, len(sentences), BATCH)
        return np.concatenate([self.encode(sentences[start : start + BATCH]) for start in starts])

    def encode(self, sentences):
        ids, mask = padded([sentence.ids for sentence in self.tokenizer.encode_batch(sentences)])
        x = self.tensor("embeddings.word_embeddings.weight", ids)
        x += self.tensor("embeddings.position_embeddings.weight", slice(ids.shape[1]))
        x += self.tensor("embeddings.token_type_embeddings.weight", 0)
        x = self.normalise(x, "embeddings")
        for name, (qkv, mix, up, down) in self.layers.items():
            x = self.normalise(x + self.attend(x @ qkv, mask) @ mix, f"{name}.attention.output")
            x = self.normalise(x + gelu(x @ up) @ down, f"{name}.output")
        total = (x * mask[..., None]).sum(axis=1)
        return total / np.linalg.norm(total, axis=1, keepdims=True)

    def attend(self, qkv, mask):
        batch, length, _ = qkv.shape
        q, k, v = qkv.reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        mixed = attention(q, k, v, mask[:, None, None])
        return mixed.swapaxes(1, 2).reshape(batch, length, -1)

    def normalise(self, x, name):
        gain, bias = (self.tensor(f"{name}.LayerNorm.{part}") for part in ("weight", "bias"))
        return layer_norm(x, gain, bias, self.epsilon)

    def close(self):
        for layer in self.layers.values():
            for weight in layer:
                weight.close()


def longest_sentence(folder, config):
    settings = folder / "sentence_bert_config.json"
    limit = read_json(settings).get("max_seq_length") if settings.exists() else None
    return limit or config["max_position_embeddings"]


def padded(rows):
    """Lists of tokens as a matrix, and the places in it that hold one."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask


def gelu(x):
    """With Abramowitz and Stegun's erf (7.1.26), which is good to 1.5e-7."""
    t = 1 / (1 + 0.3275911 * 0.5**0.5 * np.abs(x))
    series = 0
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    return 0.5 * (x + np.abs(x) * (1 - series * np.exp(-0.5 * x * x)))


def read_sentences(path):
    lines = [line.strip() for line in read(path).splitlines() if line.strip()]
    if not lines:
        raise ValueError(f"{path} has no sentences")
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query", nargs="?", default="How do I bake bread?", help="what to look for")
    parser.add_argument("--sentences", type=Path, help="a UTF-8 file to search, a sentence a line")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--device", help="such as rknpu or emu:rk3588; by default the best here")
    parser.add_argument("--precision", choices=COMPUTE, default="float16", help="default: float16")
    args = parser.parse_args()
    nm.device(args.device)  # a wrong one fails before any download
    sentences = read_sentences(args.sentences) if args.sentences else SENTENCES
    encoder = Encoder(find_model(args.model), args.device, args.precision)
    print(describe(encoder.device))
    start = time.perf_counter()
    vectors = encoder([args.query, *sentences])
    where = " of this CPU's time" if encoder.device.emulated else ""
    print(f"{len(vectors)} sentences in {time.perf_counter() - start:.2f} s{where}\n\n{args.query}")
    scores = vectors[1:] @ vectors[0]
    for index in np.argsort(-scores)[:3]:
        print(f"{scores[index]:7.3f}  {sentences[index]}")


if __name__ == "__main__":
    run(main)
