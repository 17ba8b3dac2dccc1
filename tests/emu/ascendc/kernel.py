"""Operands, and a registered Matmul object for them."""

from types import SimpleNamespace

import numpy as np

import npumat as nm
from emu import ascendc

E4M3, E5M2, E2M1, E1M2 = "fp8_e4m3fn_t", "fp8_e5m2_t", "fp4x2_e2m1_t", "fp4x2_e1m2_t"
FORMATS = {E4M3: "mxfp8_e4m3", E5M2: "mxfp8_e5m2", E2M1: "mxfp4_e2m1"}
FLOAT = ascendc.MatmulType("GM", "ND", "float")


def operand(shape, dtype, axis, seed=0):
    """Few bits and close scales, so that float32 sums are exact in any order."""
    rng = np.random.default_rng([seed, axis])
    blocks = [-(-size // 32) if i == axis else size for i, size in enumerate(shape)]
    scales = rng.integers(126, 129, blocks, np.uint8)
    if dtype == E1M2:
        return ascendc.E1M2Array(rng.integers(0, 16, shape), scales, axis=axis)
    one, sign, span = {E4M3: (0x38, 128, 8), E5M2: (0x3C, 128, 8), E2M1: (0, 8, 8)}[dtype]
    codes = one + rng.integers(0, span, shape) + sign * rng.integers(0, 2, shape)
    return nm.MXArray(codes.astype(np.uint8), scales, format=FORMATS[dtype], axis=axis)


def exact(a, b):
    return a.dequantize(np.float64) @ b.dequantize(np.float64)


def typed(dtype=E4M3, position="GM", scale_position="GM", format="ND", **options):
    return ascendc.MatmulTypeWithScale(position, scale_position, format, dtype, **options)


def tiler_for(a_type, b_type, shape, c_type=FLOAT, bias_type=None, core=None):
    tiler = ascendc.MatmulApiTiling()
    for side, kind in (("a", a_type), ("b", b_type)):
        getattr(tiler, f"set_{side}_type")(kind.position, kind.format, kind.dtype, kind.is_trans)
        scale = kind.scale_position, kind.scale_format, kind.scale_is_trans
        getattr(tiler, f"set_scale_{side}_type")(*scale)
    tiler.set_c_type(c_type.position, c_type.format, c_type.dtype)
    if bias_type:
        tiler.set_bias_type(bias_type.position, bias_type.format, bias_type.dtype)
        tiler.enable_bias(True)
    tiler.set_mad_type("MXMODE")
    tiler.set_org_shape(*shape)
    tiler.set_shape(*(core or shape))
    return tiler


def kernel(
    a_type=None,
    b_type=None,
    shape=(40, 24, 128),
    *,
    c_type=FLOAT,
    bias_type=None,
    config=None,
    core=None,
    tune=lambda tiler: None,
):
    """A registered object with its tensors. `.set_all()` calls the four setters."""
    a_type, b_type, (m, n, k) = a_type or typed(), b_type or typed(), shape
    self = SimpleNamespace(pipe=ascendc.TPipe(), out=np.zeros((m, n), np.float32))
    self.left, self.right = operand((m, k), a_type.dtype, 1), operand((k, n), b_type.dtype, 0)
    self.exact, self.c = exact(self.left, self.right), ascendc.GlobalTensor(self.out)
    tiler = tiler_for(a_type, b_type, shape, c_type, bias_type, core)
    tune(tiler)
    self.tiling = tiler.get_tiling()
    self.mm = ascendc.Matmul(a_type, b_type, c_type, bias_type, config)
    ascendc.regist_matmul_obj(self.pipe, self.mm, self.tiling)
    self.a, self.scale_a = ascendc.lay_out_a(self.left, a_type)
    self.b, self.scale_b = ascendc.lay_out_b(self.right, b_type)

    def set_all():
        self.mm.set_tensor_a(self.a, a_type.is_trans)
        self.mm.set_tensor_b(self.b, b_type.is_trans)
        self.mm.set_tensor_scale_a(self.scale_a, a_type.scale_is_trans)
        self.mm.set_tensor_scale_b(self.scale_b, b_type.scale_is_trans)
        return self

    self.set_all = set_all
    return self
