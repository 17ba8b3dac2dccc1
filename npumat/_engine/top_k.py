"""The largest results in each row of a product, found a block of it at a time."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from npumat._arrays import as_integer
from npumat._dtypes import Array
from npumat._engine.plan import Call
from npumat._engine.run import run
from npumat._engine.weight import DeviceWeight
from npumat._kernels.selection import Best
from npumat._lowering.batches import Shape, fold, take, unfold
from npumat._lowering.epilogue import Epilogue
from npumat._lowering.operand_types import Matrix

#: The scores in a block, and the most rows of A that it should have to be that wide.
_BLOCK_SCORES, _BLOCK_ROWS = 2**19, 256
#: Where B cannot be cut so narrow, a block may have this many, since each one reads B again.
_MOST_SCORES = 2**20


def check_top_k(k: object, b_shape: Shape, call: Call) -> int:
    if len(b_shape) < 2:
        raise ValueError(f"topk needs a weight that has columns, not one of shape {b_shape}")
    if call.signature.dtype.kind == "c":
        raise TypeError(f"topk needs real scores, not {call.signature.dtype}")
    count = as_integer(k, "k")
    if not 1 <= count <= b_shape[-1]:
        raise ValueError(f"k must be from 1 to the weight's {b_shape[-1]} columns, not {count}")
    return count


def top_k(
    weight: DeviceWeight, a: Matrix, call: Call, epilogue: Epilogue, k: int
) -> tuple[Array, Array]:
    """The scores that `run` would give, and their columns. `k` is from 1 to N."""
    folding, dtype = call.folding, call.signature.dtype
    *batch, m, n = folding.sums if folding else call.shape
    count, shape = math.prod(batch), (*call.shape[:-1], k)
    if not count * m:
        return np.empty(shape, dtype), np.empty(shape, np.int64)
    #: The folded row that each row of the result comes from.
    rows = np.arange(count * m).reshape(*batch, m, 1)
    if folding:
        a, rows = fold(a, folding), unfold(rows, folding._replace(sums=rows.shape), (-1,))
    bias_rows = None
    if epilogue.bias is not None and epilogue.bias.ndim > 1:
        bias_rows = np.unravel_index(np.argsort(rows, axis=None), call.shape[:-1])
        epilogue = epilogue._replace(bias=np.broadcast_to(epilogue.bias, call.shape))
    best, start = Best(count, m, k, dtype), 0
    for block in weight.column_blocks(max(_BLOCK_SCORES // (count * min(m, _BLOCK_ROWS)), 4 * k)):
        width = block.shape[-2]
        fitting = [scores // (count * width) for scores in (_BLOCK_SCORES, _MOST_SCORES)]
        height = max(1, fitting[0], min(_BLOCK_ROWS, fitting[1]))
        for top in range(0, m, height):
            some = slice(top, top + height)
            part = epilogue.of_columns(n, start, start + width)
            if bias_rows is not None and part.bias is not None:
                index = tuple(axis.reshape(*batch, m)[..., some] for axis in bias_rows)
                part = part._replace(bias=part.bias[index])
            sums = (*batch, min(height, m - top), width)
            plain = replace(call, shape=sums, folding=None, transposed=None)
            scores = run(block, take(a, (..., some, slice(None))), plain, part, None)
            best.add(some, scores.reshape(count, -1, width), start)
            del scores  # before the next block is made
        start += width
    scores, indices = (x[rows].reshape(shape) for x in best.result())
    return scores, indices
