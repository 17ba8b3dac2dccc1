"""Grouped products, forward and backward, for x [T,K], w [E,N,K] and grad [T,N] of one type."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from ascend._backend.card import Card
from ascend._backend.weights import OnCard
from ascend._objects.memory import Tensor
from npumat._arrays import slices
from npumat._dtypes import Array, name_of
from npumat.backend import Experts

MOST_GROUPS = 1024

_BY_ROWS, _BY_SUMMED_AXIS = 0, 2  # groupType
_ONE_OUTPUT = 3  # splitItem
_CUMULATIVE = 0  # groupListType
_NO_ACTIVATION = 0
_ADD = "aclnnGroupedMatmulAdd"
_LONGEST_ADDED = 65535  # its limit on K and N holds on the 950 too


def operation_for(card: Card, w: Array, strategy: str) -> str | None:
    """The operation that multiplies by `w`, if there is one."""
    type_name, inner = name_of(w.dtype), w.shape[1:]
    strategies = ("auto", "autotune", *(() if type_name == "float32" else ("tensor_core",)))
    # CANN reads transposition from strides, which say nothing about an axis of one element.
    fits = len(w) > 0 and min(inner) > 1 and max(inner) <= card.chip.longest
    if not (
        card.chip.grouped and type_name in card.chip.floats and strategy in strategies and fits
    ):
        return None
    versions = ("aclnnGroupedMatmulV5", "aclnnGroupedMatmulV4")
    return next((name for name in versions if hasattr(card.lib, name)), None)


class CardExperts(OnCard, Experts):
    def __init__(self, card: Card, operation: str, w: Array) -> None:
        super().__init__(card)
        self._operation = operation
        self._shape = w.shape
        self._w = [(group, self._place(w[group])) for group in slices(0, len(w), MOST_GROUPS)]

    def multiply(self, x: Array, offsets: Array) -> Array:
        return self.by_rows(x, offsets, forward=True)

    def read(self) -> Array:
        return np.concatenate([w.numpy() for _, w in self._w])

    def by_rows(self, x: Array, offsets: Array, *, forward: bool) -> Array:
        """Each row times its expert's w.T if `forward`, else times its w."""
        card = self._card
        out = np.zeros((len(x), self._shape[1 if forward else 2]), x.dtype)
        with card.working():
            for group, w, span in self._in_use(offsets):
                for rows in card.blocks(span.start, span.stop, x[0].nbytes + out[0].nbytes):
                    y = card.result(out[rows].shape, x.dtype)
                    staged, ends = card.stage("a", x[rows]), self._ends(offsets, group, rows)
                    self._run(staged, w.mT if forward else w, ends, _BY_ROWS, y)
                    card.fetch(y, out[rows])
        return out

    def weight_gradients(self, x: Array, grad: Array, offsets: Array) -> Array:
        card = self._card
        out = np.zeros(self._shape, np.float32)
        with card.working():
            for group, w, span in self._in_use(offsets):
                y = card.result(w.shape, "float32")
                if x.dtype == np.float32:  # this form overwrites, so all rows go at once
                    dy, staged = card.stage("other", grad[span]), card.stage("a", x[span])
                    ends = self._ends(offsets, group, span)
                    self._run(dy.mT, staged, ends, _BY_SUMMED_AXIS, y)
                else:
                    y.buffer.clear()
                    for rows in card.blocks(span.start, span.stop, x[0].nbytes + grad[0].nbytes):
                        dy, staged = card.stage("other", grad[rows]), card.stage("a", x[rows])
                        ends = self._ends(offsets, group, rows)
                        card.run(_ADD, dy, staged, ends, y, True, False, _BY_SUMMED_AXIS)
                card.fetch(y, out[group])
        return out

    def _in_use(self, offsets: Array) -> Iterator[tuple[slice, Tensor, slice]]:
        """Each run of experts that has rows: which they are, their weights and their rows."""
        for group, w in self._w:
            start, stop = int(offsets[group.start]), int(offsets[group.stop])
            if start < stop:
                yield group, w, slice(start, stop)

    def _ends(self, offsets: Array, group: slice, rows: slice) -> Tensor:
        ends = offsets[group.start + 1 : group.stop + 1].astype(np.int64)
        return self._card.stage("ends", ends.clip(rows.start, rows.stop) - rows.start)

    def _run(self, x: Tensor, w: Tensor, ends: Tensor, group_type: int, y: Tensor) -> None:
        inputs = ([x], [w], *[None] * 6, ends, *[None] * 3)
        settings = (_ONE_OUTPUT, group_type, _CUMULATIVE, _NO_ACTIVATION)
        tuning = [None] if self._operation.endswith("V5") else []
        self._card.run(self._operation, *inputs, *settings, *tuning, [y], None, None)


def backward(
    card: Card, x: Array, w: Array, grad: Array, offsets: Array, strategy: str
) -> tuple[Array, Array] | None:
    operation = operation_for(card, w, strategy)
    if operation is None or not x.dtype == w.dtype == grad.dtype:
        return None
    can_add = hasattr(card.lib, _ADD) and max(w.shape[1:]) <= _LONGEST_ADDED
    if x.dtype != np.float32 and not can_add:
        return None
    with card.working(), closing(CardExperts(card, operation, w)) as experts:
        dinput = experts.by_rows(grad, offsets, forward=False)
        return dinput, experts.weight_gradients(x, grad, offsets)
