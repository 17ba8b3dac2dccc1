"""Integer codes with a scale, and perhaps a zero point or an offset, for each group."""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat._dtypes import Array
from npumat._ffi.fork import NoFork
from npumat._quant.base import QuantizedArray, make_rows
from npumat._quant.checks import (
    as_integers,
    as_scales,
    check_axis,
    check_group_size,
    owned,
    per_group,
)
from npumat._quant.formats import AFFINE_FORMATS, OFFSET_FORMATS, check_choice
from npumat._quant.packing import pack_codes
from npumat.backend import QuantizedRows

#: The least and greatest code of each format.
_CODES = AFFINE_FORMATS | OFFSET_FORMATS


class AffineArray(QuantizedArray):
    """Integer codes, stored packed, with a scale for each group.

    In "int8" and "int4", a value is (code - zero point) * scale, and both integers are signed. In
    "uint8" and "uint4", it is code * scale + offset, with a float offset.

    `axis` is the axis that a product sums over, or None for one scale in all. Along it, each run
    of `group_size` codes (the last may be short; None means all) shares a scale, so `scales`,
    `zero_points` and `offsets` have the shape of `codes` with the number of groups on that axis.
    The arguments are copied.
    """

    __module__ = "npumat"
    __slots__ = ()
    _formats = tuple(_CODES)

    def __init__(
        self,
        codes: Any,
        scales: Any,
        zero_points: Any = None,
        *,
        format: str,
        axis: int | None,
        group_size: int | None = None,
        offsets: Any = None,
    ) -> None:
        check_choice(format, _CODES, "format")
        codes = as_integers(codes, "codes", _CODES[format], format)
        position = check_axis(axis, codes.ndim, "codes")
        group_size = check_group_size(group_size, axis)
        grouping = codes.shape, None if axis is None else position, group_size
        scales = owned(per_group(as_scales(scales, "scales"), "scales", *grouping))
        if format in OFFSET_FORMATS:
            if offsets is None or zero_points is not None:
                raise ValueError(f"{format} needs offsets; zero_points are for int8 and int4")
            offsets = owned(per_group(as_scales(offsets, "offsets"), "offsets", *grouping))
            common = scales.dtype if scales.dtype == offsets.dtype else np.dtype(np.float32)
            scales, zero_points = (x.astype(common, copy=False) for x in (scales, offsets))
        elif offsets is not None:
            raise ValueError(f"offsets are for uint8 and uint4, not {format}")
        elif zero_points is not None:
            zero_points = as_integers(zero_points, "zero_points", _CODES[format], format)
            zero_points = per_group(zero_points, "zero_points", *grouping).astype(np.int8, "C")
        data = pack_codes(np.moveaxis(codes, position, -1), format)
        rows = make_rows(format, data, scales, zero_points, codes.shape[position], group_size)
        self._set(rows, position, group_size, axis is None)

    @property
    def zero_points(self) -> Array | None:
        """int8, read-only and shaped like `scales`; None if it is symmetric or has `offsets`."""
        return None if self.format in OFFSET_FORMATS else self._zeros()

    @property
    def offsets(self) -> Array | None:
        """For uint8 and uint4, the value of code 0: read-only, and like `scales`. Else None."""
        return self._zeros() if self.format in OFFSET_FORMATS else None

    def _zeros(self) -> Array | None:
        zero_points = self._compact().zero_points
        return None if zero_points is None else self._read_only_view(zero_points)

    @property
    def group_size(self) -> int | None:
        """The codes that share a scale, or None if a whole channel or layer does."""
        return self._group_size

    @property
    def group_index(self) -> Array | None:
        """The group of each index along `axis` (GPTQ's g_idx), or None if groups are runs."""
        index = self._rows.group_index
        return None if index is None else np.broadcast_to(index, index.shape)

    @classmethod
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any) -> AffineArray:
        """An AWQ GEMM weight, as an array (..., N, K).

        `qweight` is int32 [..., K, N/8], `qzeros` int32 [..., K/G, N/8], `scales` [..., K/G, N].
        """
        with NoFork():
            from npumat._quant.awq import read_awq
        return cls._from_layout(read_awq(qweight, qzeros, scales))

    def to_awq(self) -> tuple[Array, Array, Array]:
        """(qweight, qzeros, scales) in AWQ's GEMM layout, for an int4 weight with `axis` as K.

        It needs N % 8 == 0, K % G == 0 and no `group_index`. The scales keep their type.
        """
        with NoFork():
            from npumat._quant.awq import write_awq
        if self.ndim < 2 or self._position < self.ndim - 2:
            raise ValueError(f"to_awq needs a matrix quantised along one of its axes, not {self}")
        return write_awq(self.rows(-1 if self.axis is None else self.axis))

    @classmethod
    def from_gptq(
        cls,
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        *,
        version: int = 1,
        bits: int = 4,
        group_size: int | None = None,
    ) -> AffineArray:
        """A GPTQ weight of 4 or 8 bits, as an array (..., N, K).

        With 4 bits, `qweight` is int32 [..., K/8, N], `qzeros` int32 [..., groups, N/8], `scales`
        [..., groups, N] and `g_idx` [K]. Version 1 stores each zero point less one. `group_size`
        is needed only where there is no `g_idx` and the shapes leave it in doubt.
        """
        with NoFork():
            from npumat._quant.gptq import read_gptq
        rows = read_gptq(qweight, qzeros, scales, g_idx, version, bits, group_size)
        return cls._from_layout(rows)

    @classmethod
    def from_compressed_tensors(
        cls,
        packed: Any,
        scale: Any,
        shape: Any,
        zero_point: Any = None,
        g_idx: Any = None,
        *,
        bits: int = 4,
        group_size: int | None = None,
    ) -> AffineArray:
        """A compressed-tensors pack-quantized weight of 4 or 8 bits, as an array (..., N, K).

        The arguments are its weight_packed, weight_scale, weight_shape, weight_zero_point and
        weight_g_idx. With 4 bits those are int32 [..., N, K/8], [..., N, groups], the pair (N, K),
        int32 [..., N/8, groups] and [K]. `group_size` is needed only if the last group is short.
        """
        with NoFork():
            from npumat._quant.compressed_tensors import read_compressed
        rows = read_compressed(packed, scale, shape, zero_point, g_idx, bits, group_size)
        return cls._from_layout(rows)

    @classmethod
    def _from_layout(cls, rows: QuantizedRows) -> AffineArray:
        per_layer = not rows.scales.ndim
        return cls._wrap(rows, -1, None if per_layer else rows.group_size, per_layer)
