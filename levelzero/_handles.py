"""Objects that own Level Zero's context, memory, modules and kernels, and check what C does not.

They may be closed in any order, twice, or not at all: each keeps what it was made from allocated.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from levelzero._capi import check, new_struct
from levelzero._discovery import discover, resolve
from levelzero._spirv import read_interface
from npumat._dtypes import Array
from npumat._errors import DeviceError, UnavailableError
from npumat._handles import Closing, Handle
from npumat._library import Library

#: Without a relaxed-limits descriptor and a build flag, kernels go wrong in larger buffers.
LARGEST_ALLOCATION = 2**32 - 1
_ALIGNMENT = 64


def call(lib: Library, function: str, *arguments: Any) -> None:
    check(function, getattr(lib, function)(*arguments))


def created(lib: Library, function: str, kind: str, *arguments: Any) -> Any:
    """The `kind` that a C function gives through its last argument."""
    made = lib.ffi.new(f"{kind} *")
    call(lib, function, *arguments, made)
    return made[0]


def releaser(lib: Library, function: str, *first: Any) -> Callable[[Any], None]:
    return lambda value: call(lib, function, *first, value)


class Owner(Closing):
    _handle: Handle[Any]

    @property
    def closed(self) -> bool:
        return self._handle.closed

    def close(self) -> None:
        self._handle.close()


class Context(Owner):
    """A context for one device. `driver` and `device` are the C handles."""

    def __init__(self, lib: Library, driver: Any, device: Any) -> None:
        for name, value in (("driver", driver), ("device", device)):
            kind = lib.ffi.typeof(f"ze_{name}_handle_t")
            if not (isinstance(value, lib.ffi.CData) and lib.ffi.typeof(value) is kind and value):
                raise TypeError(f"{name} must be a {kind.cname} that is not NULL, not {value!r}")
        self.lib, self.device = lib, device
        description = new_struct("ze_context_desc_t", "CONTEXT_DESC")
        self._handle = Handle(
            "Level Zero context",
            lambda: created(lib, "zeContextCreate", "ze_context_handle_t", driver, description),
            releaser(lib, "zeContextDestroy"),
        )

    @classmethod
    def open(cls, device: str = "levelzero:0", *, library: Library | None = None) -> Context:
        """A context for the GPU that `probe` lists under this name."""
        lib = resolve(library)
        gpus = {each.record.device: each for each in discover(lib) if each.record.kind == "gpu"}
        if device not in gpus:
            raise UnavailableError(f"there is no GPU {device!r}; Level Zero has {list(gpus)}")
        return cls(lib, gpus[device].driver, gpus[device].device)


class Memory(Owner):
    """`nbytes` on the device or, with `host`, in host memory that the device can reach too."""

    def __init__(self, context: Context, nbytes: int, *, host: bool = False) -> None:
        nbytes = operator.index(nbytes)
        if not 0 < nbytes <= LARGEST_ALLOCATION:
            raise ValueError(f"nbytes must be from 1 to {LARGEST_ALLOCATION}, not {nbytes}")
        self.context, self.nbytes, self.host = context, nbytes, host
        where = "host" if host else "device"
        description = new_struct(f"ze_{where}_mem_alloc_desc_t", f"{where.upper()}_MEM_ALLOC_DESC")
        request = (description, nbytes, _ALIGNMENT, *(() if host else (context.device,)))
        with context._handle.borrow() as owner:
            self._handle = Handle(
                "Level Zero memory",
                lambda: created(
                    context.lib, f"zeMemAlloc{where.title()}", "void *", owner, *request
                ),
                releaser(context.lib, "zeMemFree", owner),
                [context._handle],
            )

    def at(self, offset: int) -> Place:
        """The same memory from byte `offset` on, for a copy or a kernel argument."""
        if not 0 <= operator.index(offset) < self.nbytes:
            raise ValueError(f"offset must be from 0 to {self.nbytes - 1}, not {offset}")
        return Place(self, int(offset))

    def array(self) -> Array:
        """A uint8 view of host memory, which stays allocated for as long as the view lives."""
        if not self.host:
            raise ValueError("device memory has no view; copy it, or allocate with host=True")
        with self._handle.borrow() as pointer:
            buffer = self.context.lib.ffi.buffer(pointer, self.nbytes)
            self._handle.keep_for(buffer)
        return np.frombuffer(buffer, np.uint8)


class Place(NamedTuple):
    memory: Memory
    offset: int


class Module(Owner):
    """SPIR-V, built for the context's device. A failure's DeviceError carries the build log."""

    def __init__(self, context: Context, spirv: bytes, flags: str = "") -> None:
        spirv = bytes(memoryview(spirv))
        interface = read_interface(spirv)
        lib = context.lib
        if interface.version > (1, 5):  # older drivers exit the process on what they cannot read
            _check_version(context, interface.version)
        self.context = context
        #: The types of each kernel's parameters.
        self.kernels = interface.kernels
        with context._handle.borrow() as owner:
            self._handle = Handle(
                "Level Zero module",
                lambda: _build(lib, owner, context.device, spirv, flags),
                releaser(lib, "zeModuleDestroy"),
                [context._handle],
            )


def _check_version(context: Context, version: tuple[int, int]) -> None:
    properties = new_struct("ze_device_module_properties_t", "DEVICE_MODULE_PROPERTIES")
    call(context.lib, "zeDeviceGetModuleProperties", context.device, properties)
    newest = divmod(properties.spirvVersionSupported, 1 << 16)
    if version > newest:
        raise ValueError(
            "spirv is version {}.{}, but the device takes up to {}.{}".format(*version, *newest)
        )


def _build(lib: Library, context: Any, device: Any, spirv: bytes, flags: str) -> Any:
    ffi = lib.ffi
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
    status = lib.zeModuleCreate(context, device, description, module, log)
    text = _read_log(lib, log[0]) if status and log[0] else ""
    freed = lib.zeModuleBuildLogDestroy(log[0]) if log[0] else 0
    check("zeModuleCreate", status, text and f"build log:\n{text}")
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

    def __init__(self, module: Module, name: str) -> None:
        if name not in module.kernels:
            raise ValueError(f"name must be one of {', '.join(module.kernels)}, not {name!r}")
        self.context, self.name, self.parameters = module.context, name, module.kernels[name]
        lib = self.context.lib
        text = lib.ffi.new("char[]", name.encode())
        description = new_struct("ze_kernel_desc_t", "KERNEL_DESC", pKernelName=text)
        with module._handle.borrow() as owner:
            self._handle = Handle(
                "Level Zero kernel",
                lambda: created(lib, "zeKernelCreate", "ze_kernel_handle_t", owner, description),
                releaser(lib, "zeKernelDestroy"),
                [module._handle],
            )
        facts = new_struct("ze_kernel_properties_t", "KERNEL_PROPERTIES")
        try:
            call(lib, "zeKernelGetProperties", self._handle.value, facts)
        except DeviceError:
            self.close()
            raise
        size = (facts.requiredGroupSizeX, facts.requiredGroupSizeY, facts.requiredGroupSizeZ)
        #: The group size that the kernel requires, or None.
        self.group_size: tuple[int, int, int] | None = size if any(size) else None
        #: What the compiler could not keep in registers.
        self.spill_bytes: int = facts.spillMemSize
        # Arguments are state of the C kernel, from when they are set until it is launched.
        self._lock = threading.Lock()
        self._group_size_set: Sequence[int] = ()
        self._scalars_set: dict[int, bytes] = {}
