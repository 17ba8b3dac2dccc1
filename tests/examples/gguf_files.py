"""Tiny Llama models with random weights as GGUF files, and what they should compute."""

import gguf
import numpy as np

SIZE, HEADS, SHARED, WIDTH, LAYERS = 256, 4, 2, 32, 2
#: A SentencePiece vocabulary: its pieces and their scores, after three special tokens and bytes.
PIECES = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "aa": -3, "▁a": -4, "▁abc": -5}
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES, "<x y>"]
METADATA = {
    "llama.block_count": LAYERS,
    "llama.context_length": 64,
    "llama.embedding_length": SIZE,
    "llama.feed_forward_length": SIZE,
    "llama.attention.head_count": HEADS,
    "llama.attention.head_count_kv": SHARED,
    "llama.attention.key_length": WIDTH,
    "llama.attention.value_length": WIDTH,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "llama.rope.dimension_count": WIDTH,
    "llama.rope.freq_base": 100.0,
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.scores": [0.0] * 259 + [float(score) for score in PIECES.values()] + [0.0],
    "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(PIECES) + [4],
}
#: As in a Q4_K_M file, v has more bits than q and k. Here the gate and up differ too.
MIXED = {"attn_q": "Q4_K", "attn_k": "Q4_K", "attn_v": "Q6_K", "attn_output": "Q5_1"}
MIXED |= {"ffn_gate": "Q4_0", "ffn_up": "MXFP4", "ffn_down": "Q5_K", "token_embd": "Q6_K"}
#: gguf cannot quantise to these, so their blocks are random bytes with these float16 scales.
K_SCALES = {"Q4_K": {0: 2e-4, 2: 1.5e-3}, "Q5_K": {0: 1e-4, 2: 1.5e-3}, "Q6_K": {208: 5e-5}}


def random_tensors(types, default="Q8_0", tied=True):
    """Each tensor's stored data and type. `types` has those of the matrices, in any layer."""
    layer = {"attn_q": (HEADS * WIDTH, SIZE), "attn_output": (SIZE, HEADS * WIDTH)}
    layer |= dict.fromkeys(("attn_k", "attn_v"), (SHARED * WIDTH, SIZE))
    layer |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), (SIZE, SIZE))
    layer |= dict.fromkeys(("attn_norm", "ffn_norm"), (SIZE,))
    shapes = {"token_embd": (len(TOKENS), SIZE), "output_norm": (SIZE,)}
    shapes |= {} if tied else {"output": shapes["token_embd"]}
    shapes |= {f"blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        stored = "F32" if len(shape) == 1 else types.get(name.split(".")[-1], default)
        tensors[f"{name}.weight"] = _random(rng, shape, gguf.GGMLQuantizationType[stored])
    return tensors


def _random(rng, shape, stored):
    if stored.name not in K_SCALES:
        values = rng.normal(0, 0.07 if len(shape) == 2 else 1, shape).astype(np.float32)
        return gguf.quantize(values, stored), stored
    blocks = rng.integers(0, 256, (shape[0], gguf.GGML_QUANT_SIZES[stored][1]), np.uint8)
    for place, scale in K_SCALES[stored.name].items():
        blocks[:, place : place + 2] = np.float16([scale]).view(np.uint8)
    return blocks, stored


def plain(values):
    return np.float32(values), gguf.GGMLQuantizationType.F32


def write(path, tensors, changes=(), **options):
    """`changes` are to METADATA, and None removes a key."""
    metadata = {"general.architecture": "llama"} | METADATA | dict(changes)
    file = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        if type(value) is int:
            file.add_uint32(key, value)
        elif value is not None:
            file.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, stored) in tensors.items():
        file.add_tensor(name, data, raw_dtype=stored)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


def logits(tensors, tokens, slowing=1):
    """Llama as written in the textbook, in float64, with RoPE's angles divided by `slowing`."""
    w = {name[:-7]: gguf.dequantize(*tensor).astype(float) for name, tensor in tensors.items()}
    count = len(tokens)
    angles = np.outer(np.arange(count), 100.0 ** -(np.arange(0, WIDTH, 2) / WIDTH) / slowing)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 1e-5) * w[name]

    def heads(x, name):
        y = (x @ w[name].T).reshape(count, -1, WIDTH).swapaxes(0, 1)
        return y.repeat(HEADS // len(y), axis=0)

    def rope(x):
        even, odd, cos, sin = x[..., ::2], x[..., 1::2], np.cos(angles), np.sin(angles)
        return np.concatenate([even * cos - odd * sin, even * sin + odd * cos], axis=-1)

    x = w["token_embd"][tokens]
    for block in (f"blk.{index}" for index in range(LAYERS)):
        y = norm(x, f"{block}.attn_norm")
        q, k, v = (heads(y, f"{block}.attn_{name}") for name in "qkv")
        shares = np.tril(np.exp(rope(q) @ rope(k).swapaxes(1, 2) / WIDTH**0.5))
        mixed = shares @ v / shares.sum(axis=2, keepdims=True)
        x = x + mixed.swapaxes(0, 1).reshape(count, -1) @ w[f"{block}.attn_output"].T
        y = norm(x, f"{block}.ffn_norm")
        gate, up = y @ w[f"{block}.ffn_gate"].T, y @ w[f"{block}.ffn_up"].T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{block}.ffn_down"].T
    return norm(x, "output_norm") @ w.get("output", w["token_embd"]).T
