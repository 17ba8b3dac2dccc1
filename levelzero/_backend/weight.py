"""A matrix B, or a batch of them, that stays on the GPU."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from levelzero._backend import layouts
from levelzero._backend.launches import Step, plan_steps
from levelzero._backend.memory import Memory
from levelzero._backend.session import Session
from levelzero._backend.tiling import Tiling, length
from levelzero._kernels import FEW_ROWS
from levelzero._objects.command_checks import checked_copy
from levelzero._objects.handles import Buffer
from npumat import AffineArray
from npumat._dtypes import Array, by_name
from npumat.backend import QuantizedRows, Weight


class GpuWeight(Weight):
    """With `reuse`, its memory comes from the spare buffer, and goes back there."""

    def __init__(self, session: Session, memory: Memory, tiling: Tiling, *, reuse: bool) -> None:
        self.tiling = tiling
        self.nbytes = tiling.nbytes
        self._session = session
        self._memory = memory
        self._reuse = reuse and len(tiling.panels) == 1
        self._buffers: list[Buffer] = []  # one for each panel
        self._batch: tuple[int, ...] = ()
        self._like: QuantizedRows | None = None  # an int4 weight without its matrices
        memory.count_weight(tiling, 1)

    def upload(self, b: Any) -> None:
        started, session, tiling = perf_counter(), self._session, self.tiling
        self._batch = b.shape[:-2]
        if tiling.group:
            b = _each_array(b.rows(-2), lambda x: x.reshape(tiling.count, *x.shape[-2:]))
            self._like = b.select(np.arange(0))
        else:
            b = b.reshape(tiling.count, tiling.k, tiling.n)
        for matrices, columns, *_ in tiling.panels:
            if tiling.group:
                data = layouts.pack_int4(tiling.program, b.select((matrices, columns)))
            else:
                data = layouts.pack_b(tiling.program, b[matrices, :, columns])
            self._buffers.append(self._memory.allocate(data.nbytes, reuse=self._reuse))
            session.commands()._run([checked_copy(session.context, self._buffers[-1], data)])
        session.seconds["pack_seconds"] += perf_counter() - started

    def multiply(self, a: Array, out: Array) -> None:
        self._check_open()
        tiling, m, seconds = self.tiling, a.shape[-2], self._session.seconds
        a, out = a.reshape(tiling.count, m, tiling.k), out.reshape(tiling.count, m, tiling.n)
        command_list = self._session.commands()
        for a_index, packer, commands, sums, c_index in self._steps(m):
            started = perf_counter()
            if packer is not None:
                packer.pack(a[a_index])
            packed = perf_counter()
            command_list._run(commands)
            done = perf_counter()
            out[c_index] = sums
            seconds["pack_seconds"] += packed - started
            seconds["run_seconds"] += done - packed
            seconds["unpack_seconds"] += perf_counter() - done

    def _steps(self, m: int) -> list[Step]:
        tiling, memory, buffers = self.tiling, self._memory, self._buffers
        steps: list[Step] | None = memory.remembered(buffers[0]).get((tiling, m))
        if steps is None:
            room = memory.room()
            at_once = tiling.at_once(m, room)
            workspace = memory.workspace(tiling.workspace_bytes(*at_once), room)
            steps = plan_steps(self._session, tiling, buffers, workspace, m, at_once)
            if at_once != tiling.at_once(m, memory.most_room):
                return steps  # there may be more room next time
            known = workspace.steps.setdefault(buffers[0], {})
            if len(known) > FEW_ROWS:  # enough for a prompt, and every size of a decoding batch
                del known[next(iter(known))]
            known[tiling, m] = steps
        return steps

    def read(self) -> Any:
        self._check_open()
        tiling, session = self.tiling, self._session
        b: Any
        if self._like is None:
            b = np.empty((tiling.count, tiling.k, tiling.n), by_name(tiling.program.type))
        else:
            b = _each_array(self._like, lambda x: np.empty((tiling.count, *x.shape[1:]), x.dtype))
        for panel, buffer in zip(tiling.panels, self._buffers, strict=True):
            matrices, columns, data = (
                panel.matrices,
                panel.columns,
                np.empty(panel.nbytes, np.uint8),
            )
            session.commands()._run([checked_copy(session.context, data, buffer, data.nbytes)])
            if self._like is None:
                shape = length(matrices), tiling.k, length(columns)
                b[matrices, :, columns] = layouts.unpack_b(tiling.program, data, shape)
            else:
                layouts.unpack_int4(tiling.program, data, b.select((matrices, columns)))
        if self._like is None:
            return b.reshape(*self._batch, tiling.k, tiling.n)
        rows = _each_array(b, lambda x: x.reshape(*self._batch, *x.shape[1:]))
        return AffineArray.from_rows(rows).T

    def _check_open(self) -> None:
        if not self._buffers:
            raise ValueError("the weight is closed")

    def close(self) -> None:
        self._memory.count_weight(self.tiling, -1)
        buffers, self._buffers = self._buffers, []
        if self._reuse and buffers:
            self._memory.recycle(buffers[0])
        else:
            self._memory.free(*buffers)


class BorrowedBatch(Weight):
    """The caller's batch, which `multiply(a, b, out)` uploads as it goes."""

    nbytes = 0

    def __init__(self, b: Any, multiply: Callable[[Array, Any, Array], None]) -> None:
        self._b, self._multiply = b, multiply

    def multiply(self, a: Array, out: Array) -> None:
        self._multiply(a, self._b, out)

    def read(self) -> Any:
        return self._b


def _each_array(rows: QuantizedRows, change: Callable[[Array], Array]) -> QuantizedRows:
    zero_points = None if rows.zero_points is None else change(rows.zero_points)
    return QuantizedRows(
        rows.format, change(rows.data), change(rows.scales), zero_points, *rows[4:]
    )
