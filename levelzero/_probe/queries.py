"""Asks a driver about itself and about a device, and makes the records."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from levelzero._capi import call, check, get_ffi, is_lacking, new_struct
from levelzero._probe import chips
from levelzero._probe.capabilities import Capabilities, DriverFacts, combine_sources
from levelzero._probe.extension import UNWRITTEN, Words, unknown_capabilities
from levelzero._probe.peaks import count_xe_cores, theoretical_peaks
from levelzero._records import DeviceInfo, DriverInfo, IpVersion
from npumat._ffi.library import Library

INTEL = 0x8086
DOT_PRODUCT = "ZE_extension_device_compute_dotproduct_ext_properties"
_INTEL_DP = "ZE_intel_experimental_device_module_dp_properties"
_IP_VERSION = "ZE_extension_device_ip_version"
_EU_COUNT = "ZE_extension_eu_count"
_USABLE_MEMORY = "ZE_extension_device_usablemem_size_properties"
_PCI = "ZE_extension_pci_properties"
_KINDS: dict[int, Any] = {1: "gpu", 2: "cpu", 3: "fpga", 4: "mca", 5: "npu"}
_MOST_ITEMS = 4096

# The parent struct of each query.
_PARENTS = {
    "zeDeviceGetProperties": ("ze_device_properties_t", "DEVICE_PROPERTIES"),
    "zeDeviceGetComputeProperties": ("ze_device_compute_properties_t", "DEVICE_COMPUTE_PROPERTIES"),
    "zeDeviceGetModuleProperties": ("ze_device_module_properties_t", "DEVICE_MODULE_PROPERTIES"),
}
# For each extension: the query that it is chained to, its struct, its stype, its fields.
_CHAINED = {
    DOT_PRODUCT: (
        "zeDeviceGetComputeProperties",
        "ze_device_compute_dotproduct_ext_properties_t",
        "DEVICE_COMPUTE_DOTPRODUCT_EXT_PROPERTIES",
        Words._fields,
    ),
    _INTEL_DP: (
        "zeDeviceGetModuleProperties",
        "ze_intel_device_module_dp_exp_properties_t",
        "ZE_STRUCTURE_INTEL_DEVICE_MODULE_DP_EXP_PROPERTIES",
        ("flags",),
    ),
    _IP_VERSION: (
        "zeDeviceGetProperties",
        "ze_device_ip_version_ext_t",
        "DEVICE_IP_VERSION_EXT",
        ("ipVersion",),
    ),
    _EU_COUNT: ("zeDeviceGetProperties", "ze_eu_count_ext_t", "EU_COUNT_EXT", ("numTotalEUs",)),
    _USABLE_MEMORY: (
        "zeDeviceGetProperties",
        "ze_device_usablemem_size_ext_properties_t",
        "DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES",
        ("currUsableMemSize",),
    ),
}


def fetch(
    lib: Library,
    function: str,
    kind: str,
    *before: Any,
    after: Sequence[Any] = (),
    stype: str | None = None,
    optional: bool = False,
) -> Any:
    """The C array of `kind` that `function(*before, count, items, *after)` enumerates.

    It is called once for the count and once for the items. Structs get the `stype`, and are valid
    for as long as the array lives. An `optional` function that the driver lacks gives no items.
    """
    ffi, ask = lib.ffi, partial(getattr(lib, function), *before)
    count = ffi.new("uint32_t *")
    status = ask(count, ffi.NULL, *after)
    if optional and is_lacking(status):
        return ()
    check(function, status)
    room = count[0] = min(count[0], _MOST_ITEMS)
    items = ffi.new(f"{kind}[]", room)
    if room:
        for item in items if stype else ():
            item.stype = getattr(lib, f"ZE_STRUCTURE_TYPE_{stype}")
        check(function, ask(count, items, *after))
    return ffi.new(f"{kind}[]", list(items)[: count[0]])


def read_driver(lib: Library, driver: Any) -> tuple[DriverInfo, bytes]:
    """A driver's record, and its UUID."""
    api = lib.ffi.new("ze_api_version_t *")
    call(lib, "zeDriverGetApiVersion", driver, api)
    properties = new_struct("ze_driver_properties_t", "DRIVER_PROPERTIES")
    call(lib, "zeDriverGetProperties", driver, properties)
    items = fetch(lib, "zeDriverGetExtensionProperties", "ze_driver_extension_properties_t", driver)
    extensions = tuple(_text(item.name) for item in items)
    number = properties.driverVersion
    # The number is opaque, but Intel's GPU driver makes it 0x01030000 plus its build.
    version = f"1.3.{number - 0x01030000}" if 0x0103 <= number >> 16 <= 0x010F else str(number)
    return DriverInfo(version, divmod(api[0], 0x10000), extensions), bytes(properties.uuid.id)


