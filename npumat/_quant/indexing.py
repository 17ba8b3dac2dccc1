"""Turns an index of a quantised array into one of its stored rows."""

from __future__ import annotations

from typing import Any

import numpy as np


def split_index(index: Any, shape: tuple[int, ...], axis: int) -> tuple[tuple[Any, ...], int]:
    """`index` with the entry for `axis`, which must be ":", moved last; and where `axis` lands."""
    items = [_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    arrays = sum(isinstance(item, np.ndarray) for item in items)
    if arrays and arrays + sum(isinstance(item, int) for item in items) > 1:
        raise IndexError("an array index of a quantised array goes with slices only")
    given = sum(item is not None and item is not ... for item in items)
    dots = [place for place, item in enumerate(items) if item is ...]
    if given > len(shape) or len(dots) > 1:
        raise IndexError(f"too many indices for a quantised array of shape {shape}")
    place = dots[0] if dots else len(items)
    items[place : place + 1] = [slice(None)] * (len(shape) - given)

    place = [place for place, item in enumerate(items) if item is not None][axis]
    summed = items.pop(place)
    if not isinstance(summed, slice) or range(shape[axis])[summed] != range(shape[axis]):
        raise IndexError(
            f"axis {axis} is the quantised one, so it cannot be indexed; use .dequantize() first"
        )
    landing = sum(
        0 if isinstance(item, int) else item.ndim if isinstance(item, np.ndarray) else 1
        for item in items[:place]
    )
    return (*items, slice(None)), landing


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    array = np.asarray(item)
    if array.dtype == bool and array.ndim == 1:
        return array
    if array.size and array.dtype.kind not in "iu":
        raise IndexError(f"a quantised array cannot be indexed with {item!r}")
    return array.astype(np.intp) if array.ndim else int(array)
