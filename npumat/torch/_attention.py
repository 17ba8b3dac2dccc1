"""`scaled_dot_product_attention`: two batched products, with the mask and softmax in torch."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch.nn import functional

from npumat.torch._blocks import blocks
from npumat.torch._products import broadcasts, expands
from npumat.torch._routing import (
    LeftInTorch,
    for_activations,
    require,
    require_floats,
    running,
    state_of,
)


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if state_of(running.modules[0]).target.is_cpu:
        raise LeftInTorch("torch's fused attention is quicker on the CPU")
    require_floats(query, key, value)
    require(min(query.ndim, key.ndim, value.ndim) >= 2 + enable_gqa)
    require(query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2])
    require(not (is_causal and attn_mask is not None))
    require(attn_mask is None or attn_mask.dtype in (torch.bool, torch.float32, query.dtype))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if not enable_gqa:
        return _attend(query, key, value, attn_mask, dropout_p, is_causal, scale)
    heads, shared = query.shape[-3], key.shape[-3]
    require(heads % shared == 0 and value.shape[-3] == shared)
    if attn_mask is not None and attn_mask.ndim > 2:
        require(attn_mask.shape[-3] in (1, heads))
        attn_mask = attn_mask.unflatten(-3, (min(attn_mask.shape[-3], shared), -1))
    grouped = query.unflatten(-3, (shared, -1)), key.unsqueeze(-3), value.unsqueeze(-3)
    return _attend(*grouped, attn_mask, dropout_p, is_causal, scale).flatten(-4, -3)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    causal: bool,
    scale: float,
) -> torch.Tensor:
    require(broadcasts(query.shape[:-2], key.shape[:-2]) and key.shape[:-2] == value.shape[:-2])
    batch = np.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    queries, keys = query.shape[-2], key.shape[-2]
    require(mask is None or expands(mask.shape, (*batch, queries, keys)))
    target = for_activations(query, key.mT)
    # Scaling the query is less work, but rounds it. Scores in float16 need that, to fit.
    if query.element_size() > 2 or target.gives_float16(query.dtype):
        query, scale = query * scale, 1
    out = _like(query, (*batch, queries, value.shape[-1]))
    for block in blocks((*batch, queries), keys):
        heads, rows = block[:-1], block[-1]
        scores = target.matmul(_cut(query, block, 1), _cut(key, heads, 2).mT)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        if scale != 1:
            scores.mul_(scale)
        if causal:
            later = torch.arange(keys) > torch.arange(rows.start, rows.stop)[:, None]
            scores.masked_fill_(later, -math.inf)
        shares = scores.softmax(-1) if mask is None else _softmax(scores, _cut(mask, block, 1))
        shares = functional.dropout(shares, dropout) if dropout else shares
        out[block] = target.matmul(shares.to(value.dtype), _cut(value, heads, 2))
    return out


def _like(query: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Room for the result. As in torch, its axes lie in the order of the query's."""
    same = query.shape == shape and query.ndim == 4 and query.stride(-1) == 1
    return torch.empty_like(query) if same else query.new_empty(shape)


def _cut(x: torch.Tensor, block: tuple[slice, ...], whole: int) -> torch.Tensor:
    """Its part of a block. The last `whole` axes are not cut, nor are those that broadcast."""
    sizes = x.shape[: max(x.ndim - whole, 0)]
    pairs = zip(sizes, block[len(block) - len(sizes) :], strict=True)
    for axis, (size, cut) in enumerate(pairs):
        if cut.stop - cut.start < size:
            x = x.narrow(axis, cut.start, cut.stop - cut.start)
    return x


def _softmax(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """A query that may see no key gets zeros."""
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    shares = scores.add_(mask).softmax(-1)
    blind = mask.amax(-1, keepdim=True) == -math.inf
    return shares.masked_fill_(blind, 0) if blind.any() else shares
