"""An orthogonal map R of rows, so that (a R) . (b R) is a . b. It is the twin of c/linear/rotate.h.

R spreads one large value over many, so that it no longer sets its row's int8 scale. Each run of
a row is multiplied by fixed signs, and then by a Hadamard matrix. Without the signs, a run of
similar values would become one large value. The last run overlaps the one before it where K is
no multiple of their length, so nothing is padded.
"""

from __future__ import annotations

from functools import cache
from hashlib import sha256

import numpy as np

from npumat._dtypes import Array

LONGEST_RUN = 256


def signs_for(k: int) -> Array:
    """The signs of one run, divided by the root of its length: a power of two, at most `k`."""
    return _signs(LONGEST_RUN if k >= LONGEST_RUN else 1 << (max(k, 1).bit_length() - 1))


@cache
def _signs(size: int) -> Array:
    bits = np.unpackbits(np.frombuffer(sha256(b"npumat").digest(), np.uint8))[:size]
    return np.asarray(np.where(bits, -1, 1) / size**0.5, np.float32)


def rotate(x: Array) -> Array:
    """The rows of a matrix times R, in new float32."""
    x, signs = x.astype(np.float32), signs_for(x.shape[1])
    with np.errstate(all="ignore"):
        for span in _spans(x.shape[1], len(signs)):
            x[:, span] = _hadamard(x[:, span].reshape(-1, len(signs)) * signs).reshape(len(x), -1)
    return x


def rotate_back(x: Array) -> Array:
    """The inverse of `rotate`."""
    x, signs = x.astype(np.float32), signs_for(x.shape[1])
    with np.errstate(all="ignore"):
        for span in reversed(_spans(x.shape[1], len(signs))):
            x[:, span] = (_hadamard(x[:, span].reshape(-1, len(signs))) * signs).reshape(len(x), -1)
    return x


def _spans(k: int, size: int) -> list[slice]:
    """All of the whole runs, and then any that overlaps."""
    return [slice(0, k - k % size), slice(k - size, k)] if k % size else [slice(0, k)]


def _hadamard(runs: Array) -> Array:
    """Each row's unscaled transform. NumPy is far quicker on the transpose."""
    size, x = runs.shape[1], runs.T.copy()
    for step in (1 << level for level in range(size.bit_length() - 1)):
        low, high = x.reshape(-1, 2, step * len(runs)).swapaxes(0, 1)
        low[...], high[...] = low + high, low - high
    return x.T
