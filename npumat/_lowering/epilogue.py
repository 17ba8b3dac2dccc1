"""From unrounded sums to the result: its type, the bias, the activation, and the one rounding."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from npumat._dtypes import Array, DType, by_name, integer_range, is_float, name_of
from npumat._kernels.activation import activate
from npumat._kernels.elementwise import convert, scale_sums
from npumat._lowering.operand_types import Matrix, OperandType, holds, result_type
from npumat._quant import decode_rows

_FLOAT_RESULTS = ("float16", "bfloat16", "float32", "float64")
_COMPLEX_RESULTS = ("complex64", "complex128")
_FEW = 4096


class Epilogue(NamedTuple):
    """The values that go into the result after the sums."""

    bias: Array | None = None
    #: Requantisation to int8: a float64 scale and an int64 zero point, each a scalar or [N].
    scale: Array | None = None
    zero_point: Array | None = None
    #: Applied after the bias, and before requantising.
    activation: str | None = None

    def of_columns(self, n: int, start: int, stop: int) -> Epilogue:
        """For these of a result's `n` columns."""
        bias, scale, zero_point = (
            x[..., start:stop] if x is not None and x.shape[-1:] == (n,) else x for x in self[:3]
        )
        return Epilogue(bias, scale, zero_point, self.activation)


NO_EPILOGUE = Epilogue()


class BiasType(NamedTuple):
    """What planning needs to know of a bias."""

    name: str
    shape: tuple[int, ...]
    #: Its least and greatest value, if it is integers.
    limits: tuple[int, int] | None


def choose_dtype(
    a: OperandType,
    b: OperandType,
    k: int,
    bias: BiasType | None,
    wanted: str | None,
    requantized: bool,
) -> str:
    """The result's type; an error if it could not be right."""
    natural, integers = result_type(a, b), a.is_integer and b.is_integer
    if natural == "bool" and bias is not None:
        natural = "int32"
    name = "int8" if requantized else wanted or natural
    if requantized and wanted not in (None, "int8"):
        raise TypeError(f"out_scale gives int8, so out and out_dtype cannot be {wanted}")
    if bias is not None and bias.name.startswith("complex") and not natural.startswith("complex"):
        raise TypeError(f"bias is {bias.name}, but the product is real")
    if name in _COMPLEX_RESULTS:
        return name
    if natural.startswith("complex"):
        raise TypeError(f"out and out_dtype must be complex for a complex product, not {name}")
    if requantized or name in _FLOAT_RESULTS or name == natural == "bool":
        return name
    if name == "bool" or not (integer_range(name) and integers):
        raise TypeError(
            f"out and out_dtype must be {'an integer type, ' * integers}"
            f"{', '.join(_FLOAT_RESULTS)} for {a.name} x {b.name}, not {name}; "
            "out_scale= gives requantised int8"
        )
    if bias is not None and is_float(bias.name):
        raise TypeError(
            f"bias is {bias.name}, but the result is {name}; "
            "pass an integer bias, or out_dtype=np.float32"
        )
    if a.codes and b.codes:
        _check_room(a, b, k, bias, name)
    return name


def check_activation(activation: str | None, result: str, requantized: bool) -> None:
    if activation and result in _COMPLEX_RESULTS:
        raise TypeError(f'the result is {result}, so activation="{activation}" cannot apply')
    if activation not in (None, "relu") and not (requantized or is_float(result)):
        raise TypeError(
            f'activation="{activation}" gives fractions, but the result is {result}; '
            "pass out_dtype=np.float32"
        )


def _check_room(a: OperandType, b: OperandType, k: int, bias: BiasType | None, name: str) -> None:
    assert a.codes and b.codes  # noqa: PT018
    products = [x * y for x in a.codes for y in b.codes]
    low, high = k * min(products), k * max(products)
    if bias is not None and bias.limits:
        low, high = low + bias.limits[0], high + bias.limits[1]
    if not _fits(low, high, name):
        remedy = "pass out_dtype=np.int64" if name != "int64" else "use a smaller bias"
        raise ValueError(
            f"{a.name} x {b.name} with K={k}{'' if bias is None else ' and this bias'} could "
            f"overflow {name} (sums from {low} to {high}); {remedy}"
        )


def _fits(low: int, high: int, name: str) -> bool:
    least, greatest = integer_range(name) or (0, 0)
    return least <= low and high <= greatest


