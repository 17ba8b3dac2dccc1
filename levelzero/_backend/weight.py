"""A matrix B that stays on the GPU, and the launches that multiply by it."""

from __future__ import annotations

from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from levelzero._backend import layouts
from levelzero._backend.session import Session, Workspace
from levelzero._backend.tiling import Tiling, int4_group
from levelzero._objects.handles import Buffer
from npumat import AffineArray
from npumat._dtypes import Array
from npumat.backend import QuantizedRows, Weight


class _Panel(NamedTuple):
    columns: slice
    memory: Buffer
    #: Where the kernel's arrays start in it.
    offsets: tuple[int, ...]

    @property
    def n(self) -> int:
        return int(self.columns.stop - self.columns.start)


class GpuWeight(Weight):
    """With `reuse`, its memory comes from the session's spare buffer, and goes back there."""

    def __init__(self, session: Session, tiling: Tiling, *, reuse: bool) -> None:
        self.tiling = tiling
        self.nbytes = tiling.nbytes
        self._session = session
        self._reuse = reuse and tiling.columns == tiling.n
        self._panels: list[_Panel] = []
        self._like: QuantizedRows | None = None  # an int4 weight without its rows
        session.count_weight(tiling, 1)

    def upload(self, b: Array | QuantizedRows) -> None:
        started = perf_counter()
        for columns in self.tiling.panels:
            if isinstance(b, QuantizedRows):
                self._like = b.select(np.arange(0))
                packed = layouts.pack_int4(b.select(columns))
            else:
                packed = layouts.pack_b(self.tiling.program, b[:, columns])
            memory = self._session.allocate(packed.data.nbytes, reuse=self._reuse)
            self._panels.append(_Panel(columns, memory, packed.offsets))
            with self._session.commands() as commands:
                commands.copy(memory, packed.data)
        self._session.seconds["pack_seconds"] += perf_counter() - started

    def multiply(self, a: Array, out: Array) -> None:
        self._check_open()
        tiling, room = self.tiling, self._session.room()
        step = min(len(a), tiling.rows_at_once(room))
        workspace = self._session.workspace(tiling.workspace_bytes(step), room)
        for top in range(0, len(a), step):
            self._multiply_rows(a[top : top + step], out[top : top + step], workspace)

    def _multiply_rows(self, a: Array, out: Array, workspace: Workspace) -> None:
        tiling, m, seconds = self.tiling, len(a), self._session.seconds
        a_bytes, c_offset = layouts.a_bytes(tiling.program, m, tiling.k), tiling.c_offset(m)
        host, view, device = workspace
        for panel in self._panels:
            launch = tiling.program.launch(m, panel.n)
            kernel = self._session.kernels[launch.entry]
            b, *more = map(panel.memory.at, panel.offsets)
            arguments: list[Any] = [device, b, device.at(c_offset), m, tiling.k, panel.n]
            if self._like is not None:
                arguments += [*more, int4_group(self._like)]
            sums = view[c_offset : c_offset + m * panel.n * out.itemsize]
            first = panel is self._panels[0]
            with self._session.commands() as commands:
                started = perf_counter()
                if first:
                    layouts.pack_a(tiling.program, a, view[:a_bytes])
                packed = perf_counter()
                if first and device is not host:
                    commands.copy(device, host, a_bytes)
                commands.launch(kernel, arguments, launch.group_count, launch.group_size)
                if device is not host:
                    commands.copy(host.at(c_offset), device.at(c_offset), sums.nbytes)
            done = perf_counter()
            out[:, panel.columns] = sums.view(out.dtype).reshape(m, panel.n)
            seconds["pack_seconds"] += packed - started
            seconds["run_seconds"] += done - packed
            seconds["unpack_seconds"] += perf_counter() - done

    def read(self) -> Any:
        self._check_open()
        tiling = self.tiling
        parts = [(np.empty(tiling.panel_bytes(each.n), np.uint8), each.n) for each in self._panels]
        with self._session.commands() as commands:
            for (data, _), panel in zip(parts, self._panels, strict=True):
                commands.copy(data, panel.memory, data.nbytes)
        if self._like is not None:
            return AffineArray.from_rows(layouts.unpack_int4(self._like, parts)).T
        return np.hstack([layouts.unpack_b(tiling.program, data, tiling.k, n) for data, n in parts])

    def _check_open(self) -> None:
        if not self._panels:
            raise ValueError("the weight is closed")

    def close(self) -> None:
        self._session.count_weight(self.tiling, -1)
        memories = [panel.memory for panel in self._panels]
        self._panels = []
        if self._reuse and memories:
            self._session.recycle(memories[0])
        else:
            self._session.free(*memories)
