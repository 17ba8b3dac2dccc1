"""How a weight, as torch holds it, becomes the `b` of a product, and how it is written back."""

from __future__ import annotations

from typing import NamedTuple

import torch

#: The arguments of `as_strided` that give a view from its parameter.
Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


def geometry(view: torch.Tensor, parameter: torch.Tensor) -> Geometry:
    return tuple(view.shape), view.stride(), view.storage_offset() - parameter.storage_offset()


class Layout(NamedTuple):
    #: Whether the weight is [..., N, K].
    transposed: bool = True
    #: Those of a convolution, whose K runs over the taps, and over the channels in each. Else 0.
    groups: int = 0

    def matrix(self, weight: torch.Tensor) -> torch.Tensor:
        """[..., K, N]"""
        if self.groups:
            weight = weight.movedim(1, -1).flatten(1)
        if self.groups > 1:
            weight = weight.unflatten(0, (self.groups, -1))
        return weight.mT if self.transposed else weight

    def store(self, matrix: torch.Tensor, weight: torch.Tensor) -> None:
        """The inverse of `matrix`."""
        place = weight.movedim(1, -1) if self.groups else weight
        place.copy_((matrix.mT if self.transposed else matrix).reshape(place.shape))

    def bias(self, bias: torch.Tensor) -> torch.Tensor:
        return bias.reshape(self.groups, 1, -1) if self.groups > 1 else bias


NK, KN = Layout(), Layout(transposed=False)
