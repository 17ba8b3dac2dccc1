"""`matmul` and `explain`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npumat import _arguments as arguments
from npumat import _shortcut as shortcut
from npumat._devices.device import Device
from npumat._devices.registry import DeviceLike, choose, parse
from npumat._dtypes import Array, DType
from npumat._engine.executable import evaluate, is_empty
from npumat._engine.weight import Product
from npumat._lowering.batches import Shape, flatten, matrices, partners
from npumat._lowering.operand_types import Matrix
from npumat._lowering.parts import encode, nbytes
from npumat._lowering.routes import Route, describe


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    out: Array | None = None,
    out_dtype: Any = None,
    compute: str | None = None,
    strategy: str = "auto",
    device: DeviceLike = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
) -> Array:
    """`a @ b + bias`, with the shapes of np.matmul, on the first listed device that can do it.

    The operands may be arrays of any kind, or quantised arrays. Integers of up to 8 bits give
    exact int32; floats are summed in float32 (float64 if an operand is) and rounded once, to
    `out_dtype` if given. `compute` ("float16" or "int8") allows rounding the inputs.
    `out_scale` and `out_zero_point` requantise the result to int8.
    """
    choice = parse(device)
    plain = bias is out is out_dtype is compute is out_scale is out_zero_point is None
    plain = plain and type(strategy) is str and strategy == "auto"
    if plain and (result := shortcut.matmul(a, b, choice)) is not None:
        return result
    options = arguments.settings(bias, out_dtype, compute, strategy, out_scale, out_zero_point)
    place = None if out is None else arguments.target(out)
    call, matrix, b_shape = _check(a, b, options, place)

    def run(found: Device) -> Array:
        products = (Product(found, each) for each in matrices(matrix))
        return evaluate(found, products, b_shape, call, place)

    return deliver(choose(choice, run)[0], out)


def deliver(result: Array, out: Array | None) -> Array:
    """As from np.matmul: the caller's own `out`, and a scalar rather than a 0-d array."""
    if out is not None:
        return out
    return result if result.ndim else result[()]  # type: ignore[return-value, unused-ignore]


def _check(
    a: Any, b: Any, options: arguments.Settings, out: Array | None
) -> tuple[arguments.Call, Matrix, Shape]:
    integers = arguments.wants_integers(options, out)
    left = arguments.operand(a, "a", integers=integers)
    other = arguments.operand(b, "b", transposed=True, integers=integers)
    shape, epilogue = arguments.check_result(left, other.shape, other.form, options, out)
    matrix, right = arguments.right(other, options)
    return arguments.call(left, right, options, shape, epilogue, "a"), matrix, other.shape


class Plan(NamedTuple):
    """Where and how `matmul` would run."""

    device: Device
    strategy: str
    #: The device's primitive product, and what the host does around it.
    route: str
    #: Why each earlier device of the list was passed over.
    skipped: Mapping[str, str]
    out_dtype: DType
    #: What b takes in the form that the device gets, before padding.
    weight_bytes: int

    def __str__(self) -> str:
        lines = {
            "device": f"{self.device}{' (emulated)' if self.device.emulated else ''}",
            "strategy": self.strategy,
            "route": self.route,
            "result": str(self.out_dtype),
            "weight": f"{self.weight_bytes:,} bytes",
        }
        skips = [("skipped", f"{name}: {reason}") for name, reason in self.skipped.items()]
        return "\n".join(f"{label:9}{text}" for label, text in [*lines.items(), *skips])


def explain(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    out: Array | None = None,
    out_dtype: Any = None,
    compute: str | None = None,
    strategy: str = "auto",
    device: DeviceLike = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
) -> Plan:
    """The plan that `matmul` would follow with these arguments, or the error that it would raise.

    Only first-use checks and autotune's timings run on a device.
    """
    choice = parse(device)
    options = arguments.settings(bias, out_dtype, compute, strategy, out_scale, out_zero_point)
    call, matrix, b_shape = _check(a, b, options, None if out is None else arguments.target(out))

    def outline(product: Product, rows: Matrix, route: Route) -> tuple[str, int]:
        encode(rows, route, "a")
        pieces = product.pieces(route)
        terms = sum(piece.start == 0 for piece in pieces)
        return describe(call.need, route, terms), sum(nbytes(p, route.mode.b) for p in pieces)

    def look(found: Device) -> tuple[Device, str, int]:
        if is_empty(call):
            next(found._sound_routes(call.need))
            return found, "nothing to multiply", 0
        products = (Product(found, each) for each in matrices(matrix))
        outlines = [
            product.attempt(rows, call.need, partial(outline, product, rows))
            for product, rows in zip(products, _rows_of_a(call, b_shape[:-2]), strict=True)
        ]
        routes = " | ".join(dict.fromkeys(text for text, _ in outlines))
        return found, routes, sum(size for _, size in outlines)

    (found, route, size), skipped = choose(choice, look)
    if compute is not None:
        route += f'; inputs rounded as compute="{compute}" allows'
    return Plan(found, strategy, route, skipped, np.dtype(call.epilogue.dtype), size)


def _rows_of_a(call: arguments.Call, b_batch: Shape) -> Iterable[Matrix]:
    """The rows that meet each of b's matrices."""
    if math.prod(b_batch) == 1:
        return [flatten(call.a)]
    return (rows for rows, _ in partners(call.a, b_batch, np.broadcast_to(0, call.shape)))
