"""The checks on a grouped product's arguments."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from npumat._arguments import OptionTypes
from npumat._arrays import as_array, check_size
from npumat._dtypes import Array, name_of
from npumat._engine.estimate import Work
from npumat._engine.plan import Signature, signature
from npumat._lowering.batches import Shape
from npumat._lowering.operand_types import OperandType, plain_type
from npumat._ops.grouped.routing import Routing, route

FLOATS = ("float16", "bfloat16", "float32", "float64")


class Job(NamedTuple):
    """A checked grouped product."""

    #: The rows of x that are not padding, sorted by expert.
    x: Array
    rows: int
    routing: Routing
    #: That of each expert that has rows; if none has, that of the first.
    signatures: list[Signature]

    @property
    def signature(self) -> Signature:
        """The first, which stands for all in estimates. All have the same type of result."""
        return self.signatures[0]

    def work(self, w_shape: Shape, kept: bool) -> Work:
        """As if the experts that have rows had equally many, and were of one type."""
        used = max(len(self.routing.experts), 1)
        return Work(self.signature, (used, *w_shape[1:]), -(-len(self.x) // used), kept)


def floats(x: Any, name: str) -> Array:
    array = as_array(x, name)
    if name_of(array.dtype) not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {array.dtype}")
    return array


@lru_cache
def expert_signature(x: OperandType, w: OperandType, k: int, types: OptionTypes) -> Signature:
    """That of one expert's product. The result has x's type, unless the caller names one."""
    return signature(x, w, k, types._replace(out_dtype=types.out_dtype or x.name), "x")


def check_job(
    x: Any,
    w_shape: Shape,
    expert_type: Callable[[int], OperandType],
    row_experts: Any,
    offsets: Any,
    types: OptionTypes,
) -> Job:
    array = floats(x, "x")
    experts, n, k = w_shape
    if array.ndim != 2 or array.shape[1] != k:
        raise ValueError(f"x must have shape [M,{k}] for w of shape {w_shape}, not {array.shape}")
    check_size((len(array), max(n, k)), 4, "the result")
    routing = route(row_experts, offsets, len(array), experts)
    x_type, used = plain_type(array.dtype), routing.experts.tolist() or [0]
    found = [expert_signature(x_type, expert_type(index), k, types) for index in used]
    return Job(routing.gather(array), len(array), routing, found)
