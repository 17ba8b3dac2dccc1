"""The whole virtual Level Zero runtime: immediate command lists, copies and launches.

It does not execute SPIR-V. It knows npumat's kernels by name, and computes what they should.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from emu._runtime import Misuse
from emu._ze.compute_kernels import Gemm, Operand, gemm_named
from emu._ze.compute_memory import Allocation, Span
from emu._ze.compute_objects import KernelState, Object, ObjectRuntime
from emu._ze.compute_queue import Command, Queue
from emu._ze.compute_spirv import POINTER, Entry
from levelzero._capi import HEADER
from npumat._dtypes import Array
from npumat._ffi.library import prototypes

_FOREVER = 2**64 - 1
#: The largest copies that the driver does on the CPU, from one kind of memory to another. These are
#: Battlemage's limits, the highest. Those of host memory hold only on an in-order list.
_CPU_COPY_BYTES = {
    ("pageable", "device memory"): 10 * 2**20,
    ("device memory", "pageable"): 2**16,
    ("host memory", "device memory"): 2**16,
    ("device memory", "host memory"): 2**12,
}


class Launch(NamedTuple):
    """A launch as it was appended: later changes to the kernel do not reach it."""

    entry: Entry
    gemm: Gemm
    scalars: list[int]
    operands: list[Operand]
    group_size: tuple[int, ...]
    group_count: tuple[int, ...]


class ComputeRuntime(ObjectRuntime):
    releasing = frozenset(name for name in prototypes(HEADER) if name.endswith(("Destroy", "Free")))

    def zeCommandListCreateImmediate(
        self, context: Any, device: Any, description: Any, out: Any
    ) -> int:
        owner, lib, groups = self._find(context, "context"), self.lib, self.gpu.queue_groups
        self._check_gpu(device)
        ordinal = self.struct(description, "COMMAND_QUEUE_DESC").ordinal
        if ordinal >= len(groups) or description.index >= groups[ordinal][1]:
            raise self.refusal("INVALID_ARGUMENT", "there is no such queue")
        honours_order = self.release.number >= (23, 30)  # older ones ignore the flag
        queue = Queue(
            synchronous=description.mode == lib.ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS,
            in_order=honours_order and bool(description.flags & lib.ZE_COMMAND_QUEUE_FLAG_IN_ORDER),
            runs_kernels=bool(
                groups[ordinal][0] & lib.ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE
            ),
        )
        self._create(out, "command list", owner, queue)
        self._queues.append(queue)
        return 0

    def zeCommandListDestroy(self, commands: Any) -> int:
        queue = self._find(commands, "command list", to_free=True).state
        if queue.pending:
            raise Misuse("the list has commands that were not waited for")
        self._queues.remove(queue)
        return self._destroy(commands, "command list")

    def zeCommandListHostSynchronize(self, commands: Any, timeout: int) -> int:
        queue, release = self._find(commands, "command list").state, self.release.number
        to_host = (command.write.allocation.kind != "device memory" for command in queue.pending)
        if release == (23, 30) and queue.in_order and any(to_host):
            queue.discard()
            raise Misuse("this release does not flush an in-order list's results to the host")
        if timeout == _FOREVER or release == (23, 22) or not self._hangs(queue):
            self._wait_without_limit(queue)
        elif release < (23, 35):  # these report success when the time is up
            time.sleep(timeout / 1e9)
        else:  # at once, to spare tests the wait
            return self.timeout_code
        return 0

    def _hangs(self, queue: Queue) -> bool:
        return bool(self.faults.hang and queue.pending and not self.faults.reset)

    def _wait_without_limit(self, queue: Queue) -> None:
        if self._hangs(queue):
            raise Misuse("it would wait for ever, for a GPU that hangs")
        if queue.pending and self.faults.reset:
            self.faults.reset = self.faults.hang = False
            self._reset()
            self._refuse_if_lost()
        queue.drain()

    def zeCommandListAppendBarrier(self, commands: Any, *events: Any) -> int:
        self._command_list(commands, events).state.unordered.clear()
        return 0

    def zeCommandListAppendMemoryCopy(
        self, commands: Any, target: Any, source: Any, size: int, *events: Any
    ) -> int:
        found = self._command_list(commands, events)
        to = self._copy_span(target, size, found, "the target")
        start = self._copy_span(source, size, found, "the source")
        if self._hangs(found.state) and self._copies_on_cpu(found.state, start, to):
            self._wait_without_limit(found.state)
        # Pageable memory may be gone by the time of the wait, and reading it would crash us.
        data = start.data.copy() if self._is_idle_pageable(start) else start.data
        self._append(found, Command(partial(np.copyto, to.data, data), {"the source": start}, to))
        return 0

    def zeCommandListAppendLaunchKernel(
        self, commands: Any, kernel: Any, grid: Any, *events: Any
    ) -> int:
        found, launched = self._command_list(commands, events), self._find(kernel, "kernel")
        assert launched.parent is not None
        if launched.parent.parent is not found.parent or not found.state.runs_kernels:
            raise Misuse("the list is for copies only, or of another context than the kernel")
        launch, addresses = self._launch(launched.state, grid)
        spans = {
            operand.name: self._operand_span(address, operand, found)
            for address, operand in zip(addresses, launch.operands, strict=True)
        }
        run = partial(self._execute, launch, [span.data for span in spans.values()])
        written = spans.pop("c")
        self._append(found, Command(run, spans, written, launched))
        return 0

    def _command_list(self, commands: Any, events: Sequence[Any]) -> Object:
        if any(events):
            raise Misuse("the virtual driver has made no events")
        return self._find(commands, "command list")

    def _append(self, commands: Object, command: Command) -> None:
        queue = commands.state
        queue.append(command, self._pending(but=queue))
        if queue.synchronous:
            try:
                self._wait_without_limit(queue)
            finally:
                queue.discard()

    def _copies_on_cpu(self, queue: Queue, source: Span, target: Span) -> bool:
        kinds = source.allocation.kind, target.allocation.kind
        applies = not self.gpu.integrated and (queue.in_order or "pageable" in kinds)
        return applies and source.data.size <= _CPU_COPY_BYTES.get(kinds, 0)

    def _copy_span(self, pointer: Any, size: int, commands: Object, name: str) -> Span:
        address = self._address(pointer)
        span = self._memory.span(address, size, commands.parent, name)
        if span is not None:
            return span
        data = np.frombuffer(self.ffi.buffer(pointer, size), np.uint8)
        return Span(Allocation("pageable", None, address, data), 0, size)

    def _is_idle_pageable(self, span: Span) -> bool:
        written = (command.write for command in self._pending())
        return span.allocation.kind == "pageable" and not any(map(span.overlaps, written))

    def _launch(self, state: KernelState, grid: Any) -> tuple[Launch, list[int]]:
        """The checked launch, and the addresses among its arguments."""
        entry, gemm = state.entry, gemm_named(state.entry.name)
        if gemm is None:
            reason = f"the virtual GPU runs only npumat's own kernels, not {entry.name}"
            raise self.refusal("UNSUPPORTED_FEATURE", reason)
        if unset := set(range(len(entry.parameters))) - set(state.arguments):
            raise Misuse(f"argument {min(unset)} of {entry.name} was never set")
        if not (state.group_size and grid):
            raise Misuse(f"{entry.name} has no group size, or no group counts")
        values = [(kind, state.arguments[index]) for index, kind in enumerate(entry.parameters)]
        scalars = [value for kind, value in values if kind != POINTER]
        counts = (grid.groupCountX, grid.groupCountY, grid.groupCountZ)
        if 0 in counts:
            raise Misuse(f"the group counts {counts} launch nothing")
        gemm.check_grid(scalars, counts)
        launch = Launch(
            entry, gemm, scalars, gemm.operands(scalars, counts[2]), state.group_size, counts
        )
        return launch, [value for kind, value in values if kind == POINTER]

    def _operand_span(self, address: int, operand: Operand, commands: Object) -> Span:
        span = self._memory.span(address, operand.nbytes, commands.parent, operand.name)
        if span is None:
            raise Misuse(f"{operand.name} is not memory that Level Zero allocated")
        if address % operand.alignment:
            raise Misuse(f"{operand.name} is not aligned to {operand.alignment} bytes")
        if span.stop > 2**32 or operand.nbytes >= 2**31:
            raise Misuse(f"{operand.name} is beyond the reach of the kernel's 32-bit offsets")
        return span

    def _execute(self, launch: Launch, memory: list[Array]) -> None:
        """Run a kernel on the bytes of its pointer arguments."""
        arrays = [operand.view(data) for operand, data in zip(launch.operands, memory, strict=True)]
        if launch.entry.dpas and launch.entry.sub_group_size != self.gpu.dpas_width:
            arrays[2][...] = 0  # Intel's compiler builds such a kernel with the multiply deleted
        else:
            launch.gemm.compute(launch.scalars, arrays, self._product)
