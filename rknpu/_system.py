"""What Linux says of the board: its chip, its resources, and why the driver cannot be reached."""

from __future__ import annotations

import errno
import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from mmap import ACCESS_READ, mmap
from pathlib import Path

from rknpu._chips import OLDEST_DRIVER, Version, dotted, parse_version

ROOT = Path("/")
_DRIVER_VERSIONS = (
    "sys/kernel/debug/rknpu/version",
    "proc/rknpu/version",
    "sys/module/rknpu/version",
)
_CARDS = 16


def socs() -> list[str]:
    """The Rockchip names in the device tree, such as "rk3588", the most specific first."""
    entries = _read("proc/device-tree/compatible") or _read(
        "sys/firmware/devicetree/base/compatible"
    )
    return [e.removeprefix("rockchip,") for e in entries.split("\0") if e.startswith("rockchip,")]


def spare_fds() -> int:
    """How many more descriptors may be opened, leaving an eighth of the limit to the program."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        limit = 2**20
    try:
        used = len(os.listdir("/dev/fd"))
    except OSError as error:
        used = limit if error.errno == errno.EMFILE else 0
    return limit - limit // 8 - used


def spare_memory(held: int) -> int:
    """How many more bytes may be pinned, by a device that has `held` already.

    It leaves an eighth of the RAM, or 512 MiB, to the rest. But small products always get theirs.
    """
    kib = dict(re.findall(r"(Mem\w+): +(\d+) kB", _read("proc/meminfo")))
    if "MemAvailable" not in kib:
        return sys.maxsize
    available, total = (1024 * int(kib[name]) for name in ("MemAvailable", "MemTotal"))
    return max(available - min(total // 8, 512 << 20), min(available // 4, (64 << 20) - held))


@contextmanager
def priority_kept() -> Iterator[None]:
    """The driver sets a thread that creates a context to nice -19. Going back needs no rights."""
    before = os.getpriority(os.PRIO_PROCESS, 0)  # on Linux, this thread's
    try:
        yield
    finally:
        if os.getpriority(os.PRIO_PROCESS, 0) < before:
            os.setpriority(os.PRIO_PROCESS, 0, before)


def runtime_in(path: str) -> Version | None:
    """The version that a librknnrt file states, read without calling it."""
    try:
        with open(path, "rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as contents:
            start = contents.find(b"librknnrt version: ")
            banner = contents[start : start + 32] if start >= 0 else b""
    except (OSError, ValueError):
        return None
    return parse_version(banner.decode(errors="replace"))


def node_deletion_risk() -> str | None:
    """Why the library must not be called: as root it deletes card nodes that it cannot open."""
    if not socs() or os.geteuid() != 0 or _usable(ROOT / "dev/rknpu"):
        return None
    for card in _cards():
        if not _usable(card):
            return (
                f"{card} cannot be opened, and as root librknnrt would delete it; give the "
                f"container that device (--device {card}), hide it, or run as another user"
            )
        if _driver_of(card) == "rknpu":
            break
    return None


def diagnosis() -> str:
    """Why a first context failed with -1. The library gives that code for every cause."""
    driver = next(filter(None, (parse_version(_read(path)) for path in _DRIVER_VERSIONS)), None)
    if driver and driver < OLDEST_DRIVER:
        return (
            f"the rknpu driver is {dotted(driver)} and librknnrt needs {dotted(OLDEST_DRIVER)} "
            "or later; install a kernel with driver 0.9.8"
        )
    nodes = [card for card in _cards() if _driver_of(card) in ("rknpu", None)]
    if os.path.exists(ROOT / "dev/rknpu"):
        nodes = [ROOT / "dev/rknpu", ROOT / "dev/dma_heap/system"]
    for node in nodes:
        if not os.path.exists(node):
            return f"{node} is missing; in a container, add --device {node}"
        if not _usable(node):
            return (
                f"permission to open {node} is denied; join the group that owns it "
                f"(sudo usermod -aG {_group(node)} $USER) and log in again"
            )
    if nodes:
        return (
            f"librknnrt found no rknpu driver of version {dotted(OLDEST_DRIVER)} or later behind "
            f"{', '.join(map(str, nodes))}; see dmesg, and set RKNN_LOG_LEVEL=5"
        )
    if os.path.exists(ROOT / "sys/module/rocket"):
        return "this kernel has the mainline rocket driver; librknnrt needs Rockchip's rknpu driver"
    return (
        "there is no NPU device node (/dev/rknpu or /dev/dri/cardN; renderD nodes are not used); "
        "boot a kernel with Rockchip's rknpu driver, or give the container --device /dev/dri"
    )


def _cards() -> list[Path]:
    paths = (ROOT / f"dev/dri/card{number}" for number in range(_CARDS))
    return [path for path in paths if os.path.exists(path)]


def _driver_of(card: Path) -> str | None:
    try:
        return Path(os.readlink(ROOT / "sys/class/drm" / card.name / "device/driver")).name.lower()
    except OSError:
        return None


def _usable(node: Path) -> bool:
    return os.access(node, os.R_OK | os.W_OK)


def _group(node: Path) -> str:
    try:
        name = node.group()
    except (KeyError, OSError):
        return "video"
    return "video" if name == "root" else name


def _read(path: str) -> str:
    try:
        return (ROOT / path).read_text(errors="replace")
    except OSError:
        return ""
