"""B on one device, for a single call."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from npumat._devices.connection import Connection
from npumat._devices.guard import load
from npumat._dtypes import Array
from npumat._engine.executable import Executable
from npumat._engine.plan import Signature
from npumat._errors import AbsentError
from npumat._lowering.batches import matrices
from npumat._lowering.operand_types import Matrix, as_public, swapped
from npumat._lowering.parts import OperandPart
from npumat.backend import Backend, Mode

#: A larger batch is converted a matrix at a time, to bound the scratch memory.
_LARGEST_CONVERTED_BATCH = 2**24


class DeviceWeight:
    """B [..., N, K], borrowed from the caller. Each part is loaded, used and freed in one go."""

    __slots__ = ("borrowed", "connection", "plans", "shape")

    def __init__(self, connection: Connection, b: Matrix) -> None:
        self.connection = connection
        self.borrowed: Matrix | None = b
        self.shape = b.shape
        #: The executables to try for each signature, in order.
        self.plans: dict[Signature, list[Executable]] = connection.plans

    def source(self) -> Matrix:
        """B itself."""
        assert self.borrowed is not None
        return self.borrowed

    def matrices(self) -> Iterable[DeviceWeight]:
        """Those of a batch, in C order."""
        return (DeviceWeight(self.connection, b) for b in matrices(self.source()))

    def parts(self, executable: Executable) -> list[OperandPart]:
        """B as `multiply` takes it."""
        if len(self.shape) > 2:
            self.check_batch(executable)
        return executable.encode_b(self.borrowed)

    def check(self, executable: Executable) -> list[OperandPart]:
        """The parts, once the backend has agreed to take them."""
        parts, connection = self.parts(executable), self.connection
        for part in parts if len(self.shape) == 2 and self.borrowed is not None else ():
            columns = swapped(as_public(part.matrix))
            connection.call(connection.backend.check, executable.mode, columns)
        return parts

    def check_batch(self, executable: Executable) -> None:
        small = executable.route.b == "same" or math.prod(self.shape) <= _LARGEST_CONVERTED_BATCH
        if not (small and self.connection.takes_batches(executable.mode)):
            raise AbsentError

    def multiply(self, mode: Mode, a: Matrix, b: OperandPart, out: Array) -> None:
        connection, columns = self.connection, swapped(as_public(b.matrix))
        connection.call(_multiply_once, connection.backend, mode, as_public(a), columns, out)

    def totals(self, mode: Mode, b: OperandPart, a: OperandPart) -> Array:
        """The sums along K of a part in integers, which meets `a`."""
        totals: Array = b.matrix.sum(axis=-1, dtype=np.int32)
        return totals

    def prefer(self, signature: Signature, executable: Executable) -> None:
        """Told when an executable has served after cheaper ones refused."""

    def keep_only(self, executables: list[Executable]) -> None:
        """Free what is loaded for any but these."""


def _multiply_once(backend: Backend, mode: Mode, a: Any, b: Any, out: Array) -> None:
    weight = load(backend, mode, b, False)
    try:
        weight.multiply(a, out)
    finally:
        weight.close()
