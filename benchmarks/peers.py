"""The other libraries' calls. Each is imported when needed, and gets our number of threads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from npumat._kernels.loader import native

#: torch's name for the element of each MX format.
MX_TYPES = {"mxfp8_e4m3": "float8_e4m3fn", "mxfp4_e2m1": "float4_e2m1fn_x2"}

_T = TypeVar("_T")


def threads() -> int:
    pool = native("pool")
    return pool.threads() if pool else int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())


def installed(*makers: Callable[[], Mapping[str, _T]]) -> dict[str, _T]:
    """The peers of those makers whose libraries are installed."""
    found: dict[str, _T] = {}
    for make in makers:
        with contextlib.suppress(ImportError):
            found.update(make())
    return found


def torch() -> Any:
    import torch

    torch.set_num_threads(threads())
    torch.set_grad_enabled(False)
    return torch


def tensor(x: np.ndarray) -> Any:
    if x.dtype.name == "bfloat16":
        return torch().from_numpy(x.view(np.int16)).view(torch().bfloat16)
    return torch().from_numpy(x)


def tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(threads()))
    import tensorflow

    return tensorflow
