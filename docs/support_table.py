"""Rewrites the table in support.md by asking each backend: python docs/support_table.py."""

import re
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import npumat as nm

PAGE = Path(__file__).with_name("support.md")
# The devices that stand for each column. A cell shows both answers if they differ.
COLUMNS = {
    "CPU": ["emu"],
    "Rockchip": ["emu:rk3588", "emu:rk3576", "emu:rk3562", "emu:rk3566", "emu:rk3568"],
    "Intel, no XMX": ["emu:mtl"],
    "Intel, XMX": ["emu:bmg"],
    "Atlas A2, A3": ["emu:ascend910b4"],
    "Ascend 950": ["emu:ascend950"],
}
X = np.ones((64, 64), np.float16)
INT8, INT4 = (nm.quantize(X, format, axis=0) for format in ("int8", "int4"))
GROUPS = nm.quantize(X, "int4", axis=0, group_size=32)
FP8, FP6, FP4 = (nm.quantize(X, f"mx{f}", axis=0) for f in ("fp8_e4m3", "fp6_e2m3", "fp4_e2m1"))
OFFSETS = nm.AffineArray(X.astype(int), 1, offsets=0, format="uint4", axis=0, group_size=32)
NVFP4 = nm.MXArray(X.astype(int), 1, format="nvfp4", axis=0)


def product(a, b=None, **options):
    def cell(device):
        plan = nm.explain(a, a if b is None else b, device=device, **options)
        return "decoded" if "b dequantised" in plan.route else "yes"

    return cell


def operation(function, *arguments):
    return lambda device: function(*arguments, device=device) is not None and "yes"


ROWS = {
    "float16": product(X),
    "bfloat16": product(X.astype(bfloat16)),
    "float32": product(X.astype(np.float32)),
    "float64, complex, wide integers": product(X.astype(np.float64)),
    "int8, uint8": product(X.astype(np.int8)),
    'W8A8, `compute="int8"`': product(INT8.T, INT8),
    '`compute="fast"`': product(X.astype(np.float32), compute="fast"),
    "W4A4": product(INT4.T, INT4),
    "W8A16, a scale a channel": product(X, INT8),
    "W4A16 in groups (AWQ, GPTQ)": product(X, GROUPS, out_dtype=np.float16),
    "Float offsets (Q4_K, MLX)": product(X, OFFSETS),
    "NVFP4": product(X, NVFP4),
    "MXFP8 by MXFP8": product(FP8.T, FP8),
    "MXFP6 by MXFP6": product(FP6.T, FP6),
    "MXFP4 by MXFP4": product(FP4.T, FP4),
    "grouped float16, and backward": operation(nm.grouped_matmul_backward, X, X[None], X, [0] * 64),
    "`cross`": operation(nm.cross, X[:, :3], X[:, :3]),
    "`matrix_diag`": operation(nm.matrix_diag, X[0]),
    **{
        f"`{name}`": product(X, strategy=name)
        for name in ("scalar", "tensor_core", "residue_first")
    },
}


def table():
    def answer(cell, device):
        try:
            return cell(device)
        except nm.UnsupportedError:
            return "no"

    lines = [["", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
    for label, cell in ROWS.items():
        answers = ({answer(cell, device) for device in devices} for devices in COLUMNS.values())
        lines.append([label, *(" or ".join(sorted(each)) for each in answers)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def rewritten():
    return re.sub(r"(?<=<!-- generated -->\n)(\|.*\n)*", lambda _: table(), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(rewritten())
