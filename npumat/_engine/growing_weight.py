"""B that grows along one axis, on one device, as a series of segments.

On a backend that `writes_in_place`, the last segment has room to spare, and is loaded afresh, a
third or a half larger, when that runs out. On any other, each change loads segments: new ones are
merged with older ones of about their size, so a value is loaded a logarithmic number of times.

A segment with room has at least 64 columns or rows, and at most 64 MiB. It gives room back when
three quarters are unused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from npumat._devices.connection import Connection
from npumat._dtypes import Array
from npumat._engine.forms import Write
from npumat._engine.plan import Signature
from npumat._engine.prepared_weight import PreparedWeight
from npumat._engine.weight import DeviceWeight
from npumat._errors import UnsupportedError
from npumat._ffi.handles import close_all
from npumat._lowering.operand_types import Matrix, snapshot
from npumat._lowering.slicing import (
    COLUMNS,
    arrays_of,
    cut,
    join,
    overwrite,
    runs,
    with_one_scale_type,
    zeros,
)

#: The most bytes in a segment: one that is written in place, and one that each change loads again.
_LARGEST_IN_PLACE, _LARGEST_RELOADED = 2**26, 2**22
#: The fewest columns or rows that are worth a segment of their own.
_SHORTEST = 32
#: With no more rows than this, a segment of int8 is one part.
_MOST_ROWS = 2**16
#: Loading a segment again costs about this many writes in place, and one more for so many bytes.
_FEW_WRITES, _BYTES_PER_WRITE = 16, 2**15


class _Segment(NamedTuple):
    weight: PreparedWeight
    #: How much of it is in use.
    length: int


class GrowingWeight(DeviceWeight):
    """Its owner keeps changes and calls apart.

    A method that plans a change leaves the weight as it is, and returns the function that makes
    the change, which cannot fail. What it has loaded is closed by `undo`.
    """

    __slots__ = ("_empty", "_held", "_in_place", "_longest", "axis", "likely")
    kept = True

    def __init__(self, connection: Connection, b: Matrix, likely: Signature, axis: int) -> None:
        super().__init__(connection, b)
        connection.require_route(likely.request)
        #: New segments are loaded for this product.
        self.likely, self.axis, self.borrowed = likely, axis, None
        self._empty, self._in_place = snapshot(cut(b, axis, 0, 0)), connection.writes_in_place()
        size = sum(x.nbytes for x in arrays_of(zeros(b, axis, 1)))
        most = (_LARGEST_IN_PLACE if self._in_place else _LARGEST_RELOADED) // max(size, 1)
        self._longest = 1 << max(most.bit_length() - 1, 0)
        if axis != COLUMNS:
            self._longest = min(self._longest, _MOST_ROWS)
        self._held: list[_Segment] = []
        with ExitStack() as undo:
            self._commit([], self._load([b], undo))
            undo.pop_all()

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight, _ in self._held)

    def source(self) -> Matrix:
        return join([self._empty, *(each.source() for each in self.segments or ())], self.axis)

    def share_source(self, source: Callable[[], Matrix]) -> bool:
        return False  # each segment must give its own values back

    def column_blocks(self, width: int) -> Iterable[DeviceWeight]:
        segments = self.segments or ()
        if len(segments) != 1 and self.axis != COLUMNS:
            return [self]
        return (block for each in segments for block in each.column_blocks(width))

    def plan_append(self, more: Matrix, undo: ExitStack) -> Write:
        held, axis = list(self._held), self.axis
        count, writes = more.shape[axis], None
        if held and self._in_place:
            weight, length = held[-1]
            room = weight.shape[axis] - length
            if room >= count:
                fitting, writes = count, weight.writes(more, axis, length)
            elif room and weight.shape[axis] == self._longest:
                fitting, writes = room, weight.writes(cut(more, axis, 0, room), axis, length)
            if writes is not None:
                held[-1] = _Segment(weight, length + fitting)
                if fitting == count:
                    return partial(self._commit, writes, held)
                more, count = cut(more, axis, fitting, count), count - fitting
        pieces = [more]
        while held and self._merges(held[-1].length, count):
            pieces.insert(0, self._view(held.pop()).source())
            count += pieces[0].shape[axis]
        return partial(self._commit, writes or [], held + self._load(pieces, undo))

    def _merges(self, older: int, newer: int) -> bool:
        if self._in_place:
            return older < self._longest
        return older < max(2 * newer, _SHORTEST) and older + newer <= self._longest

    def plan_truncate(self, length: int, undo: ExitStack) -> Write:
        held: list[_Segment] = []
        for segment in self._held:
            if 0 < length < segment.length:
                writes, shorter = self._shortened(segment, length, undo)
                return partial(self._commit, writes, [*held, shorter])
            if length > 0:
                held.append(segment)
            length -= segment.length
        return partial(self._commit, [], held)

    def _shortened(
        self, segment: _Segment, length: int, undo: ExitStack
    ) -> tuple[list[Write], _Segment]:
        weight, axis = segment.weight, self.axis

        def loaded() -> tuple[list[Write], _Segment]:
            return [], self._load([cut(weight.source(), axis, 0, length)], undo)[0]

        if not self._in_place:
            return loaded()
        if 4 * _capacity(length) <= weight.shape[axis]:
            with suppress(UnsupportedError):  # it only saves memory
                return loaded()
        writes: list[Write] | None = []
        if axis != COLUMNS:  # a device may multiply the rows past the end, by zeros
            writes = weight.writes(zeros(self._empty, axis, segment.length - length), axis, length)
        return loaded() if writes is None else (writes, _Segment(weight, length))

    def plan_assign(self, indices: Array, values: Matrix, undo: ExitStack) -> Write:
        """`indices` are in range. Of those that repeat, the last counts."""
        held, axis, writes = list(self._held), self.axis, []
        starts = np.cumsum([0, *(length for _, length in held)])
        owners = np.searchsorted(starts, indices, "right") - 1
        edits: dict[int, list[tuple[Matrix, int]]] = {}
        for first, stop in runs(indices + owners):  # so that a run ends with its segment
            owner = int(owners[first])
            place = int(indices[first] - starts[owner])
            edits.setdefault(owner, []).append((cut(values, axis, first, stop), place))
        for owner, pieces in edits.items():
            weight = held[owner].weight
            if len(pieces) <= _FEW_WRITES + weight.nbytes // _BYTES_PER_WRITE:
                found = [weight.writes(piece, axis, place) for piece, place in pieces]
                if None not in found:
                    writes += [write for some in found for write in some or ()]
                    continue
            old = snapshot(self._view(held[owner]).source())
            b, *new = with_one_scale_type([old, *(piece for piece, _ in pieces)])
            for piece, (_, place) in zip(new, pieces, strict=True):
                overwrite(b, axis, place, piece)
            [held[owner]] = self._load([b], undo)
        return partial(self._commit, writes, held)

    def _load(self, pieces: list[Matrix], undo: ExitStack) -> list[_Segment]:
        """New segments that hold the pieces."""
        axis, longest, segments = self.axis, self._longest, []
        b = pieces[0] if len(pieces) == 1 else join(pieces, axis)
        for start in range(0, b.shape[axis], longest):
            part = cut(b, axis, start, start + longest)
            length = part.shape[axis]
            if self._in_place and length < longest:
                part = join([part], axis, min(_capacity(length), longest))
            weight = PreparedWeight(self.connection, part, self.likely, self._in_place)
            undo.callback(weight.close)
            segments.append(_Segment(weight, length))
        return segments

    def _view(self, segment: _Segment) -> DeviceWeight:
        weight, length = segment
        n, k = weight.shape[-2:]
        return weight.window(k, 0, length) if self.axis == COLUMNS else weight.window(length, 0, n)

    def _commit(self, writes: list[Write], held: list[_Segment]) -> None:
        for write in writes:
            write()
        before, self._held = self._held, held
        self.segments = [self._view(segment) for segment in held]
        shape = list(self.shape)
        shape[self.axis] = sum([length for _, length in held])
        self.shape = tuple(shape)
        kept = {weight for weight, _ in held}
        if dropped := [weight for weight, _ in before if weight not in kept]:
            close_all(dropped)

    def close(self) -> None:
        close_all(weight for weight, _ in self._held)


def _capacity(length: int) -> int:
    """At least an eighth more. There are few such sizes, so weights share a device's plans."""
    wanted = max(length + length // 8 + 1, 2 * _SHORTEST)
    step = 1 << (wanted.bit_length() - 2)
    return -(-wanted // step) * step
