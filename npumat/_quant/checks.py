"""Checks of the arguments that make up a quantised array. Each error names its argument."""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat._arrays import as_array, as_integer, expect, whole_number
from npumat._dtypes import Array, integer_range, is_float, name_of
from npumat._quant.formats import FORMATS, SCALE_TYPES, check_choice, group_count, row_bytes
from npumat.backend import QuantizedRows


def is_untyped(x: Any) -> bool:
    """Whether `x` is made of Python's numbers, so that its dtype is for us to choose."""
    return is_untyped(x[0]) if isinstance(x, (list, tuple)) and x else type(x) in (int, float)


def check_axis(axis: Any, ndim: int, name: str) -> int:
    """`axis` counted from the front, or the last one for None."""
    if not ndim:
        raise ValueError(f"{name} must have at least one axis, but it is a scalar")
    axis = ndim - 1 if axis is None else as_integer(axis, "axis")
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for {name}, which has {ndim} axes")
    return int(axis % ndim)


def check_group_size(group_size: Any, axis: int | None) -> int | None:
    if group_size is None:
        return None
    size = as_integer(group_size, "group_size")
    if size < 1:
        raise ValueError(f"group_size must be positive, or None for one group, not {size}")
    if axis is None:
        raise ValueError("group_size needs an axis: axis=None means one scale for the whole array")
    return size


def as_integers(x: Any, name: str, limits: tuple[int, int], purpose: str) -> Array:
    """`x` as an array of integers within `limits`."""
    array = as_array(x, name)
    held = integer_range(name_of(array.dtype))
    if not array.size:
        return array.astype(np.int8)
    if held is None or array.dtype == bool:
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    if array.dtype.kind not in "iu":  # int4 and the like, from ml_dtypes
        array = array.astype(np.int8)
    if held[0] < limits[0] or held[1] > limits[1]:
        for value in (int(array.min()), int(array.max())):
            if not limits[0] <= value <= limits[1]:
                raise ValueError(
                    f"{name} must be in {limits[0]}..{limits[1]} for {purpose}, but holds {value}"
                )
    return array


def as_scales(x: Any, name: str) -> Array:
    """`x` in one of the scale types; other real numbers become float32."""
    array = as_array(x, name)
    found = name_of(array.dtype)
    if found in SCALE_TYPES:
        return array
    if found == "bool" or not (is_float(found) or integer_range(found)):
        raise TypeError(f"{name} must be real numbers, not {found}")
    narrow = narrowed(array, name)
    if np.any((narrow == 0) & (array != 0)):
        raise ValueError(f"{name} has a value that is too small for float32")
    return narrow


def narrowed(x: Array, name: str = "x") -> Array:
    """`x` as float32, which must have the range for it."""
    with np.errstate(all="ignore"):
        narrow = x.astype(np.float32, order="C")
    if x.itemsize > 4 and np.any(np.isinf(narrow) & np.isfinite(x)):
        raise ValueError(f"{name} has a finite value beyond the range of float32")
    return narrow


def per_group(
    values: Array, name: str, shape: tuple[int, ...], axis: int | None, group_size: int | None
) -> Array:
    """`values`, one for each group of an array of `shape`, as [..., R, groups].

    One value stands for all, and an axis of one group may be left out. With `axis` None, the one
    value comes back as a 0-d array.
    """
    if axis is None:
        if values.size != 1:
            raise ValueError(
                f"{name} must be one value when axis is None, but has shape {values.shape}"
            )
        return values.reshape(())
    groups = group_count(shape[axis], group_size)
    others = (*shape[:axis], *shape[axis + 1 :])
    expected = (*shape[:axis], groups, *shape[axis + 1 :])
    if values.shape == expected:
        return np.moveaxis(values, axis, -1)
    if groups == 1 and values.shape == others:
        return values[..., None]
    if values.shape in ((), (1,)):
        return np.broadcast_to(values, (*others, groups))
    groups_of = "no group_size" if group_size is None else f"groups of {group_size}"
    raise ValueError(
        f"{name} must have shape {expected} for an array of shape {shape} with {groups_of} "
        f"along axis {axis}, not {values.shape}"
    )


def owned(x: Array) -> Array:
    """`x` in C order, safe from the caller's writes: a copy, unless it is mapped read-only."""
    root: Any = x
    while isinstance(root, np.ndarray) and root.base is not None:
        root = root.base
    root = root.obj if isinstance(root, memoryview) else root
    mapped = type(root).__name__ == "mmap" and memoryview(root).readonly
    return x if mapped and x.flags.c_contiguous and x.flags.aligned else np.array(x, order="C")


def check_rows(rows: QuantizedRows, formats: tuple[str, ...]) -> None:
    """Refuse rows whose arrays do not fit one another: the C kernels trust them."""
    expect(rows, QuantizedRows, "rows")
    check_choice(rows.format, formats, "format")
    format, index = FORMATS[rows.format], rows.group_index
    length = whole_number(rows.length, "length")
    size = whole_number(rows.group_size, "group_size", format.block or 1, format.block or 2**62)
    leading = np.shape(rows.data)[:-1]
    _check_part(rows.data, "data", ("uint8",), (*leading, row_bytes(format.name, length)))
    groups = group_count(length, size) if length and index is None else np.shape(rows.scales)[-1]
    _check_part(rows.scales, "scales", format.scale_types, (*leading, groups))
    if format.family == "offset":
        _check_part(rows.zero_points, "offsets", (name_of(rows.scales.dtype),), (*leading, groups))
        if index is not None:
            raise ValueError(f"{format.name} has no group_index")
    elif format.codes is None and not (rows.zero_points is None and index is None):
        raise ValueError(f"{format.name} has no zero_points and no group_index")
    if rows.zero_points is not None and format.codes:
        _check_part(rows.zero_points, "zero_points", ("int8",), (*leading, groups))
        as_integers(rows.zero_points, "zero_points", format.codes, format.name)
    if index is not None:
        _check_part(index, "group_index", ("int32",), (length,))
        as_integers(index, "group_index", (0, groups - 1), "these scales")
    if rows.data.size and rows.data.shape[-1] > 1 and rows.data.strides[-1] != 1:
        raise ValueError("data must be contiguous along each row")


def _check_part(x: Any, name: str, types: tuple[str, ...], shape: tuple[int, ...]) -> None:
    expect(x, np.ndarray, name)
    readable = x.dtype.isnative and x.flags.aligned
    if not (name_of(x.dtype) in types and x.shape == shape and readable):
        raise ValueError(
            f"{name} must be aligned {' or '.join(types)} of shape {shape}, "
            f"not {x.dtype} of shape {x.shape}"
        )
