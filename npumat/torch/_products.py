"""torch's matrix products. Each function has the signature of its namesake there."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch

from npumat.torch._layout import KN, NK
from npumat.torch._routing import (
    by_weight,
    for_activations,
    is_parameter,
    require,
    require_floats,
    require_long_k,
)


def linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    require_floats(input, weight, bias)
    require(weight.ndim == 2 and input.shape[-1:] == weight.shape[1:])
    require(bias is None or bias.shape == weight.shape[:1])
    return by_weight(weight, NK, bias)(input).to(input.dtype)


def matmul(input: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return _wide_product(input, other).to(input.dtype).contiguous()


def mm(input: torch.Tensor, mat2: torch.Tensor) -> torch.Tensor:
    _require_stacks(input, mat2, 2)
    return matmul(input, mat2)


def bmm(input: torch.Tensor, mat2: torch.Tensor) -> torch.Tensor:
    _require_stacks(input, mat2, 3)
    return matmul(input, mat2)


def addmm(
    input: torch.Tensor, mat1: torch.Tensor, mat2: torch.Tensor, *, beta: Any = 1, alpha: Any = 1
) -> torch.Tensor:
    _require_stacks(mat1, mat2, 2)
    require_floats(input, mat1, mat2)
    if beta == alpha == 1 and is_parameter(mat2) and input.shape == mat2.shape[1:]:
        return by_weight(mat2, KN, input)(mat1).to(input.dtype)
    return _scaled_sum(input, mat1, mat2, beta, alpha)


def baddbmm(
    input: torch.Tensor,
    batch1: torch.Tensor,
    batch2: torch.Tensor,
    *,
    beta: Any = 1,
    alpha: Any = 1,
) -> torch.Tensor:
    _require_stacks(batch1, batch2, 3)
    require_floats(input, batch1, batch2)
    return _scaled_sum(input, batch1, batch2, beta, alpha)


def grouped_mm(
    input: torch.Tensor, mat2: torch.Tensor, offs: torch.Tensor | None = None, bias: Any = None
) -> torch.Tensor:
    """Rows [M, K], sorted by expert, by experts [E, K, N]. `offs` has where each one's rows end."""
    require_floats(input, mat2)
    require((input.ndim, mat2.ndim) == (2, 3) and input.shape[1] == mat2.shape[1] and bias is None)
    ends = offs.tolist() if offs is not None and offs.shape == mat2.shape[:1] else []
    require(bool(ends) and [0, *ends, len(input)] == sorted([0, *ends, len(input)]))
    out = input.new_zeros(len(input), mat2.shape[2])
    for expert, (start, end) in enumerate(pairwise([0, *ends])):
        if start < end:
            out[start:end] = by_weight(mat2[expert], KN)(input[start:end])
    return out


def broadcasts(*shapes: tuple[int, ...]) -> bool:
    sizes = zip(*(shape[::-1] for shape in shapes), strict=False)
    return all(len({*axis} - {1}) <= 1 for axis in sizes)


def expands(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    sizes = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in sizes)


def _require_stacks(a: torch.Tensor, b: torch.Tensor, ndim: int) -> None:
    require(
        a.ndim == b.ndim == ndim and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    )


def _wide_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b`, before it is rounded to their type."""
    require(isinstance(b, torch.Tensor))
    require_floats(a, b)
    require(
        b.ndim > 1 and a.shape[-1:] == b.shape[-2:-1] and broadcasts(a.shape[:-2], b.shape[:-2])
    )
    if is_parameter(b):
        return by_weight(b, KN)(a)
    if is_parameter(a) and a.ndim > 1:
        return by_weight(a, NK)(b.mT).mT
    require_long_k(a.shape[-1])
    return for_activations(a, b).matmul(a, b)


def _scaled_sum(
    c: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: Any, alpha: Any
) -> torch.Tensor:
    require(expands(c.shape, (*a.shape[:-1], b.shape[-1])))
    y = _wide_product(a, b)
    y = y.to(torch.promote_types(y.dtype, torch.float32)).mul_(alpha)
    if beta != 0:  # and otherwise not even a NaN in c counts
        y.add_(c, alpha=beta)
    return y.to(c.dtype).contiguous()
