"""`cross`: its argument checks and broadcasting."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from npumat._arrays import as_array, check_size
from npumat._devices.connection import Connection
from npumat._devices.first_use import check_cross
from npumat._devices.names import DeviceLike, parse
from npumat._devices.registry import choose
from npumat._dtypes import Array, DType, is_float
from npumat._engine.observation import observed


def cross(a: Any, b: Any, axis: int = -1, *, device: DeviceLike = None) -> Array:
    """The cross products of the 3-vectors along `axis`, broadcasting as np.cross does.

    The result has the operands' promoted type. Integers wrap, as in NumPy.
    """
    choice = parse(device)
    try:
        axis = operator.index(axis)
    except TypeError:
        raise TypeError(f"axis must be an integer, not {axis!r}") from None
    left, right = _vectors(a, "a", axis), _vectors(b, "b", axis)
    dtype = _promoted(left.dtype, right.dtype)
    try:
        shape = np.broadcast_shapes(left.shape, right.shape)
    except ValueError:
        raise ValueError(
            f"a and b do not broadcast: apart from axis {axis}, "
            f"their shapes are {left.shape[:-1]} and {right.shape[:-1]}"
        ) from None
    check_size(shape, dtype.itemsize, "the result")
    rows = [
        np.broadcast_to(x.astype(dtype, copy=False), shape).reshape(-1, 3) for x in (left, right)
    ]

    def run(connection: Connection, rows: list[Array]) -> Array:
        connection.require(f"cross in {dtype}", check_cross, dtype)
        if not len(rows[0]):
            return np.empty(shape, dtype)
        return connection.call(connection.backend.cross, *rows)

    return np.moveaxis(observed(choose(choice, run, rows), choice).reshape(shape), -1, axis)


def _vectors(x: Any, name: str, axis: int) -> Array:
    array = as_array(x, name)
    if array.dtype.kind not in "iufc" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} must be integers, floats or complex, not {array.dtype}")
    if not -array.ndim <= axis < array.ndim:
        raise ValueError(f"axis {axis} is out of range for {name} of shape {array.shape}")
    if array.shape[axis] != 3:
        raise ValueError(f"{name} of shape {array.shape} must have length 3 on axis {axis}")
    return np.moveaxis(array, axis, -1)


def _promoted(a: DType, b: DType) -> DType:
    if a == b:
        return a
    narrow = (is_float(x.name) and x.kind != "f" for x in (a, b))  # NumPy cannot promote bfloat16
    return np.result_type(
        *(np.float32 if odd else x for x, odd in zip((a, b), narrow, strict=True))
    )
