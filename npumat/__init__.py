"""Matrix multiplication from NumPy on Rockchip NPUs, Intel GPUs and Ascend NPUs."""

from npumat._errors import DeviceError, Error, UnavailableError, UnsupportedError

__version__ = "0.1.0"

__all__ = ["DeviceError", "Error", "UnavailableError", "UnsupportedError"]
