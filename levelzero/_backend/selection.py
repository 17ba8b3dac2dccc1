"""Picks the kernels that a GPU is known to run. What the probe left unknown is never used."""

from __future__ import annotations

from math import prod

from levelzero._kernels import PROGRAMS, Program
from levelzero._records import DeviceInfo


def select(record: DeviceInfo) -> list[Program]:
    """The programs for this GPU, the preferred ones first."""
    return [program for program in PROGRAMS if _runs(record, program)]


def _runs(record: DeviceInfo, program: Program) -> bool:
    if prod(program.launch(1, 1).group_size) > record.max_total_group_size:
        return False
    if program.layout == "quads":
        return bool(record.dp4a)
    if not program.width:
        return True
    dpas = record.dpas
    needs = (
        (program.width, dpas.simd_widths),
        (8, dpas.depths),
        (8, dpas.row_counts),
        (program.type, dpas.input_types),
        (program.mode.c, dpas.output_types),
    )
    # At any other sub-group size the compiler may build the kernel with its multiply deleted.
    at_smallest = program.width == min(record.sub_group_sizes, default=0)
    return bool(dpas) and at_smallest and all(need in (known or ()) for need, known in needs)
