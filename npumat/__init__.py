"""Matrix multiplication from NumPy on Rockchip NPUs, Intel GPUs and Ascend NPUs."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from npumat._errors import DeviceError, Error, UnavailableError, UnsupportedError
from npumat._ffi.fork import import_module as _import_module

if _TYPE_CHECKING:
    from npumat._checkpoint import load, save
    from npumat._devices.device import Device
    from npumat._devices.registry import device, devices
    from npumat._ops.cross import cross
    from npumat._ops.defaults import defaults
    from npumat._ops.grouped import (
        PreparedGrouped,
        grouped_matmul,
        grouped_matmul_backward,
        prepare_grouped,
    )
    from npumat._ops.matmul import explain, matmul
    from npumat._ops.matrix_diag import matrix_diag
    from npumat._ops.plans import Plan
    from npumat._ops.prepared import Prepared, prepare
    from npumat._quant import AffineArray, MXArray, quantize
    from npumat.backend import Backend

__version__ = "0.1.0"

__all__ = [
    "AffineArray",
    "Backend",
    "Device",
    "DeviceError",
    "Error",
    "MXArray",
    "Plan",
    "Prepared",
    "PreparedGrouped",
    "UnavailableError",
    "UnsupportedError",
    "cross",
    "defaults",
    "device",
    "devices",
    "explain",
    "grouped_matmul",
    "grouped_matmul_backward",
    "load",
    "matmul",
    "matrix_diag",
    "prepare",
    "prepare_grouped",
    "quantize",
    "save",
]

# Names load on first use, so that importing npumat (as pytest does at each start) costs nothing.
_MODULES = {
    "_checkpoint": ("load", "save"),
    "_ops.cross": ("cross",),
    "_devices.device": ("Device",),
    "_ops.grouped": (
        "PreparedGrouped",
        "grouped_matmul",
        "grouped_matmul_backward",
        "prepare_grouped",
    ),
    "_ops.defaults": ("defaults",),
    "_ops.matmul": ("explain", "matmul"),
    "_ops.plans": ("Plan",),
    "_ops.matrix_diag": ("matrix_diag",),
    "_ops.prepared": ("Prepared", "prepare"),
    "_quant": ("AffineArray", "MXArray", "quantize"),
    "_devices.registry": ("device", "devices"),
    "backend": ("Backend",),
}


def _load(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            value = globals()[name] = getattr(_import_module(f"npumat.{module}"), name)
            return value
    raise AttributeError(f"module 'npumat' has no attribute {name!r}")


if not _TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
