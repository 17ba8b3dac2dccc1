"""Ascend C's MxMatmul object on the host: check layouts and flags, and make golden data.

Names follow the C++ ones in snake case. Whatever breaks a documented rule raises RuleError.
"""

from emu.ascendc._matmul import Matmul, TPipe, regist_matmul_obj
from emu.ascendc._packing import E1M2Array, lay_out_a, lay_out_b
from emu.ascendc._rules import RuleError
from emu.ascendc._tensors import GlobalTensor, LocalTensor
from emu.ascendc._tiling import MatmulApiTiling, TCubeTiling
from emu.ascendc._types import (
    CubeFormat,
    MatmulConfig,
    MatmulType,
    MatmulTypeWithScale,
    MatrixMadType,
    MatrixTraverse,
    TPosition,
)

__all__ = [
    "CubeFormat",
    "E1M2Array",
    "GlobalTensor",
    "LocalTensor",
    "Matmul",
    "MatmulApiTiling",
    "MatmulConfig",
    "MatmulType",
    "MatmulTypeWithScale",
    "MatrixMadType",
    "MatrixTraverse",
    "RuleError",
    "TCubeTiling",
    "TPipe",
    "TPosition",
    "lay_out_a",
    "lay_out_b",
    "regist_matmul_obj",
]
