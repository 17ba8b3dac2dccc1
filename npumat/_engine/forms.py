"""B loaded in the form that one route takes: reading it back, and writing to it in place."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from npumat._devices.connection import Connection
from npumat._devices.guard import load, load_writable
from npumat._dtypes import Array, is_float
from npumat._engine.executable import Executable
from npumat._errors import UnsupportedError
from npumat._ffi.handles import close_all
from npumat._kernels.elementwise import are_moderate
from npumat._lowering.operand_types import Matrix, as_public, snapshot, swapped, type_of
from npumat._lowering.parts import OperandPart, restore
from npumat._lowering.rounding import from_grouped_int8, from_rotated_int8
from npumat._lowering.routes import ROUNDING, Route
from npumat._lowering.slicing import COLUMNS, arrays_of, overwrite
from npumat.backend import QuantizedRows

#: Changes memory alone, and so cannot fail.
Write: TypeAlias = "Callable[[], None]"


class Form(NamedTuple):
    """Dropping it frees it."""

    #: The matrix of each is a WeightHandle.
    parts: list[OperandPart]
    #: Gives B as it was prepared, or is None if `host` is that.
    read: Callable[[], Matrix] | None
    #: What the device cannot give back: all of B, or all but its codes.
    host: Matrix | None
    encode: Callable[[Matrix], list[OperandPart]] | None = None

    def source(self) -> Matrix:
        b = self.host if self.read is None else self.read()
        assert b is not None
        return b

    @property
    def nbytes(self) -> int:
        held = [x for handle, _, *factors in self.parts for x in (handle, *factors)]
        held += [] if self.host is None else arrays_of(self.host)
        return sum(x.nbytes for x in held if x is not None)

    def writes(self, values: Matrix, axis: int, start: int) -> list[Write] | None:
        """What overwrites B along an axis; None if the values need parts that the form lacks."""
        try:
            parts = self.encode(values) if self.encode else None
        except UnsupportedError:
            return None
        if parts is None or len(parts) > len(self.parts):
            return None
        writes: list[Write] = []
        for index, held in enumerate(self.parts):  # where they need fewer terms, the rest are zero
            new = parts[index] if index < len(parts) else (0 * parts[0][0], 0, None, None)
            if (held[2] is None and new[2] is not None) or (held[3] is None and new[3] is not None):
                return None
            writes.append(partial(_write_part, held, new, axis, start))
        if self.host is not None:
            writes.append(partial(overwrite, self.host, axis, start, values))
        return writes


def _write_part(held: OperandPart, new: OperandPart, axis: int, start: int) -> None:
    (handle, _, scales, offsets), (matrix, _, new_scales, new_offsets) = held, new
    row, column = (0, start) if axis == COLUMNS else (start, 0)
    handle.write(swapped(as_public(matrix)), row, column)
    if scales is not None:
        scales[..., column : column + matrix.shape[-2]] = 1 if new_scales is None else new_scales
        if not are_moderate(new_scales):
            handle.scaled_types = ()
    if offsets is not None:
        offsets[..., column : column + matrix.shape[-2]] = 0 if new_offsets is None else new_offsets


def load_form(connection: Connection, executable: Executable, b: Matrix, writable: bool) -> Form:
    parts: list[OperandPart] = []
    loader = load_writable if writable else partial(load, keep=True)
    try:
        for matrix, start, scales, offsets in executable.encode_b(b):
            columns = swapped(as_public(matrix))
            handle = connection.load(partial(loader, connection.backend, executable.mode, columns))
            assert handle is not None
            if not are_moderate(scales):
                handle.scaled_types = ()
            parts.append((handle, start, scales, offsets))
        read, host = _reader(b, executable.route, parts)
    except BaseException:
        close_all(part[0] for part in parts)
        raise
    return Form(parts, read, host, executable.encode_b if writable else None)


def _reader(
    b: Matrix, route: Route, parts: list[OperandPart]
) -> tuple[Callable[[], Matrix] | None, Matrix | None]:
    """A form's `read` and `host`. `b` comes from the device if its parts there have lost nothing.

    Floats that compute="fast" has quantised come back rounded, which spares a larger host copy.
    """
    handles, scales = [part[0] for part in parts], parts[0][2]

    def read(type_name: str) -> Array:
        return restore([swapped(handle.read()) for handle in handles], type_name)

    if isinstance(b, np.ndarray) and is_float(type_of(b).name) and b.itemsize > 1:
        dtype = b.dtype
        if route.b == "groups":
            return lambda: from_grouped_int8(handles[0].read().rows(-2), dtype), None
        if route.b == "rotate" and scales is not None:
            return lambda: from_rotated_int8(read("int8"), scales, dtype), None
    if route.b in ROUNDING:  # another route may need B's own codes
        return None, snapshot(b)
    if not isinstance(b, QuantizedRows):
        type_name = type_of(b).name
        if type_name not in ("int64", "uint64") or route.mode.b == "int64":  # float64 rounds them
            return partial(read, type_name), None
    elif route.b == "same":
        return lambda: handles[0].read().rows(-2), None
    elif b.format == route.mode.b == "int8":
        rest = snapshot(b._replace(data=b.data[..., :0]))
        assert isinstance(rest, QuantizedRows)
        return lambda: rest._replace(data=np.ascontiguousarray(read("int8")).view(np.uint8)), rest
    return None, snapshot(b)
