"""`npumat selftest`: every mode that a device claims, against NumPy."""

from __future__ import annotations

import argparse
import json
import os
import platform
from typing import Any

import npumat
from npumat._cli import child

HELP = "Check every mode of a device against NumPy, and measure its arithmetic."
_MEASURED = (
    "subnormals {subnormals}, NaN {nan}, inf {inf}, {rounding}, error {summation_error} x 2^-24"
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="a name or a list; by default all that are usable here")
    parser.add_argument("--json", action="store_true", help="print a report for a bug tracker")
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="for each check (120)"
    )


def run(args: argparse.Namespace) -> int:
    import numpy

    from npumat._kernels import describe

    if not args.timeout > 0:
        raise ValueError(f"--timeout must be positive, not {args.timeout}")
    devices = []
    for name in _names(args.device, args.timeout):
        devices.append(_test(name, args.timeout))
        if not args.json:
            print(_table(devices[-1]), end="\n\n", flush=True)
    failed = [device["device"] for device in devices if not device["passed"]]
    if args.json:
        host = {
            "npumat": npumat.__version__,
            "numpy": numpy.__version__,
            "python": platform.python_version(),
            "platform": platform.platform(),
            "kernels": describe(),
        }
        print(json.dumps({"passed": not failed, "host": host, "devices": devices}, indent=2))
    else:
        print(f"FAILED: {', '.join(failed)}" if failed else "All checks passed.")
    return 1 if failed else 0


def _names(request: str | None, timeout: float) -> list[str]:
    from npumat._cli.checks import device_names
    from npumat._devices.backends import BUILT_IN, plugins
    from npumat._devices.names import parse

    names = list(map(str, parse(request)))
    if (request or os.environ.get("NPUMAT_DEVICE") or "auto").strip().lower() != "auto":
        return names
    outcome = child.call(device_names, timeout=timeout)
    # If listing them crashed, trying each in turn shows which is to blame.
    return [*BUILT_IN, *plugins()] if outcome.failure else list(outcome.values[0])


def _test(name: str, timeout: float) -> dict[str, Any]:
    """Run the checks in a child; after a crash, go on with the next in a new child."""
    from npumat._cli.checks import run_checks

    results: list[dict[str, Any]] = []
    while True:
        outcome = child.call(run_checks, name, len(results), timeout=timeout)
        head: dict[str, Any] = next(iter(outcome.values), {"unavailable": outcome.failure})
        if "unavailable" in head:
            return {"device": name, "passed": False, "error": head["unavailable"], "checks": []}
        results += outcome.values[1:]
        if len(results) < len(head["checks"]):
            results.append({"status": "crash", "detail": outcome.failure, "log": outcome.log})
        if len(results) == len(head["checks"]):
            break
    named = ({"check": check, **each} for check, each in zip(head["checks"], results, strict=True))
    checks = [check for check in named if check["status"] != "absent"]
    passed = all(check["status"] == "pass" for check in checks)
    return {**head["facts"], "device": name, "passed": passed, "checks": checks}


def _table(device: dict[str, Any]) -> str:
    if "error" in device:
        return f"{device['device']}: FAIL: {device['error']}"
    emulated = " (emulated: this says nothing about hardware)" if device["emulated"] else ""
    lines = [f"{device['device']}: {device['name']}{emulated}"]
    width = max((len(check["check"]) for check in device["checks"]), default=0)
    for check in device["checks"]:
        verdict = "pass" if check["status"] == "pass" else "FAIL"
        measured = _MEASURED.format(**check["measured"]) if "measured" in check else ""
        detail = check.get("detail") or measured
        lines.append(f"  {verdict}  {check['check']:{width}}  {detail}".rstrip())
    return "\n".join(lines)
