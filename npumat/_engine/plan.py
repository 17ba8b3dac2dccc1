"""Plans a product from its types and shapes alone, before any device is asked. All is cached."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, lru_cache

from npumat._arguments import OptionTypes, wants_integers
from npumat._arrays import check_size
from npumat._dtypes import DType, by_name, is_float, name_of
from npumat._lowering.batches import Folding, Shape, folding, result_shape
from npumat._lowering.epilogue import check_activation, choose_dtype
from npumat._lowering.operand_types import OperandType, sum_type
from npumat._lowering.parts import LONGEST_INT8_RUN
from npumat._lowering.precision import check_compute, type_after_compute
from npumat._lowering.routes import HALVES, Request

#: A product runs as its transpose if it has at most this many columns, and A is this large.
_FEW_COLUMNS = 8
_MANY_ROWS, _MANY_ELEMENTS = 64, 2**17
_LEAST_K_PER_COLUMN = 32  # below this, transposing the result costs more than is saved


class Signature:
    """The types of a product, which decide its route. Equal ones are one object, quick to hash."""

    def __init__(
        self, a: OperandType, b: OperandType, types: OptionTypes, result: str, name: str, long: bool
    ) -> None:
        #: A before `compute`, and what errors call it.
        self.given, self.compute, self.name, self.long = a, types.compute, name, long
        self._types = a, b, types
        a, b = type_after_compute(a, types.compute), type_after_compute(b, types.compute)
        #: Whether a bias or an activation comes between the sums and their rounding.
        self.has_epilogue = types.bias is not None or types.activation is not None
        final = result if result in HALVES and not self.has_epilogue else None
        integers = a.is_integer and b.is_integer
        fast = types.compute == "fast" and types.strategy in ("auto", "autotune") and not integers
        lossy = types.compute == "float16"
        self.request = Request(a, b, types.strategy, lossy, final, fast, types.grows_rows)
        #: The same without compute="fast", for a product that does not repay rounding B.
        self.unrounded: Signature | None = None
        if fast:
            self.unrounded = _interned(a, b, types._replace(compute=None), result, name, long)
        #: Whether both are ndarrays that a mode for their types could take in one product.
        self.as_given = a == self.given and not (a.quantized or b.quantized or long)
        self.autotune = types.strategy == "autotune"
        self.dtype = by_name(result)
        self.sums = sum_type(a, b)
        #: Whether scales are applied in float64, because requantising follows.
        self.precise = types.out_scale is not None
        #: Whether nobody asked for the float result that these integers have.
        self.exact = self.sums == "int64" and is_float(result) and types.out_dtype is None

    def of_partial_sums(self) -> Signature:
        """The same product for a stretch of K, with a result that is still to be added to."""
        a, b, types = self._types
        types = types._replace(bias=None, activation=None)
        return _interned(a, b, types, self.sums, self.name, self.long)


_interned = cache(Signature)


@dataclass(frozen=True, slots=True)
class Call:
    """A checked product. With the defaults, it suits any two matrices that are not empty."""

    signature: Signature
    #: Of the result.
    shape: Shape = (1, 1)
    #: None if both operands are matrices.
    folding: Folding | None = None
    empty: bool = False
    #: Whether the bias and the activation are applied in the same pass as the scales.
    fused: bool = False
    #: That of the transposed product, if that may be quicker.
    transposed: Signature | None = None
    #: Whether the operands' values must show that the sums fit int64.
    wide: bool = False

    @property
    def rows(self) -> int:
        """Those of A that meet each matrix of B."""
        return (self.folding.sums if self.folding else self.shape)[-2]


@lru_cache(maxsize=1024)
def plan(
    b: OperandType,
    b_shape: Shape,
    types: OptionTypes,
    a: OperandType,
    a_shape: Shape,
    out: tuple[DType, Shape] | None,
) -> Call:
    """For the operands as the caller gave them, and the type and shape of `out`."""
    shape, k, bias = result_shape(a_shape, b_shape), a_shape[-1], types.bias
    if out is not None:
        if out[1] != shape:
            raise ValueError(f"out has shape {out[1]}, but the result has shape {shape}")
        if types.out_dtype not in (None, name_of(out[0])):
            raise TypeError(f"out is {out[0]}, but out_dtype is {types.out_dtype}")
        types = types._replace(out_dtype=name_of(out[0]))
    if bias is not None and not _broadcasts(bias.shape, shape):
        raise ValueError(f"bias of shape {bias.shape} does not fit a result of shape {shape}")
    found = signature(a, b, k, types)
    check_size(shape, max(found.dtype.itemsize, 4), "the result")
    check_columns(b_shape, types)
    how = folding(a_shape, b_shape)
    *batch, m, n = how.sums
    transposed = None
    few = n <= _FEW_COLUMNS and m >= _MANY_ROWS and m * k >= _MANY_ELEMENTS
    plain = types.compute in (None, "fast") and types.strategy == "auto" and not batch
    if few and plain and k >= _LEAST_K_PER_COLUMN * max(n, 2):
        transposed = signature(b, a, k, types)
    in_float32 = found.sums == "float32" and found.dtype.itemsize <= 4 and not found.precise
    by_column = bias is None or (len(b_shape) > 1 and bias[:2] == ("float32", (n,)))
    matrices, empty = len(a_shape) == len(b_shape) == 2, not k * math.prod(shape)
    fused = found.has_epilogue and in_float32 and by_column and not empty
    wide = found.sums == "int64" and not empty
    return Call(found, shape, None if matrices else how, empty, fused, transposed, wide)


@lru_cache(maxsize=1024)
def signature(
    a: OperandType, b: OperandType, k: int, types: OptionTypes, name: str = "a"
) -> Signature:
    """TypeError or ValueError if the result's type could not hold the right numbers."""
    result = choose_dtype(a, b, k, types.bias, types.out_dtype, types.out_scale is not None)
    check_activation(types.activation, result, types.out_scale is not None)
    check_compute(b, types.compute, "b")
    check_compute(a, types.compute, name)
    bias = types.bias and types.bias._replace(shape=(), limits=None)
    scale = None if types.out_scale is None else ()
    shapeless = types._replace(bias=bias, out_scale=scale, out_zero_point=None)
    return _interned(a, b, shapeless, result, name, k > LONGEST_INT8_RUN)


