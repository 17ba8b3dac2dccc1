"""Matmul on one Intel GPU, with the kernels that its probe allows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from levelzero._backend.selection import select
from levelzero._backend.session import Session
from levelzero._backend.tiling import (
    LARGEST_BUFFER,
    LEAST_ROWS,
    WORKSPACE,
    Tiling,
    int4_group,
    tile_matrix,
)
from levelzero._backend.weight import GpuWeight
from levelzero._probe.discovery import Found
from npumat import DeviceError, UnsupportedError
from npumat._arrays import check_options, whole_number
from npumat._ffi.library import Library
from npumat.backend import Backend, Mode, Weight


class LevelZeroBackend(Backend):
    """`memory_limit` caps the bytes of resident weights and working buffers together."""

    # Both entry points of a module, with several groups, ragged in every direction.
    check_shapes = ((5, 83, 70), (67, 83, 133))

    def __init__(
        self,
        lib: Library,
        gpu: Found,
        *,
        memory_limit: int | None = None,
        **unknown: Any,
    ) -> None:
        check_options("levelzero", unknown, "memory_limit")
        if memory_limit is not None:
            memory_limit = whole_number(memory_limit, "memory_limit", least=1)
        self._limit = memory_limit
        self._record = record = gpu.record
        self._library = lib.path
        self._programs = {program.mode: program for program in select(record)}
        self._largest = min(LARGEST_BUFFER, record.max_allocation)
        self._session = Session(lib, gpu)
        self._weight_bytes = 0
        #: The least workspace of each resident weight.
        self._needs: Counter[int] = Counter()
        self._seconds = {"pack_seconds": 0.0, "run_seconds": 0.0, "unpack_seconds": 0.0}

    def modes(self) -> Sequence[Mode]:
        return tuple(self._programs)

    def check(self, mode: Mode, b: Any) -> None:
        self._check_room(self._tiling(mode, b), 0, 0)

    def load(self, mode: Mode, b: Any, *, keep: bool) -> Weight:
        tiled, session = self._tiling(mode, b), self._session
        if self._limit is not None:
            self._check_room(tiled, self._weight_bytes, max(self._needs, default=0))
            if session.nbytes + tiled.nbytes > self._limit:
                session.trim()
        session.build(tiled.program)
        reuse = not keep and self._limit is None
        weight = GpuWeight(session, tiled, self._seconds, self._room, self._count, reuse=reuse)
        try:
            weight.upload(b.rows(0) if tiled.groups else b)
        except BaseException:
            with suppress(DeviceError):
                weight.close()
            raise
        return weight

    def _tiling(self, mode: Mode, b: Any) -> Tiling:
        program, groups = self._programs[mode], 0
        if program.layout == "int4":
            rows = b.rows(0)
            groups = -(-rows.length // int4_group(rows))
        return tile_matrix(program, b.shape[0], b.shape[1], groups, self._largest)

    def _check_room(self, tiled: Tiling, resident: int, workspace: int) -> None:
        workspace = max(workspace, tiled.workspace_bytes(LEAST_ROWS)) * self._session.copies
        if self._limit is not None and resident + tiled.nbytes + workspace > self._limit:
            raise UnsupportedError(
                f"a weight of {tiled.nbytes} bytes and working buffers of {workspace} do not fit "
                f"memory_limit={self._limit} with {resident} in use; "
                "raise the limit or close other weights"
            )

    def _count(self, tiled: Tiling, change: int) -> None:
        """A weight came (1) or went (-1)."""
        self._weight_bytes += change * tiled.nbytes
        need = tiled.workspace_bytes(LEAST_ROWS)
        self._needs[need] += change
        if not self._needs[need]:
            del self._needs[need]

    def _room(self) -> int:
        """The bytes that one copy of the workspace may have."""
        room = min(WORKSPACE, self._largest, (self._record.memory_size or self._largest) // 16)
        if self._limit is None:
            return room
        return min(room, (self._limit - self._weight_bytes) // self._session.copies)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self._record.name,
            "library": self._library,
            "driver_version": self._record.driver.version,
            "gpu_kernels": [mode.variant for mode in self._programs],
        }

    def stats(self) -> Mapping[str, float]:
        return {"handles": self._session.handles, "bytes": self._session.nbytes, **self._seconds}

    def close(self) -> None:
        self._session.close()
