"""Matrix multiplication from NumPy on Rockchip NPUs, Intel GPUs and Ascend NPUs."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from npumat._errors import DeviceError, Error, UnavailableError, UnsupportedError

if _TYPE_CHECKING:
    from npumat._checkpoint import load, save
    from npumat._cross import cross
    from npumat._device import Device
    from npumat._grouped import (
        PreparedGrouped,
        grouped_matmul,
        grouped_matmul_backward,
        prepare_grouped,
    )
    from npumat._matmul import Plan, explain, matmul
    from npumat._matrix_diag import matrix_diag
    from npumat._prepared import Prepared, prepare
    from npumat._quant import AffineArray, MXArray, quantize
    from npumat._registry import device, devices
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
    "_cross": ("cross",),
    "_device": ("Device",),
    "_grouped": ("PreparedGrouped", "grouped_matmul", "grouped_matmul_backward", "prepare_grouped"),
    "_matmul": ("Plan", "explain", "matmul"),
    "_matrix_diag": ("matrix_diag",),
    "_prepared": ("Prepared", "prepare"),
    "_quant": ("AffineArray", "MXArray", "quantize"),
    "_registry": ("device", "devices"),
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
