"""`einsum` of two operands, as one batched product."""

from __future__ import annotations

import re
from typing import Any

import torch

from npumat.torch._products import matmul
from npumat.torch._routing import LeftInTorch, is_parameter, require

_TERM = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
_EQUATION = re.compile(f"{_TERM},{_TERM}->{_TERM}")


def einsum(equation: Any, *operands: Any) -> torch.Tensor:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    terms = isinstance(equation, str) and _EQUATION.fullmatch(equation.replace(" ", ""))
    if not terms or len(operands) != 2:
        raise LeftInTorch("npumat takes an einsum only with two operands and ->")
    a, b = operands
    left, right = _labels(terms[1], a.ndim), _labels(terms[2], b.ndim)
    unnamed = sum(not label.isalpha() for label in {*left, *right})
    result = _labels(terms[3], len(terms[3].replace("...", "")) + unnamed * ("..." in terms[3]))
    if is_parameter(a) and not is_parameter(b):
        a, b, left, right = b, a, right, left

    sizes = dict(zip(left, a.shape, strict=True)) | dict(zip(right, b.shape, strict=True))
    require(tuple(sizes[label] for label in left) == a.shape)
    batch = [x for x in right if x in left and x in result]
    summed = [x for x in right if x in left and x not in result]
    rows, columns = [x for x in left if x not in right], [x for x in right if x not in left]
    kept = batch + rows + columns
    require(sorted(kept) == sorted(result))
    y = matmul(_matrices(a, left, batch, rows, summed), _matrices(b, right, batch, summed, columns))
    return y.reshape([sizes[x] for x in kept]).permute([kept.index(x) for x in result])


def _labels(term: str, ndim: int) -> list[str]:
    """One for each axis. Those of an ellipsis are numbers, counted from its end."""
    before, dots, after = term.partition("...")
    unnamed = range(ndim - len(before + after) if dots else 0)
    labels = [*before, *map(str, reversed(unnamed)), *after]
    require(len(labels) == len(set(labels)) == ndim)
    return labels


def _matrices(
    x: torch.Tensor, labels: list[str], batch: list[str], rows: list[str], columns: list[str]
) -> torch.Tensor:
    x = x.permute([labels.index(label) for label in batch + rows + columns])
    shape, start, stop = x.shape, len(batch), len(batch) + len(rows)
    return x.reshape(*shape[:start], shape[start:stop].numel(), shape[stop:].numel())
