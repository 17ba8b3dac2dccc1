"""Small plain products, whose checks and planning would cost more than their arithmetic.

A shortcut only repeats what the general path would decide; in any doubt it declines.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from npumat._arguments import Call
from npumat._arrays import SMALL_BYTES
from npumat._devices.device import Device
from npumat._devices.registry import Choice, first_present
from npumat._dtypes import Array, DType, by_name, is_float, name_of
from npumat._engine.prepared_weight import KeptProduct
from npumat._engine.weight import once
from npumat._errors import UnsupportedError
from npumat._kernels.elementwise import convert, quantize_rows
from npumat._lowering.epilogue import finish
from npumat._lowering.operand_types import OperandType, result_type
from npumat._lowering.parts import tame
from npumat._lowering.precision import reduce, to_half
from npumat._lowering.routes import Request, Route
from npumat._lowering.sums import scaled
from npumat.backend import Mode

_TYPES = frozenset(map(np.dtype, ("float16", "float32", "float64", "int8")))
_LARGEST = 256
#: Beyond this, writing sums straight to `out` saves more than the checks cost.
_LARGEST_OUT = 2**14

#: (a, out) to the result, or to None if it declines.
Repeater: TypeAlias = "Callable[[Array, Array | None], Array | None]"


def matmul(a: Any, b: Any, choice: Choice) -> Array | None:
    if not (type(a) is type(b) is np.ndarray and a.ndim == b.ndim == 2):
        return None
    (m, k), (inner, n), dtype = a.shape, b.shape, a.dtype
    if not (0 < m <= _LARGEST and 0 < n <= _LARGEST and 0 < k == inner <= _LARGEST):
        return None
    if dtype is not b.dtype or dtype not in _TYPES or not (a.flags.aligned and b.flags.aligned):
        return None
    device = first_present(choice)
    if device is None:
        return None
    if dtype not in device._shortcuts:
        device._shortcuts[dtype] = _plan(device, dtype)
    plan = device._shortcuts[dtype]
    if plan is None:
        return None
    mode, a_dtype, c_dtype = plan
    out = np.empty((m, n), c_dtype)
    a = a if a_dtype is dtype else convert(a, a_dtype)
    try:
        device._guard.call(_checked_once, device._backend, mode, a, b, out)
    except UnsupportedError:
        return None
    return out


def repeater(
    product: KeptProduct, call: Call, dtype: DType, compute: str | None
) -> Repeater | None:
    """A quick way to repeat a prepared call that succeeded, for the same types of `a` and `out`."""
    route, epilogue, k, n = product.served.get(call.need), call.epilogue, product.k, product.n
    if route is None or route.mode.c == "int64" or getattr(epilogue.bias, "ndim", 0) > 1:
        return None  # the route or the checks depend on the values or the shape of each `a`
    multiply = _multiplier(product, route, dtype, compute, precise=epilogue.scale is not None)
    largest = SMALL_BYTES // (16 * max(k, n)) * k
    as_summed = epilogue.dtype if epilogue.bias is epilogue.scale is None else None

    def repeat(a: Array, out: Array | None) -> Array | None:
        shape = a.shape
        if not (shape and shape[-1] == k and 0 < a.size <= largest and a.flags.aligned):
            return None
        if out is not None and (out.shape != (*shape[:-1], n) or out.size > _LARGEST_OUT):
            return None
        if len(shape) == 2:
            sums = multiply(a)
        else:
            sums = multiply(a.reshape(-1, k)).reshape(*shape[:-1], n)
        if sums.dtype is not as_summed:
            return finish(sums, epilogue, out)
        if out is None:
            return sums
        out[...] = sums
        return out

    return repeat


def _multiplier(
    product: KeptProduct, route: Route, dtype: DType, compute: str | None, *, precise: bool
) -> Callable[[Array], Array]:
    """`product.run` for matrices of `dtype`, spelled out where it is one primitive product."""
    (factor, *more), (resident, *_), _ = product.loaded(route)
    n, columns, c_dtype = product.n, factor.scales, by_name(route.mode.c)
    reduced = compute if is_float(name_of(dtype)) else None
    single = not more and factor.offsets is None

    def quantized(a: Array) -> Array:
        sums = np.empty((len(a), n), c_dtype)
        codes, scales = quantize_rows(a)
        resident.multiply(codes, sums)
        return scaled(sums, tame(scales), columns, precise)

    if single and reduced == route.mode.a == "int8":
        return quantized
    if not single or reduced == "int8" or route.a not in ("same", "widen"):
        return lambda a: product.run(reduce(a, compute, "a"), route, None, precise)
    a_dtype = by_name(route.mode.a)

    def cast(a: Array) -> Array:
        sums = np.empty((len(a), n), c_dtype)
        a = to_half(a, "a") if reduced else a
        resident.multiply(a if a.dtype is a_dtype else convert(a, a_dtype), sums)
        return sums if columns is None else scaled(sums, None, columns, precise)

    return cast


def _checked_once(backend: Any, mode: Mode, a: Array, b: Array, out: Array) -> None:
    backend.check(mode, b)
    once(backend, mode, a, b, out)


def _plan(device: Device, dtype: DType) -> tuple[Mode, DType, DType] | None:
    form = OperandType(name_of(dtype))
    try:
        route = next(device._sound_routes(Request(form, form)))
    except UnsupportedError:
        return None
    if route.b != "same" or route.mode.c != result_type(form, form):
        return None
    return route.mode, by_name(route.mode.a), by_name(route.mode.c)
