"""strategy="autotune": times a device's routes on the caller's operands, once for each shape."""

from __future__ import annotations

import time
from functools import partial

import numpy as np

from npumat._dtypes import Array
from npumat._engine.weight import Product
from npumat._errors import DeviceError, UnsupportedError
from npumat._lowering.operand_types import Matrix, shape_of
from npumat._lowering.parts import encode
from npumat._lowering.routes import Request, Route
from npumat._quant import decode_rows
from npumat._quant.packing import row_blocks
from npumat._quant.rows import QuantizedRows

_ROUNDS = 3
_HOPELESS = 4  # times the best so far: not worth another round
_MOST_REMEMBERED = 1024


def fastest(product: Product, a: Matrix, need: Request) -> Route:
    """The quickest route. Numbers of rows share a verdict up to the next power of two."""
    tuned = product.device._tuned
    weight = (type(product), product.n, product.k, need.b)
    key = (weight, need, (shape_of(a)[0] - 1).bit_length())
    route = tuned.get(key)
    if route is None or not _accepts(product, a, route):
        winners = [won for (other, *_), won in list(tuned.items()) if other == weight]
        route = _race(product, a, need, winners)
        if len(tuned) >= _MOST_REMEMBERED:
            tuned.clear()
        tuned[key] = route
    return route


def _accepts(product: Product, a: Matrix, route: Route) -> bool:
    """Whether a remembered route takes these values too. Only quantised ones can be refused."""
    try:
        if isinstance(a, QuantizedRows) or product.form.quantized:
            product.factors(route)
            encode(a, route, "a")
    except UnsupportedError:
        return False
    return True


def _race(product: Product, a: Matrix, need: Request, winners: list[Route]) -> Route:
    """Time each route. A loser is freed at once, unless it is one of the earlier `winners`."""
    times: dict[Route, float] = {}
    refusals = []
    reference: tuple[Route, Array] | None = None
    tolerance = _tolerance(a, product.source(), need)
    for route in product.device._sound_routes(need):
        run = partial(product.run, a, route, None, False)
        try:
            sums = run()  # loads the weight, so it is not timed
        except UnsupportedError as error:
            refusals.append(str(error))
            continue
        reference = reference or (route, sums)
        if not _agree(sums, reference[1], tolerance):
            raise DeviceError("autotune", None, f"{route.mode} disagrees with {reference[0].mode}")
        best = min(times.values(), default=np.inf)
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            run()
            times[route] = min(times.get(route, np.inf), time.perf_counter() - start)
            if times[route] > _HOPELESS * best:
                break
        product.keep_only([min(times, key=times.__getitem__), *winners])
    if not times:
        raise UnsupportedError("; ".join(dict.fromkeys(refusals)))
    return min(times, key=times.__getitem__)


def _tolerance(a: Matrix, b: Matrix, need: Request) -> Array:
    """How far right answers may differ. The rows' norms bound the sum of the terms' sizes."""
    rounded = need.a.quantized or need.b.quantized or need.final
    relative = (shape_of(a)[1] + 2) * 2.0**-22 + (2.0**-7 if rounded else 0)
    with np.errstate(all="ignore"):
        bound: Array = relative * np.multiply.outer(_norms(a), _norms(b)) + 2.0**-24
    return bound


def _norms(x: Matrix) -> Array:
    norms = np.empty(shape_of(x)[0])
    for block in row_blocks(shape_of(x)):
        values = decode_rows(x.select(block)) if isinstance(x, QuantizedRows) else x[block]
        wide = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
        norms[block] = np.linalg.norm(wide, axis=1)
    return norms


def _agree(x: Array, y: Array, tolerance: Array) -> bool:
    if x.dtype.kind == "i":
        return bool(np.array_equal(x, y))
    with np.errstate(all="ignore"):
        gap = np.abs(np.subtract(x, y, dtype=np.complex128 if x.dtype.kind == "c" else np.float64))
        return not np.any(np.isfinite(gap) & (gap > tolerance))
