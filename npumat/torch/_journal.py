"""Where each product ran. It is kept only while `report` runs a model, and only for that thread."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

import npumat

TORCH = "torch"
#: A module, the name of a device, and the route there; for torch, the reason if one was given.
Key = tuple[torch.nn.Module, str, str]


class Journal:
    def __init__(self, model: torch.nn.Module, count_in_torch: Callable[[], int]) -> None:
        #: The modules whose calls have begun and not ended.
        self.modules = [model]
        self.multiply_adds: Counter[Key] = Counter()
        self.weights: defaultdict[Key, set[npumat.Prepared]] = defaultdict(set)
        self.emulated: set[str] = set()
        self._count_in_torch, self._counted = count_in_torch, 0

    def add(
        self, plan: npumat.Plan, multiply_adds: int, weight: npumat.Prepared | None = None
    ) -> None:
        key = self.modules[-1], plan.device.name, plan.route
        self.multiply_adds[key] += multiply_adds
        self.weights[key] |= {weight} if weight else set()
        if plan.device.emulated:
            self.emulated.add(plan.device.name)

    def add_torch(self, reason: str = "") -> None:
        """Gives the current module all that torch has multiplied since the last such call."""
        before, self._counted = self._counted, self._count_in_torch()
        if self._counted > before:
            self.multiply_adds[self.modules[-1], TORCH, reason] += self._counted - before


_journal: ContextVar[Journal | None] = ContextVar("npumat journal", default=None)
current = _journal.get


@contextmanager
def keeping(journal: Journal) -> Iterator[None]:
    token = _journal.set(journal)
    try:
        yield
    finally:
        _journal.reset(token)
