"""Puts text from a file into a message: escaped, so that a terminal only shows it, and short."""

from __future__ import annotations

import reprlib
from typing import Any

RAW = "load(path, raw=True) gives the tensors as they are stored"
_LONGEST = 200


def quoted(name: str) -> str:
    """A name in quotes, without its middle if it is longer than any real one."""
    return _shortened(repr(_shortened(name)))


def brief(value: Any) -> str:
    """Any JSON value."""
    return _shortened(reprlib.repr(value))


def _shortened(text: str) -> str:
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]}...{text[3 - half :]}"
