"""Chooses among the routes that a device has for a signature."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from npumat._engine.autotune import fastest
from npumat._engine.executable import Executable
from npumat._engine.plan import Signature
from npumat._engine.weight import DeviceWeight
from npumat._errors import AbsentError, UnsupportedError

T = TypeVar("T")


def attempt(
    use: Callable[[Executable, Any, Any, Any, Any], T],
    weight: DeviceWeight,
    signature: Signature,
    a: Any = None,
    out: Any = None,
    fused: Any = None,
) -> T:
    """`use(executable, weight, a, out, fused)` on the cheapest route that does not refuse.

    AbsentError means that `weight` is a batch, which that route takes only a matrix at a time.
    """
    if signature.unrounded and not weight.repays_rounding(signature, a):
        signature = signature.unrounded
    executables = weight.plans.get(signature) or _executables(weight, signature)
    if signature.autotune and a is not None:
        return use(fastest(weight, signature, executables, a), weight, a, out, fused)
    refusals: tuple[str, ...] = ()
    for executable in executables:
        try:
            if not executable.verified:
                weight.connection.require_mode(executable.mode)
                executable.verified = True
            result = use(executable, weight, a, out, fused)
        except AbsentError:
            raise
        except UnsupportedError as error:
            refusals += (str(error),)
            continue
        if refusals:
            weight.prefer(signature, executable)
        return result
    raise UnsupportedError("; ".join(dict.fromkeys(refusals)))


def _executables(weight: DeviceWeight, signature: Signature) -> list[Executable]:
    shared = weight.connection.plans
    if signature not in shared:
        routes = weight.connection.routes(signature.request)
        on_host = weight.connection.backend.reads_in_place
        shared[signature] = [Executable(signature, route, on_host) for route in routes]
    return weight.plans.setdefault(signature, shared[signature])
