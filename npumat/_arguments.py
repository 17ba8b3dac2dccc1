"""The checks on a product's arguments. They run once, before any device is asked."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from npumat._arrays import as_array, check_size
from npumat._dtypes import Array, DType, as_dtype, by_name, integer_range, name_of
from npumat._lowering.batches import Shape, result_shape
from npumat._lowering.epilogue import Epilogue, as_addend, check_wide_sums, choose_dtype, peak
from npumat._lowering.operand_types import Matrix, OperandType, sum_type, type_of
from npumat._lowering.precision import COMPUTE, reduce, type_after_compute
from npumat._lowering.routes import HALVES, Request, check_strategy
from npumat._quant import QuantizedArray, unpack_codes
from npumat._quant.rows import QuantizedRows


class Settings(NamedTuple):
    """The options that `matmul`, `prepare` and `explain` share."""

    bias: Array | None = None
    out_dtype: DType | None = None
    compute: str | None = None
    strategy: str = "auto"
    out_scale: Array | None = None
    out_zero_point: Array | None = None


class Operand(NamedTuple):
    #: With the summed axis last.
    matrix: Matrix
    #: As the caller gave it.
    shape: Shape

    @property
    def form(self) -> OperandType:
        return type_of(self.matrix)


class Right(NamedTuple):
    """What the checks need to know of b, which a prepared weight no longer has at hand."""

    shape: Shape
    given: OperandType
    #: After `compute`.
    form: OperandType
    #: The largest magnitude that it may hold, if it is integers.
    peak: int


class Call(NamedTuple):
    """A checked product."""

    a: Matrix
    need: Request
    epilogue: Epilogue
    shape: Shape


def settings(
    bias: Any, out_dtype: Any, compute: Any, strategy: Any, out_scale: Any, out_zero_point: Any
) -> Settings:
    """Checked options. Arrays are copied."""
    if compute is not None and not (isinstance(compute, str) and compute in COMPUTE):
        raise ValueError(f'compute must be None, "float16" or "int8", not {compute!r}')
    if out_scale is None and out_zero_point is not None:
        raise ValueError("out_zero_point needs out_scale")
    return Settings(
        None if bias is None else as_addend(as_array(bias, "bias")),
        None if out_dtype is None else as_dtype(out_dtype, "out_dtype"),
        compute,
        check_strategy(strategy),
        None if out_scale is None else _out_scale(as_array(out_scale, "out_scale")),
        None if out_zero_point is None else _zero_point(as_array(out_zero_point, "out_zero_point")),
    )


def _out_scale(given: Array) -> Array:
    if given.dtype.kind == "c":
        raise TypeError(f"out_scale must be real, not {given.dtype}")
    scale = given.astype(np.float64)
    if not np.all(np.isfinite(scale) & (scale > 0)):
        raise ValueError(f"out_scale must be positive and finite, not {given}")
    return scale


def _zero_point(given: Array) -> Array:
    if integer_range(name_of(given.dtype)) is None:
        raise TypeError(f"out_zero_point must be an integer, not {given.dtype}")
    if given.size and not -128 <= int(given.min()) <= int(given.max()) <= 127:
        raise ValueError(f"out_zero_point must be from -128 to 127, not {given}")
    return given.astype(np.float64)


def operand(x: Any, name: str, *, transposed: bool = False, integers: bool = False) -> Operand:
    """`x`, summed over its last axis or, if `transposed`, its last but one.

    With `integers`, an affine array whose scales are all 1 counts as its codes.
    """
    array = x if isinstance(x, QuantizedArray) else as_array(x, name)
    shape = array.shape
    if not shape:
        raise ValueError(f"{name} must have at least one axis; multiply by a scalar with *")
    transposed = transposed and len(shape) > 1
    if isinstance(array, np.ndarray):
        if 0 in array.strides:  # a broadcast view, which packing would make real
            check_size(shape, array.itemsize, name)
        return Operand(array.swapaxes(-1, -2) if transposed else array, shape)
    axis = len(shape) - 1 - transposed
    if array.axis not in (None, axis):
        raise ValueError(
            f"{name} of shape {shape} is quantised along axis {array.axis}, but the product "
            f"sums over axis {axis}; did you mean {name}.T?"
        )
    rows = array._rows_along(axis)
    if integers and _is_plain(rows):
        return Operand(unpack_codes(rows).astype(by_name(rows.format)), shape)
    return Operand(rows, shape)


def _is_plain(rows: QuantizedRows) -> bool:
    shifted = rows.zero_points is not None and rows.zero_points.any()
    return type_of(rows).affine and not shifted and bool(np.all(rows.scales == 1))


def wants_integers(options: Settings, out: Array | None) -> bool:
    dtype = options.out_dtype if out is None else out.dtype
    return dtype is not None and dtype.kind in "iu" and options.out_scale is None


def check_columns(shape: Shape, options: Settings, name: str) -> None:
    """The options that have a value for each column must fit a weight of this shape."""
    columns = shape[-1] if len(shape) > 1 else None
    for label in ("out_scale", "out_zero_point"):
        value = getattr(options, label)
        if value is not None and value.shape not in ((), (columns,)):
            raise ValueError(
                f"{label} must be a scalar or have one value for each column of {name}, "
                f"not shape {value.shape}"
            )
    bias = options.bias
    if bias is not None and columns is not None and bias.shape[-1:] not in ((), (1,), (columns,)):
        raise ValueError(f"bias of shape {bias.shape} does not fit {name}'s {columns} columns")


def right(b: Operand, options: Settings, name: str = "b") -> tuple[Matrix, Right]:
    """b after `compute`, and what later checks need to know of it."""
    check_columns(b.shape, options, name)
    given = b.form
    matrix = reduce(b.matrix, options.compute, name)
    largest = max(map(abs, given.codes or (0,)))
    if integer_range(given.type) and not given.codes and isinstance(matrix, np.ndarray):
        largest = peak(matrix)
    return matrix, Right(b.shape, given, type_of(matrix), largest)


def target(out: Any) -> Array:
    """`out` as an ndarray that shares its memory."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    return np.asarray(out)


