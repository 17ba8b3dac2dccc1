"""B resident on one device, in the form of each route that it has served."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from npumat._devices.connection import Connection
from npumat._devices.guard import CLOSED, WeightHandle, load
from npumat._dtypes import Array, is_float, name_of
from npumat._engine.executable import Executable
from npumat._engine.plan import Signature
from npumat._engine.select import attempt
from npumat._engine.weight import DeviceWeight, Scales
from npumat._errors import AbsentError
from npumat._ffi.handles import close_all
from npumat._kernels.elementwise import are_moderate
from npumat._lowering.batches import broadcast, matrices, stack
from npumat._lowering.operand_types import Matrix, as_public, snapshot, swapped, type_of
from npumat._lowering.parts import OperandPart, restore
from npumat._lowering.rounding import from_grouped_int8, from_rotated_int8
from npumat._lowering.routes import ROUNDING, Route
from npumat.backend import Mode, QuantizedRows


class Loaded(NamedTuple):
    """B in one form. Dropping it frees it."""

    #: The matrix of each is a WeightHandle.
    parts: list[OperandPart]
    #: Gives B as it was prepared.
    source: Callable[[], Matrix]


class PreparedWeight(DeviceWeight):
    """The host keeps a copy of B only where the device's cannot give it back.

    There are no locks: threads that race load twice, and the spare copy is dropped.
    """

    __slots__ = ("_closed", "_each", "_likely", "_loaded", "_repays", "_unused")

    def __init__(self, connection: Connection, b: Matrix, likely: Signature) -> None:
        """Load `b` for the `likely` product."""
        super().__init__(connection, b)
        self.plans, self._likely, self._closed = {}, likely, False
        #: By `weight_form`. Replaced whole, and never changed.
        self._loaded: dict[str, Loaded] = {}
        #: The matrices of a batch that the device does not take whole. If so, `_loaded` is empty.
        self._each: list[PreparedWeight] = []
        #: Whether no call has come yet. If the first needs another form, the likely one is freed.
        self._unused = False
        self._repays: bool | None = None
        if 0 in b.shape:
            connection.require_route(likely.request)
            self._loaded = {"": Loaded([], partial(_same, snapshot(b)))}
        else:
            try:
                attempt(lambda executable, *_: self.parts(executable), self, likely)
            except AbsentError:
                self.matrices()
        self.borrowed, self._unused = None, True

    def source(self) -> Matrix:
        if self.borrowed is not None:
            return super().source()
        for loaded in self._loaded.values():
            return loaded.source()
        if not self._each:
            raise ValueError(CLOSED)
        return stack([each.source() for each in self._each], self.shape[:-2])

    def matrices(self) -> list[PreparedWeight]:
        if not self._each:
            self._each = prepare_each(self.connection, matrices(self.source()), self._likely)
            self._keep({})
        return self._each

    def repays_rounding(self, signature: Signature, a: Matrix | None) -> bool:
        if self._repays is None:  # once, so that B is loaded in one form
            self._repays = super().repays_rounding(signature, None)
        return self._repays

    def parts(self, executable: Executable) -> list[OperandPart]:
        loaded = self._loaded.get(executable.weight_form)
        if loaded is None:
            if self._each or (self._likely.autotune and len(self.shape) > 2):
                raise AbsentError
            if len(self.shape) > 2:
                self.check_batch(executable)
            loaded = self._load(executable)
            self._keep(({} if self._unused else self._loaded) | {executable.weight_form: loaded})
        self._unused = False
        return loaded.parts

    def multiply(self, mode: Mode, a: Matrix, b: WeightHandle, out: Array) -> None:
        b.multiply(a if type(a) is ndarray else as_public(a), out)

    def multiply_scaled(
        self, mode: Mode, a: Array, b: WeightHandle, scales: Scales, out: Array
    ) -> bool:
        return name_of(out.dtype) in b.scaled_types and b.multiply_scaled(a, *scales, out)

    def multiply_whole(self, executable: Executable, a: Any, out: Array) -> None:
        handle = self.parts(executable)[0][0]
        handle.multiply(a if out.ndim == 2 else broadcast(a, out.shape[:-2]), out)

    def totals(self, mode: Mode, b: WeightHandle, k: int) -> Array:
        if b.totals is None:
            rows = (*self.shape[:-2], 1)
            out = np.empty((*rows, self.shape[-2]), mode.c)
            b.multiply(np.ones((*rows, k), np.int8), out)
            b.totals = out[..., 0, :]
        return b.totals

    def prefer(self, signature: Signature, executable: Executable) -> None:
        if executable.route.a != "terms":  # which the next A's values may rule out
            others = (other for other in self.plans[signature] if other is not executable)
            self.plans[signature] = [executable, *others]

    def keep_only(self, executables: list[Executable]) -> None:
        forms = {executable.weight_form for executable in executables}
        if kept := {form: loaded for form, loaded in self._loaded.items() if form in forms}:
            self._keep(kept)

    def _keep(self, loaded: dict[str, Loaded]) -> None:
        self._loaded = loaded
        if self._closed:  # by another thread, meanwhile
            self.close()

    def _load(self, executable: Executable) -> Loaded:
        b, connection = self.source(), self.connection
        parts: list[OperandPart] = []
        try:
            for matrix, start, scales, offsets in executable.encode_b(b):
                columns = swapped(as_public(matrix))
                handle = connection.load(
                    partial(load, connection.backend, executable.mode, columns, True)
                )
                assert handle is not None
                if not are_moderate(scales):
                    handle.scaled_types = ()
                parts.append((handle, start, scales, offsets))
        except BaseException:
            close_all(part[0] for part in parts)
            raise
        return Loaded(parts, _reader(b, executable.route, parts))

    def close(self) -> None:
        """Harmless when repeated, and a second call finishes one that a signal cut short."""
        self._closed = True
        close_all(part[0] for loaded in self._loaded.values() for part in loaded.parts)
        close_all(self._each)
        self._loaded, self._each = {}, []


def prepare_each(
    connection: Connection, weights: Iterable[Matrix], likely: Signature
) -> list[PreparedWeight]:
    """All of the weights on the device, or none."""
    prepared: list[PreparedWeight] = []
    try:
        prepared.extend(PreparedWeight(connection, weight, likely) for weight in weights)
    except BaseException:
        close_all(prepared)
        raise
    return prepared


def _reader(b: Matrix, route: Route, parts: list[OperandPart]) -> Callable[[], Matrix]:
    """A function that gives `b` again: from the device, if its parts there have lost nothing.

    Floats that compute="fast" has quantised come back rounded, which spares a larger host copy.
    """
    handles, scales = [part[0] for part in parts], parts[0][2]

    def read(type_name: str) -> Array:
        return restore([swapped(handle.read()) for handle in handles], type_name)

    if isinstance(b, ndarray) and is_float(type_of(b).name) and b.itemsize > 1:
        dtype = b.dtype
        if route.b == "groups":
            return lambda: from_grouped_int8(handles[0].read().rows(-2), dtype)
        if route.b == "rotate" and scales is not None:
            return lambda: from_rotated_int8(read("int8"), scales, dtype)
    if route.b in ROUNDING:  # another route may need B's own codes
        return partial(_same, snapshot(b))
    if not isinstance(b, QuantizedRows):
        type_name = type_of(b).name
        if type_name not in ("int64", "uint64") or route.mode.b == "int64":  # float64 rounds them
            return partial(read, type_name)
    elif route.b == "same":
        return lambda: handles[0].read().rows(-2)
    elif b.format == route.mode.b == "int8":
        rest = snapshot(b._replace(data=np.empty(0, np.uint8)))
        assert isinstance(rest, QuantizedRows)
        return lambda: rest._replace(data=np.ascontiguousarray(read("int8")).view(np.uint8))
    return partial(_same, snapshot(b))


def _same(b: Matrix) -> Matrix:
    return b
