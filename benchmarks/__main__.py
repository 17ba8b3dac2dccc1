"""Times npumat beside its peers, and prints the ratios as Markdown tables."""

from __future__ import annotations

import argparse
import json
import platform
import sys
import time
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from benchmarks import harness, headline, limits, peers
from benchmarks.report import markdown
from npumat import _kernels

MODULES = ("headline", "emu_products", "emu_operations", "workloads", "gguf_files")
MODULES += ("torch_models", "rockchip_host", "intel_host", "calls", "overheads")
PACKAGES = ("numpy", "torch", "torchao", "onnxruntime", "llama-cpp-python", "tensorflow-cpu")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    parser.add_argument("--only", default="", metavar="WORD", help="rows or tables with this word")
    parser.add_argument("--rounds", type=int, default=7, help="interleaved rounds (default: 7)")
    parser.add_argument(
        "--kernels", choices=_kernels.instruction_sets(), default=_kernels.describe()
    )
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1"
    )
    args = parser.parse_args(argv)
    if args.cpu_time:
        harness.clock = time.process_time
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    cases = [
        case
        for module in MODULES
        for case in import_module(f"benchmarks.{module}").cases()
        if args.only.lower() in f"{case.table} {case.name}".lower()
    ]
    if not cases:
        parser.error(f"no row has {args.only!r} in its name")
    rows, measured, start = [], limits.Limits(), time.perf_counter()
    with _kernels.forced(args.kernels):
        for number, case in enumerate(cases, 1):
            progress = f"[{number}/{len(cases)}, {time.perf_counter() - start:.0f} s]"
            print(progress, case.name, file=sys.stderr, flush=True)
            rows.append(with_share(harness.run(case, args.rounds), measured))
        report = {"machine": machine(), "limits": measured.samples, "rows": rows}
    if products := [row for row in rows if row["table"] == headline.TABLE]:
        report["headline"] = headline.summary(products)
    print(markdown(report))
    if args.json:
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    return 0


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    facts = {
        "cpu": names[0] if names else platform.machine(),
        "threads": peers.threads(),
        "last-level cache": f"{limits.cache_bytes() / 2**20:g} MiB",
        "weights in rotation": f"{limits.uncached_bytes() / 2**20:g} MiB",
        "clock": harness.clock.__name__,
        "kernels": _kernels.describe(),
        "python": platform.python_version(),
    }
    for name in PACKAGES:
        try:
            facts[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            facts[name] = "not installed"
    return facts


def with_share(row: dict[str, Any], measured: limits.Limits) -> dict[str, Any]:
    """Adds a product's share of the machine's limit, which is sampled now."""
    if "work" not in row:
        return row
    measured.sample()
    if not measured.samples:
        return row
    least, limit = measured.least_time(harness.Work(**row["work"]))
    return row | {"share": least / row["ours"], "limit": limit}


if __name__ == "__main__":
    sys.exit(main())
