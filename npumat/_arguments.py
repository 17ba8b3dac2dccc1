"""Takes a product's arguments from the caller, and parts their types from their values."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from npumat._arrays import as_array, check_size
from npumat._dtypes import Array, as_dtype, by_name, integer_range, name_of
from npumat._lowering.batches import Shape
from npumat._lowering.epilogue import NO_EPILOGUE, BiasType, Epilogue, addend_type, limits
from npumat._lowering.operand_types import SCATTERED, Matrix, OperandType, plain_type, type_of
from npumat._lowering.precision import COMPUTE
from npumat._lowering.routes import check_strategy
from npumat._quant import QuantizedArray, decode_rows, unpack_codes

#: The keywords that `matmul`, `prepare` and `explain` share, as `options` takes them.
KEYWORDS = ("bias", "out_dtype", "compute", "strategy", "out_scale", "out_zero_point")


class OptionTypes(NamedTuple):
    """All that a plan knows of the options."""

    bias: BiasType | None = None
    out_dtype: str | None = None
    compute: str | None = None
    strategy: str = "auto"
    #: The shapes of these two.
    out_scale: Shape | None = None
    out_zero_point: Shape | None = None


class Options(NamedTuple):
    types: OptionTypes
    epilogue: Epilogue

    def keywords(self) -> dict[str, Any]:
        """What `options` makes these from."""
        (_, name, compute, strategy, *_), (bias, scale, zero_point) = self
        values = (bias, name and by_name(name), compute, strategy, scale, zero_point)
        return dict(zip(KEYWORDS, values, strict=True))


_DEFAULTS = Options(OptionTypes(), NO_EPILOGUE)


def options(
    bias: Any, out_dtype: Any, compute: Any, strategy: Any, out_scale: Any, out_zero_point: Any
) -> Options:
    """Checked options. Arrays are copied."""
    if type(strategy) is not str or strategy != "auto":
        check_strategy(strategy)
    elif bias is out_dtype is compute is out_scale is out_zero_point is None:
        return _DEFAULTS
    if compute is not None and not (isinstance(compute, str) and compute in COMPUTE):
        raise ValueError(f'compute must be None, "float16" or "int8", not {compute!r}')
    bias_type = scale_shape = zero_shape = None
    if bias is not None:
        bias = as_array(bias, "bias")
        bias = bias.astype(addend_type(bias.dtype))
        span = limits(bias) if bias.dtype.kind in "iub" else None
        bias_type = BiasType(name_of(bias.dtype), bias.shape, span)
    if out_dtype is not None:
        out_dtype = name_of(as_dtype(out_dtype, "out_dtype"))
    if out_scale is not None:
        out_scale = _out_scale(as_array(out_scale, "out_scale"))
        scale_shape = out_scale.shape
    if out_zero_point is not None:
        if out_scale is None:
            raise ValueError("out_zero_point needs out_scale")
        out_zero_point = _zero_point(as_array(out_zero_point, "out_zero_point"))
        zero_shape = out_zero_point.shape
    types = OptionTypes(bias_type, out_dtype, compute, strategy, scale_shape, zero_shape)
    return Options(types, Epilogue(bias, out_scale, out_zero_point))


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
    array = x if isinstance(x, QuantizedArray) else as_array(x, name)
    shape = array.shape
    if not shape:
        raise ValueError(f"{name} must have at least one axis; multiply by a scalar with *")
    transposed = transposed and len(shape) > 1
    if isinstance(array, np.ndarray):
        if 0 in array.strides:  # a broadcast view, which packing would make real
            check_size(shape, array.itemsize, name)
        return array.swapaxes(-1, -2) if transposed else array, plain_type(array.dtype), shape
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


def wants_integers(types: OptionTypes, out: Array | None = None) -> bool:
    name = types.out_dtype if out is None else name_of(out.dtype)
    return name is not None and name.startswith(("int", "uint")) and types.out_scale is None


def target(out: Any) -> Array:
    """`out` as an ndarray that shares its memory."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    return np.asarray(out)


def deliver(result: Array, out: Array | None) -> Array:
    """As from np.matmul: the caller's own `out`, and a scalar rather than a 0-d array."""
    if out is not None:
        return out
    return result if result.ndim else result[()]  # type: ignore[return-value, unused-ignore]
