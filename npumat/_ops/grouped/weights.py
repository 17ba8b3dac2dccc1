"""The experts of a grouped product, as one array [E,N,K] or as a list of matrices [N,K]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from npumat._arguments import operand
from npumat._arrays import as_array, check_size, is_numeric
from npumat._dtypes import Array, is_float
from npumat._lowering.batches import Shape, take
from npumat._lowering.operand_types import Matrix, OperandType, plain_type, type_of
from npumat._lowering.precision import apply_compute
from npumat._quant import QuantizedArray
from npumat.backend import QuantizedRows

Weights: TypeAlias = "Stacked | Listed"


class Stacked:
    """Experts in one array, and so of one type."""

    def __init__(self, w: Matrix) -> None:
        self._w, self._type, self.shape = w, type_of(w), w.shape

    def type(self, index: int) -> OperandType:
        return self._type

    def matrix(self, index: int, compute: str | None = None) -> Matrix:
        return apply_compute(take(self._w, index), self._type, compute, "w")

    def stack(self, indices: Sequence[int]) -> Array:
        """Those experts, which are plain and in ascending order, as one array."""
        assert not isinstance(self._w, QuantizedRows)
        return self._w if len(indices) == len(self._w) else self._w[indices]


class Listed:
    """Experts that each have their own type. None is copied or repacked until it is used."""

    def __init__(self, experts: Sequence[Array | QuantizedArray]) -> None:
        self._experts, self.shape = experts, (len(experts), *experts[0].shape)
        self._matrices: dict[int, Matrix] = {}

    def type(self, index: int) -> OperandType:
        return type_of(self._matrix(index))

    def matrix(self, index: int, compute: str | None = None) -> Matrix:
        matrix = self._matrix(index)
        return apply_compute(matrix, type_of(matrix), compute, f"w[{index}]")

    def stack(self, indices: Sequence[int]) -> Array:
        """Those experts, which are plain and of one type, as one array."""
        matrices: list[Any] = [self._matrix(index) for index in indices]
        check_size((len(matrices), *self.shape[1:]), matrices[0].itemsize, "w")
        return np.stack(matrices)

    def _matrix(self, index: int) -> Matrix:
        if index not in self._matrices:
            self._matrices[index] = operand(self._experts[index], f"w[{index}]")[0]
        return self._matrices[index]


def check_weights(w: Any) -> Weights:
    """Nested lists, with no array among the outermost items, stand for one array."""
    if isinstance(w, (list, tuple)):
        if not w:
            raise ValueError("w is empty; it must have at least one expert, w[0], of shape [N,K]")
        if not all(isinstance(item, (list, tuple, int, float)) for item in w):
            return _check_list(w)
    matrix, given, shape = operand(w, "w")
    _check_type(given, "w")
    if len(shape) != 3 or 0 in shape:
        raise ValueError(f"w must have shape [E,N,K] with no empty axis, not {shape}")
    return Stacked(matrix)


def _check_list(w: Sequence[Any]) -> Listed:
    """Every expert is checked, so that an error does not depend on where the rows go."""
    experts: list[Array | QuantizedArray] = []
    shape: Shape | None = None
    for index, expert in enumerate(w):
        if isinstance(expert, QuantizedArray):
            summable = expert.axis != 0
        else:
            expert, summable = _plain(expert, f"w[{index}]"), True
        if expert.shape != shape or not summable:
            _check_layout(expert, f"w[{index}]", shape)
            shape = expert.shape
        experts.append(expert)
    return Listed(experts)


def _plain(expert: Any, name: str) -> Array:
    # as_array would copy an ndarray that is unaligned, which can wait until it is used.
    ready = type(expert) is np.ndarray and expert.dtype.isnative and is_numeric(expert.dtype)
    array: Array = expert if ready else as_array(expert, name)
    _check_type(plain_type(array.dtype), name)
    return array


def _check_type(given: OperandType, name: str) -> None:
    if not (is_float(given.name) or given.quantized):
        raise TypeError(f"{name} must be floats or a quantised array, not {given.name}")


def _check_layout(expert: Array | QuantizedArray, name: str, first: Shape | None) -> None:
    shape = expert.shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"{name} must have shape [N,K] with no empty axis, not {shape}")
    if isinstance(expert, QuantizedArray) and expert.axis == 0:
        raise ValueError(
            f"{name} of shape {shape} is quantised along axis 0, but the product sums over "
            f"axis 1; did you mean {name}.T?"
        )
    if first not in (None, shape):
        raise ValueError(f"{name} has shape {shape}, but w[0] has shape {first}")
