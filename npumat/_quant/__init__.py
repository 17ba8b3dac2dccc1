"""Quantised arrays."""

from npumat._quant.affine import AffineArray
from npumat._quant.base import QuantizedArray
from npumat._quant.decode import decode_rows
from npumat._quant.encode import quantize
from npumat._quant.formats import FORMATS
from npumat._quant.mx import MXArray
from npumat._quant.packing import unpack_codes
from npumat.backend import QuantizedRows

__all__ = [
    "AffineArray",
    "MXArray",
    "QuantizedArray",
    "array_class",
    "decode_rows",
    "quantize",
    "unpack_codes",
    "wrap_rows",
]


def wrap_rows(rows: QuantizedRows) -> QuantizedArray:
    """`from_rows` without its checks, in whichever class holds the format."""
    return array_class(rows.format)._of_rows(rows)


def array_class(format: str) -> type[AffineArray | MXArray]:
    return MXArray if FORMATS[format].element else AffineArray
