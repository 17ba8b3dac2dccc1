"""How npumat opens this package's device."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from npumat._arrays import check_options, whole_number
from npumat._ffi.fork import NoFork
from npumat._ffi.library import Library
from npumat._ffi.owners import on_error
from rknpu._chips import Chip
from rknpu._discovery import connect

if TYPE_CHECKING:
    from npumat.backend import Backend

_LEAST_MEMORY = 1 << 18


def open_backend(
    target: str | None,
    *,
    library: Library | None = None,
    cores: Iterable[int] | None = None,
    iommu_domain: int = 0,
    memory_limit: int | None = None,
    chip: str | None = None,
    **unknown: Any,
) -> Backend:
    if target is not None:
        raise ValueError(f"a board has one rknpu, not rknpu:{target}; choose cores with cores=")
    check_options("rknpu", unknown, "cores, iommu_domain, memory_limit and chip")
    if memory_limit is not None:
        memory_limit = whole_number(memory_limit, "memory_limit", _LEAST_MEMORY)
    npu = connect(library, chip, iommu_domain)
    with on_error(npu.owner.close):
        with NoFork():
            from rknpu._backend import RknpuBackend
        return RknpuBackend(npu, _cores(cores, npu.chip), memory_limit)


def survey(library: Library | None = None) -> list[dict[str, Any]]:
    with closing(open_backend(None, library=library)) as backend:
        return [{"device": "rknpu", "backend": "rknpu", **backend.describe()}]


def _cores(cores: Iterable[int] | None, chip: Chip) -> tuple[int, ...]:
    if cores is None:
        return tuple(range(chip.cores))
    if not isinstance(cores, Iterable) or isinstance(cores, (str, bytes)):
        raise TypeError(f"cores must be a list of core numbers such as [0, 1], not {cores!r}")
    name = f"cores of an {chip.name}"
    chosen = tuple(whole_number(core, name, 0, chip.cores - 1) for core in cores)
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"cores must list at least one core, and each once, not {list(chosen)}")
    return chosen
