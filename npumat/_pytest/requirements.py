"""The marker `npumat_requires`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from npumat import Device


def skip_unless_fit(item: pytest.Item, device: Device) -> None:
    for marker in item.iter_markers("npumat_requires"):
        if lack := _lack(device, *marker.args, **marker.kwargs):
            pytest.skip(f"{device} {lack}")


def _lack(
    device: Device,
    *,
    hardware: bool = False,
    dtypes: tuple[Any, Any] | None = None,
    strategy: str = "auto",
) -> str | None:
    if hardware and device.emulated:
        return "is not hardware"
    if dtypes is None and strategy == "auto":
        return None
    a, b = dtypes or ("float16", "float16")
    if device.supports(a, b, strategy=strategy):
        return None
    names = (getattr(dtype, "__name__", dtype) for dtype in (a, b))
    return f'cannot multiply {" x ".join(map(str, names))} with strategy="{strategy}"'
