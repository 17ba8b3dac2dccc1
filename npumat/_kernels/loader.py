"""Finds the compiled kernels."""

from __future__ import annotations

import os
from functools import cache
from importlib import import_module
from typing import Any


@cache
def native(family: str) -> Any:
    """The module built from c/`family`/, or None if it is absent or NPUMAT_NATIVE=0."""
    if os.environ.get("NPUMAT_NATIVE", "").strip() == "0":
        return None
    try:
        return import_module(f"npumat._kernels._c_{family}")
    except ImportError:
        return None
