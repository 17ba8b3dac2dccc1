"""Products in plain NumPy, with none of our C: the strategies "scalar" and "residue_first"."""

from __future__ import annotations

import numpy as np

from emu._cpu import blas
from npumat._dtypes import Array
from npumat._quant.decode import decode_in_numpy
from npumat._quant.packing import unpack
from npumat.backend import QuantizedRows

_TILE = 32


def dense_product(a: Array, b: Array, out: Array) -> None:
    product = blas.integer_product if b.dtype == np.int8 else blas.float_product
    with np.errstate(all="ignore"):
        product(a, lambda rows, panel: np.copyto(panel, b[rows]), out, transposed=b.flags.fnc)


def nibble_product(a: Array, b: Array, out: Array) -> None:
    k = a.shape[1]
    blas.integer_product(a, lambda rows, panel: np.copyto(panel, unpack(b[rows], "int4", k)), out)


def quantized_product(a: Array, b: QuantizedRows, out: Array) -> None:
    def widen(rows: slice, panel: Array) -> None:
        np.copyto(panel, decode_in_numpy(b.select(rows), panel.dtype))

    blas.float_product(a, widen, out)


def residue_first_product(a: Array, b: Array, out: Array) -> None:
    """Sums the partial tile at the start of K, and then the whole ones: nothing is padded."""
    with np.errstate(all="ignore"):
        a = a.astype(np.float32)
        residue = a.shape[1] % _TILE or a.shape[1]
        dense_product(a[:, :residue], b[:, :residue], out)
        if residue < a.shape[1]:
            rest = np.empty_like(out)
            dense_product(a[:, residue:], b[:, residue:], rest)
            out += rest
