"""The tensors of one layer, as a layout's function gets them, and the checks that those share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from npumat._checkpoint.config import Settings
from npumat._checkpoint.messages import brief
from npumat._checkpoint.tensors import Tensor
from npumat._quant.formats import group_count


class Parts(NamedTuple):
    codes: Tensor
    scale: Tensor
    #: All of the layer's tensors.
    by_role: Mapping[str, Tensor]

    def array(self, role: str) -> Any:
        """The values of a tensor, or None if the layer does not have it."""
        return self.by_role[role].array() if role in self.by_role else None


def check_matrix(codes: Tensor) -> None:
    if len(codes.shape) < 2 or 0 in codes.shape:
        raise ValueError(f"its codes must be a matrix, and not empty, but have shape {codes.shape}")


def check_bits(bits: int, supported: tuple[int, ...]) -> None:
    if bits not in supported:
        choices = " or ".join(map(str, supported))
        raise ValueError(f"its config gives it {brief(bits)} bits, and npumat reads {choices} here")


def group_size(settings: Settings, length: int, groups: int) -> int | None:
    """The size, among those in the config, that cuts `length` into this many groups."""
    sizes = {min(size or length, length) for size in settings.group_sizes}
    fitting = [size for size in sizes if size > 0 and group_count(length, size) == groups]
    if sizes and not fitting:
        raise ValueError(
            f"its scales have {groups} groups for K = {length}, "
            f"but the config's group_size is {' or '.join(map(str, sorted(sizes)[:8]))}"
        )
    return fitting[0] if len(fitting) == 1 else None
