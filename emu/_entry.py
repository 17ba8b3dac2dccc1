"""Opens `emu` and `emu:CHIP`. A chip is the vendor's real backend over a virtual runtime."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from emu._faults import Faults
from emu._runtime import Runtime
from npumat._ffi.fork import NoFork, import_module
from npumat.backend import Backend

if TYPE_CHECKING:
    from npumat import Device

# Each of these packages has create_runtime(chip, faults, **options)
# and open_backend(runtime, **options).
_PACKAGES = {
    **dict.fromkeys(("rk3588", "rk3576", "rk3562", "rk3566", "rk3568"), "emu._rknn"),
    **dict.fromkeys(("tgl", "dg2", "mtl", "pvc", "bmg", "cri"), "emu._ze"),
    **dict.fromkeys(("ascend910b4", "ascend950"), "emu._cann"),
}
CHIPS = tuple(_PACKAGES)
_runtimes: WeakKeyDictionary[Backend, Runtime] = WeakKeyDictionary()


def runtime(chip: str, faults: Faults | None = None, **options: Any) -> Runtime:
    """A new virtual runtime. Its `.lib` stands wherever the vendor's library does."""
    if chip not in _PACKAGES:
        raise ValueError(f"chip must be one of {', '.join(CHIPS)}, not {chip!r}")
    created: Runtime = import_module(_PACKAGES[chip]).create_runtime(chip, faults, **options)
    return created


def vendor_of(chip: str) -> str:
    """The package whose backend runs on `chip`."""
    return {"emu._rknn": "rknpu", "emu._ze": "levelzero", "emu._cann": "ascend"}[_PACKAGES[chip]]


def runtime_of(device: Device) -> Runtime:
    """The virtual runtime under an `emu:CHIP` device."""
    if not device.name.startswith("emu:"):
        raise ValueError(f"device must be an emulated chip such as emu:rk3588, not {device.name}")
    return _runtimes[device._connection.backend]


def open_backend(target: str | None, **options: Any) -> Backend:
    if target is None:
        with NoFork():
            from emu._cpu.backend import CpuBackend
        return CpuBackend(**options)
    virtual = options.pop("runtime", None) or runtime(target)
    if not isinstance(virtual, Runtime) or virtual.chip != target:
        raise ValueError(f"runtime must come from emu.runtime({target!r})")
    backend: Backend = import_module(_PACKAGES[target]).open_backend(virtual, **options)
    _runtimes[backend] = virtual
    return backend


def survey(library: None = None) -> list[dict[str, Any]]:
    return [{"device": "emu", "backend": "emu", **open_backend(None).describe()}]
