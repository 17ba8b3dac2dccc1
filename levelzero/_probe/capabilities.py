"""Turns what a GPU's driver said into an answer for each path, from the best source that it has.

In order: the dot-product extension, Intel's module properties, the IP version, the module flags.
Intel's driver has the first in no release that we could run, the second (DP4A and DPAS, yes or no)
from 23.48, and the third (shapes, types and BDPAS, by our table) from 23.09. The driver outranks
the table, except that before 25.40 it denies DP4A on Xe-LP GPUs, which have it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from levelzero._probe import chips
from levelzero._probe.extension import Words, decode
from levelzero._records import DotProduct, IpVersion

_UNKNOWN = DotProduct(None, "none")
_NAMES = ("DP4A", "DPAS", "BDPAS")
_DETAILS = ("simd_widths", "depths", "row_counts", "input_types", "output_types", "scale_types")


class DriverFacts(NamedTuple):
    """None stands for a query that the driver did not answer."""

    extension: Words | None
    intel_dp4a: bool | None
    intel_dpas: bool | None
    ip_version: IpVersion | None
    module_dp4a: bool


class Capabilities(NamedTuple):
    dp4a: DotProduct
    dpas: DotProduct
    bdpas: DotProduct
    notes: tuple[str, ...] = ()


def combine_sources(answers: DriverFacts) -> Capabilities:
    older = _without_extension(answers)
    if answers.extension is None:
        return older
    paths, notes = [], []
    for name, new, old in zip(_NAMES, decode(answers.extension), older[:3], strict=True):
        if old.supported not in (None, new.supported):
            notes.append(_conflict(name, new, old))
        gaps = _missing_details(new, old)
        if gaps:
            notes.append(f"{name}: {', '.join(gaps)} from {old.details_source}, not the extension")
        paths.append(replace(new, **gaps))
    dp4a, dpas, bdpas = paths
    return Capabilities(dp4a, dpas, bdpas, tuple(notes))


def _missing_details(new: DotProduct, old: DotProduct) -> dict[str, Any]:
    """The details that the extension does not give, and that an older source has."""
    missing = [field for field in _DETAILS if old and getattr(new, field) is None]
    return {field: known for field in missing if (known := getattr(old, field)) is not None}


def _without_extension(answers: DriverFacts) -> Capabilities:
    ip = answers.ip_version
    known = chips.generation(ip)
    dp4a, dpas, bdpas = known[1:] if known else (_UNKNOWN,) * 3
    notes = []

    # A clear DP4A flag proves little: old drivers leave both clear on GPUs that have it.
    if answers.intel_dp4a:
        dp4a = chips.dp4a("intel_module_properties")
    elif answers.module_dp4a and not dp4a:
        dp4a = chips.dp4a("module_flags")
    elif answers.intel_dp4a is False and ip is not None and not dp4a:
        dp4a = chips.absent("intel_module_properties")

    if answers.intel_dpas is not None:
        said = DotProduct(True, "intel_module_properties")
        if not answers.intel_dpas:
            said = chips.absent(said.source)
        if dpas.supported not in (None, said.supported):
            notes.append(_conflict("DPAS", said, dpas))
            bdpas = _UNKNOWN  # the table does not describe this device
        dpas = replace(dpas, source=said.source) if dpas and said else said

    if ip is None:
        notes.append("the driver gives no IP version; Intel's does from release 23.09")
    elif known is None:
        notes.append(f"IP version {ip} is new to npumat: what the driver does not say is unknown")
    return Capabilities(dp4a, dpas, bdpas, tuple(notes))


def _conflict(name: str, trusted: DotProduct, other: DotProduct) -> str:
    said, denied = ("yes", "no") if trusted else ("no", "yes")
    return f"{name}: {trusted.source} says {said}, but {other.source} says {denied}"
