"""Races of products whose weights come from RAM, as a model's do.

Each contender holds enough copies of the weight to outgrow the last-level cache several times, and
goes round them without ever starting again. Copy i has its rows shifted by i, so nothing can merge
two copies. A timed call is a lap of several products, or of one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import npumat as nm
from benchmarks import data
from benchmarks.harness import Call, Race, Work, as_float64
from benchmarks.limits import uncached_bytes

#: The shift of each copy in each lap.
Laps = Sequence[Sequence[int]]
#: Gives a call for each lap on these activations. A call returns its last product.
Bind = Callable[[Any], list[Call]]

#: The columns that are checked. An odd step visits every lane of a tile.
CHECKED = slice(None, None, 17)
#: Up to this many rows memory sets the pace, so a lap takes in every copy: the least of several
#: laps cannot then pick out a copy that stayed in the cache.
FEW_ROWS = 8


class Contender(NamedTuple):
    #: Packs the weights, before any timing.
    load: Callable[[Laps], Bind]
    #: The CHECKED rows of the weight, if it cannot store the same values as we do.
    stored: np.ndarray | None = None


class Tolerance(NamedTuple):
    """The greatest relative RMS errors: ours, and a peer's without and with outliers."""

    ours: float
    peer: float
    peer_with_outliers: float


def shifted(x: Any, shift: int) -> Any:
    """A copy of `x` with its rows shifted."""
    return x[np.roll(np.arange(len(x)), shift)]


def in_turn(
    layer: Callable[[int], Callable[[Any], Any]], convert: Callable[[Any], Any] = lambda a: a
) -> Contender:
    """A contender that Python calls for each product, as `layer(shift)(convert(a))`."""

    def lap(layers: list[Callable[[Any], Any]], x: Any) -> Any:
        for each in layers[:-1]:
            each(x)
        return layers[-1](x)

    def bind(loaded: list[Any], a: Any) -> list[Call]:
        x = convert(a)
        return [partial(lap, layers, x) for layers in loaded]

    return Contender(lambda laps: partial(bind, [list(map(layer, shifts)) for shifts in laps]))


def npumat(stack: ExitStack, w: Any, compute: str | None = None) -> Contender:
    """Ourselves, with a weight [N,K]."""
    prepare = partial(nm.prepare, compute=compute, device="emu")
    return in_turn(lambda shift: stack.enter_context(prepare(shifted(w, shift).T)))


def race(
    m: int,
    w: Any,
    ours: Contender,
    peers: Mapping[str, Contender],
    tolerance: Tolerance,
    arithmetic: str,
    activations: Callable[[np.ndarray], Any] = lambda a: a,
    reference: Callable[[np.ndarray, np.ndarray], np.ndarray] = data.exact,
) -> Race:
    """`m` rows, which `activations` makes from float32, times a weight [..., N, K]."""
    if not peers:
        raise ImportError("no peer is installed")
    n, k = w.shape[-2:]
    plain = data.normal(m, k)
    inputs = [activations(a) for a in (plain, data.with_outliers(plain))]
    shifts = range(math.ceil(uncached_bytes() / w.nbytes))[::-1]  # the last is `w` itself
    laps = [shifts] if m <= FEW_ROWS else [[shift] for shift in shifts]
    checked = _values(w)[..., CHECKED, :]
    shared = [reference(_values(a), checked) for a in inputs]
    calls, errors = {}, {}
    for name, (load, stored) in {"npumat": ours, **peers}.items():
        bind = load(laps)
        expected = shared if stored is None else [reference(_values(a), stored) for a in inputs]
        errors[name] = tuple(
            _error(bind(a)[-1](), y) for a, y in zip(inputs, expected, strict=True)
        )
        calls[name] = _round_and_round(bind(inputs[0]))

    def check(name: str, result: Any) -> None:
        allowed = (tolerance.ours,) * 2 if name == "npumat" else tolerance[1:]
        sound = all(error <= most for error, most in zip(errors[name], allowed, strict=True))
        assert sound, f"{name} has relative errors of {errors[name]}, more than {allowed}"

    work = Work(w.nbytes, m * k * n, arithmetic)
    return Race(calls.pop("npumat"), calls, check, products=len(laps[0]), work=work, errors=errors)


def _round_and_round(laps: list[Call]) -> Call:
    endless = itertools.cycle(laps)
    return lambda: next(endless)()


def _values(x: Any) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.dequantize()


def _error(result: Any, expected: np.ndarray) -> float:
    difference = as_float64(result[:, CHECKED]) - expected
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))
