"""What each device must run. A device that refuses one of its rows fails.

Anything else may be refused with UnsupportedError, and must be right if it runs.
"""

from contextlib import contextmanager

import npumat as nm
from npumat._devices.backends import BUILT_IN

EVERYWHERE = {
    "float16",
    "int8",  # with uint8, int4 and int64 results
    "float16 x int8",
    "float16 x quantised",
    "quantised x quantised",
    "compute=float16",
    "compute=int8",
    "compute=fast",
    "grouped float16",
    "autotune",
}
WIDE_FLOATS = {"float32", "bfloat16", "grouped float32", "grouped bfloat16"}
MATRIX_UNIT = {"tensor_core float16", "tensor_core int8"}
RESIDUE = {"residue_first float16", "residue_first bfloat16"}

EMU = EVERYWHERE | WIDE_FLOATS | RESIDUE | {"scalar", "cross", "matrix_diag", "promoted types"}
ROCKCHIP = EVERYWHERE | MATRIX_UNIT
INTEL = EVERYWHERE | WIDE_FLOATS | {"scalar"}
INTEL_DPAS = INTEL | MATRIX_UNIT | RESIDUE | {"tensor_core bfloat16"}
ASCEND_950 = EVERYWHERE | WIDE_FLOATS | MATRIX_UNIT | {"tensor_core bfloat16", "cross"}
ASCEND_A2 = ASCEND_950 | {"matrix_diag"}
# The older parts refuse inf and NaN, and before CANN 8.5 all float32 sums. They lack the row
# "float16", so conftest.py skips a test whose product they refuse.
ASCEND_OLDER = {"compute=fast", "tensor_core float16", "autotune", "cross", "matrix_diag"}

MUST_RUN = {
    "emu": EMU,
    "rknpu": ROCKCHIP,
    "emu:rk3588": ROCKCHIP,
    "emu:rk3576": ROCKCHIP,
    "emu:rk3562": ROCKCHIP,
    "emu:rk3566": ROCKCHIP,
    "emu:rk3568": ROCKCHIP,
    "levelzero": INTEL,
    "emu:tgl": INTEL,
    "emu:mtl": INTEL,
    "emu:dg2": INTEL_DPAS,
    "emu:pvc": INTEL_DPAS,
    "emu:bmg": INTEL_DPAS,
    "emu:cri": INTEL_DPAS,
    # Ascend devices, real or emulated, go by the product that their SoC belongs to.
    "Ascend 950": ASCEND_950,
    "Atlas A3": ASCEND_A2,
    "Atlas A2": ASCEND_A2,
    "Atlas inference": ASCEND_OLDER,  # 310P
    "Atlas training": ASCEND_OLDER,  # 910A
    "Atlas 200I/500 A2": ASCEND_OLDER - {"matrix_diag"},  # 310B
}


def must_run(device, row):
    assert row in set().union(*MUST_RUN.values()), row
    if device.name.partition(":")[0] not in BUILT_IN:
        return False  # a third-party backend may refuse anything
    name = device.name if device.name.startswith("emu") else device.name.partition(":")[0]
    if "ascend" in name:
        facts = device._connection.backend.describe()
        name = facts["product"]
        if (name, row, facts["cann"]) == ("Atlas inference", "cross", "8.1.RC1"):
            return False  # that release lacks the kernel
    return row in MUST_RUN[name]


@contextmanager
def refusable(device, row):
    """Lets the block raise UnsupportedError, unless the device must run that row."""
    try:
        yield
    except nm.UnsupportedError:
        if must_run(device, row):
            raise