def read_device(lib: Library, handle: Any, driver: DriverInfo) -> DeviceInfo:
    """A device's record, as yet without its npumat name or its sub-devices."""
    basics = _query(lib, "zeDeviceGetProperties", handle)
    kind = _KINDS.get(basics.type, "unknown")
    # An NPU has no module properties, and its IP version is a number of another kind.
    compute, module = (
        _query(lib, function, handle) if kind == "gpu" else new_struct(*_PARENTS[function])
        for function in ("zeDeviceGetComputeProperties", "zeDeviceGetModuleProperties")
    )
    units = basics.numSlices * basics.numSubslicesPerSlice * basics.numEUsPerSubslice
    ip = words = None
    lacking = chips.absent("device_type")
    capabilities = Capabilities(lacking, lacking, lacking)
    notes: tuple[str, ...] = ()
    if kind == "gpu":
        answers = _facts(lib, handle, driver, basics.vendorId == INTEL, module.flags)
        ip, words, capabilities = answers.ip_version, answers.extension, combine_sources(answers)
        if words is None and DOT_PRODUCT in driver.extensions:
            notes = ("the driver lists the dot-product extension, but does not fill it in",)
    known = chips.generation(ip)
    record = DeviceInfo(
        device="",
        name=_text(basics.name),
        kind=kind,
        vendor_id=basics.vendorId,
        device_id=basics.deviceId,
        uuid=bytes(basics.uuid.id).hex(),
        pci_address=_pci_address(lib, handle) if _PCI in driver.extensions else None,
        integrated=bool(basics.flags & lib.ZE_DEVICE_PROPERTY_FLAG_INTEGRATED),
        ip_version=ip,
        family=known.family if known else None,
        driver=driver,
        dp4a=capabilities.dp4a,
        dpas=capabilities.dpas,
        bdpas=capabilities.bdpas,
        extension_words=None if words is None else tuple(words),
        unknown_capability_bits=0 if words is None else unknown_capabilities(words),
        execution_units=units,
        memory_size=_memory_size(lib, handle) if kind == "gpu" else 0,
        max_allocation=basics.maxMemAllocSize,
        local_memory_size=compute.maxSharedLocalMemory,
        sub_group_sizes=tuple(sorted(list(compute.subGroupSizes)[: compute.numSubGroupSizes])),
        max_total_group_size=compute.maxTotalGroupSize,
        max_group_size=(compute.maxGroupSizeX, compute.maxGroupSizeY, compute.maxGroupSizeZ),
        max_group_count=(compute.maxGroupCountX, compute.maxGroupCountY, compute.maxGroupCountZ),
        spirv_version=divmod(module.spirvVersionSupported, 0x10000),
        fp16=bool(module.flags & lib.ZE_DEVICE_MODULE_FLAG_FP16),
        fp64=bool(module.flags & lib.ZE_DEVICE_MODULE_FLAG_FP64),
        sub_devices=(),
        notes=capabilities.notes + notes,
        clock_mhz=basics.coreClockRate or None,
    )
    if kind != "gpu":
        return record
    record = replace(record, free_memory=_free_memory(lib, handle, record))
    return _with_peaks(record, _listed_number(lib, handle, driver, _EU_COUNT))


