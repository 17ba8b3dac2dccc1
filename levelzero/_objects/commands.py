"""An immediate command list that runs in order, and holds on to whatever is still in use."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from time import perf_counter_ns
from typing import Any

from levelzero._capi import check, is_lacking, new_struct
from levelzero._objects.command_checks import Command, Copy, Launch, checked_copy, checked_launch
from levelzero._objects.handles import Buffer, Context, Kernel, Place, release
from levelzero._probe.queries import INTEL, fetch
from levelzero._records import DeviceInfo
from npumat import DeviceError
from npumat._arrays import expect
from npumat._dtypes import Array
from npumat._ffi.handles import Handle
from npumat._ffi.library import invoke
from npumat._ffi.owners import Owner
from npumat._ffi.signals import SignalsHeld

_WAIT = "zeCommandListHostSynchronize"
_FOREVER = 2**64 - 1
#: Nanoseconds that tell a finished list from a busy one, on a driver that calls both a success.
_SHORT_WAIT = 10**8
#: The build of Intel's release 23.35, which still claims API version 1.3. 23.30 has in-order
#: lists too, but a wait for one does not flush the GPU's cache, so the host may read stale sums.
_FIRST_IN_ORDER_BUILD = 27191
# What a GPU that hangs may still touch. It is left for the end of the process to free.
_abandoned: list[_Pending] = []


class _Pending:
    """What queued commands may still use. Separate from CommandList, whose release needs it."""

    def __init__(self, context: Context, timeout: float | None) -> None:
        self.context = context
        self.timeout = timeout
        # In whole microseconds, as the driver counts.
        self.limit = _FOREVER if timeout is None else max(round(timeout * 1e6), 1) * 1000
        self.borrowed: list[AbstractContextManager[Any]] = []
        self.arrays: list[Array] = []
        self.asynchronous = True
        self.busy = False
        #: The limit of each wait after one that timed out, until the commands have ended.
        self.overdue_limit: int | None = None

    def hold(self, handles: Sequence[Handle[Any]]) -> None:
        for handle in handles:
            borrow = handle.borrow()
            borrow.__enter__()
            self.borrowed.append(borrow)

    def wait(self, commands: Any) -> None:
        """Wait for the queued commands, and let go of what they used. Signals must be held."""
        self.context._check_alive()
        if self.busy:
            limit = self.limit if self.overdue_limit is None else self.overdue_limit
            lib, started = self.context._lib, perf_counter_ns()
            status = lib.zeCommandListHostSynchronize(commands, limit)
            # Releases 23.26 and 23.30 return success when the time is up.
            expired = not status and 0 < limit <= perf_counter_ns() - started
            if expired or status == lib.ZE_RESULT_NOT_READY:
                self.overdue_limit = _SHORT_WAIT if expired else 0
                detail = f"the GPU has not finished within {self.timeout} s"
                check(_WAIT, lib.ZE_RESULT_NOT_READY, detail)
            if status:
                self.context._fail(_WAIT, status)
            self.busy, self.overdue_limit = False, None
        self.arrays.clear()
        while self.borrowed:
            self.borrowed.pop().__exit__(None, None, None)

    def release(self, commands: Any) -> None:
        for _ in range(2):  # a device that fails twice is lost, and uses nothing any more
            with suppress(DeviceError):
                self.wait(commands)
        if self.overdue_limit is not None and not self.context._lost:
            _abandoned.append(self)
            return
        with ExitStack() as stack:
            for borrow in self.borrowed:
                stack.push(borrow)
            release(self.context._lib, "zeCommandListDestroy", commands)


class CommandList(Owner):
    """Copies and launches that start at once and run in order.

    Read a result, or change a source, only after `synchronize`. That gives up after `timeout`
    seconds, if there is one and the driver can. So does a copy that must wait for earlier commands.
    """

    __module__ = "levelzero"

    def __init__(self, context: Context, *, timeout: float | None = None) -> None:
        expect(context, Context, "context")
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
            raise ValueError(f"timeout must be None or positive seconds, not {timeout!r}")
        self._context = context
        self._lib = lib = context._lib
        self._no_events = (lib.ffi.NULL, 0, lib.ffi.NULL)
        self._lock = threading.RLock()
        self._pending = _Pending(context, timeout)
        self._in_order = _has_in_order_lists(context._record)
        ordinal = _compute_ordinal(context)
        if not (hasattr(lib, _WAIT) and self._open_waitable(ordinal)):
            # With old software a list cannot be waited for, so each command does its own waiting.
            self._pending.asynchronous = self._in_order = False
            self._open(ordinal, lib.ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS)

    def _open(self, ordinal: int, mode: int) -> None:
        context = self._context
        flags = self._lib.ZE_COMMAND_QUEUE_FLAG_IN_ORDER if self._in_order else 0
        description = new_struct(
            "ze_command_queue_desc_t", "COMMAND_QUEUE_DESC", ordinal=ordinal, mode=mode, flags=flags
        )
        with context._handle.borrow() as owner:
            request = ("ze_command_list_handle_t", owner, context._device, description)
            self._handle = Handle(
                "Level Zero command list",
                lambda: context._new("zeCommandListCreateImmediate", *request),
                self._pending.release,
                [context._handle],
            )

    def _open_waitable(self, ordinal: int) -> bool:
        """Open an asynchronous list, if the driver behind the loader can wait for one."""
        # A new loader exports the function even over an old driver, so it has to be tried.
        self._open(ordinal, self._lib.ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS)
        limit = max(self._pending.limit, 10**9)  # an empty list may wait for the driver's set-up
        status = invoke(self._lib, _WAIT, self._handle.value, limit)
        if status:
            self.close()
            if not is_lacking(status):
                self._context._fail(_WAIT, status)
        return not status

    def copy(
        self,
        target: Buffer | Place | Array,
        source: Buffer | Place | Array,
        nbytes: int | None = None,
    ) -> None:
        """Copy `nbytes`, by default all of `source`. An array must be C-contiguous."""
        self._run([checked_copy(self._context, target, source, nbytes)], wait=False)

    def launch(
        self,
        kernel: Kernel,
        arguments: Sequence[Buffer | Place | float],
        group_count: Sequence[int],
        group_size: Sequence[int] | None = None,
    ) -> None:
        """Run `group_count` groups. `group_size` defaults to the one that the kernel requires."""
        command = checked_launch(self._context, kernel, arguments, group_count, group_size)
        self._run([command], wait=False)

    def synchronize(self) -> None:
        """Wait until everything so far has run."""
        self._run([])

    def _run(self, commands: Sequence[Command], *, wait: bool = True) -> None:
        with self._handle.borrow() as handle, self._lock, SignalsHeld():
            self._context._check_alive()
            for command in commands:
                if isinstance(command, Copy):
                    self._copy(handle, command)
                else:
                    self._launch(handle, command)
            if wait:
                self._pending.wait(handle)

    def _copy(self, handle: Any, copy: Copy) -> None:
        pending = self._pending
        if pending.busy and pending.timeout is not None and copy.on_cpu:
            pending.wait(handle)
        pending.hold(copy.handles)
        pending.arrays += copy.arrays
        if copy.nbytes:
            self._append("zeCommandListAppendMemoryCopy", handle, *copy[2:])

    def _launch(self, handle: Any, launch: Launch) -> None:
        self._pending.hold(launch.handles)
        with launch.kernel._lock:
            kernel = launch.kernel._set_up(launch.arguments, launch.group_size)
            self._append("zeCommandListAppendLaunchKernel", handle, kernel, launch.grid)

    def _append(self, function: str, handle: Any, *arguments: Any) -> None:
        if self._pending.busy and not self._in_order:
            self._context._call("zeCommandListAppendBarrier", handle, *self._no_events)
        self._pending.busy = self._pending.asynchronous
        if status := getattr(self._lib, function)(handle, *arguments, *self._no_events):
            self._context._fail(function, status)


def _has_in_order_lists(gpu: DeviceInfo) -> bool:
    """An older driver accepts the flag, and ignores it."""
    build = int(gpu.driver.version.rpartition(".")[2]) if gpu.vendor_id == INTEL else 0
    return gpu.driver.api_version >= (1, 7) or build >= _FIRST_IN_ORDER_BUILD


def _compute_ordinal(context: Context) -> int:
    lib, function = context._lib, "zeDeviceGetCommandQueueGroupProperties"
    kind, stype = "ze_command_queue_group_properties_t", "COMMAND_QUEUE_GROUP_PROPERTIES"
    for ordinal, group in enumerate(fetch(lib, function, kind, context._device, stype=stype)):
        if group.flags & lib.ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE:
            return ordinal
    raise DeviceError(function, None, "the device has no queue that runs kernels")
