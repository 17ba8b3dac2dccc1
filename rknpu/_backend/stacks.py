"""Batches and experts: many matrices of one shape, which the cores take whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np

from npumat import DeviceError, UnsupportedError
from npumat._dtypes import Array
from npumat._kernels.elementwise import convert
from npumat.backend import Experts, Weight
from rknpu._backend.memory import is_shortage
from rknpu._backend.schedule import Rows
from rknpu._backend.weight import NpuWeight


def matrices_of(b: Array) -> list[Array]:
    return [b[index] for index in np.ndindex(b.shape[:-2])]


class BorrowedStack(Weight):
    """Matrices for one product. They pass through the NPU's memory `group` at a time."""

    nbytes = 0

    def __init__(self, b: Array, group: int, load: Callable[[list[Array]], NpuWeight]) -> None:
        self._b, self._group, self._load = b, group, load

    def multiply(self, a: Array, out: Array, products: Sequence[Rows] | None = None) -> None:
        """As `NpuWeight.multiply`."""
        matrices = matrices_of(self._b)
        if a.ndim > 3:
            a, out = (x.reshape(-1, *x.shape[-2:]) for x in (a, out))
        used = matrices if products is None else [matrices[rows.b] for rows in products]
        first = 0
        while first < len(used):
            with closing(self._load_some(used, first)) as weight:
                some = slice(first, first + self._group)
                first = some.stop
                if products is None:
                    weight.multiply(a[some], out[some])
                else:
                    weight.multiply(a, out, [x._replace(b=i) for i, x in enumerate(products[some])])

    def _load_some(self, matrices: list[Array], first: int) -> NpuWeight:
        """A group of them, which is made smaller until it fits."""
        while True:
            some = matrices[first : first + self._group]
            try:
                return self._load(some)
            except (DeviceError, UnsupportedError) as error:
                if len(some) == 1 or (isinstance(error, DeviceError) and not is_shortage(error)):
                    raise
                self._group = len(some) // 2

    def read(self) -> Array:
        return self._b.copy()


class NpuExperts(Experts):
    def __init__(self, stack: NpuWeight | BorrowedStack, n: int) -> None:
        self._stack, self._n, self.nbytes = stack, n, stack.nbytes

    def multiply(self, x: Array, offsets: Array) -> Array:
        counts = np.diff(offsets)
        used = np.flatnonzero(counts)
        spans = zip(used.tolist(), offsets[used].tolist(), counts[used].tolist(), strict=True)
        sums = np.empty((len(x), self._n), np.float32)
        self._stack.multiply(x, sums, [Rows(expert, 0, top, count) for expert, top, count in spans])
        return convert(sums, x.dtype)

    def read(self) -> Array:
        return self._stack.read().swapaxes(1, 2)

    def close(self) -> None:
        self._stack.close()
