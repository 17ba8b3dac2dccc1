"""Small plain products, whose checks and planning would cost more than their arithmetic.

A shortcut only repeats what the general path would decide; in any doubt it declines.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npumat._arguments import Call
from npumat._arrays import SMALL_BYTES
from npumat._device import Device
from npumat._dtypes import Array, DType, by_name, name_of
from npumat._errors import UnsupportedError
from npumat._kernels.elementwise import convert
from npumat._lowering.finish import finish
from npumat._lowering.forms import Form, result_type
from npumat._lowering.routes import Need
from npumat._product import KeptProduct, once
from npumat._registry import Choice, first_present
from npumat.backend import Mode

_TYPES = frozenset(map(np.dtype, ("float16", "float32", "float64", "int8")))
_LARGEST = 256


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


def repeater(product: KeptProduct, call: Call) -> Callable[[Array], Array | None] | None:
    """A quick way to repeat a prepared call that succeeded, for matrices of its `a`'s dtype."""
    route, ending = product.served.get(call.need), call.ending
    resident = product.whole(route) if route else None
    if route is None or resident is None or route.a not in ("same", "widen"):
        return None
    if route.mode.c == "int64" or (ending.bias is not None and ending.bias.ndim > 1):
        return None  # their checks read the values or the shape of each `a`
    k, n, a_dtype, c_dtype = product.k, product.n, by_name(route.mode.a), by_name(route.mode.c)
    most_rows = SMALL_BYTES // (16 * max(k, n))
    finished = ending.dtype == c_dtype and ending.bias is None

    def repeat(a: Array) -> Array | None:
        if a.ndim != 2 or a.shape[1] != k or not 0 < len(a) <= most_rows or not a.flags.aligned:
            return None
        sums = np.empty((len(a), n), c_dtype)
        resident.multiply(a if a.dtype is a_dtype else convert(a, a_dtype), sums)
        return sums if finished else finish(sums, ending, None)

    return repeat


def _checked_once(backend: Any, mode: Mode, a: Array, b: Array, out: Array) -> None:
    backend.check(mode, b)
    once(backend, mode, a, b, out)


def _plan(device: Device, dtype: DType) -> tuple[Mode, DType, DType] | None:
    form = Form(name_of(dtype))
    try:
        route = next(device._sound_routes(Need(form, form)))
    except UnsupportedError:
        return None
    if route.b != "same" or route.mode.c != result_type(form, form):
        return None
    return route.mode, by_name(route.mode.a), by_name(route.mode.c)