def limits(x: Array) -> tuple[int, int]:
    """The least and the greatest of some integers, or zeros if there are none."""
    if x.size > _FEW or x.dtype.kind not in "iu":
        return (int(x.min()), int(x.max())) if x.size else (0, 0)
    return (x.item(x.argmin()), x.item(x.argmax())) if x.size else (0, 0)  # these start quicker


def peak(x: Array) -> int:
    """The largest magnitude among integers."""
    return max(map(abs, limits(x)))


def reach(x: Matrix, given: OperandType) -> int:
    """The largest magnitude that an integer operand may hold; 0 for any other."""
    if given.codes or not given.is_integer:
        return max(map(abs, given.codes or (0,)))
    assert isinstance(x, np.ndarray)
    return peak(x)


def check_wide_sums(a: Matrix, b_peak: int, bias: Array | None) -> None:
    """Refuse integers of over 8 bits whose sums might leave int64."""
    values = a if isinstance(a, np.ndarray) else decode_rows(a)
    bound = np.abs(values.astype(np.float64)).sum(axis=-1).max(initial=0) * b_peak
    if bias is not None and integer_range(name_of(bias.dtype)):
        bound += peak(bias)
    if bound * (1 + 2.0**-40) >= 2.0**63:
        raise ValueError(
            f"the sums of a and b could reach {bound:.3g} and overflow int64; "
            "convert them to float64"
        )


@cache
def addend_type(dtype: DType) -> DType:
    """The type for a bias that NumPy adds quickly, and that loses nothing."""
    name = name_of(dtype)
    if is_float(name) and holds("float32", name):
        return by_name("float32")
    return by_name("int8") if dtype.kind == "V" else dtype


def finish(sums: Array, dtype: DType, epilogue: Epilogue, out: Array | None, exact: bool) -> Array:
    """The result, in `out` if given. `sums` is scratch, and may be `out` or become the result.

    With `exact`, integers that a float result would round are refused.
    """
    bias, scale, zero_point, activation = epilogue
    if bias is not None:
        sums = _biased(sums, bias, "float64" if scale is not None else name_of(dtype))
    if activation:
        sums = _activated(sums, activation, "float64" if scale is not None else name_of(dtype))
    if scale is not None:
        sums = _requantized(sums, scale, zero_point)
    elif sums.dtype is not dtype and sums.dtype.kind == "i":
        _check_integers(sums, name_of(dtype), exact)
    return sums if sums is out else convert(sums, dtype, out)


def _check_integers(sums: Array, result: str, exact: bool) -> None:
    if result != "bool" and integer_range(result) and result != name_of(sums.dtype):
        low, high = limits(sums)
        if not _fits(low, high, result):
            raise ValueError(
                f"sums from {low} to {high} overflow {result}; pass out_dtype=np.int64"
            )
    elif exact and not np.array_equal(sums.astype(result).astype(sums.dtype), sums):
        raise ValueError(
            f"uint64 times a signed type gives {result}, which would round these sums; "
            "pass out_dtype=np.int64"
        )


def _biased(sums: Array, bias: Array, result: str) -> Array:
    """The sums with the bias, in a type that has room for them and is no coarser than `result`."""
    if sums.dtype.kind != "i":
        if result in ("float64", "complex128"):
            sums = sums.astype(np.promote_types(sums.dtype, np.float64), copy=False)
    elif bias.dtype.kind == "f" or _could_wrap(bias, result):
        sums = sums.astype(np.float64)
    else:  # for an int32 result, choose_dtype has shown that there is room
        sums = sums if result == "int32" else sums.astype(np.int64, copy=False)
        sums += bias.astype(sums.dtype, copy=False)
        return sums
    with np.errstate(all="ignore"):
        sums += bias
    return sums


def _activated(sums: Array, activation: str, result: str) -> Array:
    """As `_biased`, for an activation."""
    if activation != "relu" and (sums.dtype.kind == "i" or result == "float64"):
        sums = sums.astype(np.float64, copy=False)
    if sums.dtype == np.float32 and sums.size:
        rows = sums.reshape(-1, sums.shape[-1] if sums.ndim else 1)
        scale_sums(rows, None, None, None, rows, activation)
    else:
        activate(sums, activation)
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
