"""`npumat probe --require`: whether one device is known to have all that a script needs."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from levelzero._probe.operand_types import all_of, any_of, element_type, offers
from levelzero._records import DotProduct
from npumat._devices.backends import BUILT_IN, canonical, plugins

# Each spelling of a dot-product path, and its key among a device's facts.
PATHS = {"dp4a": "dp4a", "dpas": "dpas", "xmx": "dpas", "bdpas": "bdpas"}
FLOATS = {"fp16": "float16", "fp64": "float64"}


class Requirement(NamedTuple):
    text: str
    kind: Literal["backend", "device", "hardware", "float", "path"]
    subject: str
    input: str | None = None
    output: str | None = None


def parse_requirements(texts: list[str]) -> list[Requirement]:
    return [_parse(part.strip()) for text in texts for part in text.split(",")]


def _parse(text: str) -> Requirement:
    name = text.lower()
    subject, *types = name.split(":")
    backends = [*BUILT_IN, *plugins()]
    if name in backends:
        return Requirement(text, "backend", name)
    if name == "hardware":
        return Requirement(text, "hardware", name)
    if name in FLOATS:
        return Requirement(text, "float", name)
    if subject in PATHS and len(types) <= 2:
        operands = (element_type(kind, "a --require type") for kind in types)
        return Requirement(text, "path", PATHS[subject], *operands)
    try:
        return Requirement(text, "device", canonical(name))
    except ValueError:
        if subject == "emu":  # that error lists the chips
            raise
        raise ValueError(
            f"--require takes a backend ({', '.join(backends)}), a device such as levelzero:0, "
            f"hardware, {', '.join(FLOATS)}, or PATH[:INPUT[:OUTPUT]] with a PATH of "
            f"{', '.join(PATHS)}, not {text!r}"
        ) from None


def check_requirements(
    requirements: list[Requirement], devices: list[dict[str, Any]]
) -> dict[str, Any]:
    """`met` is true, false or None for unknown; `devices` are those that meet every requirement.

    `emulated` are those among them that are not hardware.
    """
    answers = {
        facts["device"]: all_of([_meets(facts, requirement) for requirement in requirements])
        for facts in devices
    }
    return {
        "required": [requirement.text for requirement in requirements],
        "met": any_of(answers.values()),
        "devices": [name for name, answer in answers.items() if answer],
        "emulated": [f["device"] for f in devices if f["emulated"] and answers[f["device"]]],
    }


def _meets(facts: dict[str, Any], requirement: Requirement) -> bool | None:
    _, kind, subject, operand, output = requirement
    if kind in ("backend", "device"):
        return all_of([facts[kind] == subject, facts["usable"]])
    if kind == "hardware":
        return all_of([not facts["emulated"], facts["usable"]])
    if kind == "float":
        return _has_float(facts, subject)
    if subject not in facts:
        return False
    path = DotProduct(**facts[subject])
    if operand is None:
        return path.supported
    return offers(subject, path, operand, operand, output, None)


def _has_float(facts: dict[str, Any], name: str) -> bool | None:
    """An Intel GPU's driver says so itself. Other devices show it by their products."""
    if facts["backend"] == "levelzero":
        return bool(facts[name])
    if facts["device"] == "emu":  # the CPU is always there, so it would answer for every machine
        return False
    if not facts["usable"]:
        return None
    return any(mode["a"] == mode["b"] == FLOATS[name] for mode in facts["modes"])
