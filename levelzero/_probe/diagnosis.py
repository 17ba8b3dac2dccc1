"""Says why Level Zero finds no device. Its status is the same for every cause."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from npumat._ffi.fork import NoFork

_ROOT = Path("/")
_DRIVERS = ("libze_intel_gpu.so.1", "libze_intel_gpu_legacy1.so.1")
_LIBRARY_FOLDERS = ("usr/lib/x86_64-linux-gnu", "usr/lib64", "usr/lib", "usr/local/lib*")
_FILTERS = ("ZE_AFFINITY_MASK", "ZE_ENABLE_ALT_DRIVERS")


def has_no_device_file() -> bool:
    """Whether this is Linux with nothing in /dev that Intel's drivers could open."""
    if sys.platform != "linux" or os.environ.get("ZE_ENABLE_ALT_DRIVERS"):
        return False
    return not any(os.path.exists(_ROOT / "dev" / name) for name in ("dri", "dxg", "accel"))


def explain(path: str, finding: str) -> str:
    """The message for a loader at `path` that has no device."""
    causes = [f"{name}={os.environ[name]} may hide it" for name in _FILTERS if os.environ.get(name)]
    if sys.platform == "linux":
        causes += hardware_causes()
        if not _has_driver():
            causes.append(
                f"Intel's GPU driver {_DRIVERS[0]} was not found: install libze-intel-gpu1 "
                "(intel-opencl-icd on Debian 12)"
            )
    fallback = (
        "Intel's driver may be missing or older than the GPU: install a current one "
        "(ZE_ENABLE_LOADER_DEBUG_TRACE=1 shows what loads)"
    )
    return "; ".join([f"{path} finds no device ({finding})", *(causes or [fallback])])


def hardware_causes() -> list[str]:
    """Why this process cannot reach an Intel GPU, with fixes. Empty if no cause is found."""
    if sys.platform != "linux" or os.path.exists(_ROOT / "dev/dxg"):
        return []
    if "microsoft" in _read(_ROOT / "proc/sys/kernel/osrelease").lower():
        return [
            "WSL's GPU device /dev/dxg is missing: use WSL 2 with a current Windows graphics "
            "driver, and give a container --device /dev/dxg -v /usr/lib/wsl:/usr/lib/wsl"
        ]
    pci = _list(_ROOT / "sys/bus/pci/devices")
    gpus = [
        device
        for device in pci
        if _read(device / "class").startswith("0x03") and _read(device / "vendor") == "0x8086"
    ]
    if gpus:
        return [cause for gpu in gpus if (cause := _obstacle(gpu))]
    if not pci and _in_container():
        return ["this container shows no Intel GPU: if the host has one, pass --device /dev/dri"]
    return ["there is no Intel GPU on this machine's PCI bus"]


def _obstacle(gpu: Path) -> str | None:
    what = f"the Intel GPU at {gpu.name}"
    driver = os.path.basename(os.path.realpath(gpu / "driver"))
    if driver not in ("i915", "xe"):
        state = "has no kernel driver" if driver == "driver" else f"is bound to {driver}"
        return f"{what} {state}: it needs i915 or xe, from a kernel newer than the GPU (see dmesg)"
    names = [entry.name for entry in _list(gpu / "drm") if entry.name.startswith("renderD")]
    if not names:
        return f"{what} has no render node: see dmesg for errors of {driver}"
    shown, node = f"/dev/dri/{names[0]}", _ROOT / "dev/dri" / names[0]
    if not os.path.exists(node):
        where = "this container hides" if _in_container() else "this process cannot see"
        return f"{where} {shown}, {what}: start the container with --device /dev/dri"
    if os.access(node, os.R_OK | os.W_OK):
        return None
    gid = node.stat().st_gid
    if _in_container():
        return f"no permission to open {shown}: start the container with --group-add {gid}"
    group = _group_name(gid)
    if gid == 0:
        return f"only root may open {shown}: give it to the group render with a udev rule"
    return (
        f"no permission to open {shown}: join the group {group} "
        f"(sudo usermod -aG {group} $USER) and log in again"
    )


def _has_driver() -> bool:
    """Whether a GPU driver is where the dynamic loader looks."""
    folders = [Path(name) for name in os.environ.get("LD_LIBRARY_PATH", "").split(":") if name]
    folders += [folder for pattern in _LIBRARY_FOLDERS for folder in _ROOT.glob(pattern)]
    if any(os.path.exists(folder / name) for folder in folders for name in _DRIVERS):
        return True
    return "libze_intel_gpu" in _read(_ROOT / "etc/ld.so.cache")


def _in_container() -> bool:
    marked = any(os.path.exists(_ROOT / name) for name in (".dockerenv", "run/.containerenv"))
    return marked or "KUBERNETES_SERVICE_HOST" in os.environ


def _group_name(gid: int) -> str:
    with NoFork():
        import grp
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


def _list(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="latin-1").strip()
    except OSError:
        return ""
