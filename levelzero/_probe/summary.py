"""A record in words. `npumat probe` shares the wording of its figures."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from levelzero._records import DeviceInfo, DotProduct


def summarise(record: DeviceInfo) -> str:
    kind = f"{'integrated' if record.integrated else 'discrete'} {record.kind.upper()}"
    facts = filter(None, (kind, record.family, f"driver {record.driver.version}"))
    lines = [f"{record.device}: {record.name} ({', '.join(facts)})"]
    if record.kind == "gpu":
        size = describe_size(record.xe_cores, record.execution_units, record.clock_mhz)
        lines.append(f"{size}; {describe_memory(record.memory_size, record.free_memory)}")
        lines.append(describe_paths(record))
        peaks = [
            f"{peak.type} {describe_rate(peak.type, peak.ops_per_second)}"
            for peak in record.theoretical_peaks or ()
            if peak.ops_per_second and peak.type in ("int8", "float16", "float32")
        ]
        lines.append(f"theoretical peak: {', '.join(peaks) or 'unknown'}")
    return "\n  ".join(lines)


def describe_size(xe_cores: int | None, units: int, clock_mhz: int | None) -> str:
    cores = f"{xe_cores} Xe-cores, " if xe_cores else ""
    clock = f"up to {clock_mhz} MHz" if clock_mhz else "clock unknown"
    return f"{cores}{units} execution units, {clock}"


def describe_memory(total: int, free: int | None) -> str:
    left = "free memory unknown" if free is None else f"{free / 2**30:.1f} GiB free"
    return f"{total / 2**30:.1f} GiB, {left}"


def describe_rate(kind: str, ops_per_second: float) -> str:
    """Such as "233.5 TOPS" or "0.91 TFLOPS"."""
    tera = ops_per_second / 1e12
    return f"{tera:.{1 if tera >= 10 else 2}f} {'TOPS' if kind.startswith('int') else 'TFLOPS'}"


def describe_paths(record: DeviceInfo) -> str:
    paths = {"DP4A": record.dp4a, "DPAS (XMX)": record.dpas, "BDPAS": record.bdpas}
    return "; ".join(f"{name}: {_inputs(path)}" for name, path in paths.items())


def _inputs(path: DotProduct) -> str:
    if path.supported is None:
        return "unknown"
    return (", ".join(path.input_types or ()) or "yes") if path.supported else "no"
