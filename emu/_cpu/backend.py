"""`emu`: every operation on this CPU, with NumPy, BLAS and the SIMD kernels where built."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from emu._cpu import blas, blocks, cost, products, reference, weights
from emu._cpu.batches import LARGE, batch_product
from emu._cpu.cross import cross
from emu._cpu.matrix_diag import matrix_diag
from npumat import _kernels
from npumat._dtypes import Array
from npumat._errors import UnsupportedError
from npumat._kernels.loader import native
from npumat._quant.formats import BY_OPERAND
from npumat.backend import Backend, Cpu, Mode, Weight

_DENSE = ("float32", "float16", "bfloat16")


def _table() -> dict[Mode, weights.Product]:
    """Each mode, and the function that computes it."""
    table: dict[Mode, weights.Product] = {}
    for source, strategies, variant in (
        (products, ("auto",), "SIMD kernels and BLAS"),
        (reference, ("scalar", "autotune"), "plain NumPy"),
    ):
        for b in _DENSE:
            table[Mode("float32", b, "float32", strategies, variant)] = source.dense_product
        for b in BY_OPERAND:
            table[Mode("float32", b, "float32", strategies, variant)] = source.quantized_product
        table[Mode("int8", "int8", "int32", strategies, variant)] = source.dense_product
        table[Mode("int8", "int4", "int32", strategies, variant)] = source.nibble_product
    either = ("auto", "scalar")
    table[Mode("int64", "int64", "int64", either, "exact on BLAS")] = blas.int64_product
    for name in ("float64", "complex64", "complex128"):
        table[Mode(name, name, name, either, "BLAS")] = blas.blas_product
    for name in ("float16", "bfloat16"):
        mode = Mode(name, name, "float32", ("residue_first",), "partial K32 tile first")
        table[mode] = reference.residue_first_product
    for b in blocks.OPERANDS:
        mode = Mode("float32", b, "float32", ("fast",), "a rounded to int8 in blocks of 32")
        table[mode] = blocks.rounded_product
    return table


_PRODUCTS = _table()
#: For a B as it is handed over, where int4 takes a byte a code.
_UNPACKED = {m: _PRODUCTS[m._replace(b="int8") if m.b == "int4" else m] for m in _PRODUCTS}


class CpuBackend(Backend):
    emulated = True
    thread_safe = True
    reads_in_place = writes_in_place = True
    check_shapes = ((3, 64, 24), (33, 96, 24))  # the kernels for few rows, and for many

    def __init__(self, **options: Any) -> None:
        if options:
            raise TypeError(f"emu takes no options, but got {', '.join(options)}")

    def modes(self) -> Sequence[Mode]:
        return tuple(_PRODUCTS)

    def check(self, mode: Mode, b: Any) -> None:
        if "fast" in mode.strategies and not weights.suits_panels(b.rows(0)):
            raise UnsupportedError(f"{mode} needs groups that are multiples of {blocks.BLOCK}")

    def load(self, mode: Mode, b: Any, *, keep: bool) -> Weight:
        if "fast" in mode.strategies and (kernels := native("linear")):
            return weights.InPanels(kernels, b)
        if "fast" in mode.strategies:  # `keep`, so that groups are gathered as for the kernel
            return weights.Quantized(_PRODUCTS[mode], b, keep=True)
        if mode.b == "int4" and keep:
            return weights.Nibbles(_PRODUCTS[mode], b)
        kind = weights.Dense if isinstance(b, ndarray) else weights.Quantized
        return kind(_UNPACKED[mode], b, keep)

    def multiply_once(self, mode: Mode, a: Any, b: Any, out: Array) -> None:
        if type(b) is ndarray:
            _UNPACKED[mode](a, b.T, out)
        elif "fast" in mode.strategies:
            super().multiply_once(mode, a, b, out)
        else:
            _PRODUCTS[mode](a, b.rows(0), out)

    def load_batch(self, mode: Mode, b: Any, *, keep: bool) -> Weight | None:
        packed = keep and mode.b == "int4" and b.shape[-2] * b.shape[-1] >= LARGE
        if packed or "auto" not in mode.strategies:
            return None
        product = partial(batch_product, _UNPACKED[mode])
        if isinstance(b, ndarray):
            return weights.Dense(product, b, keep)
        return weights.Quantized(product, b, keep) if b.rows(-2).group_index is None else None

    def load_writable(self, mode: Mode, b: Any) -> Weight | None:
        return (self.load if b.ndim == 2 else self.load_batch)(mode, b, keep=True)

    def estimate(self, mode: Mode, shape: tuple[int, int, int, int], keep: bool, cpu: Cpu) -> float:
        return cost.seconds(mode, shape, keep, cpu)

    def cross(self, a: Array, b: Array) -> Array:
        return cross(a, b)

    def matrix_diag(
        self, x: Array, k: tuple[int, int], shape: tuple[int, int], padding: Array, align: str
    ) -> Array:
        return matrix_diag(x, k, shape, padding, align)

    def describe(self) -> dict[str, Any]:
        return {"name": "this CPU", "kernels": _kernels.describe(), "numpy": np.__version__}
