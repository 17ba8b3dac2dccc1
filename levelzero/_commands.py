"""An immediate command list that runs in order, and holds on to whatever is still in use."""

from __future__ import annotations

import operator
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from levelzero._capi import check, new_struct
from levelzero._handles import Context, Kernel, Memory, Owner, Place, call, created
from levelzero._spirv import OTHER, POINTER
from npumat._dtypes import Array
from npumat._errors import DeviceError
from npumat._handles import Handle
from npumat._library import Library

_FOREVER = 2**64 - 1


class _Pending:
    """What the device may still be using. Apart from the list, whose release has to wait for it."""

    def __init__(self, lib: Library) -> None:
        self.lib = lib
        self.held = ExitStack()
        self.asynchronous = True
        self.busy = False

    def wait(self, commands: Any) -> None:
        if self.busy:
            call(self.lib, "zeCommandListHostSynchronize", commands, _FOREVER)
            self.busy = False
        self.held.close()

    def release(self, commands: Any) -> None:
        for _ in range(2):  # a device that fails twice is lost, and uses nothing any more
            with suppress(DeviceError):
                self.wait(commands)
        with self.held:
            call(self.lib, "zeCommandListDestroy", commands)


class CommandList(Owner):
    """Copies and launches that start at once and run in order.

    Read a result, or change a source, only after `synchronize`.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self._lib = lib = context.lib
        self._no_events = (lib.ffi.NULL, 0, lib.ffi.NULL)
        self._lock = threading.RLock()
        self._pending = _Pending(lib)
        ordinal = _compute_ordinal(context)
        if not (hasattr(lib, "zeCommandListHostSynchronize") and self._open_waitable(ordinal)):
            # With old software a list cannot be waited for, so each command does its own waiting.
            self._pending.asynchronous = False
            self._open(ordinal, lib.ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS)

    def _open(self, ordinal: int, mode: int) -> None:
        lib, context = self._lib, self.context
        description = new_struct(
            "ze_command_queue_desc_t", "COMMAND_QUEUE_DESC", ordinal=ordinal, mode=mode
        )
        with context._handle.borrow() as owner:
            request = ("ze_command_list_handle_t", owner, context.device, description)
            self._handle = Handle(
                "Level Zero command list",
                lambda: created(lib, "zeCommandListCreateImmediate", *request),
                self._pending.release,
                [context._handle],
            )

    def _open_waitable(self, ordinal: int) -> bool:
        """A new loader has the function even where its driver has not."""
        lib = self._lib
        self._open(ordinal, lib.ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS)
        status = lib.zeCommandListHostSynchronize(self._handle.value, _FOREVER)
        if status:
            self.close()
        if status not in (
            lib.ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
            lib.ZE_RESULT_ERROR_UNSUPPORTED_VERSION,
            lib.ZE_RESULT_ERROR_UNINITIALIZED,
        ):
            check("zeCommandListHostSynchronize", status)
        return not status

    def copy(
        self,
        target: Memory | Place | Array,
        source: Memory | Place | Array,
        nbytes: int | None = None,
    ) -> None:
        """Copy `nbytes`, by default all of `source`. An array must be C-contiguous."""
        with self._handle.borrow() as commands, self._lock:
            to, room = self._hold(target, "target")
            start, available = self._hold(source, "source")
            nbytes = available if nbytes is None else operator.index(nbytes)
            if not 0 <= nbytes <= min(room, available):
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
        arguments: Sequence[Memory | Place | float],
        group_count: Sequence[int],
        group_size: Sequence[int] | None = None,
    ) -> None:
        """Run `group_count` groups. `group_size` defaults to the one that the kernel requires."""
        counts = _triple(group_count, "group_count")
        size = _group_size(kernel, group_size)
        if kernel.context is not self.context:
            raise ValueError("kernel belongs to another context")
        if len(arguments) != len(kernel.parameters):
            raise ValueError(
                f"{kernel.name} takes {len(kernel.parameters)} arguments, not {len(arguments)}"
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
        kind, name = kernel.parameters[index], f"argument {index} of {kernel.name}"
        if kind == POINTER:  # always set: an address may have passed to another allocation
            if not isinstance(value, Memory | Place):
                raise TypeError(f"{name} must be Memory, not {type(value).__name__}")
            data = self._lib.ffi.new("uintptr_t *", self._hold(value, name)[0])
            call(
                self._lib,
                "zeKernelSetArgumentValue",
                handle,
                index,
                self._lib.ffi.sizeof("void *"),
                data,
            )
            return
        data = _scalar(value, kind, name)
        if kernel._scalars_set.pop(index, None) != data:
            call(self._lib, "zeKernelSetArgumentValue", handle, index, len(data), data)
        kernel._scalars_set[index] = data

    def _hold(self, value: Memory | Place | Array, name: str) -> tuple[int, int]:
        """Its address and size, both good until the next `synchronize`."""
        if isinstance(value, np.ndarray):
            if not value.flags.c_contiguous or value.dtype.hasobject:
                raise ValueError(f"{name} must be a C-contiguous array of numbers")
            if name == "target" and not value.flags.writeable:
                raise ValueError("target is read-only")
            self._pending.held.callback(id, value)
            return value.ctypes.data, value.nbytes
        if not isinstance(value, Memory | Place):
            raise TypeError(f"{name} must be Memory or an array, not {type(value).__name__}")
        memory, offset = value if isinstance(value, Place) else (value, 0)
        if memory.context is not self.context:
            raise ValueError(f"{name} belongs to another context")
        pointer = self._pending.held.enter_context(memory._handle.borrow())
        return int(self._lib.ffi.cast("uintptr_t", pointer)) + offset, memory.nbytes - offset

    def _append(self, function: str, commands: Any, *arguments: Any) -> None:
        if self._pending.busy:  # the in-order flag is newer than some drivers
            call(self._lib, "zeCommandListAppendBarrier", commands, *self._no_events)
        self._pending.busy = self._pending.asynchronous
        call(self._lib, function, commands, *arguments, *self._no_events)


def _compute_ordinal(context: Context) -> int:
    lib, function = context.lib, "zeDeviceGetCommandQueueGroupProperties"
    count = lib.ffi.new("uint32_t *")
    call(lib, function, context.device, count, lib.ffi.NULL)
    blank = {"stype": lib.ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES}
    groups = lib.ffi.new("ze_command_queue_group_properties_t[]", [blank] * count[0])
    call(lib, function, context.device, count, groups)
    for ordinal, group in enumerate(groups):
        if group.flags & lib.ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE:
            return ordinal
    raise DeviceError(function, None, "the device has no queue that runs kernels")


def _triple(values: Sequence[int], name: str) -> tuple[int, ...]:
    numbers = tuple(map(operator.index, values))
    if not (1 <= len(numbers) <= 3 and all(0 < number < 2**32 for number in numbers)):
        raise ValueError(f"{name} must be one to three positive 32-bit integers, not {numbers}")
    return (*numbers, 1, 1)[:3]


def _group_size(kernel: Kernel, given: Sequence[int] | None) -> tuple[int, ...]:
    size = kernel.group_size if given is None else _triple(given, "group_size")
    if size is None:
        raise ValueError(f"{kernel.name} has no required group size, so it needs group_size")
    if kernel.group_size not in (None, size):
        raise ValueError(f"group_size must be {kernel.group_size} for {kernel.name}, not {size}")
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
