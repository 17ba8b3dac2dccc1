"""`matrix_diag`: the argument checks and size rules of MatrixDiagV3."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from npumat._arrays import as_array, check_size
from npumat._devices.connection import Connection
from npumat._devices.first_use import check_matrix_diag
from npumat._devices.names import DeviceLike, parse
from npumat._devices.registry import choose
from npumat._dtypes import Array, DType, integer_range
from npumat._engine.observation import observed

_ALIGNMENTS = ("RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT")


def matrix_diag(
    x: Any,
    k: Any = 0,
    num_rows: int = -1,
    num_cols: int = -1,
    padding_value: Any = 0,
    align: str = "RIGHT_LEFT",
    *,
    device: DeviceLike = None,
) -> Array:
    """Matrices with the diagonals `x` and `padding_value` elsewhere, as MatrixDiagV3 makes them.

    `k` is one diagonal (x is [..., L]) or a band (lower, upper) (x is [..., diagonals, L], the
    highest first). A size of -1 is inferred. `align` tells at which end the shorter diagonals
    stand in x: first those above the main one, then those below. A padding value that x's type
    cannot hold is an error.
    """
    choice = parse(device)
    array = as_array(x, "x")
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise TypeError(f"x must have a NumPy number type, bool or bfloat16, not {array.dtype}")
    if not (isinstance(align, str) and align in _ALIGNMENTS):
        raise ValueError(f"align must be one of {', '.join(_ALIGNMENTS)}, not {align!r}")
    band = _band(k)
    batch = _batch(array.shape, band)
    length = array.shape[-1]
    shape = _size(length, band, _int32(num_rows, "num_rows"), _int32(num_cols, "num_cols"))
    padding = _padding(padding_value, array.dtype)
    check_size(batch + shape, array.itemsize, f"with k={k}, the result")
    diagonals = array.reshape(math.prod(batch), band[1] - band[0] + 1, length)

    def run(connection: Connection, diagonals: Array) -> Array:
        connection.require(f"matrix_diag in {array.dtype}", check_matrix_diag, array.dtype)
        return connection.call(
            connection.backend.matrix_diag, diagonals, band, shape, padding, align
        )

    return observed(choose(choice, run, diagonals), choice).reshape(batch + shape)


def _int32(value: Any, name: str) -> int:
    given = np.asarray(value)
    if given.ndim:
        raise ValueError(f"{name} must be a scalar, not of shape {given.shape}")
    if isinstance(given.item(), bool) or not isinstance(given.item(), int):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not -(2**31) <= given.item() < 2**31:
        raise ValueError(f"{name} must fit int32, not be {value}")
    return int(given.item())


def _band(k: Any) -> tuple[int, int]:
    given = np.array(k, dtype=object)
    if given.ndim > 1 or given.size not in (1, 2):
        raise ValueError(f"k must be an integer or a pair (lower, upper), not {k!r}")
    lower, upper = (_int32(given.flat[end], "k") for end in (0, -1))
    if lower > upper:
        raise ValueError(f"k must be (lower, upper) in that order, not ({lower}, {upper})")
    return lower, upper


def _batch(shape: tuple[int, ...], band: tuple[int, int]) -> tuple[int, ...]:
    if not shape:
        raise ValueError("x must have at least one axis")
    count = band[1] - band[0] + 1
    if count == 1:
        return shape[:-1]
    if shape[-2:-1] != (count,):
        raise ValueError(
            f"k={band} is a band of {count} diagonals, so x must have shape "
            f"[..., {count}, length], not {shape}"
        )
    return shape[:-2]


def _size(length: int, band: tuple[int, int], rows: int, columns: int) -> tuple[int, int]:
    least_rows, least_columns = length - min(band[1], 0), length + max(band[0], 0)
    if rows == columns == -1:
        return (max(least_rows, least_columns),) * 2
    for name, size, least in (("num_rows", rows, least_rows), ("num_cols", columns, least_columns)):
        if size != -1 and size < least:
            raise ValueError(f"{name} must be -1 or at least {least} for this x and k, not {size}")
    if rows > least_rows and columns > least_columns:
        raise ValueError(
            f"num_rows={rows} and num_cols={columns} both exceed the "
            f"{least_rows} x {least_columns} that x's diagonals fill"
        )
    return max(rows, least_rows), max(columns, least_columns)


def _padding(value: Any, dtype: DType) -> Array:
    """`value` as a 0-d array. Floats may round, but nothing may wrap, truncate or overflow."""
    given = np.asarray(value) if isinstance(value, int) else as_array(value, "padding_value")
    if given.ndim:
        raise ValueError(f"padding_value must be a scalar, not of shape {given.shape}")
    if given.dtype == dtype:
        return given
    number = given.item()
    if isinstance(number, complex) and dtype.kind != "c" and number.imag == 0:
        number = number.real
    if not _holds(dtype, number):
        raise ValueError(f"padding_value {value!r} cannot be held by x's type, {dtype}")
    if dtype.kind in "biu":
        return np.array(int(number), dtype)
    return np.array(number, np.complex128 if dtype.kind == "c" else np.float64).astype(dtype)


def _holds(dtype: DType, number: Any) -> bool:
    if not isinstance(number, numbers.Real) and dtype.kind != "c":
        return False
    limits = integer_range(dtype.name)
    if limits:
        return bool(limits[0] <= number <= limits[1] and number == int(number))
    try:
        wide = np.array(number, np.complex128 if dtype.kind == "c" else np.float64)
    except OverflowError:
        return False
    with np.errstate(all="ignore"):
        return bool(np.isfinite(wide.astype(dtype)) or not np.isfinite(wide))
