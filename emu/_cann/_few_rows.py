"""The int4 kernel that the A2 and A3 pick for few rows, which CANN's source calls MSD.

It multiplies in int4, so it first writes x as three 4-bit digits, and drops what is left over.
"""

from __future__ import annotations

import numpy as np

from emu._cann._platform import Platform
from emu._cann._tensors import Tensor
from npumat._dtypes import Array

#: What x, and then each remainder, is multiplied by before it is rounded to a digit.
_DIGIT_FACTORS = (7.49, 14.98, 14.98)


def applies(platform: Platform, x: Tensor, weight: Tensor, n: int, group: int) -> bool:
    """Whether CANN's tiling picks this kernel. `group` is 0 for one scale a channel."""
    if platform.family not in ("A2", "A3") or weight.dtype == "int8" or x.transposed:
        return False
    m, k = x.shape
    if weight.transposed:
        return not group and m <= 64 and k % 32 == n % 32 == 0 and n >= 2 * m
    return group in (64, 128) and m <= group // 8 and k % group == n % 64 == 0


def approximated(x: Array, group: int) -> Array:
    """float32 rows as their digits give them back: off by up to 1/3361 of each group's largest."""
    groups = x.reshape(len(x), -1, group)
    unit = np.abs(groups).max(axis=-1, keepdims=True)
    rest, total = np.nan_to_num(groups / unit), np.zeros_like(groups)
    for factor in np.array(_DIGIT_FACTORS, np.float32):
        rest, unit = rest * factor, unit / factor
        digits = np.rint(rest)
        rest, total = rest - digits, total + digits * unit
    return total.reshape(x.shape)
