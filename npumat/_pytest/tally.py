"""Counts where one test's products ran, and sums such counts up for a whole run."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from npumat._engine.observation import Product

_MOST_REASONS = 10
#: In place of a reason, for a row that counts weights and not products.
_PREPARED = "prepared"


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
    #: Whether they ran on an emulator that goes by the name of hardware.
    emulated: bool = False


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
        emulated=before.emulated or row.emulated,
    )


class Tally:
    """An observer of the products of a test on the device `name`, from any thread."""

    def __init__(self, name: str, *, timed: bool) -> None:
        self.name, self._timed = name, timed
        #: How many products it has seen, and whether one of the test's own has run there.
        self.products, self.reached = 0, False
        self._lock = threading.RLock()
        self._totals: dict[tuple[object, ...], Row] = {}
        _add(self._totals, Row(name, name, ""))

    def __call__(self, product: Product) -> None:
        device, work = product.device, product.work
        if work and not (work.rows and all(work.shape)):  # nothing was sent to the device
            return
        there, multiplied = device == self.name, not product.preparing
        reason = _PREPARED if product.preparing else "" if there else _reason(product, self.name)
        seconds = self._seconds(product) if self._timed else None
        disguised = device.emulated and device.name.partition(":")[0] != "emu"
        counts = 1, int(seconds is not None), seconds or 0.0, disguised
        with self._lock:
            self.products += multiplied
            self.reached |= there and multiplied
            _add(self._totals, Row(self.name, device.name, reason, *counts))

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
                seconds = partial(modelled, product.device._connection, cpu=cpu)
                if not product.preparing:
                    return seconds(product.work)
                once, kept = seconds(product.work._replace(kept=False)), seconds(product.work)
                # Loading B is what a product without a prepared weight takes in addition.
                return once - kept if once and kept and once > kept else None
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
        rows = [row for row in totals if row.meant_for == name]
        own = next(row for row in rows if not row.reason)
        others = [row for row in rows if row.reason not in ("", _PREPARED)]
        label = " (emulated)" * any(row.emulated for row in rows if row.ran_on == name)
        ran = f"{_count(own, 'product')} ran there{_time(own)}"
        yield f"{name}{label}: {ran}; {sum(row.products for row in others)} went elsewhere"
        for row in others[:_MOST_REASONS]:
            yield f"  {row.products} to {row.ran_on}{_time(row)}: {row.reason}"
        if rest := others[_MOST_REASONS:]:
            yield f"  {sum(row.products for row in rest)} for other reasons"
        for row in rows:
            if row.reason == _PREPARED:
                yield f"  {_count(row, 'weight')} prepared on {row.ran_on}{_time(row)}"


def _count(row: Row, noun: str) -> str:
    return f"{row.products} {noun}{'s' * (row.products != 1)}"


def _time(row: Row) -> str:
    share = "" if row.modelled == row.products else f" for {row.modelled} of them"
    return f" ({row.seconds * 1e3:,.2f} ms modelled{share})" if row.modelled else ""
