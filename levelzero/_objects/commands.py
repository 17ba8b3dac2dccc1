"""An immediate command list that runs in order, and holds on to whatever is still in use."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from levelzero._capi import call, check, is_lacking, new_struct
from levelzero._objects.handles import Buffer, Context, Kernel, Place, created
from levelzero._objects.spirv import OTHER, POINTER
from levelzero._probe.queries import fetch
from npumat import DeviceError
from npumat._arrays import expect, whole_number
from npumat._dtypes import Array
from npumat._ffi.handles import Handle
from npumat._ffi.library import Library, invoke
from npumat._ffi.owners import Owner

_FOREVER = 2**64 - 1
# What a GPU that hangs may still touch. It is left for the end of the process to free.
_abandoned: list[ExitStack] = []


class _Pending:
    """What queued commands may still use. Separate from CommandList, whose release needs it."""

    def __init__(self, lib: Library, timeout: float | None) -> None:
        self.lib = lib
        self.timeout = timeout
        self.held = ExitStack()
        self.asynchronous = True
        self.busy = False
        self.timed_out = False

    def wait(self, commands: Any) -> None:
        """Wait for the queued commands. After one timeout, later calls only poll."""
        if self.busy:
            limit = _FOREVER if self.timeout is None else int(self.timeout * 1e9)
            status = invoke(
                self.lib, "zeCommandListHostSynchronize", commands, 0 if self.timed_out else limit
            )
            self.timed_out = status == self.lib.ZE_RESULT_NOT_READY
            detail = f"the GPU has not finished within {self.timeout} s" if self.timed_out else ""
            check("zeCommandListHostSynchronize", status, detail)
            self.busy = False
        self.held.close()

    def release(self, commands: Any) -> None:
        for _ in range(2):  # a device that fails twice is lost, and uses nothing any more
            with suppress(DeviceError):
                self.wait(commands)
        if self.timed_out:
            _abandoned.append(self.held)
            return
        with self.held:
            call(self.lib, "zeCommandListDestroy", commands)


class CommandList(Owner):
    """Copies and launches that start at once and run in order.

    Read a result, or change a source, only after `synchronize`, which gives up after `timeout`
    seconds if there is one and the driver can.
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
        self._pending = _Pending(lib, timeout)
        ordinal = _compute_ordinal(context)
        if not (hasattr(lib, "zeCommandListHostSynchronize") and self._open_waitable(ordinal)):
            # With old software a list cannot be waited for, so each command does its own waiting.
            self._pending.asynchronous = False
            self._open(ordinal, lib.ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS)

    def _open(self, ordinal: int, mode: int) -> None:
        lib, context = self._lib, self._context
        description = new_struct(
            "ze_command_queue_desc_t", "COMMAND_QUEUE_DESC", ordinal=ordinal, mode=mode
        )
        with context._handle.borrow() as owner:
            request = ("ze_command_list_handle_t", owner, context._device, description)
            self._handle = Handle(
                "Level Zero command list",
                lambda: created(lib, "zeCommandListCreateImmediate", *request),
                self._pending.release,
                [context._handle],
            )

    def _open_waitable(self, ordinal: int) -> bool:
        """Open an asynchronous list, if the driver behind the loader can wait for one."""
        # A new loader exports the function even over an old driver, so it has to be tried.
        lib = self._lib
        self._open(ordinal, lib.ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS)
        status = invoke(lib, "zeCommandListHostSynchronize", self._handle.value, _FOREVER)
        if status:
            self.close()
        if not is_lacking(status):
            check("zeCommandListHostSynchronize", status)
        return not status

    def copy(
        self,
        target: Buffer | Place | Array,
        source: Buffer | Place | Array,
        nbytes: int | None = None,
    ) -> None:
        """Copy `nbytes`, by default all of `source`. An array must be C-contiguous."""
        with self._handle.borrow() as commands, self._lock:
            to, room = self._hold(target, "target")
            start, available = self._hold(source, "source")
            nbytes = available if nbytes is None else whole_number(nbytes, "nbytes")
            if nbytes > min(room, available):
                raise ValueError(
                    f"cannot copy {nbytes} bytes from a source of {available} to a target of {room}"
                )
            if abs(to - start) < nbytes:
                raise ValueError("target and source overlap")
            if nbytes:
                pointers = (self._lib.ffi.cast("void *", address) for address in (to, start))
                self._append("zeCommandListAppendMemoryCopy", commands, *pointers, nbytes)

    def launch(
        self,
        kernel: Kernel,
        arguments: Sequence[Buffer | Place | float],
        group_count: Sequence[int],
        group_size: Sequence[int] | None = None,
    ) -> None:
        """Run `group_count` groups. `group_size` defaults to the one that the kernel requires."""
        expect(kernel, Kernel, "kernel")
        if not isinstance(arguments, Sequence):
            raise TypeError(f"arguments must be a list, not {type(arguments).__name__}")
        counts = _triple(group_count, "group_count")
        size = _group_size(kernel, group_size)
        if kernel._context is not self._context:
            raise ValueError("kernel belongs to another context")
        if len(arguments) != len(kernel.parameters):
            raise ValueError(
                f"{kernel._name} takes {len(kernel.parameters)} arguments, not {len(arguments)}"
            )
        with self._handle.borrow() as commands, self._lock, kernel._lock:
            handle = self._pending.held.enter_context(kernel._handle.borrow())
            for index, value in enumerate(arguments):
                self._set_argument(kernel, handle, index, value)
            if kernel._group_size_set != size:
                kernel._group_size_set = ()
                call(self._lib, "zeKernelSetGroupSize", handle, *size)
                kernel._group_size_set = size
            grid = self._lib.ffi.new("ze_group_count_t *", counts)
            self._append("zeCommandListAppendLaunchKernel", commands, handle, grid)

    def synchronize(self) -> None:
        """Wait until everything so far has run."""
        with self._handle.borrow() as commands, self._lock:
            self._pending.wait(commands)

    def _set_argument(self, kernel: Kernel, handle: Any, index: int, value: Any) -> None:
        kind, name = kernel.parameters[index], f"argument {index} of {kernel._name}"
        if kind == POINTER:  # always set: an address may have passed to another allocation
            if not isinstance(value, Buffer | Place):
                raise TypeError(f"{name} must be a Buffer, not {type(value).__name__}")
            data = np.uintp(self._hold(value, name)[0]).tobytes()
            call(self._lib, "zeKernelSetArgumentValue", handle, index, len(data), data)
            return
        data = _scalar(value, kind, name)
        if kernel._scalars_set.pop(index, None) != data:
            call(self._lib, "zeKernelSetArgumentValue", handle, index, len(data), data)
        kernel._scalars_set[index] = data

    def _hold(self, value: Buffer | Place | Array, name: str) -> tuple[int, int]:
        """Keep `value` alive until the next `synchronize`, and return its address and size."""
        if isinstance(value, np.ndarray):
            if not value.flags.c_contiguous or value.dtype.hasobject:
                raise ValueError(f"{name} must be a C-contiguous array of numbers")
            if name == "target" and not value.flags.writeable:
                raise ValueError("target is read-only")
            self._pending.held.callback(id, value)  # only to hold a reference
            return value.ctypes.data, value.nbytes
        if not isinstance(value, Buffer | Place):
            raise TypeError(f"{name} must be a Buffer or an array, not {type(value).__name__}")
        buffer, offset = (value._buffer, value._offset) if isinstance(value, Place) else (value, 0)
        if buffer._context is not self._context:
            raise ValueError(f"{name} belongs to another context")
        pointer = self._pending.held.enter_context(buffer._handle.borrow())
        return int(self._lib.ffi.cast("uintptr_t", pointer)) + offset, buffer.nbytes - offset

    def _append(self, function: str, commands: Any, *arguments: Any) -> None:
        if self._pending.busy:  # the in-order flag is newer than some drivers
            call(self._lib, "zeCommandListAppendBarrier", commands, *self._no_events)
        self._pending.busy = self._pending.asynchronous
        call(self._lib, function, commands, *arguments, *self._no_events)


