"""Objects that own Level Zero's context, memory, modules and kernels, and check what C does not.

They may be closed in any order, twice, or not at all: each keeps what it was made from allocated.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np

from levelzero._capi import call, check, is_lacking, new_struct, result_name
from levelzero._objects.spirv import read_interface
from levelzero._probe.discovery import FoundDevice, find_gpu, resolve
from npumat import DeviceError
from npumat._arrays import expect, whole_number
from npumat._dtypes import Array, as_dtype
from npumat._ffi.handles import Handle
from npumat._ffi.library import Library, invoke
from npumat._ffi.owners import Owner, on_error

#: Without a relaxed-limits descriptor and a build flag, kernels go wrong in larger buffers.
LARGEST_ALLOCATION = 2**32 - 1
_ALIGNMENT = 64
# Driver 22.43 claims SPIR-V 1.2, reads 1.4, and exits the process on 1.5.
_ALWAYS_READ = (1, 4)
_AFTER_LOSS = (
    "the GPU hung or was reset, and all that was in its memory is gone. Restart the process: to "
    "close the device and open it again is not enough with Intel's driver for Linux"
)


def release(lib: Library, function: str, *arguments: Any) -> None:
    """Free something. On a lost device that reports the loss again, which is no failure."""
    status = invoke(lib, function, *arguments)
    if status != lib.ZE_RESULT_ERROR_DEVICE_LOST:
        check(function, status)


class Context(Owner):
    """A context for the GPU that `probe` lists as levelzero:`device`.

    `lib` is `levelzero.load()` unless given.
    """

    __module__ = "levelzero"

    def __init__(self, lib: Library | None = None, device: int = 0) -> None:
        device = whole_number(device, "device")
        lib = resolve(lib)
        self._create(lib, find_gpu(lib, device))

    @classmethod
    def _of(cls, lib: Library, gpu: FoundDevice) -> Context:
        context = cls.__new__(cls)
        context._create(lib, gpu)
        return context

    def _create(self, lib: Library, gpu: FoundDevice) -> None:
        self._lib, self._device, self._record = lib, gpu.device, gpu.record
        #: The function that reported DEVICE_LOST, after which nothing in the context is valid.
        self._lost = ""
        # The specification asks for this after a reset, and it finds a device that stays lost.
        status = invoke(lib, "zeDeviceGetStatus", gpu.device)
        if status and not is_lacking(status):
            self._fail("zeDeviceGetStatus", status)
        description = new_struct("ze_context_desc_t", "CONTEXT_DESC")
        self._handle = Handle(
            "Level Zero context",
            lambda: self._new("zeContextCreate", "ze_context_handle_t", gpu.driver, description),
            partial(release, lib, "zeContextDestroy"),
        )

    def _call(self, function: str, *arguments: Any) -> None:
        """Call a C function on something of this context."""
        self._check_alive()
        if status := invoke(self._lib, function, *arguments):
            self._fail(function, status)

    def _new(self, function: str, kind: str, *arguments: Any) -> Any:
        """The `kind` that a C function gives through its last argument."""
        made = self._lib.ffi.new(f"{kind} *")
        self._call(function, *arguments, made)
        return made[0]

    def _check_alive(self) -> None:
        if self._lost:
            self._fail(self._lost, self._lib.ZE_RESULT_ERROR_DEVICE_LOST)

    def _fail(self, function: str, status: int, detail: str = "") -> NoReturn:
        if status == self._lib.ZE_RESULT_ERROR_DEVICE_LOST:
            self._lost, detail = function, _AFTER_LOSS
        raise DeviceError(function, status, ", ".join(filter(None, [result_name(status), detail])))


class Buffer(Owner):
    """`nbytes` on the device or, with `host`, in host memory that the device can reach too."""

    __module__ = "levelzero"

    def __init__(self, context: Context, nbytes: int, *, host: bool = False) -> None:
        expect(context, Context, "context")
        nbytes = whole_number(nbytes, "nbytes", 1, LARGEST_ALLOCATION)
        self._context, self._nbytes, self._host = context, nbytes, host
        lib, where = context._lib, "host" if host else "device"
        description = new_struct(f"ze_{where}_mem_alloc_desc_t", f"{where.upper()}_MEM_ALLOC_DESC")
        request = (description, nbytes, _ALIGNMENT, *(() if host else (context._device,)))
        with context._handle.borrow() as owner:
            self._handle = Handle(
                "Level Zero buffer",
                lambda: context._new(f"zeMemAlloc{where.title()}", "void *", owner, *request),
                partial(release, lib, "zeMemFree", owner),
                [context._handle],
            )
        self._address = int(lib.ffi.cast("uintptr_t", self._handle.value))
        self._identity = object()

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def at(self, offset: int) -> Place:
        """The same memory from byte `offset` on, for a copy or a kernel argument."""
        return Place(self, offset)

    def view(self, dtype: Any = np.uint8) -> Array:
        """A writable array over a host buffer, which keeps it allocated."""
        element = as_dtype(dtype, "dtype")
        if element.hasobject or not element.itemsize:
            raise TypeError(f"dtype must be a type of numbers, not {element}")
        if not self._host:
            raise ValueError("device memory has no view; copy it, or allocate with host=True")
        with self._handle.borrow() as pointer:
            raw = self._context._lib.ffi.buffer(pointer, self._nbytes)
            self._handle.keep_for(raw)
        return np.frombuffer(raw, element, self._nbytes // element.itemsize)


class Place:
    """A buffer from some byte on."""

    def __init__(self, buffer: Buffer, offset: int) -> None:
        self._buffer = buffer
        self._offset = whole_number(offset, "offset", 0, buffer.nbytes - 1)


class Module(Owner):
    """SPIR-V, built for the context's device. A failure's DeviceError carries the build log."""

    __module__ = "levelzero"

    def __init__(self, context: Context, spirv: bytes, flags: str = "") -> None:
        expect(context, Context, "context")
        expect(flags, str, "flags")
        if not isinstance(spirv, bytes | bytearray | memoryview):
            raise TypeError(f"spirv must be the bytes of a module, not {type(spirv).__name__}")
        spirv = bytes(spirv)
        interface = read_interface(spirv)
        lib = context._lib
        newest = max(context._record.spirv_version, _ALWAYS_READ)
        if interface.version > newest:
            versions = (*interface.version, *newest)
            raise ValueError("spirv is version {}.{}; the device takes {}.{}".format(*versions))
        self._context, self._kernels = context, interface.kernels
        with context._handle.borrow() as owner:
            self._handle = Handle(
                "Level Zero module",
                lambda: _build(context, owner, spirv, flags),
                partial(release, lib, "zeModuleDestroy"),
                [context._handle],
            )

    @property
    def kernels(self) -> tuple[str, ...]:
        """The names of its entry points."""
        return tuple(self._kernels)


def _build(context: Context, owner: Any, spirv: bytes, flags: str) -> Any:
    context._check_alive()
    lib, ffi = context._lib, context._lib.ffi
    code, options = ffi.from_buffer("uint8_t[]", spirv), ffi.new("char[]", flags.encode())
    description = new_struct(
        "ze_module_desc_t",
        "MODULE_DESC",
        format=lib.ZE_MODULE_FORMAT_IL_SPIRV,
        inputSize=len(spirv),
        pInputModule=code,
        pBuildFlags=options,
    )
    module, log = ffi.new("ze_module_handle_t *"), ffi.new("ze_module_build_log_handle_t *")
    status = lib.zeModuleCreate(owner, context._device, description, module, log)
    text = _read_log(lib, log[0]) if status and log[0] else ""
    freed = lib.zeModuleBuildLogDestroy(log[0]) if log[0] else 0
    if status:
        context._fail("zeModuleCreate", status, text and f"build log:\n{text}")
    if freed:
        lib.zeModuleDestroy(module[0])
        check("zeModuleBuildLogDestroy", freed)
    return module[0]


def _read_log(lib: Library, log: Any) -> str:
    size = lib.ffi.new("size_t *")
    with suppress(DeviceError):  # the failed build is the error to report
        call(lib, "zeModuleBuildLogGetString", log, size, lib.ffi.NULL)
        text = lib.ffi.new("char[]", size[0] + 1)
        call(lib, "zeModuleBuildLogGetString", log, size, text)
        return str(lib.ffi.string(text).decode(errors="replace")).strip()
    return ""


class Kernel(Owner):
    """One entry point of a module."""

    __module__ = "levelzero"

    def __init__(self, module: Module, name: str) -> None:
        expect(module, Module, "module")
        if name not in module.kernels:
            raise ValueError(f"name must be one of {', '.join(module.kernels)}, not {name!r}")
        self._context, self._name, self._parameters = module._context, name, module._kernels[name]
        context, lib = self._context, self._context._lib
        text = lib.ffi.new("char[]", name.encode())
        description = new_struct("ze_kernel_desc_t", "KERNEL_DESC", pKernelName=text)
        with module._handle.borrow() as owner:
            self._handle = Handle(
                "Level Zero kernel",
                lambda: context._new("zeKernelCreate", "ze_kernel_handle_t", owner, description),
                partial(release, lib, "zeKernelDestroy"),
                [module._handle],
            )
        self._value = self._handle.value
        facts = new_struct("ze_kernel_properties_t", "KERNEL_PROPERTIES")
        with on_error(self.close):
            context._call("zeKernelGetProperties", self._value, facts)
        size = (facts.requiredGroupSizeX, facts.requiredGroupSizeY, facts.requiredGroupSizeZ)
        self._group_size = size if any(size) else None
        self._spill_bytes: int = facts.spillMemSize
        # Arguments are state of the C kernel, from when they are set until it is launched.
        self._lock = threading.Lock()
        self._group_size_set: Sequence[int] = ()
        self._arguments_set: list[tuple[bytes, object] | None] = [None] * len(self._parameters)

    def _set_up(self, arguments: Sequence[tuple[bytes, object]], size: Sequence[int]) -> Any:
        """The C kernel, with what differs from the last launch set.

        The caller has borrowed it, and holds its lock and the signals.
        """
        context, kernel, known = self._context, self._value, self._arguments_set
        for index, argument in enumerate(arguments):
            if known[index] != argument:
                data, known[index] = argument[0], None
                if status := context._lib.zeKernelSetArgumentValue(kernel, index, len(data), data):
                    context._fail("zeKernelSetArgumentValue", status)
                known[index] = argument
        if self._group_size_set != size:
            self._group_size_set = ()
            context._call("zeKernelSetGroupSize", kernel, *size)
            self._group_size_set = size
        return kernel

    @property
    def parameters(self) -> tuple[str, ...]:
        """The type of each: "pointer", or a scalar such as "int32", which has no sign."""
        return self._parameters

    @property
    def group_size(self) -> tuple[int, int, int] | None:
        """The one that it requires, if any."""
        return self._group_size

    @property
    def spill_bytes(self) -> int:
        """What the compiler could not keep in registers."""
        return self._spill_bytes
