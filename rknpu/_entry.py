"""How npumat opens this package's device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from npumat._arrays import check_options, whole_number
from npumat._ffi.fork import NoFork
from npumat._ffi.library import Library
from npumat._ffi.owners import on_error
from rknpu._discovery import connect

if TYPE_CHECKING:
    from npumat.backend import Backend

_LEAST_MEMORY = 1 << 18


def open_backend(
    target: str | None,
    *,
    library: Library | None = None,
    cores: Iterable[int] | None = None,
    iommu_domain: int | Literal["auto"] = 0,
    memory_limit: int | None = None,
    chip: str | None = None,
    **unknown: Any,
) -> Backend:
    if target is not None:
        raise ValueError(f"a board has one rknpu, not rknpu:{target}; choose cores with cores=")
    check_options("rknpu", unknown, "cores, iommu_domain, memory_limit and chip")
    if memory_limit is not None:
        memory_limit = whole_number(memory_limit, "memory_limit", _LEAST_MEMORY)
    if isinstance(iommu_domain, str) and iommu_domain != "auto":
        raise TypeError(f'iommu_domain must be an integer or "auto", not {iommu_domain!r}')
    spread = isinstance(iommu_domain, str)
    npu = connect(library, chip, 0 if isinstance(iommu_domain, str) else iommu_domain)
    with on_error(npu.owner.close):
        with NoFork():
            from rknpu._backend import RknpuBackend
            from rknpu._cores import named_cores, working_cores
        working = working_cores(npu, None if cores is None else named_cores(cores, npu.chip))
        return RknpuBackend(npu, working, memory_limit, spread)


def survey(library: Library | None = None) -> list[dict[str, Any]]:
    """It tries no core, since one that hangs takes 6 s."""
    npu = connect(library, None, 0)
    with npu.owner:
        with NoFork():
            from rknpu._backend import RknpuBackend
        backend = RknpuBackend(npu, tuple(range(npu.chip.cores)), None, spread=False)
        facts = {"emulated": backend.emulated, **backend.describe()}
        return [{"device": "rknpu", "backend": "rknpu", **facts}]
