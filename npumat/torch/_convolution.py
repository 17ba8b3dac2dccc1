"""Convolutions as products: each output position is a row, made of the inputs under the kernel."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from npumat.torch._blocks import blocks
from npumat.torch._layers import groups_repay
from npumat.torch._layout import Layout
from npumat.torch._routing import LeftInTorch, by_weight, require, require_floats

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class _Axis(NamedTuple):
    """One spatial axis."""

    length: int
    #: From the kernel's first tap to its last.
    span: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def outputs(self) -> int:
        return (self.before + self.length + self.after - self.span) // self.stride + 1

    def inputs(self, outputs: slice) -> tuple[slice, int, int]:
        """The inputs that those outputs need, and how many zeros go before and after them."""
        start = outputs.start * self.stride - self.before
        count = (outputs.stop - outputs.start - 1) * self.stride + self.span
        first, last = (min(max(x, 0), self.length) for x in (start, start + count))
        before = min(max(-start, 0), count)
        return slice(first, last), before, count - before - (last - first)


def convolution(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    dimensions: int,
) -> torch.Tensor:
    require_floats(input, weight, bias)
    require(weight.ndim == dimensions + 2 and input.ndim in (weight.ndim, weight.ndim - 1))
    x = input if input.ndim == weight.ndim else input[None]
    require(groups > 0 and x.shape[1] == weight.shape[1] * groups and len(weight) % groups == 0)
    require(bias is None or bias.shape == weight.shape[:1])
    if not groups_repay(weight, groups):
        raise LeftInTorch("its groups are too small to repay a product each")
    axes = _axes(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    multiply = by_weight(weight, Layout(groups=groups), bias)

    outputs = [axis.outputs for axis in axes]
    out = x.new_empty(len(x), len(weight), *outputs)
    if _is_channels_last(x) or _is_channels_last(weight):  # as torch's own result is then
        out = torch.empty_like(out, memory_format=_CHANNELS_LAST[x.ndim])
    row = x.shape[1] * math.prod(weight.shape[2:])
    for images, *positions in blocks((len(x), *outputs), row + len(weight)):
        patches = _patches(x[images], axes, positions, groups)
        y = multiply(patches) if groups == 1 else multiply(patches).transpose(0, 1)
        place = out[(images, slice(None), *positions)].movedim(1, -1)
        place.copy_(y.reshape(place.shape))
    return out if x is input else out[0]


def _is_channels_last(x: torch.Tensor) -> bool:
    """Axes of size 1 let a tensor be contiguous in both orders; then it counts as the usual one."""
    return x.ndim in _CHANNELS_LAST and x.stride(1) == 1 and not x.is_contiguous()


def _axes(lengths: Any, taps: Any, stride: Any, padding: Any, dilation: Any) -> list[_Axis]:
    def each(value: Any, least: int) -> list[int]:
        values = [*value] if isinstance(value, (list, tuple)) else [value]
        require(
            len(values) in (1, len(taps)) and all(type(x) is int and x >= least for x in values)
        )
        return values * (len(taps) // len(values))

    strides, dilations = each(stride, 1), each(dilation, 1)
    spans = [(count - 1) * step + 1 for count, step in zip(taps, dilations, strict=True)]
    if padding == "same":
        require(max(strides) == 1)
        before, after = [(span - 1) // 2 for span in spans], [span // 2 for span in spans]
    else:
        before = after = each(0 if padding == "valid" else padding, 0)
    axes = [*map(_Axis, lengths, spans, strides, dilations, before, after)]
    require(all(axis.outputs > 0 for axis in axes))
    return axes


def _patches(
    x: torch.Tensor, axes: list[_Axis], positions: list[slice], groups: int
) -> torch.Tensor:
    """[positions, K], or [groups, positions, K]. Channels come last, so whole runs are copied."""
    inputs, before, after = zip(*map(_Axis.inputs, axes, positions), strict=True)
    x = x[(..., *inputs)].movedim(1, -1)
    if any(before) or any(after):
        ends = [count for pair in zip(before[::-1], after[::-1], strict=True) for count in pair]
        x = functional.pad(x, (0, 0, *ends))
    if any(axis.span > axis.stride for axis in axes):  # an input is read more than once
        x = x.contiguous()
    for index, axis in enumerate(axes, 1):
        x = x.unfold(index, axis.span, axis.stride)[..., :: axis.dilation]
    x = x.movedim(len(axes) + 1, -1).unflatten(-1, (groups, -1)).movedim(-2, 0)
    rows = x.shape[1 : len(axes) + 2].numel()
    return x.reshape(rows, -1) if groups == 1 else x.reshape(groups, rows, -1)
