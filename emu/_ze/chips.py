"""The virtual Intel GPUs and driver releases.

Observed means read from Intel's driver with a simulated device. Invented values are marked.
"""

from __future__ import annotations

from typing import NamedTuple

GIB = 2**30
_UNDER_4_GIB = 4294959104


class Gpu(NamedTuple):
    # Observed.
    ip: tuple[int, int, int]
    integrated: bool
    #: The SIMD width of DPAS, or 0 without it.
    dpas_width: int
    bdpas: bool
    sub_group_sizes: tuple[int, ...]
    max_group_size: int
    local_memory: int
    fp64: bool
    threads_per_eu: int
    #: The flags and the number of queues of each queue group.
    queue_groups: tuple[tuple[int, int], ...]
    # INVENTED, after one product of the family: a simulated device has no true values.
    product: str
    device_id: int
    #: Slices, sub-slices in each, execution units in each.
    topology: tuple[int, int, int]
    memory: int
    max_allocation: int
    clock_mhz: int


_NARROW, _WIDE = (8, 16, 32), (16, 32)

# fmt: off
GPUS = {
    "tgl": Gpu((12, 0, 0), True, 0, False, _NARROW, 512, 65536, False, 7, ((15, 1),),
               "Tiger Lake", 0x9A49, (1, 6, 16), 12 * GIB, _UNDER_4_GIB, 1300),
    "dg2": Gpu((12, 55, 8), False, 8, False, _NARROW, 1024, 65536, False, 8, ((7, 1), (2, 1)),
               "Alchemist", 0x56A0, (8, 4, 16), 16 * GIB, _UNDER_4_GIB, 2400),
    "mtl": Gpu((12, 71, 4), True, 0, False, _NARROW, 1024, 65536, True, 8,
               ((7, 1), (15, 1), (2, 1)),
               "Meteor Lake", 0x7D55, (2, 4, 16), 12 * GIB, _UNDER_4_GIB, 2250),
    "pvc": Gpu((12, 60, 7), False, 16, False, _WIDE, 1024, 131072, True, 8,
               ((7, 1), (2, 1), (2, 8)),
               "Ponte Vecchio", 0x0BD5, (4, 16, 8), 64 * GIB, 64 * GIB, 1600),
    "bmg": Gpu((20, 1, 0), False, 16, False, _WIDE, 1024, 131072, True, 8, ((7, 1), (2, 1)),
               "Battlemage", 0xE20B, (5, 4, 8), 12 * GIB, 12 * GIB, 2850),
    "cri": Gpu((35, 11, 0), False, 16, True, _WIDE, 1024, 393216, True, 8, ((7, 1), (2, 8)),
               "Crescent Island", 0x674C, (4, 8, 8), 160 * GIB, 160 * GIB, 2000),
}
# fmt: on


class Release(NamedTuple):
    """A release of Intel's driver, with a loader of its time."""

    number: tuple[int, int]
    build: int
    api: tuple[int, int]
    spirv: tuple[int, int]


RELEASES = {
    "22.43": Release((22, 43), 24595, (1, 3), (1, 2)),
    # INVENTED: the API and SPIR-V versions. The first release that gives an IP version.
    "23.09": Release((23, 9), 25812, (1, 3), (1, 2)),
    # INVENTED: the SPIR-V versions. They differ in how a wait ends, and in in-order lists.
    "23.22": Release((23, 22), 26516, (1, 3), (1, 2)),
    "23.26": Release((23, 26), 26690, (1, 3), (1, 2)),
    "23.30": Release((23, 30), 26918, (1, 3), (1, 2)),
    "23.35": Release((23, 35), 27191, (1, 3), (1, 2)),
    "24.35": Release((24, 35), 30872, (1, 5), (1, 3)),
    "26.27": Release((26, 27), 39122, (1, 15), (1, 5)),
}
CURRENT = "26.27"


def dot_product_fields(gpu: Gpu, header: str) -> dict[str, int]:
    """The extension's fields, as header "1.16" or "1.17" numbers them.

    INVENTED: no released driver fills them. They follow what Intel's compiler emits for each GPU.
    The fields of a path that the GPU lacks are left out, as the conformance tests allow.
    """
    dp4a_int8, scale_uint8 = {"1.16": (0x400, 0x800), "1.17": (0x800, 0x1000)}[header]
    fields = {"dp_caps": 0x1, "dpv4_input_types": dp4a_int8, "dpv4_output_types": 0x1}
    if gpu.dpas_width == 8:
        fields.update(dp_caps=0xA3, dpas_input_types=0x66, dpas_output_types=0x3)
    if gpu.dpas_width == 16:
        fields.update(dp_caps=0xA5, dpas_input_types=0x76, dpas_output_types=0xF)
    if gpu.bdpas:
        fields.update(dp_caps=0xED, dpas_input_types=0x3F6)
        fields.update(bdpas_input_types=0x3E0 | scale_uint8, bdpas_output_types=0xE)
    return fields
