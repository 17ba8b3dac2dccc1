"""From unrounded sums to the result: its type, the bias, and the one rounding."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from npumat._dtypes import Array, DType, by_name, integer_range, is_float, name_of
from npumat._kernels.elementwise import convert
from npumat._lowering.operand_types import OperandType, holds, result_type

_FLOAT_RESULTS = ("float16", "bfloat16", "float32", "float64")
_COMPLEX_RESULTS = ("complex64", "complex128")


class Epilogue(NamedTuple):
    """What happens to the sums."""

    dtype: DType
    bias: Array | None = None
    #: Requantisation to int8: float64 scalars or [N].
    scale: Array | None = None
    zero_point: Array | None = None


def choose_dtype(
    a: OperandType,
    b: OperandType,
    k: int,
    bias: Array | None,
    wanted: DType | None,
    requantized: bool,
) -> DType:
    """The result's type; an error if it could not be right."""
    natural = result_type(a, b)
    if natural == "bool" and bias is not None:
        natural = "int32"
    name = "int8" if requantized else natural if wanted is None else name_of(wanted)
    if requantized and wanted is not None and wanted != np.int8:
        raise TypeError(f"out_scale gives int8, so out and out_dtype cannot be {wanted}")
    if bias is not None and bias.dtype.kind == "c" and not natural.startswith("complex"):
        raise TypeError(f"bias is {bias.dtype}, but the product is real")
    if name in _COMPLEX_RESULTS:
        return by_name(name)
    if natural.startswith("complex"):
        raise TypeError(f"out and out_dtype must be complex for a complex product, not {name}")
    if requantized or name in _FLOAT_RESULTS or name == natural == "bool":
        return by_name(name)
    if name == "bool" or not (integer_range(name) and integer_range(natural)):
        kinds = "an integer type, " if integer_range(natural) else ""
        raise TypeError(
            f"out and out_dtype must be {kinds}{', '.join(_FLOAT_RESULTS)} for "
            f"{a.type} x {b.type}, not {name}; out_scale= gives requantised int8"
        )
    if bias is not None and is_float(name_of(bias.dtype)):
        raise TypeError(
            f"bias is {bias.dtype}, but the result is {name}; "
            "pass an integer bias, or out_dtype=np.float32"
        )
    if a.codes and b.codes:
        _check_room(a, b, k, bias, name)
    return by_name(name)


def _check_room(a: OperandType, b: OperandType, k: int, bias: Array | None, name: str) -> None:
    assert a.codes and b.codes  # noqa: PT018
    products = [x * y for x in a.codes for y in b.codes]
    low, high = k * min(products), k * max(products)
    if bias is not None and bias.size:
        low, high = low + int(bias.min()), high + int(bias.max())
    if not _fits(low, high, name):
        remedy = "pass out_dtype=np.int64" if name != "int64" else "use a smaller bias"
        raise ValueError(
            f"{a.type} x {b.type} with K={k}{'' if bias is None else ' and this bias'} could "
            f"overflow {name} (sums from {low} to {high}); {remedy}"
        )


def _fits(low: int, high: int, name: str) -> bool:
    least, greatest = integer_range(name) or (0, 0)
    return least <= low and high <= greatest


def peak(x: Array) -> int:
    """The largest magnitude among integers."""
    return max(-int(x.min()), int(x.max())) if x.size else 0


def check_wide_sums(a: Array, b_peak: int, bias: Array | None) -> None:
    """Refuse integers of over 8 bits whose sums might leave int64."""
    reach = np.abs(a.astype(np.float64)).sum(axis=-1).max(initial=0) * b_peak
    if bias is not None and integer_range(name_of(bias.dtype)):
        reach += peak(bias)
    if reach * (1 + 2.0**-40) >= 2.0**63:
        raise ValueError(
            f"the sums of a and b could reach {reach:.3g} and overflow int64; "
            "convert them to float64"
        )


def as_addend(bias: Array) -> Array:
    """A copy of a bias, in a type that NumPy adds quickly and that loses nothing."""
    name = name_of(bias.dtype)
    if is_float(name) and holds("float32", name):
        return bias.astype(np.float32)
    return bias.astype(np.int8 if bias.dtype.kind == "V" else bias.dtype)


def finish(sums: Array, epilogue: Epilogue, out: Array | None) -> Array:
    """The result, in `out` if given. `sums` is scratch, and may be `out` or become the result."""
    name = name_of(epilogue.dtype)
    if epilogue.bias is not None:
        sums = _biased(sums, epilogue.bias, "float64" if epilogue.scale is not None else name)
    if epilogue.scale is not None:
        sums = _requantized(sums, epilogue.scale, epilogue.zero_point)
    elif sums.dtype.kind == "i" and sums.dtype != epilogue.dtype and name != "bool" and sums.size:
        low, high = (int(sums.min()), int(sums.max())) if integer_range(name) else (0, 0)
        if not _fits(low, high, name):
            raise ValueError(f"sums from {low} to {high} overflow {name}; pass out_dtype=np.int64")
    return sums if sums is out else convert(sums, epilogue.dtype, out)


def _biased(sums: Array, bias: Array, result: str) -> Array:
    """The sums with the bias, in a type that has room for them and is no coarser than `result`."""
    if sums.dtype.kind != "i":
        if result in ("float64", "complex128"):
            sums = sums.astype(np.promote_types(sums.dtype, np.float64), copy=False)
    elif bias.dtype.kind == "f" or _could_wrap(bias, result):
        sums = sums.astype(np.float64)
    else:  # for an int32 result, choose_dtype has shown that there is room
        sums = sums if result == "int32" else sums.astype(np.int64, copy=False)
        bias = bias.astype(sums.dtype, copy=False)
    with np.errstate(all="ignore"):
        sums += bias
    return sums


def _could_wrap(bias: Array, result: str) -> bool:
    """Whether an integer bias is near the end of int64. Only an integer result was checked."""
    return bias.itemsize == 8 and integer_range(result) is None and peak(bias) >= 2**62


def _requantized(sums: Array, scale: Array, zero_point: Array | None) -> Array:
    if not np.isfinite(sums).all():
        raise ValueError("the product has NaN or inf, which out_scale cannot turn into int8")
    with np.errstate(over="ignore"):
        codes = sums.astype(np.float64)
        codes /= scale
    np.rint(codes, out=codes)
    if zero_point is not None:
        codes += zero_point
    return codes.clip(-128, 127, out=codes)
