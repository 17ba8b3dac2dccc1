"""Finds the ways in which a list of modes can serve a product, the cheapest first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from npumat._dtypes import integer_range, is_float
from npumat._lowering.operand_types import SCATTERED, OperandType, holds, sum_type
from npumat._lowering.precision import type_after_compute
from npumat._lowering.rounding import GROUP
from npumat.backend import Mode

STRATEGIES = ("auto", "scalar", "tensor_core", "residue_first", "autotune")
HALVES = ("float16", "bfloat16")

_STRATEGY_TYPES = {"tensor_core": (*HALVES, "int8"), "residue_first": HALVES}
#: Runs shorter than this are mostly padding, and each is a call and a weight of its own.
_SHORTEST_GOOD_RUN = 16
#: A mode that rounds A takes groups of B that are multiples of this.
_BLOCK = 32
#: And these, for some weights: its backend's `check` decides.
_OTHER_GROUPS = (_BLOCK // 2, SCATTERED)
#: The `_effort` of converting every value of an operand.
_CONVERSION = 4

#: How an operand becomes what a mode takes:
#: same      it is that already
#: widen     an exact cast
#: codes     its integers go to the device; scales and offsets are applied to the sums
#: integers  as codes, but there are no scales
#: decode    it is dequantised to float32 or wider
#: terms     it is dequantised to a sum of 16-bit matrices, each scaled by powers of two
#: round     it is dequantised to one such matrix, as compute="float16" allows
PlainStep = Literal["same", "widen", "codes", "integers", "decode", "terms", "round"]
#: And for compute="fast" (rounding.py):
#: narrow     it is rounded to float32
#: normalize  its rows are scaled to a norm of about 100, and rounded to a 16-bit type
#: groups     it is quantised to int8 in small groups, for a mode that rounds
#: rotate     its rows are rotated, and quantised to int8. The other operand's are too
RoundingStep = Literal["narrow", "normalize", "groups", "rotate"]
Step = PlainStep | RoundingStep
AS_CODES = ("codes", "integers")
ROUNDING = get_args(RoundingStep)
_SCALING = ("normalize", "groups", "rotate")


class Request(NamedTuple):
    """All that the choice of a route depends on."""

    a: OperandType
    b: OperandType
    strategy: str = "auto"
    #: Whether the caller allowed rounding to float16.
    lossy: bool = False
    #: A 16-bit type that the device may round the sums to, because nothing follows them.
    final: str | None = None
    #: Whether the caller allowed any of the routes of compute="fast".
    fast: bool = False
    #: Whether rows will be added to B, which rules out any scale or cut that depends on all of K.
    grows_rows: bool = False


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
    if _strategy_refusal(request):
        return []
    wanted = {"auto", "autotune"} if request.strategy == "autotune" else {request.strategy}
    usable = [mode for mode in modes if wanted.intersection(mode.strategies)]
    found = [_route(request, mode) for mode in usable]
    if request.fast:
        found += [_rounding_route(request, mode) for mode in modes if "fast" in mode.strategies]
        found += [_rounding_route(request, mode) for mode in usable]
    unique = list(dict.fromkeys(filter(None, found)))
    if request.grows_rows:
        unique = [route for route in unique if not route.run and route.b not in _SCALING]
    return sorted(unique, key=lambda route: (_rank(request, route), _cost(request, route)))


def refusal(request: Request, modes: Sequence[Mode]) -> str:
    """Why there is no route, and what would give one."""
    types = f"{request.a.name} x {request.b.name}"
    if reason := _strategy_refusal(request):
        return reason
    if request.strategy != "auto" and routes(request._replace(strategy="auto"), modes):
        return f'it has no strategy="{request.strategy}" for {types}; "auto" would work'
    if request.grows_rows and request.fast and routes(request._replace(grows_rows=False), modes):
        return (
            f'compute="fast" would scale each column of this {request.b.name} weight, and '
            'grow="rows" changes the columns; use a float16 weight, or compute="float16"'
        )
    for half in HALVES:
        if routes(request._replace(final=half), modes):
            return f'it multiplies {types} only with out_dtype="{half}" and no bias or activation'
    a, b = (type_after_compute(operand, "float16") for operand in (request.a, request.b))
    if routes(Request(a, b, lossy=True), modes):
        remedy = 'compute="float16" rounds the inputs'
        if is_float(request.a.name) and routes(Request(a, request.b), modes):
            remedy += ", or give it a float16 a: out_dtype=np.float16 in the product that makes a"
        return f"it cannot multiply {types} without loss; {remedy}"
    if sum_type(request.a, request.b).startswith("float") and routes(
        Request(a, b, fast=True), modes
    ):
        return f'it cannot multiply {types} without loss; compute="fast" rounds the inputs'
    return f"it cannot multiply {types}"


def _strategy_refusal(request: Request) -> str | None:
    """Why the operands' types rule the strategy out on every device, if they do."""
    allowed = _STRATEGY_TYPES.get(request.strategy)
    types = {
        "int8" if (operand.name, operand.group) == ("affine_int8", 0) else operand.name
        for operand in (request.a, request.b)
    }
    if allowed is None or (len(types) == 1 and types.issubset(allowed)):
        return None
    return (
        f'strategy="{request.strategy}" needs two operands of one type, {" or ".join(allowed)}, '
        f"not {request.a.name} and {request.b.name}"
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
    if request.strategy in _STRATEGY_TYPES and mode.a != request.a.element:
        return None
    groups = [x.group for x, step in ((request.a, a), (request.b, b)) if step in AS_CODES]
    if any(groups) and not on_integers:  # dequantising beats a float product for each group
        return None
    return Route(mode, a, b, math.gcd(*groups))


def _step(operand: OperandType, target: str, lossy: bool) -> Step | None:
    if operand.name == target:
        return "codes" if target == "int4" else "same"
    if target in ("int8", "int4"):
        if operand.codes is None or operand.group == SCATTERED:
            return None
        if target == "int4" and operand.name != "affine_int4":
            return None
        return "integers" if operand.integers else "codes"
    if target == "int64":
        return "decode" if operand.integers else "widen" if operand.is_integer else None
    if not operand.quantized:
        return "widen" if holds(target, operand.name) else None
    if target in HALVES:
        if operand.affine and operand.group == 0:
            return "codes"
        return "round" if lossy and target == "float16" else "terms"
    return "decode" if holds(target, "float32") else None


def _rounding_route(request: Request, mode: Mode) -> Route | None:
    """How a mode serves compute="fast" if the operands may be rounded for it."""
    if mode[:3] == ("int8", "int8", "int32"):
        return Route(mode, "rotate", "rotate")
    if {*mode[:3]}.issubset(HALVES):
        return Route(mode, "normalize", "normalize")
    if mode.c != "float32":  # it takes the operands as they are, and does any rounding itself
        return _route(request, mode) if "fast" in mode.strategies else None
    a = _rounding_step(request.a, mode.a)
    b = (_block_step if "fast" in mode.strategies else _rounding_step)(request.b, mode.b)
    return Route(mode, a, b) if a and b else None


def _rounding_step(operand: OperandType, target: str) -> Step | None:
    step = _step(operand, target, lossy=False)
    if step in ("same", "widen", "decode"):
        return step
    return "normalize" if target in HALVES else "narrow" if target == "float32" else None


def _block_step(operand: OperandType, target: str) -> Step | None:
    if operand.name == target and (operand.group % _BLOCK == 0 or operand.group in _OTHER_GROUPS):
        return "same"
    return "groups" if target == "affine_int8" and not _has_four_bits(operand) else None


def _has_four_bits(operand: OperandType) -> bool:
    return operand.format is not None and operand.format.bits == 4


def _rank(request: Request, route: Route) -> int:
    """For compute="fast": the kinds of route, the quickest first."""
    if not request.fast:
        return 0
    steps, mode = {route.a, route.b}, route.mode
    if steps.issubset(AS_CODES) and mode.c == "int32" and not route.run:
        return 0  # one exact product of the codes that both already have
    if "fast" in mode.strategies:
        return 1
    if route.b == "same" and request.b.quantized:
        return 2  # B stays at its packed size
    if route.b == "rotate":
        return 3
    if steps.isdisjoint((*ROUNDING, "terms")):
        return 4  # floats that need no rounding
    return 6 if mode.c in HALVES else 5


def _cost(request: Request, route: Route) -> tuple[int, int]:
    """Keep the weight as it is if possible, then the activations. Ties go by the modes' order."""
    b = _effort(request.b, route.b, route.mode.b, route.run)
    a = _effort(request.a, route.a, route.mode.a, route.run)
    if request.fast and route.mode.a == "float32":  # slower than rounding A for a matrix unit
        a = _CONVERSION + 1
    # Splitting into terms can be refused, and for activations that shows only in the call.
    return b, a + (route.a == "terms")


def _effort(operand: OperandType, step: Step, target: str, run: int) -> int:
    if step == "same":
        return 0
    if step in AS_CODES and target in ("int8", "int4"):
        splitting = 0 if not run else 2 if run >= _SHORTEST_GOOD_RUN else 5
        return (target != operand.element) + splitting
    return _CONVERSION


def describe(request: Request, route: Route, terms: int, names: str) -> str:
    """The route in words. Each run of B is the sum of `terms` matrices; `names` is "ab" or "ba"."""
    notes = [
        note
        for name, operand, step, target in (
            (names[0], request.a, route.a, route.mode.a),
            (names[1], request.b, route.b, route.mode.b),
        )
        if (note := _note(name, operand, step, target))
    ]
    if terms > 1:
        notes.append(f"{names[1]} is the sum of {terms} such matrices")
    if route.run:
        notes.append(f"one product for each {route.run} of K")
    return "; ".join([str(route.mode), *notes])


def _note(name: str, operand: OperandType, step: Step, target: str) -> str:
    if step == "rotate":
        return f"{name} rotated (Hadamard) and rounded to int8"
    if step == "groups":
        return f"{name} rounded to int8 in groups of {GROUP}"
    if step in ROUNDING:
        return f"{name} {'scaled by row and ' * (step == 'normalize')}rounded to {target}"
    if step == "same" or operand.name == target:
        return ""
    if not operand.quantized:
        return f"{name} converted exactly from {operand.name}"
    if step == "integers":
        return f"{name}'s zero points applied on the host"
    if step == "codes":
        return f"{name}'s {operand.element} codes scaled on the host"
    return f"{name} dequantised from {operand.element} to {target}"
