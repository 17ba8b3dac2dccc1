"""Matmul on one Intel GPU, with the kernels that its probe allows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

from levelzero._backend.memory import Memory
from levelzero._backend.selection import select
from levelzero._backend.session import Session
from levelzero._backend.tiling import Tiling, int4_group, tile
from levelzero._backend.weight import BorrowedBatch, GpuWeight
from levelzero._probe.discovery import FoundDevice
from npumat._arrays import check_options, whole_number
from npumat._dtypes import Array
from npumat._ffi.library import Library
from npumat._ffi.owners import on_error
from npumat.backend import Backend, Mode, Weight


class LevelZeroBackend(Backend):
    """`memory_limit` caps the bytes of resident weights and working buffers together."""

    # Both entry points of a module, with several groups, ragged in every direction. The last
    # gives each slice of K several steps, and more than one group.
    check_shapes = ((5, 83, 70), (67, 83, 133), (2, 531, 5))

    def __init__(
        self, lib: Library, gpu: FoundDevice, *, memory_limit: int | None = None, **unknown: Any
    ) -> None:
        check_options("levelzero", unknown, "memory_limit")
        if memory_limit is not None:
            memory_limit = whole_number(memory_limit, "memory_limit", least=1)
        self._record = gpu.record
        self._library, self.emulated = lib.path, lib.emulated
        self._programs = {program.mode: program for program in select(gpu.record)}
        self._session = Session(lib, gpu)
        self._memory = Memory(self._session, lib, gpu.record, memory_limit)

    def modes(self) -> Sequence[Mode]:
        return tuple(self._programs)

    def check(self, mode: Mode, b: Any) -> None:
        self._memory.check_room(self._tiling(mode, b))

    def load(self, mode: Mode, b: Any, *, keep: bool) -> Weight:
        tiling = self._tiling(mode, b)
        self._memory.make_room(tiling)
        self._session.build(tiling.program)
        weight = GpuWeight(self._session, self._memory, tiling, reuse=not keep)
        with on_error(weight.close):
            weight.upload(b)
        return weight

    def load_batch(self, mode: Mode, b: Any, *, keep: bool) -> Weight:
        if keep:
            return self.load(mode, b, keep=True)
        return BorrowedBatch(b, partial(self._multiply_in_parts, mode))

    def _multiply_in_parts(self, mode: Mode, a: Array, b: Any, out: Array) -> None:
        """A batch that is used once is halved until its parts are small enough."""
        if b.ndim == 2 or self._memory.suits_one_use(self._tiling(mode, b)):
            self.multiply_once(mode, a, b, out)
            return
        half = len(b) // 2
        for part in (slice(half), slice(half, None)) if half else (0,):
            self._multiply_in_parts(mode, a[part], b[part], out[part])

    def _tiling(self, mode: Mode, b: Any) -> Tiling:
        program, (*batch, k, n) = self._programs[mode], b.shape
        group = int4_group(b.rows(-2)) if program.layout == "int4" else 0
        return tile(program, (prod(batch), k, n), group, self._memory.largest_buffer)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self._record.name,
            "library": self._library,
            "driver_version": self._record.driver.version,
            "gpu_kernels": [mode.variant for mode in self._programs],
        }

    def stats(self) -> Mapping[str, float]:
        session = self._session
        return {"handles": len(session.owned), "bytes": self._memory.nbytes, **session.seconds}

    def close(self) -> None:
        self._memory.close()
        self._session.close()
