"""Floats to MX blocks, in the bits of float32, so that no logarithm or cast can round wrongly."""

from __future__ import annotations

import numpy as np

from npumat._dtypes import Array, name_of
from npumat._kernels.elementwise import rounded_to_odd
from npumat._kernels.loader import native
from npumat._quant.checks import narrowed
from npumat._quant.formats import BLOCK, MX_FORMATS, NAN_SCALE, Element, group_count
from npumat._quant.kernel_inputs import as_matrix, float_matrices
from npumat._quant.packing import empty_data, pack_into
from npumat.backend import QuantizedRows

_MANTISSA = 2**23 - 1
_INFINITY = 0x7F800000


def encode_mx(x: Array, format: str, scale_mode: str) -> QuantizedRows:
    """Real numbers [..., K], with any strides, in blocks along K."""
    data = empty_data(format, x.shape)
    scales = np.empty((*x.shape[:-1], group_count(x.shape[-1], BLOCK)), np.uint8)
    element, kernels = MX_FORMATS[format], native("quant")
    carry = _carry(element, scale_mode)
    for block, values in float_matrices(x, _narrowed, for_c=kernels is not None):
        outputs = as_matrix(data[block]), as_matrix(scales[block])
        if kernels is None:
            _encode(values, format, carry, *outputs)
        else:
            kernels.encode_mx(element, carry, name_of(values.dtype), values, *outputs)
    return QuantizedRows(format, data, scales, None, x.shape[-1], BLOCK)


def _carry(element: Element, scale_mode: str) -> int:
    """Added to the bits of a block's maximum, it carries into the exponent to round up."""
    return {
        "floor": 0,
        "ceil": _MANTISSA,
        "even": 1 << (22 - element.mantissa_bits),
        "rceil": _MANTISSA - int((element.largest / 2**element.emax - 1) * 2**23),
    }[scale_mode]


def _narrowed(x: Array) -> Array:
    """float32 that rounds to the element that is nearest to `x` itself."""
    narrowed(x)  # refuses what is out of range
    with np.errstate(all="ignore"):
        return rounded_to_odd(x)


def _encode(x: Array, format: str, carry: int, data: Array, scales: Array) -> None:
    element = MX_FORMATS[format]
    padded = np.zeros((*scales.shape, BLOCK), np.float32)
    padded.reshape(*x.shape[:-1], -1)[..., : x.shape[-1]] = x
    peak = (padded.view(np.int32) & 0x7FFFFFFF).max(axis=-1)
    broken = peak >= _INFINITY
    padded[broken] = peak[broken] = 0
    peak = np.where(peak > _MANTISSA, peak, 2 * peak - 2**23)  # a subnormal, given its mantissa
    exponents = (((peak + carry) >> 23) - element.emax).clip(0, 254)
    scales[...] = np.where(broken, NAN_SCALE, exponents)
    with np.errstate(under="ignore"):
        padded *= np.ldexp(np.float32(1), 127 - exponents)[..., None]
    codes = _fixed_codes(padded) if format == "mxint8" else _float_codes(padded, element)
    pack_into(data, codes.reshape(*x.shape[:-1], -1)[..., : x.shape[-1]], format)


def _fixed_codes(x: Array) -> Array:
    return np.asarray(np.rint(x * np.float32(64)).clip(-128, 127), np.int8)


def _float_codes(x: Array, element: Element) -> Array:
    """Adding a large power of two rounds a magnitude to its step, and leaves a count of steps."""
    magnitude = np.minimum(np.abs(x), np.float32(element.largest))
    lowest, shift = (127 + element.emin) << 23, 23 - element.mantissa_bits
    exponent = np.maximum(magnitude.view(np.int32) & _INFINITY, lowest)
    large = exponent + (shift << 23)
    magnitude += large.view(np.float32)
    codes: Array = magnitude.view(np.int32) - large + ((exponent - lowest) >> shift)
    codes |= (x.view(np.int32) >> 31) & (1 << (element.bits - 1))
    return codes
