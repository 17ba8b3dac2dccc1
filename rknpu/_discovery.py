"""Reaches the NPU with a first context, and learns from it the chip and the versions."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from npumat import DeviceError, UnavailableError
from npumat._arrays import whole_number
from npumat._ffi.handles import Handle
from npumat._ffi.library import Library
from npumat._ffi.owners import on_error
from rknpu import _system
from rknpu import _types as types
from rknpu._calls import NATIVE, Calls, Info, Shape, check_not_forked
from rknpu._capi import InstalledLibrary, check, load
from rknpu._chips import (
    CHIPS,
    DOMAINS,
    KNOWN_RUNTIME,
    OLDEST_RUNTIME,
    REBINDING_RUNTIMES,
    Chip,
    Tile,
    Version,
    chip_named,
    dotted,
    parse_version,
)

_FAILED, _REFUSED = -1, -5
_SMALLEST = (Shape(1, 32, 64),)


class Connection(NamedTuple):
    calls: Calls
    #: Buffers must be made through a context and freed before it. This one does nothing else.
    owner: Handle[int]
    chip: Chip
    runtime: str
    driver: str

    @property
    def version(self) -> Version | None:
        return parse_version(self.runtime)

    @property
    def rebinds(self) -> bool:
        return self.version in REBINDING_RUNTIMES

    @property
    def has_domains(self) -> bool:
        return self.version is None or self.version >= (2, 0, 0)

    def in_domain(self, domain: int) -> Connection:
        """The same NPU, through another IOMMU domain."""
        calls = Calls(self.calls.lib, domain, self.calls.counts)
        return self._replace(
            calls=calls, owner=calls.context(Info(types.F16_F16_F32, _SMALLEST))[0]
        )


def connect(library: Library | None, chip: str | None, iommu_domain: int) -> Connection:
    domain = whole_number(iommu_domain, "iommu_domain", 0, DOMAINS - 1)
    asked = None if chip is None else _chip(chip, "chip")
    calls = Calls(library or load(), domain)
    if asked is None and os.environ.get("NPUMAT_RKNN_CHIP"):
        asked = _chip(os.environ["NPUMAT_RKNN_CHIP"], "NPUMAT_RKNN_CHIP")
    if library is None and (danger := _system.node_deletion_risk()):
        raise UnavailableError(danger)
    if isinstance(calls.lib, InstalledLibrary):
        _check_version(_system.runtime_in(calls.lib.path), calls.lib)
        check_not_forked()
    owner, attrs = _first_context(calls)
    with on_error(owner.close):
        runtime, driver = _versions(calls, owner.value)
        version = parse_version(runtime)
        _check_version(version, calls.lib)
        found = _identify(calls, Tile(*attrs[0].B.dims[2:4]), asked, version)
        npu = Connection(calls, owner, found, runtime, driver)
        if domain and not npu.has_domains:
            raise UnavailableError(f"iommu_domain needs runtime 2.0, and this is {runtime}")
    return npu


def _check_version(version: Version | None, lib: Library) -> None:
    if version is not None and version < OLDEST_RUNTIME:
        raise UnavailableError(
            f"{lib.path} is runtime {dotted(version)}, and those before {dotted(OLDEST_RUNTIME)} "
            f"crash in a matmul; install {dotted(KNOWN_RUNTIME)}"
        )


def _chip(name: object, argument: str) -> Chip:
    chip = chip_named(name) if isinstance(name, str) else None
    if chip is None:
        raise ValueError(f"{argument} must be one of {', '.join(CHIPS)}, not {name!r}")
    return chip


def _first_context(calls: Calls) -> tuple[Handle[int], Any]:
    try:
        return calls.context(Info(types.F16_F16_F32, _SMALLEST))
    except DeviceError as error:
        if error.code == _FAILED:
            raise UnavailableError(_system.diagnosis()) from error
        if error.code == _REFUSED:
            soc = next(reversed(_system.socs()), "this chip")
            raise UnavailableError(f"librknnrt refuses matmul on {soc}") from error
        raise


def _versions(calls: Calls, context: int) -> tuple[str, str]:
    ffi, lib = calls.ffi, calls.lib
    answer = ffi.new("rknn_sdk_version *")
    size = ffi.sizeof(answer[0])
    check("rknn_query", lib.rknn_query(context, lib.RKNN_QUERY_SDK_VERSION, answer, size))
    runtime, driver = (ffi.string(text) for text in (answer.api_version, answer.drv_version))
    return runtime.decode(errors="replace"), driver.decode(errors="replace")


def _identify(calls: Calls, tile: Tile, asked: Chip | None, version: Version | None) -> Chip:
    """Identify the chip by its float16 tile, which comes from the driver. Names break ties."""
    possible = [chip for chip in CHIPS.values() if chip.tiles[1] == tile]
    if not possible:
        raise UnavailableError(f"librknnrt reports an unknown NPU, with {tile.n}x{tile.k} tiles")
    if len({chip.cores for chip in possible}) > 1:
        possible = [CHIPS["rk3588" if _is_rk3588(calls, asked, version) else "rk3576"]]
    if asked is not None and asked not in possible:
        names = " or ".join(chip.name for chip in possible)
        raise UnavailableError(
            f"librknnrt answers as an {names}, not as the {asked.name} "
            "that chip= or NPUMAT_RKNN_CHIP names"
        )
    named = (asked, *map(chip_named, _system.socs()))
    return next((chip for chip in named if chip in possible and chip), possible[0])


def _is_rk3588(calls: Calls, asked: Chip | None, version: Version | None) -> bool:
    """Try a type that only the RK3588 or the RK3576 has: the likelier, since refusals print."""
    if version is not None and version < (2, 0, 0):  # older than the RK3576
        return True
    if CHIPS["rk3576"] in ([asked] if asked else map(chip_named, _system.socs())):
        return not _accepts(calls, 11)
    return _accepts(calls, 10)


def _accepts(calls: Calls, type_: int) -> bool:
    try:
        calls.context(Info(type_, _SMALLEST, ac_layout=NATIVE))[0].close()
    except DeviceError as error:
        if error.code != _REFUSED:
            raise
        return False
    return True
