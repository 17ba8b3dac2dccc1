"""Runs a checked call over b's matrices, and delivers the result."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from npumat._arguments import Call
from npumat._devices.device import Device
from npumat._dtypes import Array
from npumat._engine.weight import Product
from npumat._lowering.batches import Shape, flatten, partners
from npumat._lowering.epilogue import finish
from npumat._lowering.operand_types import shape_of, sum_type


def evaluate(
    device: Device, products: Iterable[Product], b_shape: Shape, call: Call, out: Array | None
) -> Array:
    """The result, in `out` if given. `out` may overlap the operands."""
    if is_empty(call):
        next(device._sound_routes(call.need))  # an empty product is refused like any other
        return finish(np.zeros(call.shape, sum_type(call.need.a, call.need.b)), call.epilogue, out)
    precise = call.epilogue.scale is not None
    if math.prod(b_shape[:-2]) > 1:
        return finish(_batched(products, b_shape, call, precise), call.epilogue, out)
    (product,) = products
    a = flatten(call.a)
    direct = None
    if out is not None and _takes_sums(out, call, product):
        direct = out.reshape(-1, product.n)
    sums = product.sums(a, call.need, direct, precise)
    in_place = out is not None and sums is direct
    return finish(out if in_place else sums.reshape(call.shape), call.epilogue, out)  # type: ignore[arg-type]


def is_empty(call: Call) -> bool:
    return 0 in call.shape or shape_of(call.a)[-1] == 0


def _takes_sums(out: Array, call: Call, product: Product) -> bool:
    """Whether the device may write to `out` itself."""
    if not (out.flags.c_contiguous and out.flags.aligned) or call.epilogue.scale is not None:
        return False
    inputs = [x for x in (call.a, product.borrowed) if x is not None]
    arrays = (x if isinstance(x, np.ndarray) else x.data for x in inputs)
    return not any(np.may_share_memory(out, x) for x in arrays)


def _batched(products: Iterable[Product], b_shape: Shape, call: Call, precise: bool) -> Array:
    name = sum_type(call.need.a, call.need.b)
    if name == "int32" and call.epilogue.dtype != np.int32:
        name = "int64"
    sums = np.empty(call.shape, "float64" if precise and name == "float32" else name)
    for product, (a, place) in zip(products, partners(call.a, b_shape[:-2], sums), strict=True):
        direct = place.reshape(-1, product.n) if place.flags.c_contiguous else None
        part = product.sums(a, call.need, direct, precise)
        if part is not direct:
            with np.errstate(over="ignore"):
                place[...] = part.reshape(place.shape)
    return sums
