"""CANN's C API: its declarations, its shared objects and its status codes."""

from __future__ import annotations

from typing import Any

from npumat._library import ffi_for

HEADER = "acl.h"


def get_ffi() -> Any:
    return ffi_for(HEADER)
