"""`npumat probe --require`: whether one device is known to have all that a script needs."""

from __future__ import annotations

from typing import Any, NamedTuple

from levelzero._probe.operand_types import all_of, any_of, element_type, offers
from levelzero._records import DotProduct
from npumat._devices.backends import BUILT_IN, plugins

PATHS = ("dp4a", "dpas", "bdpas")


class Requirement(NamedTuple):
    text: str
    #: A backend, or one of PATHS.
    subject: str
    input: str | None = None
    output: str | None = None


def parse_requirements(texts: list[str]) -> list[Requirement]:
    return [_parse(part.strip()) for text in texts for part in text.split(",")]


def _parse(text: str) -> Requirement:
    subject, *types = text.lower().split(":")
    backends = [*BUILT_IN, *plugins()]
    if not ((subject in backends and not types) or (subject in PATHS and len(types) <= 2)):
        raise ValueError(
            f"--require takes a backend ({', '.join(backends)}) or PATH[:INPUT[:OUTPUT]] "
            f"with a PATH of {', '.join(PATHS)}, not {text!r}"
        )
    return Requirement(text, subject, *(element_type(name, "a --require type") for name in types))


def check_requirements(
    requirements: list[Requirement], devices: list[dict[str, Any]]
) -> dict[str, Any]:
    """`met` is true, false or None for unknown; `devices` are those that meet every requirement."""
    answers = {
        facts["device"]: all_of([_meets(facts, requirement) for requirement in requirements])
        for facts in devices
    }
    return {
        "required": [requirement.text for requirement in requirements],
        "met": any_of(answers.values()),
        "devices": [name for name, answer in answers.items() if answer],
    }


def _meets(facts: dict[str, Any], requirement: Requirement) -> bool | None:
    _, subject, kind, output = requirement
    if subject not in PATHS:
        return all_of([facts["backend"] == subject, facts["usable"]])
    if subject not in facts:
        return False
    path = DotProduct(**facts[subject])
    return path.supported if kind is None else offers(subject, path, kind, kind, output, None)
