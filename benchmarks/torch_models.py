"""A whole model through `npumat.torch.offload` on `emu`, beside the same model in plain torch."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks import peers
from benchmarks.harness import Case, Race

TABLE = "PyTorch models"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
#: For each `compute`, the target and the least cosine with torch's result.
LIMITS = {None: (1.05, 0.999999), "fast": (0.8, 0.99)}


def cases() -> Iterator[Case]:
    for layers in ("linear", "all"):
        for compute, (target, _) in LIMITS.items():
            for tokens in (16, 512):
                name = f'MiniLM, {tokens} tokens, layers="{layers}"' + ", fast" * bool(compute)
                yield Case(TABLE, name, target, partial(minilm, tokens, layers, compute))


def minilm(tokens: int, layers: str, compute: str | None, stack: ExitStack) -> Race:
    import torch
    from transformers import AutoModel

    from npumat.torch import offload

    try:
        plain = AutoModel.from_pretrained(MODEL)
    except OSError as error:
        raise ImportError(f"{MODEL} cannot be downloaded") from error
    torch.set_num_threads(peers.threads())
    ours = offload(copy.deepcopy(plain), device="emu", compute=compute, layers=layers)
    ids = torch.randint(1000, 20000, (1, tokens), generator=torch.Generator().manual_seed(0))
    stack.enter_context(torch.no_grad())
    expected = plain(ids).last_hidden_state.flatten().double()

    def check(name: str, result: Any) -> None:
        cosine = torch.cosine_similarity(result.last_hidden_state.flatten().double(), expected, 0)
        assert cosine >= LIMITS[compute][1], f"{name} has a cosine of {cosine}"

    return Race(partial(ours, ids), {"torch": partial(plain, ids)}, check)
