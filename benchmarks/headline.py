"""A language model's products on `emu`, against the quickest that its user could run instead."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from statistics import geometric_mean
from typing import Any

from benchmarks import data, emu_products, ggml_library, ggml_peer, onnx_peer, peers, rotation
from benchmarks.harness import Case, Race

TABLE, MEAN_TARGET = "headline", 0.8
SIZE, ROWS = 4096, (1, 8, 128, 512)
#: We must keep the promise of compute="fast". A peer need only be right without outliers.
FAST = rotation.Tolerance(ours=0.02, peer=0.02, peer_with_outliers=math.inf)
#: A peer may sum in float16, as ggml does on Arm.
HALF = rotation.Tolerance(ours=1e-5, peer=0.02, peer_with_outliers=math.inf)
#: Each peer, what pip calls it, and a call that raises ImportError without it.
PEERS = (
    ("ggml", "llama-cpp-python", ggml_library.load),
    ("ONNX Runtime", "onnx onnxruntime", lambda: (import_module("onnx"), onnx_peer.runtime())),
    ("torch", "torch", peers.torch),
)


def cases() -> Iterator[Case]:
    for name, build, targets in (
        ("fast int4 in groups of 32", partial(int4, 32), (1.0, 0.9, 0.75, 0.75)),
        ("fast int4 in groups of 128", partial(int4, 128), (1.0, 0.9, 0.75, 0.75)),
        ("fast MXFP4", mxfp4, (0.9, 0.9, 0.75, 0.75)),
        ("fast int8", int8, (0.9, 0.75, 0.6, 0.6)),
        ("float16", partial(emu_products.float16, HALF), (1.0, 1.0, 1.0, 1.0)),
    ):
        for m, target in zip(ROWS, targets, strict=True):
            yield Case(TABLE, f"{name}, {m}x{SIZE}x{SIZE}", target, partial(build, m, SIZE, SIZE))


def summary(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The mean of these rows of the table, and every reason why it is not the headline."""
    ratios = [row["ratio"] for row in rows if "ratio" in row]
    gaps, whole = [], len(list(cases()))
    for name, package, load in PEERS:
        try:
            load()
        except ImportError:
            gaps.append(f"{name} is missing (pip install {package})")
    if len(ratios) < whole:
        gaps.append(f"only {len(ratios)} of the {whole} rows were timed")
    cores = [row["cores"][row["peer"]] for row in rows if row.get("cores")]
    if starved := sum(each < 0.75 * peers.threads() for each in cores):
        gaps.append(f"the peer left cores unused in {starved} of the rows (is the machine busy?)")
    mean = geometric_mean(ratios) if ratios else None
    return {"table": TABLE, "mean": mean, "of": len(ratios), "target": MEAN_TARGET, "gaps": gaps}


def int4(group: int, m: int, k: int, n: int, stack: ExitStack) -> Race:
    """Groups of 32 are symmetric, as Q4_0's are. Larger ones have zero points, as AWQ's do."""
    w = data.affine("int4", n, k, group, zero_points=group > 32)
    others = peers.installed(partial(onnx_peer.int4, w, 4), partial(ggml_peer.int4, stack, w))
    return _fast(m, w, others, stack)


def mxfp4(m: int, k: int, n: int, stack: ExitStack) -> Race:
    w = data.mxfp4(n, k)
    return _fast(m, w, ggml_peer.same_weight(stack, w), stack)


def int8(m: int, k: int, n: int, stack: ExitStack) -> Race:
    w = data.affine("int8", n, k, 32)
    return _fast(m, w, ggml_peer.same_weight(stack, w), stack)


def _fast(m: int, w: Any, others: dict[str, rotation.Contender], stack: ExitStack) -> Race:
    return rotation.race(m, w, rotation.npumat(stack, w, "fast"), others, FAST, "int8")