def check_result(
    a: Operand, b_shape: Shape, b_form: OperandType, options: Settings, out: Array | None
) -> tuple[Shape, Epilogue]:
    """The result's shape and epilogue. Takes no time, however large the operands are."""
    shape = result_shape(a.shape, b_shape)
    wanted = options.out_dtype
    if out is not None:
        if out.shape != shape:
            raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
        if wanted is not None and wanted != as_dtype(out.dtype, "out"):
            raise TypeError(f"out is {out.dtype}, but out_dtype is {wanted}")
        wanted = as_dtype(out.dtype, "out")
    bias = options.bias
    if bias is not None and bias.shape != shape[-1:] and not _broadcasts(bias.shape, shape):
        raise ValueError(f"bias of shape {bias.shape} does not fit a result of shape {shape}")
    requantized = options.out_scale is not None
    dtype = choose_dtype(a.form, b_form, a.shape[-1], bias, wanted, requantized)
    check_size(shape, max(dtype.itemsize, 4), "the result")
    return shape, Epilogue(dtype, bias, options.out_scale, options.out_zero_point)


def _broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def call(
    a: Operand, b: Right, options: Settings, shape: Shape, epilogue: Epilogue, name: str
) -> Call:
    """The rest of the checks, which read the values of `a`."""
    matrix = reduce(a.matrix, options.compute, name)
    form = type_of(matrix)
    if sum_type(form, b.form) == "int64" and 0 not in shape:
        assert isinstance(matrix, np.ndarray)
        check_wide_sums(matrix, b.peak, epilogue.bias)
    return Call(matrix, need(form, b.form, options, epilogue), epilogue, shape)


def need(a: OperandType, b: OperandType, options: Settings, epilogue: Epilogue) -> Request:
    name = name_of(epilogue.dtype)
    final = name if name in HALVES and epilogue.bias is None else None
    return Request(a, b, options.strategy, options.compute == "float16", final)


def likely_partner(b: Right, options: Settings) -> tuple[OperandType, OperandType]:
    """The activations that a weight will probably meet: as given, and after `compute`."""
    given, bias = b.given, "" if options.bias is None else options.bias.dtype.kind
    if bias == "c" and not given.type.startswith("complex"):
        given = OperandType("complex64")
    elif given.quantized:
        given = OperandType("affine_int8" if options.strategy == "tensor_core" else "float16")
    elif integer_range(given.type) and options.out_scale is None:
        floats = options.compute or (bias == "f" and options.out_dtype is None)
        if floats and not wants_integers(options, None):
            given = OperandType("float16")
    return given, type_after_compute(given, options.compute)
