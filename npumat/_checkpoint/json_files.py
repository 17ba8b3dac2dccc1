"""Reads a checkpoint's JSON without trusting it."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

from npumat._checkpoint.mapped_file import MOST_HEADER_BYTES, open_file
from npumat._checkpoint.messages import brief, quoted


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    with open_file(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size > MOST_HEADER_BYTES:
            raise ValueError(f"{path} is too large for a config or an index: {size:,} bytes")
        return parse_object(file.read(), str(path))


def parse_object(text: bytes | str, what: str, *, unique: bool = False) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats if unique else None)
    except RecursionError:
        raise ValueError(f"{what} is not valid JSON: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object, not {brief(value)}")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {quoted(key)} appears twice")
        found[key] = value
    return found


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_shape(value: Any) -> bool:
    """Whether NumPy can make an array of this shape, even if it is empty."""
    if not (isinstance(value, list) and len(value) <= 32 and all(map(is_count, value))):
        return False
    return 8 * math.prod(max(length, 1) for length in value) < 2**63
