"""`npumat probe`: what is here, what it can do, and why the rest is absent."""

from __future__ import annotations

import argparse
import json
import platform
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

import npumat
from npumat._cli import child

HELP = "list the devices and what they can do, and say why any is absent"

Facts = dict[str, Any]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        metavar="NAMES",
        help="only these, such as levelzero or rknpu,emu:bmg; the status is 1 if none is here",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument(
        "--require",
        action="append",
        default=[],
        metavar="WHAT",
        help="exit with 1 unless one device is known to have each of these: a backend; a device "
        "such as levelzero:0; hardware; fp16 or fp64; or dp4a, xmx (also called dpas) or bdpas "
        "with optional :INPUT and :OUTPUT types, as in xmx:bfloat16",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=30.0,
        metavar="SECONDS",
        help="how long a driver may take over each step (default: 30)",
    )


def run(args: argparse.Namespace) -> int:
    from npumat._cli.probe_text import render
    from npumat._devices.backends import plugins
    from npumat._devices.names import parse

    requirements = None
    everything = ["auto", *plugins()]
    if args.require:  # imported late, so that a shadowed `levelzero` is a finding like any other
        from npumat._cli.probe_requirements import check_requirements, parse_requirements

        requirements = parse_requirements(args.require)
        everything += [each.subject for each in requirements if each.kind == "device"]
    names = list(map(str, parse(everything if args.device is None else args.device)))
    report = gather(names, args.timeout)
    if requirements:
        report["requirements"] = check_requirements(requirements, report["devices"])
    print(json.dumps(report, indent=2) if args.json else render(report))
    if requirements:
        return 0 if report["requirements"]["met"] else 1
    return 0 if report["devices"] else 1


def gather(names: list[str], timeout: float) -> Facts:
    """The report on some device names. Each backend, and each emulated chip, gets a process."""
    groups: dict[str, list[str]] = {}
    for name in names:
        source = name if name.startswith("emu:") else name.partition(":")[0]
        groups.setdefault(source, []).append(name)
    with ThreadPoolExecutor(len(groups)) as pool:
        parts = list(pool.map(lambda source: _probe(source, groups[source], timeout), groups))
    return {
        "npumat": npumat.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "devices": [facts for devices, _ in parts for facts in devices],
        "unavailable": [finding for _, findings in parts for finding in findings],
    }


def _probe(source: str, names: list[str], timeout: float) -> tuple[list[Facts], list[Facts]]:
    """The devices and the findings of one child, which may die at any step."""
    outcome = child.call(examine, source, names, timeout=timeout)
    backend = source.partition(":")[0]
    log = {"log": outcome.log.strip()} if outcome.log.strip() else {}
    if not outcome.values:
        reason = f"the probe of {source} {outcome.failure}"
        if not str(outcome.failure).startswith("raised"):
            reason += "; that points to its driver: update it, and see dmesg"
        return [], [{"backend": backend, "reason": reason, **log}]
    devices, reasons = outcome.values[0]
    results = outcome.values[1:]
    for index, facts in enumerate(devices):
        if index < len(results):
            facts.update(results[index])
        elif index == len(results):
            facts.update(_unusable(f"opening it {outcome.failure}"), **log)
        else:
            facts.update(usable=None, modes=[], reason=f"not tried; use --device {facts['device']}")
    return devices, [{"backend": backend, "reason": reason} for reason in reasons]


def examine(source: str, names: list[str]) -> Iterator[Any]:
    """In the child: first the devices and the reasons for absences, then each device's modes."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that Ctrl-C ends a driver that hangs
    try:
        devices = _survey(source)
    except (npumat.Error, ValueError) as error:
        yield [], [str(error)]
        return
    present = [facts["device"] for facts in devices]
    missing = [name for name in names if name != source and name not in present]
    devices = [facts for facts in devices if source in names or facts["device"] in names]
    yield devices, [f"there is no {name}; there is {', '.join(present)}" for name in missing]
    for facts in devices:
        yield _try_opening(facts["device"])


def _survey(source: str) -> list[Facts]:
    from npumat._devices.backends import entry, package_entry

    backend, _, chip = source.partition(":")
    if not chip:
        return [{"emulated": False, **facts} for facts in entry(backend).survey()]
    emu = package_entry("emu")
    facts = package_entry(emu.vendor_of(chip)).survey(emu.runtime(chip).lib)[0]
    return [{**facts, "device": source, "emulated": True}]


def _try_opening(name: str) -> Facts:
    from npumat._devices.backends import open_backend

    try:
        with closing(open_backend(name)) as backend:
            modes = [mode._asdict() for mode in backend.modes()]
            return {"usable": True, "emulated": backend.emulated, "modes": modes}
    except (npumat.Error, ValueError) as error:
        return _unusable(str(error))


def _unusable(reason: str) -> Facts:
    return {"usable": False, "modes": [], "reason": reason}


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(text)) <= 86400:
            return seconds
    raise argparse.ArgumentTypeError(f"must be above 0 and at most 86400, not {text!r}")
