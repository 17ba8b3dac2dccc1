"""`Plan`: what `explain` returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from npumat._arguments import OptionTypes
from npumat._devices.connection import Connection
from npumat._devices.device import Device
from npumat._dtypes import DType
from npumat._engine.plan import Call
from npumat._engine.ranking import Ranking


class _Fields(NamedTuple):
    device: Device
    strategy: str
    #: The device's primitive product, and what the host does around it.
    route: str
    #: Why each earlier device of the list, and each slower alternative, was passed over.
    skipped: Mapping[str, str]
    out_dtype: DType
    #: What b takes in the form that the device gets, before padding.
    weight_bytes: int


class Plan(_Fields):
    """Where and how `matmul` would run."""

    __module__ = "npumat"  # what its pickles name

    #: The estimate for which `device="a|b"` chose this device, or None if there was none.
    seconds: float | None = None
    _estimate = ""

    def __str__(self) -> str:
        lines = {
            "device": f"{self.device}{' (emulated)' if self.device.emulated else ''}",
            "strategy": self.strategy,
            "route": self.route,
            "result": str(self.out_dtype),
            "weight": f"{self.weight_bytes:,} bytes",
        } | ({"estimate": self._estimate} if self._estimate else {})
        skips = [("skipped", f"{name}: {reason}") for name, reason in self.skipped.items()]
        return "\n".join(f"{label:9}{text}" for label, text in [*lines.items(), *skips])


def explained(
    ranking: Ranking,
    outline: Callable[[Connection, Any], tuple[str, int]],
    job: Any,
    call: Call,
    types: OptionTypes,
) -> Plan:
    """For the first device of the ranking on which `outline(connection, job)` is not refused."""
    (route, size), device, skipped = ranking.explain(outline, job)
    if types.activation:
        route += f"; then {types.activation}"
    if types.compute not in (None, "fast"):  # whose route says what it rounds
        route += f'; inputs rounded as compute="{types.compute}" allows'
    plan = Plan(device, types.strategy, route, skipped, call.signature.dtype, size)
    if estimate := ranking.estimates.get(device.name):
        plan.seconds, plan._estimate = estimate.seconds, str(estimate)
    return plan