def _compute_ordinal(context: Context) -> int:
    lib, function = context._lib, "zeDeviceGetCommandQueueGroupProperties"
    kind, stype = "ze_command_queue_group_properties_t", "COMMAND_QUEUE_GROUP_PROPERTIES"
    for ordinal, group in enumerate(fetch(lib, function, kind, context._device, stype=stype)):
        if group.flags & lib.ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE:
            return ordinal
    raise DeviceError(function, None, "the device has no queue that runs kernels")


def _triple(values: Sequence[int], name: str) -> tuple[int, ...]:
    if not (isinstance(values, Sequence) and 1 <= len(values) <= 3):
        raise TypeError(f"{name} must be a list of one to three integers, not {values!r}")
    return (*(whole_number(value, name, 1, 2**32 - 1) for value in values), 1, 1)[:3]


def _group_size(kernel: Kernel, given: Sequence[int] | None) -> tuple[int, ...]:
    size = kernel.group_size if given is None else _triple(given, "group_size")
    if size is None:
        raise ValueError(f"{kernel._name} has no required group size, so it needs group_size")
    if kernel.group_size not in (None, size):
        raise ValueError(f"group_size must be {kernel.group_size} for {kernel._name}, not {size}")
    return size


def _scalar(value: Any, kind: str, name: str) -> bytes:
    """A number as the kernel's own type: the driver accepts any size, and reads garbage."""
    if kind == OTHER:
        raise ValueError(f"{name} is neither a scalar nor a global pointer, so it cannot be set")
    if kind.startswith("float") and isinstance(value, int | float | np.integer | np.floating):
        return np.array(value, kind).tobytes()
    if not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be {kind}, not {type(value).__name__}")
    bits, number = int(kind[3:]), int(value)
    if not -(1 << bits - 1) <= number < 1 << bits:
        raise ValueError(f"{name} must fit {bits} bits, but is {number}")
    return number.to_bytes(bits // 8, "little", signed=number < 0)
