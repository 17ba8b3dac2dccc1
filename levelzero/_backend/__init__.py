"""Matmul on one Intel GPU, with the kernels that its probe allows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from levelzero._backend.selection import select
from levelzero._backend.session import Session
from levelzero._backend.tiling import Tiling, int4_group, tile_matrix
from levelzero._backend.weight import GpuWeight
from levelzero._probe.discovery import FoundDevice
from npumat._arrays import check_options, whole_number
from npumat._ffi.library import Library
from npumat._ffi.owners import on_error
from npumat.backend import Backend, Mode, Weight


class LevelZeroBackend(Backend):
    """`memory_limit` caps the bytes of resident weights and working buffers together."""

    # Both entry points of a module, with several groups, ragged in every direction.
    check_shapes = ((5, 83, 70), (67, 83, 133))

    def __init__(
        self, lib: Library, gpu: FoundDevice, *, memory_limit: int | None = None, **unknown: Any
    ) -> None:
        check_options("levelzero", unknown, "memory_limit")
        if memory_limit is not None:
            memory_limit = whole_number(memory_limit, "memory_limit", least=1)
        self._record = gpu.record
        self._library = lib.path
        self._programs = {program.mode: program for program in select(gpu.record)}
        self._session = Session(lib, gpu, memory_limit)

    def modes(self) -> Sequence[Mode]:
        return tuple(self._programs)

    def check(self, mode: Mode, b: Any) -> None:
        self._session.check_room(self._tiling(mode, b))

    def load(self, mode: Mode, b: Any, *, keep: bool) -> Weight:
        tiled, session = self._tiling(mode, b), self._session
        session.make_room(tiled)
        session.build(tiled.program)
        weight = GpuWeight(session, tiled, reuse=not keep and session.memory_limit is None)
        with on_error(weight.close):
            weight.upload(b.rows(0) if tiled.groups else b)
        return weight

    def _tiling(self, mode: Mode, b: Any) -> Tiling:
        program, groups = self._programs[mode], 0
        if program.layout == "int4":
            rows = b.rows(0)
            groups = -(-rows.length // int4_group(rows))
        return tile_matrix(program, b.shape[0], b.shape[1], groups, self._session.largest_buffer)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self._record.name,
            "library": self._library,
            "driver_version": self._record.driver.version,
            "gpu_kernels": [mode.variant for mode in self._programs],
        }

    def stats(self) -> Mapping[str, float]:
        return self._session.stats()

    def close(self) -> None:
        self._session.close()
