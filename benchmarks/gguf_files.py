"""Opening a GGUF file, and multiplying its K-quants beside ggml on the very same blocks."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import npumat as nm
from benchmarks import data, ggml_library, ggml_peer, rotation
from benchmarks.harness import Case, Measured, Race
from benchmarks.headline import FAST, SIZE

TABLE = "GGUF"
TOKENS, TENSORS = 150_000, 300


def cases() -> Iterator[Case]:
    yield Case(TABLE, f"opening a model with {TOKENS:,} tokens and as many merges", 1, opening)
    for type in ("Q4_K", "Q5_K", "Q6_K"):
        for m in (1, 128):
            yield Case(TABLE, f"fast {type}, {m}x{SIZE}x{SIZE}", 1, partial(product, type, m))


def opening(stack: ExitStack) -> Measured:
    """In a new process, so it includes importing npumat and its reader."""

    def fill(writer: Any) -> None:
        writer.add_token_list([f"token{i}" for i in range(TOKENS)])
        writer.add_token_merges([f"to ken{i}" for i in range(TOKENS)])
        writer.add_token_types([1] * TOKENS)
        for i in range(TENSORS):
            writer.add_tensor(f"blk.{i}.weight", np.ones((8, 8), np.float16))

    code = (
        "from time import perf_counter as now; start = now(); import numpy; middle = now(); "
        "import sys, npumat; npumat.load(sys.argv[1]); print(middle - start, now() - middle)"
    )
    command = [sys.executable, "-c", code, _written(stack, fill)]
    runs = [subprocess.check_output(command).split() for _ in range(9)]
    importing, ours = np.array(runs, float).min(axis=0) * 1e3
    return Measured(ours, {"importing NumPy twice": 2 * importing})


def product(type: str, m: int, stack: ExitStack) -> Race:
    import gguf

    kind, values = gguf.GGMLQuantizationType[type], data.normal(256, SIZE)
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    ggml_library.load().quantize_chunk(kind, values.ctypes, blocks.ctypes, 0, *values.shape, None)
    blocks = blocks[np.arange(SIZE) % len(blocks)]  # repeated, since the quantiser is slow
    w = nm.load(_written(stack, lambda writer: writer.add_tensor("w", blocks, raw_dtype=kind)))["w"]
    others = ggml_peer.Backend(stack, type, blocks, SIZE).contenders()
    return rotation.race(m, w, rotation.npumat(stack, w, "fast"), others, FAST, "int8")


def _written(stack: ExitStack, fill: Callable[[Any], None]) -> Path:
    import gguf

    path = Path(stack.enter_context(TemporaryDirectory()), "model.gguf")
    writer = gguf.GGUFWriter(path, "llama")
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
