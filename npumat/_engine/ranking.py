"""`device="a|b"`: tries the devices in the order of their estimated times."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from npumat._devices import registry
from npumat._devices.connection import Connection
from npumat._devices.device import Device
from npumat._devices.names import Alternatives, Choice
from npumat._engine.estimate import Estimate, Work, corrected, modelled, record
from npumat._errors import UnsupportedError
from npumat.backend import Cpu

T = TypeVar("T")
#: After a timed call, as many go untimed as take this long, so that timing costs them little.
_UNTIMED_SECONDS = 0.01
_MOST_RANKINGS = 1024


class Ranking:
    """The order for one product. Each group comes before the next, however quick that is."""

    __slots__ = ("_groups", "_modelled", "_timed", "_work", "estimates", "order", "untimed")

    def __init__(self, groups: Sequence[Choice], work: Work) -> None:
        self._groups, self._work = groups, work
        #: For each device that has a rival, and a model of its own.
        self._modelled: dict[str, float] = {}
        #: Those whose calls are timed. Beside an emulated chip, none is.
        self._timed: dict[str, Connection] = {}
        for group in groups:
            if len(group) > 1:
                self._model([*filter(None, map(registry.present, group))])
        self._sort()

    def _model(self, devices: list[Device]) -> None:
        backends = [device._connection.backend for device in devices]
        cpu, times = next((backend.cpu for backend in backends if backend.cpu), Cpu()), {}
        for device in devices:
            try:
                seconds = modelled(device._connection, self._work, cpu)
            except UnsupportedError:
                continue
            if seconds is not None:
                times[device] = seconds
            elif not times:  # the first that can do the work has no estimate to beat
                return
        if len(times) > 1:
            self._modelled |= {device.name: seconds for device, seconds in times.items()}
            if not any(device.emulated and device != "emu" for device in devices):
                self._timed |= {device.name: device._connection for device in times}

    def _sort(self) -> None:
        self.estimates = estimates = {
            name: corrected(self._timed[name], self._work, seconds)
            if name in self._timed
            else Estimate(seconds, False)
            for name, seconds in self._modelled.items()
        }
        order: list[Device | str] = []
        for group in self._groups:  # those that have estimates trade places, ahead of later ones
            rated = [item for item in group if str(item) in estimates]
            first = group.index(rated[0]) if rated else 0
            others = [item for item in group[first:] if item not in rated]
            order += [*group[:first], *sorted(rated, key=lambda x: estimates[str(x)]), *others]
        self.order = tuple(order)
        #: How many more calls may go to the same device without `choose`.
        self.untimed = 0 if self._timed else sys.maxsize

    def choose(
        self, attempt: Callable[[Connection, Any], T], job: Any
    ) -> tuple[T, Device, dict[str, str]]:
        """As `registry.choose`, for an attempt that is the product itself."""
        if self.untimed > 0:
            self.untimed -= 1
            return registry.choose(self.order, attempt, job)
        self._sort()
        start = time.perf_counter()
        _, device, _ = found = registry.choose(self.order, attempt, job)
        taken, name = time.perf_counter() - start, device.name
        if name in self._timed:
            record(self._timed[name], self._work, self._modelled[name], taken)
            before = self.order
            self._sort()
            if self.estimates[name].measured and self.order == before:
                self.untimed = int(_UNTIMED_SECONDS / max(taken, 1e-6))
        return found

    def explain(
        self, attempt: Callable[[Connection, Any], T], job: Any
    ) -> tuple[T, Device, dict[str, str]]:
        """As `registry.choose`, with the slower devices among those that were skipped."""
        self._sort()
        result, device, skipped = registry.choose(self.order, attempt, job)
        rivals = next(group for group in self._groups if device.name in map(str, group))
        for name in map(str, rivals):
            if name not in (*skipped, device.name) and name in self.estimates:
                skipped[name] = f"it should be slower: {self.estimates[name]}"
        return result, device, skipped


def ranking_for(choice: Choice, work: Work) -> Ranking:
    """It is remembered with the choice, until another device is opened."""
    if not isinstance(choice, Alternatives):
        return Ranking([(item,) for item in choice], work)
    ranking: Ranking | None
    ranking, openings = choice.rankings.get(work, (None, -1))
    if ranking is None or openings != registry.openings:
        if len(choice.rankings) >= _MOST_RANKINGS:
            choice.rankings.clear()
        ranking = Ranking(choice.groups, work)
        choice.rankings[work] = ranking, registry.openings
    return ranking
