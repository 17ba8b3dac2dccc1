"""`npumat bench`: from which size is this device worth it?"""

from __future__ import annotations

import argparse
import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import npumat

HELP = "Time a sweep of shapes and types on a device, beside NumPy on the CPU."
TYPES = ("float16", "int8", "int4", "bfloat16", "float32")
_EMULATED = "EMULATED: these are this CPU's times, and say nothing about any NPU or GPU."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="a name, or a list whose first present device is used")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument(
        "--sizes", type=_sizes, default="64,128,256,512,1024,2048", help="K and N (%(default)s)"
    )
    parser.add_argument(
        "--types",
        type=_types,
        default="float16,int8,int4",
        help=f"of {', '.join(TYPES)}; int4 is float16 by weights in groups of 128 (%(default)s)",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw it too; needs matplotlib")


def _sizes(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 0 < int(part) <= 16384 for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is no list of sizes from 1 to 16384")
    return sorted(set(map(int, parts)))


def _types(text: str) -> list[str]:
    names = list(dict.fromkeys(part.strip().lower() for part in text.split(",")))
    if not set(names) <= set(TYPES):
        raise argparse.ArgumentTypeError(f"{text!r} is no list of {', '.join(TYPES)}")
    return names


def run(args: argparse.Namespace) -> int:
    from npumat._cli import sweep

    if args.plot and find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; install npumat's `plot` extra")
    if args.plot and not args.plot.parent.is_dir():
        raise ValueError(f"--plot: there is no folder {args.plot.parent}")
    device = npumat.device(args.device)
    types = [kind for kind in args.types if device.supports(sweep.activations_for(kind), kind)]
    if not types:
        raise npumat.UnsupportedError(f"{device} multiplies none of {', '.join(args.types)}")
    series: list[dict[str, Any]] = [
        {"type": kind, "shape": shape, "rows": []}
        for kind in types
        for shape in ("vector", "square")
    ]
    jobs = [(each, size) for each in series for size in args.sizes]
    for done, (each, size) in enumerate(jobs):
        _progress(done, len(jobs))
        m = 1 if each["shape"] == "vector" else size
        each["rows"].append(sweep.measure(device, each["type"], m, size))
        each["break_even"] = sweep.break_even(each["rows"])
    _progress(len(jobs), len(jobs))
    report = {
        "device": device.name,
        "emulated": device.emulated,
        "kernels": device.stats()["kernels"],
        "unsupported": [kind for kind in args.types if kind not in types],
        "series": series,
    }
    connection = device._connection
    if args.json and (measure := getattr(connection.backend, "measure_runs", None)):
        report["cost_model"] = connection.call(measure, types, max(args.sizes))
    print(json.dumps(report, indent=2) if args.json else _text(report))
    if args.plot:
        _plot(report, args.plot)
    return 0


def _progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        bar = f"[{'#' * (30 * done // total):30}] {done}/{total}" if done < total else ""
        print(f"\r\x1b[K{bar}", end="", file=sys.stderr, flush=True)


def _text(report: dict[str, Any]) -> str:
    columns = ("seconds", "pack_seconds", "run_seconds", "unpack_seconds", "numpy_seconds")
    heads = "".join(f"{head:>10}" for head in ("total", "pack", "run", "unpack", "NumPy"))
    lines = [
        f"{report['device']} beside NumPy in float32, in ms; host kernels: {report['kernels']}"
    ]
    lines += [_EMULATED] if report["emulated"] else []
    for series in report["series"]:
        lines += ["", f"{series['type'] + ', M x K x N':22}{heads}  speed-up"]
        for row in series["rows"]:
            times = ("-" if row[key] is None else f"{row[key] * 1000:.3f}" for key in columns)
            shape = f"{row['m']} x {row['k']} x {row['n']}"
            lines.append(f"{shape:22}{''.join(f'{t:>10}' for t in times)}{row['speedup']:10.2f}")
        size, subject = series["break_even"], "The emulator" if report["emulated"] else "The device"
        lines.append(f"{subject} is ahead from size {size}." if size else "NumPy stays ahead.")
    if report["unsupported"]:
        lines += ["", f"Not supported: {', '.join(report['unsupported'])}"]
    return "\n".join(lines)


def _plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, series in enumerate(report["series"]):
        sizes, speedups = ([row[key] for row in series["rows"]] for key in ("k", "speedup"))
        style = f"C{index // 2}o{'--' if series['shape'] == 'vector' else '-'}"
        axes.loglog(sizes, speedups, style, label=f"{series['type']}, {series['shape']}", base=2)
    axes.axhline(1, color="black", linewidth=1)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:.3g}")
    title = report["device"] + (f"\n{_EMULATED}" if report["emulated"] else "")
    axes.set(xlabel="K = N", ylabel="speed-up over NumPy")
    axes.set_title(title, fontsize="medium")
    axes.legend()
    figure.savefig(path)
