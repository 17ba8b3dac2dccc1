"""The checks on a grouped product's arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

from npumat import _arguments as arguments
from npumat._arrays import as_array, check_size
from npumat._dtypes import Array, DType, by_name, is_float, name_of
from npumat._lowering.batches import Shape
from npumat._lowering.epilogue import Epilogue, choose_dtype
from npumat._lowering.operand_types import OperandType, type_of
from npumat._lowering.precision import type_after_compute
from npumat._lowering.routes import Request
from npumat._ops.grouped.routing import Routing, route

FLOATS = ("float16", "bfloat16", "float32", "float64")


class Job(NamedTuple):
    """A checked grouped product."""

    #: The rows of x that are not padding, sorted by expert.
    x: Array
    rows: int
    routing: Routing
    need: Request
    epilogue: Epilogue
    compute: str | None


def floats(x: Any, name: str) -> Array:
    array = as_array(x, name)
    if name_of(array.dtype) not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {array.dtype}")
    return array


def check_weights(w: Any) -> arguments.Operand:
    weights = arguments.operand(w, "w")
    if not (weights.form.quantized or is_float(weights.form.type)):
        raise TypeError(f"w must be floats or a quantised array, not {weights.form.type}")
    if len(weights.shape) != 3 or 0 in weights.shape:
        raise ValueError(f"w must have shape [E,N,K] with no empty axis, not {weights.shape}")
    return weights


def ending_for(x: OperandType, w: OperandType, options: arguments.Settings) -> Epilogue:
    wanted: DType = by_name(x.type) if options.out_dtype is None else options.out_dtype
    return Epilogue(choose_dtype(x, w, 1, None, wanted, False))


def check_job(
    x: Any,
    w_shape: Shape,
    w: OperandType,
    row_experts: Any,
    offsets: Any,
    options: arguments.Settings,
) -> Job:
    array = floats(x, "x")
    experts, n, k = w_shape
    if array.ndim != 2 or array.shape[1] != k:
        raise ValueError(f"x must have shape [M,{k}] for w of shape {w_shape}, not {array.shape}")
    check_size((len(array), max(n, k)), 4, "the result")
    routing = route(row_experts, offsets, len(array), experts)
    epilogue = ending_for(type_of(array), w, options)
    a, b = (type_after_compute(form, options.compute) for form in (type_of(array), w))
    need = arguments.need(a, b, options, epilogue)
    return Job(routing.gather(array), len(array), routing, need, epilogue, options.compute)
