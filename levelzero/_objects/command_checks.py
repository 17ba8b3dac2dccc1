"""Checks the arguments of a copy or a launch, which the driver takes on trust.

The result is a command that a list of the same context may run any number of times.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from levelzero._objects.handles import Buffer, Context, Kernel, Place
from levelzero._objects.spirv import OTHER, POINTER
from npumat._arrays import expect, whole_number
from npumat._dtypes import Array
from npumat._ffi.handles import Handle

#: Intel's driver may do a copy of up to this many bytes between buffers on the CPU.
SMALL_COPY = 2**16


class Copy(NamedTuple):
    #: What must stay allocated until it has run.
    handles: list[Handle[Any]]
    arrays: list[Array]
    target: Any
    source: Any
    nbytes: int

    @property
    def on_cpu(self) -> bool:
        """Whether the driver may do it itself, after waiting for the list without any limit."""
        return bool(self.arrays) or self.nbytes <= SMALL_COPY


class Launch(NamedTuple):
    handles: list[Handle[Any]]
    kernel: Kernel
    #: The bytes of each, and for a pointer its buffer's identity: an address may pass to another.
    arguments: list[tuple[bytes, object]]
    group_size: tuple[int, ...]
    grid: Any


Command: TypeAlias = Copy | Launch


def checked_copy(
    context: Context,
    target: Buffer | Place | Array,
    source: Buffer | Place | Array,
    nbytes: int | None = None,
) -> Copy:
    handles, arrays, places = [], [], []
    for value, name in ((target, "target"), (source, "source")):
        if isinstance(value, np.ndarray):
            _check_array(value, name)
            arrays.append(value)
            places.append((value.ctypes.data, value.nbytes))
        elif isinstance(value, Buffer | Place):
            buffer, offset = _located(context, value, name)
            handles.append(buffer._handle)
            places.append((buffer._address + offset, buffer.nbytes - offset))
        else:
            raise TypeError(f"{name} must be a Buffer or an array, not {type(value).__name__}")
    (to, room), (start, available) = places
    nbytes = available if nbytes is None else whole_number(nbytes, "nbytes")
    if nbytes > min(room, available):
        raise ValueError(
            f"cannot copy {nbytes} bytes from a source of {available} to a target of {room}"
        )
    if abs(to - start) < nbytes:
        raise ValueError("target and source overlap")
    cast = context._lib.ffi.cast
    return Copy(handles, arrays, cast("void *", to), cast("void *", start), nbytes)


def checked_launch(
    context: Context,
    kernel: Kernel,
    arguments: Sequence[Buffer | Place | float],
    group_count: Sequence[int],
    group_size: Sequence[int] | None,
) -> Launch:
    expect(kernel, Kernel, "kernel")
    if not isinstance(arguments, Sequence):
        raise TypeError(f"arguments must be a list, not {type(arguments).__name__}")
    counts = _triple(group_count, "group_count")
    size = _group_size(kernel, group_size)
    if kernel._context is not context:
        raise ValueError("kernel belongs to another context")
    if len(arguments) != len(kernel.parameters):
        raise ValueError(
            f"{kernel._name} takes {len(kernel.parameters)} arguments, not {len(arguments)}"
        )
    handles = [kernel._handle]
    values: list[tuple[bytes, object]] = []
    for index, (kind, value) in enumerate(zip(kernel.parameters, arguments, strict=True)):
        name = f"argument {index} of {kernel._name}"
        if kind != POINTER:
            values.append((_scalar(value, kind, name), None))
            continue
        if not isinstance(value, Buffer | Place):
            raise TypeError(f"{name} must be a Buffer, not {type(value).__name__}")
        buffer, offset = _located(context, value, name)
        values.append(((buffer._address + offset).to_bytes(8, sys.byteorder), buffer._identity))
        if buffer._handle not in handles:
            handles.append(buffer._handle)
    return Launch(handles, kernel, values, size, context._lib.ffi.new("ze_group_count_t *", counts))


def _check_array(value: Array, name: str) -> None:
    if not value.flags.c_contiguous or value.dtype.hasobject:
        raise ValueError(f"{name} must be a C-contiguous array of numbers")
    if name == "target" and not value.flags.writeable:
        raise ValueError("target is read-only")


def _located(context: Context, value: Buffer | Place, name: str) -> tuple[Buffer, int]:
    buffer, offset = (value._buffer, value._offset) if isinstance(value, Place) else (value, 0)
    if buffer._context is not context:
        raise ValueError(f"{name} belongs to another context")
    return buffer, offset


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
