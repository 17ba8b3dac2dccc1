"""An independent model of npumat's kernels: the operands, the grid and the result of each."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from emu._runtime import Misuse
from npumat._dtypes import Array, by_name

_NAME = re.compile(r"(portable|dp4a|dpas)(8|16)?_(f32|f16|bf16|i8)(?:_(int4|residue))?(_rows)?")
_TYPES = {"f32": ("float32", 4), "f16": ("float16", 2), "bf16": ("bfloat16", 2), "i8": ("int8", 1)}


class Operand(NamedTuple):
    """The memory behind one pointer argument."""

    name: str
    shape: tuple[int, ...]
    type: str
    itemsize: int
    alignment: int

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.itemsize

    def view(self, data: Array) -> Array:
        return data.view(by_name(self.type)).reshape(self.shape)


class Gemm(NamedTuple):
    """A kernel whose arguments are (a, b, c, m, k, n), and for int4 (scales, zeros, group).

    The third axis of its grid is a batch, whose matrices follow one another in each operand.
    """

    family: str
    width: int
    element: str
    form: str | None
    few_rows: bool

    def tile(self) -> tuple[int, int]:
        """The rows and columns of C that one group writes."""
        if self.family != "dpas":
            return (4, 32) if self.few_rows else (64, 64)
        if self.few_rows:
            return 8, 2 * self.width
        rows, widths = {None: (32, 8), "residue": (16, 8), "int4": (24, 4)}[self.form]
        return rows, widths * self.width

    def check_grid(self, scalars: Sequence[int], counts: Sequence[int]) -> None:
        (m, _, n, *_), (rows, columns) = scalars, self.tile()
        down = 1 if self.family == "dpas" and self.few_rows else counts[1]
        if counts[0] * columns < n or down * rows < m:
            raise Misuse(
                f"{counts} groups of {rows} x {columns} leave part of C[{m},{n}] unwritten"
            )

    def operands(self, scalars: Sequence[int], count: int) -> list[Operand]:
        """In the order of the pointer arguments; the third is the one that is written."""
        if 0 in scalars:
            raise Misuse(f"the sizes {tuple(scalars)} must not be 0")
        return [each._replace(shape=(count, *each.shape)) for each in self._matrices(*scalars)]

    def _matrices(self, m: int, k: int, n: int, group: int = 0) -> list[Operand]:
        name, size = _TYPES[self.element]
        a = Operand("a", (m, k), name, size, size)
        b = Operand("b", (k, n), name, size, size)
        c = Operand("c", (m, n), "int32" if name == "int8" else "float32", 4, 4)
        if self.family == "dp4a":
            a = a._replace(shape=(m, ceil(k / 4) * 4), alignment=4)
            b = b._replace(shape=(ceil(k / 4), n, 4), alignment=4)
        elif self._in_blocks:
            steps, width = ceil(k * size / 32), self.width
            # With few rows, a step has only those, and the last read still takes eight.
            lines = steps * m + 8 - m if self.few_rows else ceil(m / 8) * steps * 8
            a = a._replace(shape=(lines, 32 // size), alignment=4)
            b = b._replace(shape=(ceil(n / width), steps * 8, width, 4 // size), alignment=4)
        if self.form != "int4":
            return [a, b, c]
        if group % 16:
            raise Misuse(f"group is {group}, which is not a multiple of 16")
        width = self.width or n
        return [
            a,
            Operand("b", (ceil(n / width), ceil(k / 16) * 2, width), "uint32", 4, 4),
            c,
            Operand("scales", (ceil(k / group), n), "float32", 4, 4),
            Operand("zeros", (ceil(k / group), n), "int8", 1, 1),
        ]

    @property
    def _in_blocks(self) -> bool:
        return self.family == "dpas" and self.form != "residue"

    def compute(
        self,
        scalars: Sequence[int],
        arrays: Sequence[Array],
        product: Callable[[Array, Array], Array],
    ) -> None:
        """Padding along K takes part, as it does on a GPU, so nonzero padding changes the sums."""
        m, k, n, *more = scalars
        for a, b, c, *quantisation in zip(*arrays, strict=True):
            if self._in_blocks:
                steps, height = ceil(k / a.shape[1]), m if self.few_rows else 8
                blocks = a[: ceil(m / 8) * steps * height].reshape(-1, steps, height, a.shape[1])
                a = blocks.swapaxes(1, 2).reshape(-1, steps * a.shape[1])[:m]
            if self.form == "int4":
                words = b.swapaxes(0, 1).reshape(b.shape[1], -1)[:, :n]
                b = _decoded(words, quantisation[0], quantisation[1], more[0], a.shape[1])
            elif b.ndim == 4:
                b = b.transpose(1, 3, 0, 2).reshape(a.shape[1], -1)[:, :n]
            elif b.ndim == 3:
                b = b.swapaxes(1, 2).reshape(-1, n)
            c[...] = product(a, b)


def _decoded(words: Array, scales: Array, zeros: Array, group: int, k: int) -> Array:
    shifts = np.arange(0, 32, 4, dtype=np.uint32)[:, None]
    nibbles = (words[:, None, :] >> shifts).astype(np.int8).reshape(-1, words.shape[1])[:k] & 15
    groups = np.arange(k) // group
    with np.errstate(over="ignore", invalid="ignore"):
        values: Array = (((nibbles ^ 8) - 8).astype(np.float32) - zeros[groups]) * scales[groups]
    return values


def gemm_named(name: str) -> Gemm | None:
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    family, width, element, form, few_rows = match.groups()
    return Gemm(family, int(width or 0), element, form, bool(few_rows))