def check_columns(b_shape: Shape, types: OptionTypes) -> None:
    """The options that have a value for each column must fit a weight of this shape."""
    columns = b_shape[-1] if len(b_shape) > 1 else None
    for label in ("out_scale", "out_zero_point"):
        if (shape := getattr(types, label)) not in (None, (), (columns,)):
            raise ValueError(
                f"{label} must be a scalar or have one value for each column of b, "
                f"not shape {shape}"
            )
    bias = types.bias
    if bias and columns is not None and bias.shape[-1:] not in ((), (1,), (columns,)):
        raise ValueError(f"bias of shape {bias.shape} does not fit b's {columns} columns")


def _broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def likely_partner(b: OperandType, types: OptionTypes) -> OperandType:
    """The type of the activations that a prepared weight will probably meet."""
    bias = types.bias.name if types.bias else ""
    if bias.startswith("complex") and not b.name.startswith("complex"):
        return OperandType("complex64")
    if b.integers:
        return OperandType("int8")
    if b.quantized:
        return OperandType("affine_int8" if types.strategy == "tensor_core" else "float16")
    fractions = is_float(bias) or types.activation not in (None, "relu")
    floats = types.compute or (fractions and types.out_dtype is None)
    if (
        b.is_integer
        and floats
        and types.out_scale is None
        and not wants_integers(types, types.out_dtype)
    ):
        return OperandType("float16")
    return b
