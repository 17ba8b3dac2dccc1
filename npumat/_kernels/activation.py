"""The functions of `activation=` in NumPy: for other types than float32, and as the C twin."""

from __future__ import annotations

import math

import numpy as np

from npumat._dtypes import Array

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
_BLOCK_ELEMENTS = 2**15


def activate(x: Array, activation: str) -> None:
    """In place, on C-contiguous floats. relu takes integers too."""
    flat = x.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _BLOCK_ELEMENTS):
            part = flat[start : start + _BLOCK_ELEMENTS]
            if activation == "relu":
                np.maximum(part, 0, out=part)
            else:
                part *= _gate(part.astype(np.float64), activation)


def _gate(x: Array, activation: str) -> Array:
    """The share of `x` that passes."""
    if activation == "gelu":  # NumPy has no erfc
        return np.fromiter(map(math.erfc, (x * -math.sqrt(0.5)).tolist()), np.float64) / 2
    if activation == "gelu_tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        x = math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)
    sigmoid: Array = 1 / (1 + np.exp(-x))
    return sigmoid