def _with_peaks(gpu: DeviceInfo, enabled_units: int | None) -> DeviceInfo:
    """`gpu` with all that follows from its count of enabled execution units.

    Slices x sub-slices x units will not do for that count. On a part with some of them fused off,
    new drivers round the product up and old ones down: an Arc B570 has 18 Xe-cores in 5 slices.
    """
    if not enabled_units:
        return gpu
    cores = count_xe_cores(gpu.ip_version, enabled_units)
    peaks = theoretical_peaks(gpu, enabled_units)
    return replace(gpu, execution_units=enabled_units, xe_cores=cores, theoretical_peaks=peaks)


def _free_memory(lib: Library, handle: Any, gpu: DeviceInfo) -> int | None:
    free = _listed_number(lib, handle, gpu.driver, _USABLE_MEMORY)
    # A driver that cannot see what is in use says that all is free, as it does under Linux's i915
    # without CAP_PERFMON. That is never so: the kernel and the driver hold some themselves.
    return free if free is not None and free < gpu.memory_size else None


def _listed_number(lib: Library, handle: Any, driver: DriverInfo, name: str) -> int | None:
    """The one field of extension `name`, if the driver lists it and fills it in.

    An unlisted answer is not trusted: before 25.05, the count of EUs is too large.
    """
    values = _chained(lib, handle, driver, name) if name in driver.extensions else None
    return values[0] if values else None


def _facts(lib: Library, handle: Any, driver: DriverInfo, intel: bool, flags: int) -> DriverFacts:
    words = _chained(lib, handle, driver, DOT_PRODUCT) if DOT_PRODUCT in driver.extensions else None
    # Queried even if unlisted: whether the driver fills them in is a better sign than its list.
    dp = _chained(lib, handle, driver, _INTEL_DP) if intel else None
    (ip,) = (_chained(lib, handle, driver, _IP_VERSION) if intel else None) or (0,)
    return DriverFacts(
        extension=Words(*words) if words else None,
        intel_dp4a=bool(dp[0] & lib.ZE_INTEL_DEVICE_MODULE_EXP_FLAG_DP4A) if dp else None,
        intel_dpas=bool(dp[0] & lib.ZE_INTEL_DEVICE_MODULE_EXP_FLAG_DPAS) if dp else None,
        ip_version=IpVersion(ip >> 22, ip >> 14 & 255, ip & 63) if ip else None,
        module_dp4a=bool(flags & lib.ZE_DEVICE_MODULE_FLAG_DP4A),
    )


def _query(lib: Library, function: str, handle: Any) -> Any:
    properties = new_struct(*_PARENTS[function])
    call(lib, function, handle, properties)
    return properties


def _chained(lib: Library, handle: Any, driver: DriverInfo, name: str) -> Sequence[int] | None:
    """The fields of extension `name`, or None if the driver left the first one as it was."""
    function, kind, stype, fields = _CHAINED[name]
    child = new_struct(kind, stype, **dict.fromkeys(fields, UNWRITTEN))
    code = getattr(lib, function)(handle, new_struct(*_PARENTS[function], pNext=child))
    unknown = lib.ZE_RESULT_ERROR_UNSUPPORTED_FEATURE, lib.ZE_RESULT_ERROR_UNSUPPORTED_ENUMERATION
    if code in unknown or (code and name not in driver.extensions):
        return None
    check(function, code)
    values = [getattr(child, field) for field in fields]
    return None if values[0] == UNWRITTEN else values


def _memory_size(lib: Library, handle: Any) -> int:
    kind, stype = "ze_device_memory_properties_t", "DEVICE_MEMORY_PROPERTIES"
    items = fetch(lib, "zeDeviceGetMemoryProperties", kind, handle, stype=stype, optional=True)
    return sum(item.totalSize for item in items)


def _pci_address(lib: Library, handle: Any) -> str | None:
    pci = new_struct("ze_pci_ext_properties_t", "PCI_EXT_PROPERTIES")
    query = getattr(lib, "zeDevicePciGetPropertiesExt", None)
    if query is None or query(handle, pci):
        return None
    at = pci.address
    return f"{at.domain:04x}:{at.bus:02x}:{at.device:02x}.{at.function:x}"


def _text(characters: Any) -> str:
    text: str = get_ffi().string(characters).decode(errors="replace")
    return text
