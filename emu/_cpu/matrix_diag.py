"""MatrixDiagV3 in NumPy."""

from __future__ import annotations

import numpy as np

from npumat._dtypes import Array


def matrix_diag(
    x: Array, k: tuple[int, int], shape: tuple[int, int], padding: Array, align: str
) -> Array:
    """See `Backend.matrix_diag`."""
    rows, columns = shape
    if any(padding.tobytes()):
        flat = np.full((len(x), rows * columns), padding, x.dtype)
    else:  # fresh pages are zero already
        flat = np.zeros((len(x), rows * columns), x.dtype)
    above, below = align.split("_")
    for diagonal in range(max(k[0], 1 - rows), min(k[1], columns - 1) + 1) if flat.size else ():
        length = min(rows + min(diagonal, 0), columns - max(diagonal, 0))
        skip = x.shape[2] - length if (above if diagonal > 0 else below) == "RIGHT" else 0
        start = diagonal if diagonal >= 0 else -diagonal * columns
        places = slice(start, start + length * (columns + 1), columns + 1)
        flat[:, places] = x[:, k[1] - diagonal, skip : skip + length]
    return flat.reshape(len(x), rows, columns)
