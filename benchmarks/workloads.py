"""Whole jobs: a KV cache, a gallery that grows and is searched, and the choice of a device."""

from __future__ import annotations

import time
import tracemalloc
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np

import npumat as nm
from benchmarks.calls import microseconds
from benchmarks.data import normal
from benchmarks.harness import Case, Measured, Race, best_times
from npumat.testing import assert_product

TABLE, BOARD = "workloads", "emu:rk3588"
HEADS, WIDTH, TOKENS, STEPS = 3, 64, 1000, 64
#: A float16 tile of an RK3588 has 32 rows and 16 columns.
TILE_ROWS, TILE_COLUMNS, TILE_BYTES = 32, 16, 1024
FEATURES, FACES, QUERIES, BEST = 512, 200_000, 64, 10
#: Enough to outgrow the room that the gallery starts with, several times.
INSERTS = 5000


def cases() -> Iterator[Case]:
    for name, grow in (("keys", "columns"), ("values", "rows")):
        job = f"{BOARD}, {STEPS} tokens into {name} of {HEADS}x{WIDTH}x{TOKENS}"
        yield Case(TABLE, f"{job}: packed and flushed", 10, partial(cache_bytes, grow))
        yield Case(TABLE, f"{job}: contexts created", 1, partial(cache_contexts, grow))
    gallery = f"{FEATURES}x{FACES}"
    for device in (BOARD, "emu"):
        yield Case(TABLE, f"{device}, one insert into {gallery}", 0.01, partial(insert, device))
    yield Case(TABLE, f"top {BEST} of {QUERIES}x{gallery}", 1.15, search)
    yield Case(TABLE, f"top {BEST} of {QUERIES}x{gallery}: memory", 1, search_memory)
    yield Case(TABLE, "bias and gelu, 512x1024x4096 in float16", 1.1, activation)
    yield Case(TABLE, f'prepared 16x16x16 on "{BOARD}|emu"', 1.1, partial(choice, False))
    yield Case(TABLE, "the same, as on hardware, where calls are timed", 1.1, partial(choice, True))


@cache
def decode(grow: str) -> dict[str, int]:
    """What appending each token, and multiplying after it, adds to the NPU's counters."""
    tokens = normal(HEADS, WIDTH, TOKENS + STEPS).astype(np.float16)
    held = tokens if grow == "columns" else tokens.swapaxes(1, 2)
    first = held[..., :TOKENS] if grow == "columns" else held[:, :TOKENS]
    with (
        nm.device(BOARD, iommu_domain=0) as board,
        nm.prepare(first, grow=grow, device=board) as layer,
    ):
        before = board.stats()
        for step in range(TOKENS, TOKENS + STEPS):
            layer.append(tokens[..., step])
            a = np.ones((HEADS, 1, layer.shape[1]), np.float16)
            result = layer(a)
        assert_product(result, a, held)
        return {
            name: count - before[name] for name, count in board.stats().items() if name != "kernels"
        }


def cache_bytes(grow: str, stack: ExitStack) -> Measured:
    counts, tiles = decode(grow), WIDTH // (TILE_ROWS if grow == "columns" else TILE_COLUMNS)
    touched = {"the tiles touched": STEPS * HEADS * tiles * TILE_BYTES / 1e3}
    return Measured((counts["packed_bytes"] + counts["flushed_bytes"]) / 1e3, touched, "kB")


def cache_contexts(grow: str, stack: ExitStack) -> Measured:
    return Measured(decode(grow)["contexts_created"], {"the limit": 6}, "contexts")


def faces(count: int) -> np.ndarray:
    rng = np.random.default_rng(count)
    return rng.standard_normal((count, FEATURES), np.float32).astype(np.float16)


def insert(device: str, stack: ExitStack) -> Measured:
    gallery, new = faces(FACES), faces(INSERTS)
    prepare = partial(nm.prepare, gallery.T, device=device)
    preparing = best_times({"prepare": lambda: prepare().close()}, 3)["prepare"].ms
    layer, start = stack.enter_context(prepare(grow="columns")), time.perf_counter()
    for face in new:
        layer.append(face)
    each = (time.perf_counter() - start) * 1e3 / INSERTS
    assert layer.topk(new[[0, -1]], 1)[1].tolist() == [[FACES], [FACES + INSERTS - 1]]
    return Measured(each, {"preparing it": preparing})


def search(stack: ExitStack) -> Race:
    layer, a = stack.enter_context(nm.prepare(faces(FACES).T, device="emu")), faces(QUERIES)
    expected = np.argsort(-layer(a), axis=1, kind="stable")[:, :BEST]

    def check(name: str, result: Any) -> None:
        assert name != "npumat" or np.array_equal(result[1], expected)

    return Race(partial(layer.topk, a, BEST), {"the product alone": partial(layer, a)}, check)


def search_memory(stack: ExitStack) -> Measured:
    """NumPy's allocations. The C kernels add a copy of the queries."""
    layer, a = stack.enter_context(nm.prepare(faces(FACES).T, device="emu")), faces(QUERIES)
    tracemalloc.start()
    stack.callback(tracemalloc.stop)
    layer.topk(a, BEST)
    return Measured(tracemalloc.get_traced_memory()[1] / 1e6, {"the limit": 8}, "MB")


def activation(stack: ExitStack) -> Race:
    a, b = normal(512, 1024).astype(np.float16), normal(1024, 4096).astype(np.float16)
    prepare = partial(nm.prepare, b, bias=b[0], out_dtype=np.float16, device="emu")
    fused, plain = (stack.enter_context(prepare(activation=name)) for name in ("gelu", None))
    sums = plain(a)
    expected = np.where(np.abs(sums) > 6, np.maximum(sums, 0), np.nan)

    def check(name: str, result: Any) -> None:
        assert name != "npumat" or not np.any(np.abs(result - expected) > 1e-6)

    return Race(partial(fused, a), {"the bias alone": partial(plain, a)}, check)


def choice(timed: bool, stack: ExitStack) -> Measured:
    a, b = normal(2, 16, 16).astype(np.float16)
    board = stack.enter_context(nm.device(BOARD))
    board._connection.backend.emulated = not timed
    either, alone = (stack.enter_context(nm.prepare(b, device=x)) for x in (f"{BOARD}|emu", "emu"))
    ours, theirs = microseconds(partial(either, a), partial(alone, a))
    assert ("measured" if timed else "modelled") in str(nm.explain(a, either)).split("skipped")[0]
    return Measured(ours, {'on "emu"': theirs}, "µs")
