"""Builds a weight from each layout of integer codes."""

from __future__ import annotations

import numpy as np

from npumat._checkpoint.config import NO_CONFIG, Settings
from npumat._checkpoint.layouts.parts import Parts, check_bits, check_matrix, group_size
from npumat._checkpoint.messages import brief
from npumat._dtypes import Array
from npumat._quant import AffineArray
from npumat._quant.checks import owned
from npumat._quant.compressed_tensors import read_groups
from npumat._quant.formats import group_count
from npumat._quant.int32_packing import as_stored_scales, check_shape, widen_codes
from npumat.backend import QuantizedRows


def awq(parts: Parts, settings: Settings) -> AffineArray:
    check_matrix(parts.codes)
    # Only AWQ's GEMM layout has these shapes. GPTQ's two versions look alike.
    if NO_CONFIG in settings.schemes and parts.scale.shape[-1:] != (8 * parts.codes.shape[-1],):
        raise ValueError("its layout is unknown, since no config beside it describes AWQ or GPTQ")
    for bits in settings.bits:
        check_bits(bits, (4,))
    weight = AffineArray.from_awq(parts.codes.array(), parts.array("qzeros"), parts.scale.array())
    length, groups = weight.shape[-1], weight.scales.shape[-1]
    group_size(settings, length, groups)
    g_idx = parts.array("g_idx")
    if g_idx is not None and not np.array_equal(g_idx, np.arange(length) // (length // groups)):
        raise ValueError("its g_idx reorders the groups, which AWQ cannot do")
    return _as_symmetric_as_stated(weight, settings)


def gptq(parts: Parts, settings: Settings) -> AffineArray:
    check_matrix(parts.codes)
    [bits] = settings.bits
    check_bits(bits, (4, 8))
    qweight, qzeros, scales = parts.codes.array(), parts.array("qzeros"), parts.scale.array()
    if min(qzeros.ndim, scales.ndim) < 2 or not scales.size:
        raise ValueError("qzeros and scales must be matrices, and not empty")
    if qzeros.shape[-1] != group_count(scales.shape[-1] * bits, 32):
        raise ValueError(
            f"the config's bits is {bits}, but qzeros has {qzeros.shape[-1]} words "
            f"for {scales.shape[-1]} columns"
        )
    size = group_size(settings, qweight.shape[-2] * 32 // bits, scales.shape[-2])
    g_idx, version = parts.array("g_idx"), settings.gptq_version
    weight = AffineArray.from_gptq(
        qweight, qzeros, scales, g_idx, version=version, bits=bits, group_size=size
    )
    hint = f"; read as GPTQ version {version}, which its checkpoint_format may have wrong"
    return _as_symmetric_as_stated(weight, settings, hint)


def packed(parts: Parts, settings: Settings) -> AffineArray:
    check_matrix(parts.codes)
    words, scale, shape = parts.codes.array(), parts.scale.array(), parts.array("weight_shape")
    if shape.ndim != 1 or not shape.size or shape.dtype.kind not in "iu":
        raise ValueError("weight_shape must hold its [N, K]")
    length, choices = int(shape[-1]), settings.bits or (4, 8)
    fitting = [bits for bits in choices if group_count(length * bits, 32) == words.shape[-1]]
    if len(fitting) > 1 and settings.bits:
        raise ValueError(f"the config leaves its num_bits in doubt: {brief(fitting)}")
    check_bits(bits := (fitting or choices)[0], (4, 8))
    size = group_size(settings, length, scale.shape[-1]) if scale.ndim > 1 else None
    zero_point, g_idx = parts.array("weight_zero_point"), parts.array("weight_g_idx")
    weight = AffineArray.from_compressed_tensors(
        words, scale, shape, zero_point, g_idx, bits=bits, group_size=size
    )
    return _as_symmetric_as_stated(weight, settings)


def int8(parts: Parts, settings: Settings) -> AffineArray:
    weight = _int8(parts, settings, parts.scale.array(), parts.array("weight_zero_point"))
    return _as_symmetric_as_stated(weight, settings)


def dynamic_w8a8(parts: Parts, settings: Settings) -> AffineArray:
    return _int8(parts, settings, parts.scale.array(), _offsets(parts))


def static_w8a8(parts: Parts, settings: Settings) -> AffineArray:
    """deq_scale is the weight's scale times input_scale.

    quant_bias is not ours to apply. It is for the NPU's integer product, and equals
    round(bias / deq_scale - input_offset * codes.sum(axis=1)).
    """
    product, of_input = parts.scale.array().reshape(-1), parts.array("input_scale")
    if product.dtype.kind in "iu":  # float16 models keep the bits of each float32 in an int64
        if np.any((product < 0) | (product >= 2**31)):
            raise ValueError("deq_scale holds more than the bits of a positive float32")
        product = product.astype(np.uint32).view(np.float32)
    of_input = as_stored_scales(of_input, "input_scale").astype(np.float32).reshape(-1)
    if not (of_input.size and 0 < of_input[0] < np.inf and np.all(of_input == of_input[0])):
        raise ValueError("input_scale must be one positive number")
    product = product.astype(np.float32)
    if (scale := parts.array("weight_scale")) is None:
        return _int8(parts, settings, product / of_input[0], _offsets(parts))
    again = as_stored_scales(scale, "weight_scale").astype(np.float32).reshape(-1) * of_input[0]
    # The writer may have multiplied them in bfloat16, or among float16's subnormals.
    if again.shape != product.shape or not np.allclose(again, product, rtol=2**-6, atol=2**-24):
        raise ValueError("deq_scale is not weight_scale times input_scale")
    return _int8(parts, settings, scale, _offsets(parts))


def mlx(parts: Parts, settings: Settings) -> AffineArray:
    """A value is code * scale + bias. Codes are unsigned, and run on from word to word."""
    check_matrix(parts.codes)
    [bits] = settings.bits
    check_bits(bits, (2, 3, 4, 5, 6, 8))
    *rows, words = parts.codes.shape
    length, rest = divmod(32 * words, bits)
    scales, biases = parts.scale.array(), as_stored_scales(parts.array("biases"), "biases")
    size = (settings.group_sizes[0] if settings.group_sizes else None) or length
    if rest or length % size:
        raise ValueError(
            f"its {words} words a row are not groups of {brief(size)} with {bits} bits"
        )
    why = f"the config's bits is {bits} and its group_size is {size}"
    check_shape(scales, "scales", (*rows, length // size), why)
    check_shape(biases, "biases", scales.shape, "one for each scale")
    if biases.dtype != scales.dtype:
        scales, biases = scales.astype(np.float32), biases.astype(np.float32)
    data = parts.codes.raw().reshape(*rows, 4 * words)
    data = data if bits in (4, 8) else widen_codes(data, bits)
    format = "uint4" if bits <= 4 else "uint8"
    return AffineArray.from_rows(
        QuantizedRows(format, data, owned(scales), owned(biases), length, size)
    )


def _int8(parts: Parts, settings: Settings, scale: Array, zero_point: Array | None) -> AffineArray:
    check_matrix(parts.codes)
    length = parts.codes.shape[-1]
    size = group_size(settings, length, scale.shape[-1]) if scale.ndim > 1 else None
    data, g_idx = parts.codes.bits(), parts.array("weight_g_idx")
    return AffineArray._from_layout(
        read_groups("int8", data, length, scale, zero_point, g_idx, size)
    )


def _offsets(parts: Parts) -> Array | None:
    """msmodelslim's weight_offset is the zero points, as floats."""
    offsets: Array | None = parts.array("weight_offset")
    if offsets is None or not offsets.any():
        return None
    if offsets.dtype.kind != "c" and np.all((whole := offsets.astype(np.int8)) == offsets):
        return whole
    raise ValueError("weight_offset must hold whole numbers in -128..127")


def _as_symmetric_as_stated(weight: AffineArray, settings: Settings, hint: str = "") -> AffineArray:
    if settings.symmetric and weight.zero_points is not None and weight.zero_points.any():
        raise ValueError(f"the config says that it is symmetric, but its zero points are not{hint}")
    return weight
