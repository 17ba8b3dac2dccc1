"""What the probe returns. In every record None means unknown, which is never the same as no.

Pickled records name this module, so it stays outside `_probe`.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields
from itertools import zip_longest
from typing import Any, Literal, NamedTuple, TypeAlias

from levelzero._probe.operand_types import any_of, element_type, offers
from levelzero._probe.summary import summarise

Source: TypeAlias = Literal[
    "extension", "intel_module_properties", "ip_version", "module_flags", "device_type", "none"
]


class IpVersion(NamedTuple):
    """The generation of an Intel GPU, such as 20.1.0 for Battlemage G21."""

    architecture: int
    release: int
    revision: int

    def __str__(self) -> str:
        return f"{self.architecture}.{self.release}.{self.revision}"


@dataclass(frozen=True, slots=True)
class DotProduct:
    """One dot-product path of a device: DP4A, DPAS or BDPAS. It is true only for a known yes.

    supported, source: True, False or None, and which query said so. "none" goes with unknown,
        and "device_type" with a device that is no GPU.
    details_source: where the fields below come from.
    simd_widths, depths, row_counts: the shapes of one instruction. Empty for DP4A, which works
        at any width.
    input_types: of int8, int4, int2 (signed or not), tf32, float16, bfloat16, float8_e4m3fn,
        float8_e5m2, float4_e2m1fn and float4_e3m0.
    output_types: of int32, float32, float16 and bfloat16.
    scale_types: of uint8 (E8M0), ue5m3 and ue4m3; BDPAS only.
    unknown_input_bits, unknown_output_bits: bits of the extension that have no name yet.
    """

    supported: bool | None
    source: Source
    details_source: Source = "none"
    simd_widths: tuple[int, ...] | None = None
    depths: tuple[int, ...] | None = None
    row_counts: tuple[int, ...] | None = None
    input_types: tuple[str, ...] | None = None
    output_types: tuple[str, ...] | None = None
    scale_types: tuple[str, ...] | None = None
    unknown_input_bits: int = 0
    unknown_output_bits: int = 0

    def __bool__(self) -> bool:
        return self.supported is True


@dataclass(frozen=True, slots=True)
class Answer:
    """The result of `DeviceInfo.can_multiply`. It is true only when the answer is a known yes."""

    supported: bool | None
    #: "dpas", "bdpas" or "dp4a", if the answer is yes.
    path: str | None = None

    def __bool__(self) -> bool:
        return self.supported is True


@dataclass(frozen=True, slots=True)
class DriverInfo:
    """A Level Zero driver."""

    #: For Intel's GPU driver the last part is the build: 1.3.39122 is release 26.27.39122.
    version: str
    api_version: tuple[int, int]
    extensions: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Peak:
    """The most that a GPU could do with one type, in theory. A multiply-add is two operations."""

    type: str
    #: "dpas", "dp4a", or "vector" for plain multiply-adds.
    path: str
    #: Of the whole GPU.
    ops_per_clock: int
    #: At the highest clock, if the driver gives it.
    ops_per_second: float | None
    #: Where the rate of an execution unit comes from.
    source: str


@dataclass(frozen=True, slots=True, repr=False)
class DeviceInfo:
    """A Level Zero device. Sizes are in bytes. The limits of kernels are zero except on a GPU.

    device, name: its name in npumat, such as "levelzero:0", and the driver's name for it.
    kind, vendor_id, device_id, uuid, pci_address, integrated: its identity.
    ip_version, family: (architecture, release, revision), and the products that have it.
    driver: `version` (1.3.39122 is Intel's release 26.27.39122), `api_version`, `extensions`.
    dp4a, dpas, bdpas: a DotProduct each.
    extension_words, unknown_capability_bits: the dot-product extension's seven words as the
        driver wrote them, and the bits of the first that have no name yet.
    execution_units, sub_group_sizes, spirv_version, fp16, fp64: what kernels can use.
    memory_size, max_allocation, local_memory_size: the total, one buffer, and one group's.
    max_total_group_size, max_group_size, max_group_count: the limits of a launch.
    sub_devices: a record for each tile, with a label such as "levelzero:0.1". It cannot be opened.
    notes: contradictions between the sources, and why something is unknown.
    clock_mhz: the highest that the driver allows. It can be above the advertised one, and a GPU
        under load may not reach it.
    xe_cores: from the enabled execution units. GPUs before Alchemist have none.
    free_memory: what all processes had left during the probe; an integrated GPU counts the
        system's use. It is no part of `==`.
    theoretical_peaks: for each type with a known rate, on its fastest path: `type`, `path`,
        `ops_per_clock` of the whole GPU, `ops_per_second`, and the rate's `source`.
    """

    device: str
    name: str
    kind: Literal["gpu", "npu", "cpu", "fpga", "mca", "unknown"]
    vendor_id: int
    device_id: int
    uuid: str
    pci_address: str | None
    integrated: bool
    ip_version: IpVersion | None
    family: str | None
    driver: DriverInfo

    dp4a: DotProduct
    dpas: DotProduct
    bdpas: DotProduct
    extension_words: tuple[int, ...] | None
    unknown_capability_bits: int

    execution_units: int
    memory_size: int
    max_allocation: int
    local_memory_size: int
    sub_group_sizes: tuple[int, ...]
    max_total_group_size: int
    max_group_size: tuple[int, int, int]
    max_group_count: tuple[int, int, int]
    spirv_version: tuple[int, int]
    fp16: bool
    fp64: bool

    sub_devices: tuple[DeviceInfo, ...]
    notes: tuple[str, ...]

    # Records are pickled by position: a new field goes last, and defaults to None.

    clock_mhz: int | None = None
    xe_cores: int | None = None
    free_memory: int | None = field(default=None, compare=False)
    theoretical_peaks: tuple[Peak, ...] | None = None

    def __str__(self) -> str:
        return summarise(self)

    def __repr__(self) -> str:
        return f"<DeviceInfo {summarise(self).splitlines()[0]}>"

    def to_dict(self) -> dict[str, Any]:
        """Every field in JSON's types, with versions as strings, as in `npumat probe --json`."""
        facts: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        facts["ip_version"] = str(self.ip_version) if self.ip_version else None
        facts["spirv_version"] = "{}.{}".format(*self.spirv_version)
        facts["driver"]["api_version"] = "{}.{}".format(*self.driver.api_version)
        facts["sub_devices"] = [part.to_dict() for part in self.sub_devices]
        return {"device": self.device, "backend": "levelzero", **facts}

    def can_multiply(self, a: Any, b: Any = None, out: Any = None, *, scale: Any = None) -> Answer:
        """Whether a dot-product instruction multiplies `a` by `b` into `out`, and which.

        Types are names, or NumPy's or torch's dtypes. `b` defaults to `a`, and `out` to any type.
        `scale` asks for block scales of that type, which only BDPAS applies. Intel's names do too
        (fp32, fp16, bf16, fp8, bf8, e2m1, e3m0), and a packed torch dtype stands for its elements.

        The answer's `path` is the first of "dpas", "bdpas" and "dp4a" that has the product. Every
        GPU multiplies float32 without them.
        """
        a = element_type(a, "a")
        b = a if b is None else element_type(b, "b")
        out = None if out is None else element_type(out, "out")
        scale = None if scale is None else element_type(scale, "scale")
        paths = ("dpas", "bdpas", "dp4a")
        offered = {path: offers(path, getattr(self, path), a, b, out, scale) for path in paths}
        return Answer(any_of(offered.values()), next(filter(offered.get, paths), None))


def _unpickle(record: DeviceInfo, values: list[Any]) -> None:
    """The fields that an older release did not have are unknown."""
    for each, value in zip_longest(fields(record), values):
        object.__setattr__(record, each.name, value)


# In Python 3.10, `dataclass` would replace a __setstate__ that the class itself defines.
DeviceInfo.__setstate__ = _unpickle  # type: ignore[attr-defined]
