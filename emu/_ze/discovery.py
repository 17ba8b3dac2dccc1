"""A virtual Level Zero loader and driver: initialisation, and the driver and device queries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from emu._faults import Faults
from emu._runtime import Misuse, Refusal, Runtime
from emu._ze.chips import CURRENT, GPUS, RELEASES, dot_product_fields
from levelzero._capi import HEADER, get_ffi

GPU_DRIVER, NPU_DRIVER = 0xD100, 0xD200
# Tile t of the GPU has the handle GPU + 1 + t.
GPU, NPU = 0xDE00, 0xDF00

#: The oldest of our releases whose loader has each of these.
_SINCE = {
    "zeCommandListHostSynchronize": (23, 22),
    "zeInitDrivers": (24, 35),
    "zeDriverGetLastErrorDescription": (24, 35),
}


class DiscoveryRuntime(Runtime):
    """One GPU. `extension` is False, True or a header's numbering, "1.16" or "1.17". `tiles` above
    1 gives it sub-devices, `npu` adds an Intel NPU, and `ip_version` replaces its generation.
    `used_memory` is how many bytes other programs hold.
    """

    header = HEADER
    misuse_code = 0x78000004  # INVALID_ARGUMENT
    failure_code = 0x7FFFFFFE  # UNKNOWN
    timeout_code = 0x1  # NOT_READY

    def __init__(
        self,
        chip: str,
        faults: Faults | None = None,
        *,
        extension: bool | str = False,
        tiles: int = 1,
        npu: bool = False,
        ip_version: tuple[int, int, int] | None = None,
        used_memory: int = 2**28,  # INVENTED
    ) -> None:
        super().__init__(get_ffi(), chip, faults)
        version = self.faults.version or CURRENT
        if version not in RELEASES:
            raise ValueError(f"version must be one of {', '.join(RELEASES)}, not {version!r}")
        if extension not in (False, True, "1.16", "1.17"):
            raise ValueError(f"extension must be a bool, '1.16' or '1.17', not {extension!r}")
        if tiles not in (1, 2, 3, 4):
            raise ValueError(f"tiles must be 1 to 4, not {tiles!r}")
        if not isinstance(used_memory, int) or used_memory < 0:
            raise ValueError(f"used_memory must be a count of bytes, not {used_memory!r}")
        self.used_memory = used_memory
        self.gpu = GPUS[chip]
        self.release = RELEASES[version]
        self._numbering = extension if isinstance(extension, str) else "1.17" if extension else None
        self._tiles = tiles
        self._sub_devices = range(GPU + 1, GPU + 1 + tiles) if tiles > 1 else ()
        self._npu = npu
        self._ip = _packed_ip(ip_version or self.gpu.ip)
        self._initialised: set[int] = set()
        self._first_init: list[int] | None = None
        self._listed_by: set[str] = set()
        self._last_error = self.ffi.new("char[]", b"")

    @property
    def memory_size(self) -> int:
        return self.gpu.memory if self.faults.memory is None else self.faults.memory

    def _allocated(self) -> int:
        """The bytes of the GPU's memory that have been allocated through this runtime."""
        return 0

    def refusal(self, name: str, reason: str = "") -> Refusal:
        """The failure ZE_RESULT_ERROR_`name`, to raise."""
        return Refusal(getattr(self.lib, f"ZE_RESULT_ERROR_{name}"), reason)

    def driver(self, handle: Any) -> int:
        """The number of a valid driver handle."""
        number = self._address(handle)
        if number not in self._initialised:
            raise Misuse(f"{number:#x} is not the handle of an initialised driver")
        return number

    def device(self, handle: Any) -> int:
        """The number of a valid device handle."""
        number = self._address(handle)
        driver = NPU_DRIVER if number == NPU else GPU_DRIVER
        if number not in (GPU, NPU, *self._sub_devices) or driver not in self._initialised:
            raise Misuse(f"{number:#x} is not the handle of a device")
        return number

    def struct(self, pointer: Any, stype: str) -> Any:
        """`pointer`, checked to be a struct whose stype is ZE_STRUCTURE_TYPE_`stype`."""
        if not pointer:
            raise Misuse(f"the pointer to the {stype} struct is NULL")
        if pointer.stype != getattr(self.lib, f"ZE_STRUCTURE_TYPE_{stype}"):
            raise Misuse(f"stype is {pointer.stype:#x}, not ZE_STRUCTURE_TYPE_{stype}")
        return pointer

    def _clear(self, pointer: Any, stype: str) -> None:
        """Check a properties struct, and zero all of it but stype and pNext."""
        memory = self.ffi.buffer(self.struct(pointer, stype))
        start = self.ffi.sizeof("ze_base_properties_t")
        memory[start:] = bytes(len(memory) - start)

    def _fill_chained(self, parent: Any, stype: int, c_type: str, **fields: Any) -> None:
        """Fill the structs of one type in a pNext chain. The driver skips all others."""
        link, seen = parent.pNext, set()
        while link:
            if self._address(link) in seen:
                raise Misuse("the pNext chain is a loop")
            seen.add(self._address(link))
            base = self.ffi.cast("ze_base_properties_t *", link)
            if base.stype == stype:
                _fill(self.ffi.cast(f"{c_type} *", link), **fields)
            link = base.pNext

    def _store_handle(self, out: Any, number: int) -> None:
        out[0] = self.ffi.cast(self.ffi.typeof(out).item, number)

    def _exports(self, name: str) -> bool:
        return super()._exports(name) and self.release.number >= _SINCE.get(name, (0, 0))

    def _on_failure(self, name: str, code: int, reason: str) -> None:
        self._last_error = self.ffi.new("char[]", reason.encode())

    # Drivers.

    def _check_route(self, function: str) -> None:
        """Report the first use of both ways to list drivers. It works, as in the real loader."""
        if self._listed_by and function not in self._listed_by:
            self._report_misuse(function, "using both zeDriverGet and zeInitDrivers is undefined")
        self._listed_by.add(function)

    def zeInit(self, flags: int) -> int:
        if flags > 3:
            raise self.refusal("INVALID_ENUMERATION")
        if self._first_init is None:  # later calls cannot add drivers
            self._first_init = self._drivers(flags or 3)
        if not set(self._first_init) & set(self._drivers(flags or 3)):
            raise self.refusal("UNINITIALIZED")
        self._initialised.update(self._first_init)
        return 0

    def zeDriverGet(self, count: Any, drivers: Any) -> int:
        self._check_route("zeDriverGet")
        if self._first_init is None:
            raise self.refusal("UNINITIALIZED")
        return self._list_handles(count, drivers, self._first_init)

    def zeInitDrivers(self, count: Any, drivers: Any, desc: Any) -> int:
        self._check_route("zeInitDrivers")
        if not self.struct(desc, "INIT_DRIVER_TYPE_DESC").flags:
            raise self.refusal("INVALID_ENUMERATION")
        old = self.release.number < (24, 48)  # the loader skips a GPU driver this old
        found = self._drivers(desc.flags & 2 if old else desc.flags)
        if not found:
            raise self.refusal("UNSUPPORTED_FEATURE" if old else "UNINITIALIZED")
        self._initialised.update(found)
        return self._list_handles(count, drivers, found)

    def zeDriverGetApiVersion(self, driver: Any, version: Any) -> int:
        self.driver(driver)
        major, minor = map(int, self._numbering.split(".")) if self._numbering else self.release.api
        _required(version)[0] = major << 16 | minor
        return 0

    def zeDriverGetProperties(self, driver: Any, properties: Any) -> int:
        number = self.driver(driver)
        self.struct(properties, "DRIVER_PROPERTIES").uuid.id = number.to_bytes(16, "little")
        # INVENTED: the NPU driver's version.
        properties.driverVersion = 0x01030000 + self.release.build if number == GPU_DRIVER else 1
        return 0

    def zeDriverGetExtensionProperties(self, driver: Any, count: Any, items: Any) -> int:
        names = self._extensions() if self.driver(driver) == GPU_DRIVER else []
        for index in self._indices_to_fill(count, items, len(names)):
            items[index] = {"name": names[index].encode(), "version": 0x10000}
        return 0

    def zeDriverGetExtensionFunctionAddress(self, driver: Any, name: Any, address: Any) -> int:
        self.driver(driver)
        raise self.refusal("INVALID_ARGUMENT", "the virtual driver has no extension functions")

    def zeDriverGetLastErrorDescription(self, driver: Any, text: Any) -> int:
        self.driver(driver)
        _required(text)[0] = self._last_error
        return 0

    # Devices.

    def zeDeviceGet(self, driver: Any, count: Any, devices: Any) -> int:
        found = [GPU if self.driver(driver) == GPU_DRIVER else NPU]
        return self._list_handles(count, devices, found)

    def zeDeviceGetSubDevices(self, device: Any, count: Any, devices: Any) -> int:
        found = self._sub_devices if self.device(device) == GPU else ()
        return self._list_handles(count, devices, found)

    def zeDeviceGetRootDevice(self, device: Any, root: Any) -> int:
        is_tile = self.device(device) in self._sub_devices
        self._store_handle(_required(root), GPU if is_tile else 0)
        return 0

    def zeDeviceGetProperties(self, device: Any, properties: Any) -> int:
        number, gpu = self.device(device), self.gpu
        in_hertz = (
            properties and properties.stype == self.lib.ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2
        )
        self._clear(properties, "DEVICE_PROPERTIES_1_2" if in_hertz else "DEVICE_PROPERTIES")
        properties.vendorId = 0x8086
        properties.uuid.id = number.to_bytes(16, "little")
        if number == NPU:  # INVENTED, except the type
            _fill(properties, type=5, deviceId=0x7D1D, flags=1, name=b"Virtual Intel NPU")
            return 0
        slices, subslices, units = gpu.topology
        slices *= self._tiles if number == GPU else 1
        _fill(
            properties,
            type=1,
            deviceId=gpu.device_id,
            flags=gpu.integrated | (number != GPU) << 1,
            subdeviceId=max(number - GPU - 1, 0),
            coreClockRate=gpu.clock_mhz,
            maxMemAllocSize=min(gpu.max_allocation, self.memory_size),
            numThreadsPerEU=gpu.threads_per_eu,
            physicalEUSimdWidth=gpu.sub_group_sizes[0],
            numSlices=slices,
            numSubslicesPerSlice=subslices,
            numEUsPerSubslice=units,
            timerResolution=12_000_000 if in_hertz else 83,
            timestampValidBits=36,
            kernelTimestampValidBits=32,
            name=f"Virtual Intel {gpu.product} GPU".encode(),
        )
        if self.release.number >= (23, 9):
            stype = self.lib.ZE_STRUCTURE_TYPE_DEVICE_IP_VERSION_EXT
            self._fill_chained(properties, stype, "ze_device_ip_version_ext_t", ipVersion=self._ip)
            stype, total = self.lib.ZE_STRUCTURE_TYPE_EU_COUNT_EXT, slices * subslices * units
            self._fill_chained(properties, stype, "ze_eu_count_ext_t", numTotalEUs=total)
        if self.release.number >= (26, 18):
            stype = self.lib.ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES
            kind = "ze_device_usablemem_size_ext_properties_t"
            free = max(self.memory_size - self.used_memory - self._allocated(), 0)
            self._fill_chained(properties, stype, kind, currUsableMemSize=free)
        return 0

    def zeDeviceGetComputeProperties(self, device: Any, properties: Any) -> int:
        number, gpu = self.device(device), self.gpu
        self._clear(properties, "DEVICE_COMPUTE_PROPERTIES")
        if number == NPU:
            return 0
        _fill(
            properties,
            maxTotalGroupSize=gpu.max_group_size,
            maxSharedLocalMemory=gpu.local_memory,
            numSubGroupSizes=len(gpu.sub_group_sizes),
            subGroupSizes=gpu.sub_group_sizes,
            **{f"maxGroupSize{axis}": gpu.max_group_size for axis in "XYZ"},
            **{f"maxGroupCount{axis}": 2**32 - 1 for axis in "XYZ"},
        )
        if self._numbering:
            stype = self.lib.ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_DOTPRODUCT_EXT_PROPERTIES
            kind = "ze_device_compute_dotproduct_ext_properties_t"
            self._fill_chained(properties, stype, kind, **dot_product_fields(gpu, self._numbering))
        return 0

    def zeDeviceGetModuleProperties(self, device: Any, properties: Any) -> int:
        if self.device(device) == NPU:
            raise self.refusal("UNSUPPORTED_FEATURE")
        gpu, release = self.gpu, self.release
        self._clear(properties, "DEVICE_MODULE_PROPERTIES")
        # Every one of these GPUs has DP4A, but old releases deny it.
        dp4a = release.number >= ((25, 40) if gpu.ip < (12, 50) else (23, 48))
        _fill(
            properties,
            spirvVersionSupported=release.spirv[0] << 16 | release.spirv[1],
            flags=5 | gpu.fp64 << 1 | dp4a << 3,
            fp16flags=63,
            fp32flags=127 if gpu.fp64 else 63,
            fp64flags=127 if gpu.fp64 else 0,
            maxArgumentsSize=2048,
            printfBufferSize=2**22,
        )
        if release.number >= (23, 48):
            stype = self.lib.ZE_STRUCTURE_INTEL_DEVICE_MODULE_DP_EXP_PROPERTIES
            kind = "ze_intel_device_module_dp_exp_properties_t"
            self._fill_chained(properties, stype, kind, flags=dp4a | bool(gpu.dpas_width) << 1)
        return 0

    def zeDeviceGetMemoryProperties(self, device: Any, count: Any, items: Any) -> int:
        for index in self._indices_to_fill(count, items, int(self.device(device) != NPU)):
            self._clear(items + index, "DEVICE_MEMORY_PROPERTIES")
            _fill(items[index], maxBusWidth=64, totalSize=self.memory_size, name=b"DDR")
        return 0

    def zeDeviceGetCommandQueueGroupProperties(self, device: Any, count: Any, items: Any) -> int:
        groups = ((3, 1),) if self.device(device) == NPU else self.gpu.queue_groups
        for index in self._indices_to_fill(count, items, len(groups)):
            item = self.struct(items + index, "COMMAND_QUEUE_GROUP_PROPERTIES")
            item.flags, item.numQueues = groups[index]
            item.maxMemoryFillPatternSize = 2**64 - 1 if item.flags & 1 else 1
        return 0

    def zeDevicePciGetPropertiesExt(self, device: Any, properties: Any) -> int:
        self.device(device)
        self._clear(properties, "PCI_EXT_PROPERTIES")
        # INVENTED: the usual PCI addresses.
        properties.address = (0, 0, 2, 0) if self.gpu.integrated else (0, 3, 0, 0)
        return 0

    def _drivers(self, flags: int) -> list[int]:
        """The NPU comes first, so that nobody can rely on the first driver being the GPU's."""
        return [NPU_DRIVER] * bool(self._npu and flags & 2) + [GPU_DRIVER] * (flags & 1)

    def _extensions(self) -> list[str]:
        release = self.release.number
        listed = {
            "ZE_extension_pci_properties": True,
            "ZE_experimental_relaxed_allocation_limits": True,
            "ZE_extension_device_ip_version": release >= (23, 9),
            "ZE_intel_experimental_device_module_dp_properties": release >= (23, 48),
            "ZE_extension_eu_count": release >= (25, 35),
            "ZE_extension_device_usablemem_size_properties": release >= (26, 18),
            "ZE_extension_bfloat16_conversions": release >= (26, 27) and self.gpu.dpas_width,
            "ZE_extension_device_compute_dotproduct_ext_properties": self._numbering,
        }
        return [name for name, present in listed.items() if present]

    def _indices_to_fill(self, count: Any, items: Any, available: int) -> range:
        """The count-then-fill convention: sets the count, and gives the indices to fill."""
        if _required(count)[0] == 0:
            count[0] = available
            return range(0)
        if not items:
            raise self.refusal("INVALID_NULL_POINTER", "the count is not 0, but the array is NULL")
        count[0] = min(count[0], available)
        return range(count[0])

    def _list_handles(self, count: Any, items: Any, numbers: Sequence[int]) -> int:
        for index in self._indices_to_fill(count, items, len(numbers)):
            self._store_handle(items + index, numbers[index])
        return 0


def _packed_ip(ip: tuple[int, int, int]) -> int:
    limits = (1024, 256, 64)
    if len(ip) != 3 or not all(part in range(end) for part, end in zip(ip, limits, strict=True)):
        raise ValueError(f"ip_version must be three numbers below {limits}, not {ip!r}")
    return ip[0] << 22 | ip[1] << 14 | ip[2]


def _required(pointer: Any) -> Any:
    if not pointer:
        raise Misuse("an output pointer is NULL")
    return pointer


def _fill(struct: Any, **fields: Any) -> None:
    for name, value in fields.items():
        setattr(struct, name, value)
