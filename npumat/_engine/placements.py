"""A prepared weight on the devices that may serve it: one, or those of an `a|b`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from npumat._devices import registry
from npumat._devices.connection import Connection
from npumat._devices.device import Device
from npumat._devices.names import Choice, groups_of
from npumat._devices.weight_handle import CLOSED
from npumat._engine.estimate import Work
from npumat._engine.observation import observed, observers
from npumat._engine.plan import Signature
from npumat._engine.ranking import Ranking, ranking_for
from npumat._errors import UnsupportedError
from npumat._ffi.handles import close_all


class Held(Protocol):
    """The weight on one device. Its `source` is what loads it on another: a matrix, or experts."""

    @property
    def nbytes(self) -> int: ...
    def source(self) -> Any: ...
    def share_source(self, source: Callable[[], Any]) -> bool: ...
    def close(self) -> None: ...


W = TypeVar("W", bound=Held)
T = TypeVar("T")
_MOST_RANKINGS = 64


class Placements(Generic[W]):
    """It is loaded on one device at once, and on another when a call first goes there.

    As in a PreparedWeight, threads that race load twice, and the spare copy is dropped.
    """

    def __init__(
        self,
        choice: Choice,
        likely: Work,
        load: Callable[[Connection, Any, Signature], W],
        b: Any,
    ) -> None:
        def first(connection: Connection, b: Any) -> W:
            return load(connection, b, likely.signature)

        _, device, skipped = found = registry.choose(ranking_for(choice, likely).order, first, b)
        weight = observed(found, choice, likely, preparing=True)
        self._choice, self._likely, self._skipped = choice, likely, skipped
        self._load, self._closed, self._unused = load, False, True
        #: Replaced whole, and never changed. The first one gives B back.
        self.held: dict[Connection, W] = {device._connection: weight}
        self._rankings: dict[Work | None, Ranking] = {}
        self._refusals: dict[tuple[Connection, Signature], str] = {}
        #: Where the latest call ran.
        self.device = device
        group = next(group for group in groups_of(choice) if device in group)
        self.devices: tuple[Device, ...] = (device,)
        if len(group) > 1:
            self.devices = tuple(filter(None, map(registry.present, group)))

    @property
    def nbytes(self) -> int:
        return 0 if self._closed else sum(weight.nbytes for weight in self.held.values())

    def source(self) -> Any:
        if self._closed:
            raise ValueError(CLOSED)
        return next(iter(self.held.values())).source()

    def copied_to(self, choice: Choice) -> Placements[W]:
        return Placements(choice, self._likely, self._load, self.source())

    def ranking(self, work: Work) -> Ranking:
        """One device has the same for all work."""
        key = work if len(self.devices) > 1 else None
        ranking = self._rankings.get(key)
        if ranking is None:
            if len(self._rankings) >= _MOST_RANKINGS:
                self._rankings.clear()
            ranking = self._rankings[key] = Ranking([self.devices], work)
        return ranking

    def serve(
        self, ranking: Ranking, work: Work, use: Callable[[W], T]
    ) -> tuple[T, tuple[W, Device]]:
        """`use(weight)` on the first device of the ranking that does not refuse, and those two."""

        def attempt(connection: Connection, _: Any) -> tuple[T, W]:
            weight = self.find(connection, signature) or self._place(connection, signature)
            return use(weight), weight

        device, signature, skipped = self.device, work.signature, self._skipped
        try:
            if len(self.devices) == 1:
                result, weight = attempt(device._connection, None)
            else:
                (result, weight), device, refused = ranking.choose(attempt, None)
                skipped = skipped | refused
        except UnsupportedError as error:
            where = "|".join(map(str, self.devices))
            raise UnsupportedError(f"the weight is prepared on {where}: {error}") from None
        self.device, self._unused = device, False
        if observers:
            observed((result, device, skipped), self._choice, work)
        return result, (weight, device)

    def find(self, connection: Connection, signature: Signature) -> W | None:
        """The weight there, or None if it may yet be loaded for this product."""
        weight = self.held.get(connection)
        if weight is None:
            connection.require_route(signature.request)
            if refusal := self._refusals.get((connection, signature)):
                raise UnsupportedError(refusal)
        return weight

    def _place(self, connection: Connection, signature: Signature) -> W:
        held = self.held
        first = next(iter(held.values()))
        try:
            weight = self._load(connection, first.source(), signature)
        except UnsupportedError as error:  # finding that out again would cost as much as a load
            self._refusals[connection, signature] = str(error)
            raise
        # If the first call goes elsewhere, the likely device was a wrong guess, and is left.
        needed = weight.share_source(first.source) or not self._unused
        self.held, self._unused = (held if needed else {}) | {connection: weight}, False
        if self._closed:  # by another thread, meanwhile
            self.close()
        return weight

    def close(self) -> None:
        """Harmless when repeated, and a second call finishes one that a signal cut short."""
        self._closed = True
        close_all(self.held.values())
