"""`defaults`: the `device=` and `compute=` of calls that name none."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from npumat._arguments import compute_name, default_compute
from npumat._devices.names import as_given, default_device, parse


@contextmanager
def defaults(*, device: Any = ..., compute: Any = ...) -> Iterator[None]:
    """Set either option for a `with` block, in this thread or task. Arguments still win.

    One that is left out stays as it is, and None lifts an outer block's.
    """
    if device is ...:
        device = default_device.get()
    elif device is not None:
        parse(device)
    compute = default_compute.get() if compute is ... else compute_name(compute)
    tokens = default_device.set(as_given(device)), default_compute.set(compute)
    try:
        yield
    finally:
        default_device.reset(tokens[0])
        default_compute.reset(tokens[1])
