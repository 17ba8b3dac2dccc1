"""Huawei's SetTensorScaleA example, on the host: an MxMatmul kernel and its golden data.

python examples/ascendc_mx_matmul.py [FOLDER]

With FOLDER, the inputs and the result are written there as a kernel's test reads them.
"""

import sys
from pathlib import Path

import numpy as np

import npumat as nm
from emu import ascendc
from emu.ascendc import CubeFormat, TPosition

GM, ND = TPosition.GM, CubeFormat.ND
FLOAT = ascendc.MatmulType(GM, ND, "float")


def make_tiling(a_type, b_type, m, n, k, with_bias):
    """The host's side."""
    tiler = ascendc.MatmulApiTiling("Atlas 350")
    tiler.set_a_type(a_type.position, a_type.format, a_type.dtype, a_type.is_trans)
    tiler.set_b_type(b_type.position, b_type.format, b_type.dtype, b_type.is_trans)
    tiler.set_scale_a_type(a_type.scale_position, a_type.scale_format, a_type.scale_is_trans)
    tiler.set_scale_b_type(b_type.scale_position, b_type.scale_format, b_type.scale_is_trans)
    tiler.set_c_type(GM, ND, "float")
    tiler.set_bias_type(GM, ND, "float")
    tiler.set_mad_type(ascendc.MatrixMadType.MXMODE)
    tiler.set_shape(m, n, k)
    tiler.set_org_shape(m, n, k)
    tiler.enable_bias(with_bias)
    return tiler.get_tiling()


def mx_matmul(a, b, a_type, b_type, bias=None):
    """The kernel's side. Gives its tensors by name; C is flat, like the others."""
    (m, k), n = a.shape, b.shape[1]
    tiling = make_tiling(a_type, b_type, m, n, k, bias is not None)
    gm_a, gm_scale_a = ascendc.lay_out_a(a, a_type)
    gm_b, gm_scale_b = ascendc.lay_out_b(b, b_type)
    gm_c = ascendc.GlobalTensor(np.empty((m, n), np.float32))
    tensors = {"a": gm_a, "b": gm_b, "scale_a": gm_scale_a, "scale_b": gm_scale_b, "c": gm_c}

    pipe, mm = ascendc.TPipe(), ascendc.Matmul(a_type, b_type, FLOAT, FLOAT)
    ascendc.regist_matmul_obj(pipe, mm, tiling)
    if size := mm.get_local_workspace_size():  # only ND scales in VECOUT need one
        mm.set_local_workspace(ascendc.LocalTensor(np.empty(size, np.uint8), TPosition.VECCALC))
    mm.set_tensor_a(gm_a, a_type.is_trans)
    mm.set_tensor_b(gm_b, b_type.is_trans)
    mm.set_tensor_scale_a(gm_scale_a, a_type.scale_is_trans)
    mm.set_tensor_scale_b(gm_scale_b, b_type.scale_is_trans)
    if tiling.is_bias:
        tensors["bias"] = ascendc.GlobalTensor(bias)
        mm.set_bias(tensors["bias"])
    mm.iterate_all(gm_c)
    mm.end()
    return tensors


def main(folder=None):
    rng = np.random.default_rng(0)
    a = nm.quantize(rng.standard_normal((48, 96), np.float32), "mxfp8_e4m3", axis=1)
    b = nm.quantize(rng.standard_normal((96, 80), np.float32), "mxfp8_e5m2", axis=0)
    bias = rng.standard_normal(80, np.float32)
    a_type = ascendc.MatmulTypeWithScale(GM, GM, ND, "fp8_e4m3fn_t")
    b_type = ascendc.MatmulTypeWithScale(GM, GM, ND, "fp8_e5m2_t", scale_is_trans=True)
    tensors = mx_matmul(a, b, a_type, b_type, bias)

    exact = a.dequantize(np.float64) @ b.dequantize(np.float64) + bias
    error = np.abs(tensors["c"].data.reshape(exact.shape) - exact).max()
    print(f"largest difference from the float64 product: {error:.1e}")
    if folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, tensor in tensors.items():
            tensor.data.tofile(Path(folder, f"{name}.bin"))


if __name__ == "__main__":
    main(*sys.argv[1:2])
