"""Times npumat beside its peers, and prints the ratios as Markdown tables."""

from __future__ import annotations

import argparse
import json
import math
import platform
import sys
import time
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from benchmarks import harness, peers
from npumat import _kernels

MODULES = ("emu_products", "emu_operations", "rockchip_host", "calls", "overheads")
PACKAGES = ("numpy", "torch", "torchao", "onnxruntime", "tensorflow-cpu")
MEAN_TABLE, MEAN_TARGET = "emu", 0.67


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    parser.add_argument("--only", default="", metavar="WORD", help="rows or tables with this word")
    parser.add_argument("--rounds", type=int, default=5, help="interleaved rounds (default: 5)")
    parser.add_argument(
        "--kernels", choices=_kernels.instruction_sets(), default=_kernels.describe()
    )
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1"
    )
    args = parser.parse_args()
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
    rows = []
    with _kernels.forced(args.kernels):
        for number, case in enumerate(cases, 1):
            print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr, flush=True)
            rows.append(harness.run(case, args.rounds))
        report = {"machine": machine(), "rows": rows if args.only else with_mean(rows)}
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
        "clock": harness.clock.__name__,
        "kernels": _kernels.describe(),
        "python": platform.python_version(),
    }
    installed = {d.name.replace("_", "-"): d.version for d in metadata.distributions()}
    return facts | {name: installed[name] for name in PACKAGES if name in installed}


def with_mean(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    mean: dict[str, Any] = {"table": MEAN_TABLE, "name": "geometric mean", "target": MEAN_TARGET}
    ratios = [row.get("ratio") for row in rows if row["table"] == MEAN_TABLE]
    if None in ratios:
        return [*rows, mean | {"skipped": "a row is missing"}]
    return [*rows, mean | {"ratio": math.prod(ratios) ** (1 / len(ratios))}]


def markdown(report: dict[str, Any]) -> str:
    lines = [", ".join(f"{name}: {value}" for name, value in report["machine"].items())]
    for table in dict.fromkeys(row["table"] for row in report["rows"]):
        lines += ["", f"| {table} | npumat | Against | Theirs | Ratio | Target |", "|---" * 6 + "|"]
        lines += [f"| {' | '.join(cells(r))} |" for r in report["rows"] if r["table"] == table]
    return "\n".join(lines)


def cells(row: dict[str, Any]) -> list[str]:
    target = f"{row['target']:g}"
    if "skipped" in row:
        return [row["name"], "", f"skipped: {row['skipped']}", "", "", target]
    ratio = f"{row['ratio']:.2f}" + ("" if row["ratio"] <= row["target"] else " (missed)")
    if "peer" not in row:
        return [row["name"], "", "", "", ratio, target]
    ours, theirs = (f"{x:.3g} {row['unit']}" for x in (row["ours"], row["peers"][row["peer"]]))
    notes = "".join(f"; {k}: {v}" for k, v in row["notes"].items() if k != "less accurate")
    return [row["name"] + notes, ours, row["peer"], theirs, ratio, target]


if __name__ == "__main__":
    sys.exit(main())
