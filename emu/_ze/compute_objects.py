"""The virtual driver's objects: contexts, memory, modules and kernels."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from math import prod
from typing import Any

from emu._faults import Faults
from emu._runtime import Misuse
from emu._ze.compute_memory import AddressSpace, Allocation
from emu._ze.compute_queue import Command, Queue
from emu._ze.compute_spirv import POINTER, Entry, read_entries
from emu._ze.discovery import NPU, DiscoveryRuntime


@dataclass(eq=False)
class Object:
    kind: str
    #: The object that it was created from, which must be destroyed after it.
    parent: Object | None
    state: Any


@dataclass
class KernelState:
    entry: Entry
    arguments: dict[int, int] = field(default_factory=dict)
    group_size: tuple[int, ...] = ()


class ObjectRuntime(DiscoveryRuntime):
    """`compiler=False` acts as a driver that was installed without libigc."""

    def __init__(
        self, chip: str, faults: Faults | None = None, *, compiler: bool = True, **options: Any
    ) -> None:
        super().__init__(chip, faults, **options)
        self._compiler = compiler
        self._objects: dict[int, Object] = {}
        self._numbers = count(0x100000, 0x10)  # never reused, so a stale handle is always caught
        self._memory = AddressSpace()
        self._queues: list[Queue] = []
        #: After a reset. Intel's driver for Linux never recovers within the process.
        self._lost = False

    def live(self) -> dict[str, int]:
        with self._lock:
            return dict(Counter(each.kind for each in self._resources()))

    def _resources(self) -> list[Object | Allocation]:
        return [*self._objects.values(), *self._memory.allocations.values()]

    def _create(self, out: Any, kind: str, parent: Object | None, state: Any) -> int:
        if not out:
            raise Misuse(f"the pointer for the new {kind} is NULL")
        number = next(self._numbers)
        self._objects[number] = Object(kind, parent, state)
        self._store_handle(out, number)
        return 0

    def _find(self, handle: Any, kind: str, *, to_free: bool = False) -> Object:
        found = self._objects.get(self._address(handle))
        if found is None or found.kind != kind:
            raise Misuse(f"{self._address(handle):#x} is not a live {kind}")
        if not to_free:
            self._refuse_if_lost()
        return found

    def _refuse_if_lost(self) -> None:
        if self._lost:
            raise self.refusal("DEVICE_LOST", "the GPU was reset")

    def _reset(self) -> None:
        self._lost = True
        for queue in self._queues:
            queue.discard()

    def _destroy(self, handle: Any, kind: str) -> int:
        """On a lost device it reports that, as every call does, but only after freeing."""
        found = self._find(handle, kind, to_free=True)
        for each in self._resources():
            if each.parent is found:
                raise Misuse(f"the {kind} still has its {each.kind}")
        del self._objects[self._address(handle)]
        self._refuse_if_lost()
        return 0

    def _pending(self, but: Queue | None = None) -> list[Command]:
        return [each for queue in self._queues if queue is not but for each in queue.pending]

    def _check_gpu(self, device: Any) -> None:
        if self.device(device) == NPU:
            raise self.refusal("UNSUPPORTED_FEATURE", "the NPU runs no kernels")

    # Contexts and memory.

    def zeDeviceGetStatus(self, device: Any) -> int:
        self.device(device)
        if self.release.number <= (22, 43):
            raise self.refusal("UNSUPPORTED_FEATURE")
        self._refuse_if_lost()
        return 0

    def zeContextCreate(self, driver: Any, description: Any, out: Any) -> int:
        self.driver(driver)
        self.struct(description, "CONTEXT_DESC")
        self._refuse_if_lost()
        return self._create(out, "context", None, None)

    def zeContextDestroy(self, context: Any) -> int:
        return self._destroy(context, "context")

    def zeMemAllocDevice(
        self, context: Any, description: Any, size: int, alignment: int, device: Any, out: Any
    ) -> int:
        self._check_gpu(device)
        self.struct(description, "DEVICE_MEM_ALLOC_DESC")
        return self._allocate("device memory", context, size, alignment, out)

    def zeMemAllocHost(
        self, context: Any, description: Any, size: int, alignment: int, out: Any
    ) -> int:
        self.struct(description, "HOST_MEM_ALLOC_DESC")
        return self._allocate("host memory", context, size, alignment, out)

    def _allocate(self, kind: str, context: Any, size: int, alignment: int, out: Any) -> int:
        owner = self._find(context, "context")
        if not out:
            raise Misuse("the pointer for the new memory is NULL")
        if not 0 < size <= self.gpu.max_allocation:
            raise self.refusal("UNSUPPORTED_SIZE")
        if alignment & (alignment - 1):
            raise self.refusal("UNSUPPORTED_ALIGNMENT")
        if self.gpu.integrated or kind == "device memory":
            if size > self.memory_size:
                raise self.refusal(f"OUT_OF_{kind.replace(' ', '_').upper()}")
            if self._allocated() + size > self.memory_size:  # the driver never checks the total
                self._report_misuse("zeMemAlloc", "the GPU's memory is overcommitted, so it pages")
        self._store_handle(out, self._memory.allocate(kind, owner, size, alignment))
        return 0

    def _allocated(self) -> int:
        used = self._memory.used
        return sum(used.values()) if self.gpu.integrated else used["device memory"]

    def zeMemFree(self, context: Any, pointer: Any) -> int:
        owner = self._find(context, "context", to_free=True)
        found = self._memory.allocations.get(self._address(pointer))
        if found is None or found.parent is not owner:
            raise Misuse(f"{self._address(pointer):#x} is not a live allocation of this context")
        for command in self._pending():
            if any(span.allocation is found for span in command.spans):
                raise Misuse("a command that was not waited for still uses this memory")
        self._memory.free(found)
        self._refuse_if_lost()
        return 0

    # Modules.

    def zeModuleCreate(
        self, context: Any, device: Any, description: Any, out: Any, log: Any
    ) -> int:
        owner = self._find(context, "context")
        self._check_gpu(device)
        if self.struct(description, "MODULE_DESC").format != self.lib.ZE_MODULE_FORMAT_IL_SPIRV:
            raise self.refusal("INVALID_ENUMERATION", "the virtual driver takes only SPIR-V")
        if not (description.pInputModule and description.inputSize):
            raise Misuse("the module is empty")
        if not self._compiler:
            raise self.refusal("DEPENDENCY_UNAVAILABLE")
        entries = read_entries(self.ffi.buffer(description.pInputModule, description.inputSize)[:])
        errors = "".join(
            f"error: in kernel '{entry.name}': Kernel compiled with required subgroup size "
            f"{entry.sub_group_size}, which is unsupported on this platform\n"
            for entry in entries.values()
            if entry.sub_group_size not in (0, *self.gpu.sub_group_sizes)
        )
        if log:
            self._create(log, "build log", None, errors.encode() + b"\0")
        if errors:
            raise self.refusal("MODULE_BUILD_FAILURE", errors)
        return self._create(out, "module", owner, entries)

    def zeModuleDestroy(self, module: Any) -> int:
        return self._destroy(module, "module")

    def zeModuleBuildLogGetString(self, log: Any, size: Any, text: Any) -> int:
        content = self._find(log, "build log").state
        if not size or (text and size[0] < len(content)):
            raise Misuse(f"the log needs {len(content)} bytes")
        if text:
            self.ffi.memmove(text, content, len(content))
        size[0] = len(content)
        return 0

    def zeModuleBuildLogDestroy(self, log: Any) -> int:
        return self._destroy(log, "build log")

    # Kernels.

    def zeKernelCreate(self, module: Any, description: Any, out: Any) -> int:
        owner = self._find(module, "module")
        if not self.struct(description, "KERNEL_DESC").pKernelName:
            raise Misuse("pKernelName is NULL")
        name = self._text(description.pKernelName)
        if name not in owner.state:
            raise self.refusal("INVALID_KERNEL_NAME")
        return self._create(out, "kernel", owner, KernelState(owner.state[name]))

    def zeKernelDestroy(self, kernel: Any) -> int:
        found = self._find(kernel, "kernel", to_free=True)
        if any(command.kernel is found for command in self._pending()):
            raise Misuse("a launch of this kernel was not waited for")
        return self._destroy(kernel, "kernel")

    def zeKernelGetProperties(self, kernel: Any, properties: Any) -> int:
        entry = self._find(kernel, "kernel").state.entry
        self.struct(properties, "KERNEL_PROPERTIES").numKernelArgs = len(entry.parameters)
        for axis, size in zip("XYZ", entry.group_size or (0, 0, 0), strict=True):
            setattr(properties, f"requiredGroupSize{axis}", size)
        properties.requiredSubgroupSize = entry.sub_group_size
        properties.spillMemSize = 0
        return 0

    def zeKernelSetGroupSize(self, kernel: Any, *size: int) -> int:
        state = self._find(kernel, "kernel").state
        as_required = state.entry.group_size in ((), size)
        if not (as_required and 0 < prod(size) <= self.gpu.max_group_size):
            raise self.refusal("INVALID_GROUP_SIZE_DIMENSION")
        state.group_size = size
        return 0

    def zeKernelSetArgumentValue(self, kernel: Any, index: int, size: int, value: Any) -> int:
        state = self._find(kernel, "kernel").state
        if index >= len(state.entry.parameters):
            raise self.refusal("INVALID_KERNEL_ARGUMENT_INDEX")
        kind = state.entry.parameters[index]
        expected = self.ffi.sizeof("void *") if kind == POINTER else kind
        if size != expected:
            raise Misuse(f"argument {index} of {state.entry.name} has {expected} bytes, not {size}")
        if not value or self._address(value) >= 2**63:
            raise Misuse(f"argument {index} must be the host address of the value")
        state.arguments[index] = int.from_bytes(self.ffi.buffer(value, size), "little")
        return 0
