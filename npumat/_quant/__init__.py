"""Quantised arrays."""

from npumat._quant.affine import AffineArray
from npumat._quant.base import QuantizedArray
from npumat._quant.decode import decode_rows
from npumat._quant.encode import quantize
from npumat._quant.mx import MXArray
from npumat._quant.packing import unpack_codes
from npumat._quant.rows import QuantizedRows

__all__ = [
    "AffineArray",
    "MXArray",
    "QuantizedArray",
    "decode_rows",
    "from_rows",
    "quantize",
    "unpack_codes",
]


def from_rows(rows: QuantizedRows) -> QuantizedArray:
    """`rows` as an array [..., R, K] that is summed over its last axis. Nothing is copied."""
    if rows.format.startswith("mx"):
        return MXArray._wrap(rows, -1, rows.group_size)
    return AffineArray._wrap(rows, -1, rows.group_size if rows.scales.shape[-1] != 1 else None)
