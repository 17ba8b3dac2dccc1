"""`quantize`: checks its arguments, and hands the work to the format's encoder."""

from __future__ import annotations

from typing import Any, Literal, overload

import numpy as np

from npumat._arrays import as_array, check_size
from npumat._quant.affine import AffineArray
from npumat._quant.checks import check_axis, check_group_size
from npumat._quant.encode_affine import encode_affine
from npumat._quant.encode_mx import encode_mx
from npumat._quant.formats import BASIC_FORMATS, BLOCK, MX_FORMATS, SCALE_MODES, check_choice
from npumat._quant.mx import MXArray, check_mx_axis


@overload
def quantize(
    x: Any,
    format: Literal["int8", "int4"],
    *,
    axis: int | None,
    group_size: int | None = None,
    symmetric: bool = True,
    scale: Any = None,
    zero_point: Any = None,
) -> AffineArray: ...
@overload
def quantize(
    x: Any,
    format: str,
    *,
    axis: int | None,
    group_size: int | None = None,
    symmetric: bool = True,
    scale_mode: str = "floor",
    scale: Any = None,
    zero_point: Any = None,
) -> AffineArray | MXArray: ...
def quantize(
    x: Any,
    format: str,
    *,
    axis: int | None,
    group_size: int | None = None,
    symmetric: bool = True,
    scale_mode: str = "floor",
    scale: Any = None,
    zero_point: Any = None,
) -> AffineArray | MXArray:
    """`x` in a quantised format, rounded to nearest with ties to even, and saturating.

    `axis` is the axis that a product will sum over. For "int8" and "int4", None gives one scale in
    all, and no `group_size` one for each channel; `scale` and `zero_point` replace the ones that
    the data would give. The MX formats have blocks of 32, and `scale_mode` ("floor", "ceil", "even"
    or "rceil") rounds their scales. A group or block that holds NaN or inf becomes all NaN.
    """
    check_choice(format, BASIC_FORMATS, "format")
    check_choice(scale_mode, SCALE_MODES, "scale_mode")
    if not isinstance(symmetric, (bool, np.bool_)):
        raise TypeError(f"symmetric must be True or False, not {symmetric!r}")
    x = as_array(x, "x")
    if x.dtype.kind == "c":
        raise TypeError(f"x must be real numbers, not {x.dtype}")
    check_size(x.shape, 1, "the quantised array")

    if format in MX_FORMATS:
        position = check_mx_axis(axis, x.ndim, "x")
        if check_group_size(group_size, position) not in (None, BLOCK):
            raise ValueError(f"group_size is always {BLOCK} for {format}, not {group_size}")
        if not symmetric or scale is not None or zero_point is not None:
            raise ValueError(f"symmetric, scale and zero_point are for int8 and int4, not {format}")
        rows = encode_mx(np.moveaxis(x, position, -1), format, scale_mode)
        return MXArray._wrap(rows, position, BLOCK)

    if scale_mode != "floor":
        raise ValueError(f"scale_mode is for the MX formats, not {format}")
    position = check_axis(axis, x.ndim, "x")
    group_size = check_group_size(group_size, axis)
    along = None if axis is None else position
    rows = encode_affine(x, format, along, group_size, bool(symmetric), scale, zero_point)
    return AffineArray._wrap(rows, position, group_size, axis is None)
