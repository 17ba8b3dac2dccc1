"""Finds the ways in which a list of modes can serve a product, the cheapest first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from npumat._dtypes import integer_range
from npumat._lowering.operand_types import SCATTERED, OperandType, holds, sum_type
from npumat.backend import Mode

STRATEGIES = ("auto", "scalar", "tensor_core", "residue_first", "autotune")
HALVES = ("float16", "bfloat16")

_STRATEGY_TYPES = {"tensor_core": (*HALVES, "int8"), "residue_first": HALVES}
#: Runs shorter than this are mostly padding, and each is a call and a weight of its own.
_SHORTEST_GOOD_RUN = 16

#: How an operand becomes what a mode takes:
#: same    it is that already
#: widen   an exact cast
#: codes   its integers go to the device; scales and offsets are applied to the sums
#: decode  it is dequantised to float32 or wider
#: terms   it is dequantised to a sum of 16-bit matrices, each scaled by powers of two
#: round   it is dequantised to one such matrix, as compute="float16" allows
Step = Literal["same", "widen", "codes", "decode", "terms", "round"]


class Request(NamedTuple):
    """All that the choice of a route depends on."""

    a: OperandType
    b: OperandType
    strategy: str = "auto"
    #: Whether the caller allowed rounding to float16.
    lossy: bool = False
    #: A 16-bit type that the device may round the sums to, because nothing follows them.
    final: str | None = None


class Route(NamedTuple):
    mode: Mode
    a: Step
    b: Step
    #: The length of the runs along K that are multiplied and scaled separately; 0 for all of K.
    run: int = 0


def check_strategy(strategy: object) -> str:
    if not (isinstance(strategy, str) and strategy in STRATEGIES):
        raise ValueError(f"strategy must be one of {', '.join(STRATEGIES)}, not {strategy!r}")
    return strategy


def routes(request: Request, modes: Sequence[Mode]) -> list[Route]:
    if strategy_refusal(request):
        return []
    wanted = {"auto", "autotune"} if request.strategy == "autotune" else {request.strategy}
    found = (_route(request, mode) for mode in modes if wanted.intersection(mode.strategies))
    return sorted(filter(None, found), key=lambda route: _cost(request, route))


def strategy_refusal(request: Request) -> str | None:
    """Why the operands' types rule the strategy out on every device, if they do."""
    allowed = _STRATEGY_TYPES.get(request.strategy)
    types = {
        "int8" if form == OperandType("affine_int8") else form.type
        for form in (request.a, request.b)
    }
    if allowed is None or (len(types) == 1 and types.issubset(allowed)):
        return None
    return (
        f'strategy="{request.strategy}" needs two operands of one type, {" or ".join(allowed)}, '
        f"not {request.a.type} and {request.b.type}"
    )


def _route(request: Request, mode: Mode) -> Route | None:
    sums = sum_type(request.a, request.b)
    on_integers = integer_range(mode.c) is not None
    scaled_later = on_integers and mode.c == "int32" and sums == "float32"
    if not (mode.c in (sums, request.final) or scaled_later):
        return None
    a = _step(request.a, mode.a, request.lossy)
    b = _step(request.b, mode.b, request.lossy)
    if a is None or b is None:
        return None
    if mode.c in HALVES and not (a in ("same", "widen") and b in ("same", "widen")):
        return None
    if request.strategy in _STRATEGY_TYPES and mode.a != request.a.type.removeprefix("affine_"):
        return None
    groups = [form.group for form, step in ((request.a, a), (request.b, b)) if step == "codes"]
    if any(groups) and not on_integers:  # dequantising beats a float product for each group
        return None
    return Route(mode, a, b, math.gcd(*groups))


def _step(form: OperandType, target: str, lossy: bool) -> Step | None:
    if form.type == target:
        return "codes" if target == "int4" else "same"
    if target in ("int8", "int4"):
        if form.codes is None or form.group == SCATTERED:
            return None
        return "codes" if target == "int8" or form.type == "affine_int4" else None
    if target == "int64":
        return "widen" if integer_range(form.type) else None
    if not form.quantized:
        return "widen" if holds(target, form.type) else None
    if target in HALVES:
        if form.affine and form.group == 0:
            return "codes"
        return "round" if lossy and target == "float16" else "terms"
    return "decode" if holds(target, "float32") else None


def _cost(request: Request, route: Route) -> tuple[int, int]:
    """Keep the weight as it is if possible, then the activations. Ties go by the modes' order."""
    b = _effort(request.b, route.b, route.mode.b, route.run)
    a = _effort(request.a, route.a, route.mode.a, route.run)
    # Splitting into terms can be refused, and for activations that shows only in the call.
    return b, a + (route.a == "terms")


def _effort(form: OperandType, step: Step, target: str, run: int) -> int:
    if step == "same":
        return 0
    if step == "codes" and target in ("int8", "int4"):
        splitting = 0 if not run else 2 if run >= _SHORTEST_GOOD_RUN else 5
        return (target != form.type.removeprefix("affine_")) + splitting
    return 4


def describe(request: Request, route: Route, terms: int) -> str:
    """The route in words. `terms` is the number of matrices that make up each run of B."""
    notes = [
        note
        for name, form, step, target in (
            ("a", request.a, route.a, route.mode.a),
            ("b", request.b, route.b, route.mode.b),
        )
        if (note := _note(name, form, step, target))
    ]
    if terms > 1:
        notes.append(f"b is the sum of {terms} such matrices")
    if route.run:
        notes.append(f"one product for each {route.run} of K")
    return "; ".join([str(route.mode), *notes])


def _note(name: str, form: OperandType, step: Step, target: str) -> str:
    if step == "same" or form.type == target:
        return ""
    if not form.quantized:
        return f"{name} converted exactly from {form.type}"
    if step == "codes":
        return f"{name}'s {form.type.removeprefix('affine_')} codes scaled on the host"
    return f"{name} dequantised from {form.type.removeprefix('affine_')} to {target}"
