"""How long a product should take on a device: by a model, and as real calls have corrected that."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from npumat._devices.connection import Connection
from npumat._engine.plan import Signature
from npumat._engine.weight import repays_rounding
from npumat._lowering.batches import Shape
from npumat._lowering.routes import Step
from npumat.backend import Cpu

#: The CPU's cycles for each value that a step encodes. The large ones run in NumPy, on one core.
_STEP_CYCLES: dict[Step, float] = {"same": 0, "widen": 1, "codes": 1, "integers": 1, "narrow": 2}
_STEP_CYCLES |= {"decode": 3, "rotate": 4, "groups": 4, "round": 8, "terms": 8, "normalize": 40}
#: And for each sum that the host adds to another.
_ADDING_CYCLES = 8
#: A measurement is the least of the last few calls' times, once there are enough of them.
_LEAST_SAMPLES, _MOST_SAMPLES = 3, 5
#: It lapses when its device has not been timed for so many seconds, and for so many times the
#: call's own. A device that was only busy for a while then gets another chance, at little cost.
_LAPSE_SECONDS, _LAPSE_CALLS = 10, 300
_MOST_REMEMBERED = 4096


class Work(NamedTuple):
    """A product, as far as its time depends on it."""

    signature: Signature
    #: Of B: [..., N, K].
    shape: Shape
    #: Of A, for each matrix of B.
    rows: int
    #: Whether B is prepared.
    kept: bool

    @property
    def kind(self) -> tuple[object, ...]:
        """Products of one kind share their measurements."""
        sizes = (math.prod(self.shape[:-2]), self.rows, *self.shape[-2:])
        return self.signature, self.kept, *((size - 1).bit_length() for size in sizes)


class Estimate(NamedTuple):
    seconds: float
    measured: bool

    def __str__(self) -> str:
        return f"{self.seconds * 1e3:.3g} ms, {'measured' if self.measured else 'modelled'}"


def modelled(connection: Connection, work: Work, cpu: Cpu) -> float | None:
    """Seconds, or None if the backend has no model. UnsupportedError if it has no route."""
    key = work, cpu
    if key not in connection.estimates:
        if len(connection.estimates) >= _MOST_REMEMBERED:
            connection.estimates.clear()
        seconds = connection.estimates[key] = _model(connection, work, cpu)
        return seconds
    return connection.estimates.get(key)


def _model(connection: Connection, work: Work, cpu: Cpu) -> float | None:
    signature, (*batch, n, k), m, kept = work
    connection.routes(signature.request)
    if signature.unrounded and not repays_rounding(
        connection, signature, work.shape, None if kept else m
    ):
        signature = signature.unrounded
    route, count = connection.routes(signature.request)[0], math.prod(batch)
    if not count * m * n * k:
        return None
    run = min(route.run or k, k)
    runs, estimate = math.ceil(k / run), connection.backend.estimate
    each = connection.call(estimate, route.mode, (count, m, run, n), kept, cpu)
    if each is None:
        return None
    cycles = m * k * _STEP_CYCLES[route.a] + (runs - 1) * m * n * _ADDING_CYCLES
    cycles += 0 if kept else k * n * _STEP_CYCLES[route.b]
    return runs * each + count * cycles / cpu.cycles


def corrected(connection: Connection, work: Work, seconds: float) -> Estimate:
    """The modelled `seconds`, times what real calls of this kind took over their own model's."""
    ratios = _ratios(connection, work)
    if len(ratios) < _LEAST_SAMPLES:
        return Estimate(seconds, False)
    return Estimate(seconds * min(ratios), True)


def record(connection: Connection, work: Work, seconds: float, taken: float) -> None:
    """A call that was modelled at `seconds` has taken that long."""
    ratios = (*_ratios(connection, work), taken / seconds)[-_MOST_SAMPLES:]
    lasting = max(_LAPSE_SECONDS, _LAPSE_CALLS * seconds * min(ratios))
    connection.timings[work.kind] = ratios, time.monotonic() + lasting


def _ratios(connection: Connection, work: Work) -> tuple[float, ...]:
    ratios, until = connection.timings.get(work.kind, ((), 0))
    return ratios if time.monotonic() < until else ()
