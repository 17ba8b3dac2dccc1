"""Takes a product's arguments from the caller, and separates their types from their values."""

from __future__ import annotations

from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray  # np.ndarray is slow to look up

from npumat._arrays import SMALL_BYTES, as_array, check_size
from npumat._dtypes import Array, DType, as_dtype, by_name, integer_range, name_of
from npumat._kernels.activation import ACTIVATIONS
from npumat._lowering.batches import Shape
from npumat._lowering.epilogue import NO_EPILOGUE, BiasType, Epilogue, addend_type, limits
from npumat._lowering.operand_types import SCATTERED, Matrix, OperandType, plain_type, type_of
from npumat._lowering.precision import COMPUTE
from npumat._lowering.routes import check_strategy
from npumat._quant import QuantizedArray, decode_rows, unpack_codes

#: The keywords that `matmul`, `prepare` and `explain` share, as `options` takes them.
KEYWORDS = ("bias", "out_dtype", "compute", "strategy", "out_scale", "out_zero_point", "activation")

#: As `npumat.defaults` has set it.
default_compute: ContextVar[str | None] = ContextVar("npumat compute", default=None)

#: The dtypes that have passed `as_array` unchanged.
_SEEN: dict[DType, OperandType] = {}


class OptionTypes(NamedTuple):
    """All that a plan knows of the options."""

    bias: BiasType | None = None
    out_dtype: str | None = None
    compute: str | None = None
    strategy: str = "auto"
    #: The shapes of these two.
    out_scale: Shape | None = None
    out_zero_point: Shape | None = None
    activation: str | None = None
    #: Whether B is prepared with grow="rows".
    grows_rows: bool = False


@dataclass(slots=True)
class Options:
    types: OptionTypes
    epilogue: Epilogue
    #: Whether they ask for a result of exact integers.
    integers: bool = False

    def keywords(self) -> dict[str, Any]:
        """What `options` makes these from."""
        (_, name, compute, strategy, *_), (bias, *rest) = self.types, self.epilogue
        values = (bias, name and by_name(name), compute, strategy, *rest)
        return dict(zip(KEYWORDS, values, strict=True))


_AUTO = "auto"  # the very string that the default arguments are
_DEFAULTS = Options(OptionTypes(), NO_EPILOGUE)
# Looking these up is quicker than making them, and quicker to compare in the plans' cache.
_bias_type, _option_types = lru_cache(BiasType), lru_cache(OptionTypes)


def options(
    bias: Any,
    out_dtype: Any,
    compute: Any,
    strategy: Any,
    out_scale: Any = None,
    out_zero_point: Any = None,
    activation: Any = None,
) -> Options:
    """Checked options. Arrays are copied."""
    compute = default_compute.get() if compute is None else compute_name(compute)
    if out_zero_point is not None and out_scale is None:
        raise ValueError("out_zero_point needs out_scale")
    if strategy is not _AUTO:
        check_strategy(strategy)
    elif bias is out_dtype is compute is out_scale is activation is None:
        return _DEFAULTS
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        known = ", ".join(f'"{name}"' for name in ACTIVATIONS)
        raise ValueError(f"activation must be None or one of {known}, not {activation!r}")
    bias_type = scale_shape = zero_shape = None
    if bias is not None:
        bias = as_array(bias, "bias")
        bias = bias.astype(addend_type(bias.dtype))
        span = limits(bias) if bias.dtype.kind in "iub" else None
        bias_type = _bias_type(name_of(bias.dtype), bias.shape, span)
    if out_dtype is not None:
        out_dtype = name_of(as_dtype(out_dtype, "out_dtype"))
    if out_scale is not None:
        out_scale = _out_scale(as_array(out_scale, "out_scale"))
        scale_shape = out_scale.shape
    if out_zero_point is not None:
        out_zero_point = _zero_point(as_array(out_zero_point, "out_zero_point"))
        zero_shape = out_zero_point.shape
    types = _option_types(
        bias_type, out_dtype, compute, strategy, scale_shape, zero_shape, activation
    )
    epilogue = NO_EPILOGUE
    if not (bias is out_scale is activation is None):
        epilogue = Epilogue(bias, out_scale, out_zero_point, activation)
    return Options(types, epilogue, out_dtype is not None and wants_integers(types, out_dtype))


