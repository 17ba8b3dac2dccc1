"""A batch of float or int8 matrices, multiplied many to a launch."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext

import numpy as np

from ascend._backend.card import Card
from ascend._backend.weights import BATCHED, CardWeight, must_widen
from npumat._arrays import slices
from npumat._dtypes import Array
from npumat.backend import Mode, Weight

#: A launch takes no more matrices than leave room in the staging memory for this many rows of each.
_LEAST_ROWS = 16
#: Above this many elements a matrix is worth a launch of its own, rather than twice the memory.
_LARGEST_WIDENED = 2**17


def matrices_per_launch(card: Card, mode: Mode, k: int, n: int) -> int:
    """Less than 2 if the matrices had better go one by one."""
    if mode.b in card.chip.floats:
        if not (card.chip.batches and hasattr(card.lib, BATCHED)):
            return 0
        if k * n > _LARGEST_WIDENED and must_widen(card.chip, mode, batched=True):
            return 0
    elif mode.b != "int8":
        return 0
    return card.block_bytes // (4 * max(k * n, _LEAST_ROWS * (k + n)))


class BatchWeight(Weight):
    """B [..., K, N], in runs of `step` matrices, which `load` puts on the card.

    Without `keep`, only one run is there at a time.
    """

    def __init__(
        self, load: Callable[[Array], CardWeight], b: Array, step: int, *, keep: bool
    ) -> None:
        self._load = load
        self._shape = b.shape
        self._runs = slices(0, math.prod(b.shape[:-2]), step)
        matrices = _flat(b)
        self._borrowed = None if keep else matrices
        with ExitStack() as owned:
            runs = self._runs if keep else ()
            self._kept = [owned.enter_context(closing(load(matrices[run]))) for run in runs]
            self._owned = owned.pop_all()
        self.nbytes = sum(weight.nbytes for weight in self._kept)

    def multiply(self, a: Array, out: Array) -> None:
        a, out, b = _flat(a), _flat(out), self._borrowed
        for i, run in enumerate(self._runs):
            with nullcontext(self._kept[i]) if b is None else closing(self._load(b[run])) as weight:
                weight.multiply(a[run], out[run])

    def read(self) -> Array:
        b = self._borrowed
        if b is None:
            b = np.concatenate([weight.read() for weight in self._kept])
        return b.reshape(self._shape)

    def close(self) -> None:
        self._owned.close()


def _flat(batch: Array) -> Array:
    """With one batch axis, which is all that aclnnBatchMatMul takes."""
    return batch.reshape(-1, *batch.shape[-2:])
