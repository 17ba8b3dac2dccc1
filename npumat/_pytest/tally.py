"""Counts where one test's products ran, and sums such counts up for a whole run."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from npumat._engine.observation import Product

_MOST_REASONS = 10


class Row(NamedTuple):
    """Products that were meant for one device, and had the same fate."""

    meant_for: str
    ran_on: str
    #: Why they ran elsewhere, or "".
    reason: str
    products: int = 0
    #: How many of them have a modelled time, and its sum.
    modelled: int = 0
    seconds: float = 0.0


def merged(rows: Iterable[Row]) -> list[Row]:
    """One row for each fate, the most common first."""
    totals: dict[tuple[object, ...], Row] = {}
    for row in rows:
        _add(totals, row)
    return sorted(totals.values(), key=lambda row: -row.products)


def _add(totals: dict[tuple[object, ...], Row], row: Row) -> None:
    before = totals.get(row[:3], Row(*row[:3]))
    totals[row[:3]] = row._replace(
        products=before.products + row.products,
        modelled=before.modelled + row.modelled,
        seconds=before.seconds + row.seconds,
    )


class Tally:
    """An observer of the products of a test on the device `name`, from any thread."""

    def __init__(self, name: str, *, timed: bool) -> None:
        self.name, self._timed = name, timed
        #: Whether a product of the test's own has run there.
        self.reached = False
        self._lock = threading.RLock()
        self._totals: dict[tuple[object, ...], Row] = {}
        _add(self._totals, Row(name, name, ""))

    def __call__(self, product: Product) -> None:
        there = product.device == self.name
        seconds = self._seconds(product) if self._timed else None
        fate = self.name, product.device.name, "" if there else _reason(product, self.name)
        with self._lock:
            self.reached |= there
            _add(self._totals, Row(*fate, 1, int(seconds is not None), seconds or 0.0))

    def rows(self) -> list[Row]:
        with self._lock:
            return list(self._totals.values())

    def _seconds(self, product: Product) -> float | None:
        """On the board that the device belongs to: on its NPU, or on its CPU."""
        import npumat
        from npumat._engine.estimate import modelled

        with suppress(npumat.Error):
            own = product.device if product.device == self.name else npumat.device(self.name)
            cpu = own._connection.backend.cpu
            if cpu and product.work and product.device in (self.name, "emu"):
                return modelled(product.device._connection, product.work, cpu)
        return None


def _reason(product: Product, name: str) -> str:
    if name in product.skipped:
        return product.skipped[name].partition("\n")[0]
    if name in product.choice:
        return f"{product.device} is listed first, or should be quicker"
    return f"their device list is {','.join(map(str, product.choice))}"


def describe(rows: Iterable[Row]) -> Iterator[str]:
    """A line for each device, and under it one for each reason to go elsewhere."""
    totals = merged(rows)
    for name in sorted({row.meant_for for row in totals}):
        own = next(row for row in totals if row[:3] == (name, name, ""))
        others = [row for row in totals if row.meant_for == name and row is not own]
        ran = f"{own.products} product{'s' * (own.products != 1)} ran there{_time(own)}"
        yield f"{name}: {ran}; {sum(row.products for row in others)} went elsewhere"
        for row in others[:_MOST_REASONS]:
            yield f"  {row.products} to {row.ran_on}{_time(row)}: {row.reason}"
        if rest := others[_MOST_REASONS:]:
            yield f"  {sum(row.products for row in rest)} for other reasons"


def _time(row: Row) -> str:
    share = "" if row.modelled == row.products else f" for {row.modelled} of them"
    return f" ({row.seconds * 1e3:,.2f} ms modelled{share})" if row.modelled else ""
