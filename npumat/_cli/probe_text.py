"""The probe's report as text."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Iterable
from typing import Any

Facts = dict[str, Any]
Rows = Iterable[tuple[str, str]]

_WORDS = {True: "yes", False: "no", None: "unknown"}
_SOURCES = {
    "extension": "the dot-product extension",
    "intel_module_properties": "Intel's module properties",
    "ip_version": "the IP version",
    "module_flags": "the module flags",
}
_SHOWN_APART = ("device", "backend", "name", "emulated", "usable", "modes", "reason", "log")
_LABEL_WIDTH = 16


def render(report: Facts) -> str:
    blocks = [f"npumat {report['npumat']}, Python {report['python']}, {report['platform']}"]
    for facts in report["devices"]:
        title = f"{facts['device']}: {facts['name']}" + (" (emulated)" if facts["emulated"] else "")
        blocks.append(_block(title, _device_rows(facts)))
    for finding in report["unavailable"]:
        rows = [("", finding["reason"]), *_log_rows(finding)]
        blocks.append(_block(f"{finding['backend']}: unavailable", rows))
    if "requirements" in report:
        blocks.append(_verdict(**report["requirements"]))
    return "\n\n".join(blocks)


def _block(title: str, rows: Rows) -> str:
    """A row with no label is a message, and stays on one line so that it can be searched for."""
    lines = [title]
    wrapper = textwrap.TextWrapper(
        max(shutil.get_terminal_size((100, 24)).columns, 60),
        subsequent_indent=" " * (_LABEL_WIDTH + 3),
        break_long_words=False,
        break_on_hyphens=False,
    )
    for label, text in rows:
        wrapper.initial_indent = f"  {label:<{_LABEL_WIDTH}} "
        lines.append(wrapper.fill(text) if label else f"  {text}")
    return "\n".join(lines)


def _device_rows(facts: Facts) -> Rows:
    if facts["backend"] == "levelzero":
        yield from _intel_rows(facts)
    else:
        for key, value in facts.items():
            if key not in _SHOWN_APART and value not in (None, "", [], {}):
                yield key.replace("_", " "), _plain(value)
    products: dict[str, list[str]] = {}
    for mode in facts["modes"]:
        variants = products.setdefault(f"{mode['a']} x {mode['b']} -> {mode['c']}", [])
        variants += [mode["variant"]] if mode["variant"] else []
    for index, (product, variants) in enumerate(products.items()):
        shown = f" ({'; '.join(dict.fromkeys(variants))})" if variants else ""
        yield " " if index else "products", product + shown
    if not facts["usable"]:
        yield "", f"npumat cannot use it: {facts['reason']}"
    yield from _log_rows(facts)


def _intel_rows(facts: Facts) -> Rows:
    # Imported late, so that a shadowed `levelzero` is a finding like any other.
    from levelzero._probe.summary import describe_memory, describe_size

    driver = facts["driver"]
    place = f" at {facts['pci_address']}" if facts["pci_address"] else ""
    kind = f"{'integrated' if facts['integrated'] else 'discrete'} {facts['kind'].upper()}"
    yield "type", f"{kind}, {facts['vendor_id']:04x}:{facts['device_id']:04x}{place}"
    yield "driver", f"{driver['version']}, Level Zero {driver['api_version']}"
    yield "library", facts["library"]
    if facts["kind"] != "gpu":
        return
    if facts["ip_version"]:
        yield "generation", f"{facts['family'] or 'unknown'}, IP version {facts['ip_version']}"
    yield "compute", describe_size(facts["xe_cores"], facts["execution_units"], facts["clock_mhz"])
    floats = ", ".join(f"{key} {_plain(facts[key])}" for key in ("fp16", "fp64"))
    yield "kernels", f"sub-groups of {_plain(facts['sub_group_sizes'])}; {floats}"
    memory = describe_memory(facts["memory_size"], facts["free_memory"])
    yield "memory", f"{memory}, up to {facts['max_allocation'] / 2**30:.1f} GiB in one allocation"
    if facts["sub_devices"]:
        yield "sub-devices", str(len(facts["sub_devices"]))
    for name, label in (("dp4a", "DP4A"), ("dpas", "DPAS (XMX)"), ("bdpas", "BDPAS")):
        yield from _path_rows(label, facts[name], systolic=name != "dp4a")
    yield from _peak_rows(facts["theoretical_peaks"])
    if facts["unknown_capability_bits"]:
        yield "note", f"unknown capability bits {facts['unknown_capability_bits']:#x}"
    for note in facts["notes"]:
        yield "note", note


def _path_rows(label: str, path: Facts, systolic: bool) -> Rows:
    sources = dict.fromkeys((path["source"], path["details_source"]))
    named = " and ".join(_SOURCES[source] for source in sources if source in _SOURCES)
    yield label, _WORDS[path["supported"]] + (f", by {named}" if named else "")
    if not path["supported"]:
        return
    if systolic:
        shape = (_plain(path[key]) for key in ("simd_widths", "depths", "row_counts"))
        yield "  shape", "SIMD {}; depth {}; rows {}".format(*shape)
    for side in ("input", "output"):
        bits = path[f"unknown_{side}_bits"]
        extra = f", and unknown bits {bits:#x}" if bits else ""
        yield f"  {side}s", _plain(path[f"{side}_types"]) + extra
    if label == "BDPAS":
        yield "  scales", _plain(path["scale_types"])


def _peak_rows(peaks: list[Facts] | None) -> Rows:
    from levelzero._probe.summary import describe_rate

    if not peaks:
        why = "it needs driver 25.35 or later, and a generation whose rates npumat knows"
        yield "theoretical peak", f"unknown: {why}"
        return
    yield "theoretical peak", "units x rate x clock, not a measurement; a multiply-add counts as 2"
    sources: dict[str, list[str]] = {}
    for peak in peaks:
        speed = peak["ops_per_second"]
        rate = f"{describe_rate(peak['type'], speed)}, " if speed else ""
        path = "the vector units" if peak["path"] == "vector" else peak["path"].upper()
        yield f"  {peak['type']}", f"{rate}{peak['ops_per_clock']:,} a clock on {path}"
        sources.setdefault(peak["source"], []).append(peak["type"])
    for index, (source, types) in enumerate(sources.items()):
        yield " " if index else "  rates", f"{', '.join(types)}: from {source}"


def _log_rows(facts: Facts) -> Rows:
    for line in facts.get("log", "").splitlines()[-5:]:
        yield "", f"| {line}"


def _verdict(required: list[str], met: bool | None, devices: list[str], emulated: list[str]) -> str:
    unmarked = [name for name in emulated if name.partition(":")[0] != "emu"]  # such as rknpu
    names = (f"{name} (emulated)" if name in unmarked else name for name in devices)
    outcomes = {
        True: f"met by {', '.join(names)}",
        False: "not met",
        None: "not met, because the answer is unknown",
    }
    return f"required {', '.join(required)}: {outcomes[met]}"


def _plain(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return _WORDS[value]
    if isinstance(value, dict):
        return ", ".join(f"{key} {_plain(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(map(_plain, value)) or "none"
    return str(value)
