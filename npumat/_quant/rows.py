"""The one storage layout of quantised arrays, which the lowering and the kernels read."""

from __future__ import annotations

from typing import Any, NamedTuple

from npumat._dtypes import Array


class QuantizedRows(NamedTuple):
    """Quantised values [..., R, K], with the summed axis last. The arrays are never written."""

    format: str
    #: uint8 [..., R, bytes], contiguous along a row. Affine codes are two's complement. Four-bit
    #: formats have two codes a byte, the even index in the low nibble; the others have one.
    data: Array
    #: [..., R, groups]. Affine: float16, bfloat16 or float32. MX: E8M0 bytes, as uint8.
    scales: Array
    #: int8, shaped like `scales`, or None if symmetric. A value is (code - zero point) * scale.
    zero_points: Array | None
    #: K.
    length: int
    #: Elements to a group, K when there is one group. The last group may be ragged.
    group_size: int
    #: int32 [K], the group of each element, where that is not k // group_size (GPTQ's g_idx).
    group_index: Array | None = None

    def select(self, index: Any) -> QuantizedRows:
        """The rows that a NumPy index over the axes before K picks."""
        zero_points = None if self.zero_points is None else self.zero_points[index]
        return self._replace(
            data=self.data[index], scales=self.scales[index], zero_points=zero_points
        )