def compute_name(compute: Any) -> str | None:
    """The checked `compute=`, which may have come as a NumPy type."""
    name = compute
    if isinstance(compute, (type, np.dtype)):
        with suppress(TypeError):
            name = name_of(np.dtype(compute))
    if name is None or (isinstance(name, str) and name in COMPUTE):
        return name
    raise ValueError(f'compute must be None, "fast", "float16" or "int8", not {compute!r}')


def _out_scale(given: Array) -> Array:
    if given.dtype.kind == "c":
        raise TypeError(f"out_scale must be real, not {given.dtype}")
    scale = given.astype(np.float64)
    if not np.all(np.isfinite(scale) & (scale > 0)):
        raise ValueError(f"out_scale must be positive and finite, not {given}")
    return scale.reshape(()) if scale.shape == (1,) else scale


def _zero_point(given: Array) -> Array:
    if integer_range(name_of(given.dtype)) is None:
        raise TypeError(f"out_zero_point must be an integer, not {given.dtype}")
    low, high = limits(given)
    if low < -128 or high > 127:
        raise ValueError(f"out_zero_point must be from -128 to 127, not {given}")
    return (given.reshape(()) if given.shape == (1,) else given).astype(np.int64)


def operand(
    x: Any, name: str, transposed: bool = False, integers: bool = False
) -> tuple[Matrix, OperandType, Shape]:
    """`x` with the summed axis last, its type, and the shape that it came in.

    That axis is the last or, if `transposed`, the last but one. With `integers`, an affine array
    whose scales are all 1 stands for integers.
    """
    if type(x) is ndarray and x.nbytes <= SMALL_BYTES and x.flags.aligned:
        given, shape = _SEEN.get(x.dtype), x.shape
        if given and shape and not transposed:
            return x, given, shape
        if given and len(shape) == 2:
            return x.T, given, shape
    array = x if isinstance(x, QuantizedArray) else as_array(x, name)
    shape = array.shape
    if not shape:
        raise ValueError(f"{name} must have at least one axis; multiply by a scalar with *")
    transposed = transposed and len(shape) > 1
    if isinstance(array, ndarray):
        if 0 in array.strides:  # a broadcast view, which packing would make real
            check_size(shape, array.itemsize, name)
        given = _SEEN[array.dtype] = plain_type(array.dtype)
        return array.swapaxes(-1, -2) if transposed else array, given, shape
    axis = len(shape) - 1 - transposed
    if array.axis not in (None, axis):
        raise ValueError(
            f"{name} of shape {shape} is quantised along axis {array.axis}, but the product "
            f"sums over axis {axis}; did you mean {name}.T?"
        )
    rows = array.rows(axis)
    given = type_of(rows)
    if not (integers and given.affine and np.all(rows.scales == 1)):
        return rows, given, shape
    if rows.zero_points is None or not rows.zero_points.any():
        plain = unpack_codes(rows).astype(by_name(rows.format))
    elif given.group == SCATTERED:
        plain = decode_rows(rows).astype(np.int16)
    else:
        return rows, given._replace(integers=True), shape
    return plain, plain_type(plain.dtype), shape


def wants_integers(types: OptionTypes, result: str | None) -> bool:
    return result is not None and result.startswith(("int", "uint")) and types.out_scale is None


def check_out_is_array(out: Any) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")


def check_out(out: Any, types: OptionTypes) -> tuple[tuple[DType, Shape], bool]:
    """Its type and shape, and whether it asks for exact integers."""
    check_out_is_array(out)
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    return (out.dtype, out.shape), wants_integers(types, name_of(out.dtype))
