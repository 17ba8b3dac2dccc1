"""B on one device, for a single call."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from npumat._devices.connection import Connection
from npumat._devices.guard import load
from npumat._devices.weight_handle import scaled_types
from npumat._dtypes import Array, name_of
from npumat._engine.executable import Executable
from npumat._engine.plan import Signature
from npumat._errors import AbsentError
from npumat._kernels.elementwise import are_moderate
from npumat._lowering.batches import Shape, broadcast, matrices
from npumat._lowering.epilogue import NO_EPILOGUE, Epilogue
from npumat._lowering.operand_types import Matrix, as_public, swapped
from npumat._lowering.parts import OperandPart
from npumat._lowering.routes import ROUNDING
from npumat.backend import Backend, Mode

#: A larger batch of large matrices is converted one at a time, to bound the scratch memory.
_LARGEST_CONVERTED_BATCH, _LARGE_MATRIX = 2**24, 2**17
#: When compute="fast" pays for a B that could be read in place: the least N and K, and the least
#: rows of a single call. Quantising B costs more than repacking its codes, and gains less.
_TO_REPACK, _TO_QUANTIZE = (32, 32), (128, 1024)

#: Those of the rows and of the columns, and what is fused with them.
Scales: TypeAlias = "tuple[Array | None, Array | None, Epilogue | None]"


class DeviceWeight:
    """B [..., N, K], borrowed from the caller. Each part is loaded, used and freed in one go."""

    __slots__ = ("borrowed", "connection", "plans", "segments", "shape")
    #: Whether it serves many calls.
    kept = False

    def __init__(self, connection: Connection, b: Matrix) -> None:
        self.connection = connection
        #: None if the device has its own copy.
        self.borrowed: Any = b
        self.shape = b.shape
        #: The executables to try for each signature, in order.
        self.plans: dict[Signature, list[Executable]] = connection.plans
        #: The weights that a growing one is made of, in order.
        self.segments: list[DeviceWeight] | None = None

    def source(self) -> Matrix:
        """B itself."""
        b: Matrix = self.borrowed
        return b

    def matrices(self) -> Iterable[DeviceWeight]:
        """Those of a batch, in C order."""
        return (type(self)(self.connection, b) for b in matrices(self.source()))

    def column_blocks(self, width: int) -> Iterable[DeviceWeight]:
        """B from left to right, in weights of about `width` columns if the device allows."""
        return [self]

    def kind(self) -> Hashable:
        """Weights of one kind share autotune's verdicts."""
        return self.kept, self.shape

    def repays_rounding(self, signature: Signature, a: Matrix | None) -> bool:
        m = None if a is None or self.kept else a.shape[-2]
        return repays_rounding(self.connection, signature, self.shape, m)

    def parts(self, executable: Executable) -> list[OperandPart]:
        """B as `multiply` takes it."""
        if len(self.shape) > 2:
            self.check_batch(executable)
        return executable.encode_b(self.borrowed)

    def check(self, executable: Executable) -> list[OperandPart]:
        """The parts, once the backend has agreed to take them."""
        parts = self.parts(executable)
        return parts if self.borrowed is None else self._agreed(executable, parts)

    def _agreed(self, executable: Executable, parts: list[OperandPart]) -> list[OperandPart]:
        """Parts that are not loaded yet, unless the backend would refuse them."""
        connection = self.connection
        for matrix, *_ in parts if len(self.shape) == 2 else ():
            connection.call(connection.backend.check, executable.mode, as_public(matrix).T)
        return parts

    def check_batch(self, executable: Executable) -> None:
        """AbsentError unless the device takes the batch whole."""
        n, k = self.shape[-2:]
        large = n * k >= _LARGE_MATRIX and math.prod(self.shape) > _LARGEST_CONVERTED_BATCH
        converted = executable.route.b != "same"
        if (large and converted) or not self.connection.takes_batches(executable.mode):
            raise AbsentError

    def multiply(self, mode: Mode, a: Matrix, b: Any, out: Array) -> None:
        """One primitive product, for the matrices of two parts."""
        backend = self.connection.backend
        multiply = backend.multiply_once if out.ndim == 2 else partial(_multiply_batch, backend)
        self.connection.call(multiply, mode, as_public(a), swapped(as_public(b)), out)

    def multiply_scaled(self, mode: Mode, a: Array, b: Any, scales: Scales, out: Array) -> bool:
        """As `Weight.multiply_scaled`, for the matrices of two parts."""
        connection = self.connection
        free = connection.unguarded and connection.backend.reads_in_place
        if not (free and are_moderate(scales[1])):
            return False
        with closing(load(connection.backend, mode, as_public(b).T, False)) as weight:
            return multiply_scaled(weight, scaled_types(weight), a, scales, out)

    def multiply_whole(self, executable: Executable, a: Any, out: Array) -> None:
        """The same, for two ndarrays that need no encoding."""
        connection, b = self.connection, self.borrowed
        if out.ndim > 2:
            self.check_batch(executable)
            self.multiply(executable.mode, broadcast(a, out.shape[:-2]), b, out)
        elif connection.unguarded:
            connection.backend.multiply_once(executable.mode, a, b.T, out)
        else:
            self.multiply(executable.mode, a, b, out)

    def totals(self, mode: Mode, b: Any, k: int) -> Array:
        """The sums along `k` of a part's matrix of integers."""
        totals: Array = b.sum(axis=-1, dtype=np.int32)
        return totals

    def prefer(self, signature: Signature, executable: Executable) -> None:
        """Told when an executable has served after cheaper ones refused."""

    def keep_only(self, executables: list[Executable]) -> None:
        """Free what is loaded for any but these."""


class ProposedWeight(DeviceWeight):
    """B as it would be prepared, for `explain`."""

    __slots__ = ()
    kept = True


def repays_rounding(
    connection: Connection, signature: Signature, shape: Shape, m: int | None
) -> bool:
    """Whether compute="fast" should round anything. `m` is None if there will be many calls."""
    (n, k), request = shape[-2:], signature.request
    if not connection.backend.reads_in_place:
        return True
    size, rows = _TO_QUANTIZE if connection.routes(request)[0].b in ROUNDING else _TO_REPACK
    repays = min(n, k) >= size and (m is None or m >= rows)
    if m is not None or len(shape) > 2:
        repays = repays and n * k >= _LARGE_MATRIX
    return repays or not connection.has_route(request._replace(fast=False))


def multiply_scaled(
    weight: Any, types: Sequence[str], a: Array, scales: Scales, out: Array
) -> bool:
    """`Weight.multiply_scaled` on a weight or its handle, if that takes all that is asked."""
    rows, columns, fused = scales
    bias, _, _, activation = fused or NO_EPILOGUE
    if name_of(out.dtype) not in types:
        return False
    if activation is None:
        return bool(weight.multiply_scaled(a, rows, columns, bias, out))
    takes = activation in weight.activations
    return takes and bool(weight.multiply_scaled(a, rows, columns, bias, out, activation))


def _multiply_batch(backend: Backend, mode: Mode, a: Any, b: Any, out: Array) -> None:
    with closing(load(backend, mode, b, False)) as weight:
        weight.multiply(a, out)
