"""The `npumat` logger."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from npumat._ffi.fork import import_module


def log(level: str, message: str, *arguments: object) -> None:
    """Write to the `npumat` logger, at `level`: "debug", "info" or "warning".

    `logging` is imported as late as possible, because it takes a lock of its own around a fork.
    If nobody has imported it, nobody listens to less than a warning.
    """
    if level == "warning" or "logging" in sys.modules:
        getattr(_logger(), level)(message, *arguments)


def logs_info() -> bool:
    return "logging" in sys.modules and bool(_logger().isEnabledFor(20))  # logging.INFO


@cache
def _logger() -> Any:
    return import_module("logging").getLogger("npumat")
