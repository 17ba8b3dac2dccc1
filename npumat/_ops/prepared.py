"""`prepare`: a weight that is packed and placed once, for many calls."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from npumat import _arguments as arguments
from npumat._arguments import Options, check_out, operand
from npumat._arrays import as_integer
from npumat._devices import names
from npumat._devices.connection import Connection
from npumat._devices.device import Device
from npumat._devices.names import DeviceLike, parse
from npumat._devices.weight_handle import CLOSED
from npumat._dtypes import Array
from npumat._engine.estimate import Work
from npumat._engine.forms import Write
from npumat._engine.growing_weight import GrowingWeight
from npumat._engine.observation import observers
from npumat._engine.placements import Placements
from npumat._engine.plan import Call, Signature, check_columns, likely_partner, plan, signature
from npumat._engine.prepared_weight import PreparedWeight
from npumat._engine.ranking import Ranking
from npumat._engine.run import outline, run
from npumat._engine.top_k import check_top_k, top_k
from npumat._engine.weight import ProposedWeight
from npumat._errors import UnsupportedError
from npumat._ffi.fork import NoFork, ProcessLock
from npumat._lowering.batches import reshape_rows, weight_rows
from npumat._lowering.epilogue import check_wide_sums, reach
from npumat._lowering.operand_types import Matrix, as_public, snapshot, swapped
from npumat._lowering.precision import apply_compute
from npumat._lowering.slicing import COLUMNS, cut
from npumat._ops.defaults import defaults
from npumat._ops.growth import Growth, check_growth
from npumat._ops.numpy_calls import Layer
from npumat._ops.plans import Plan, explained
from npumat._ops.prepared_base import PreparedBase

_MOST_KNOWN_CALLS = 64


def prepare(
    b: Any,
    *,
    bias: Any = None,
    out_dtype: Any = None,
    compute: Any = None,
    strategy: str = "auto",
    device: DeviceLike = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    activation: str | None = None,
    grow: str | None = None,
) -> Prepared:
    """Snapshot `b` on the first listed device that can multiply by it. Options as for `matmul`.

    With `grow`, "columns" or "rows", those can be appended, cut off and assigned to.
    """
    options = arguments.options(
        bias, out_dtype, compute, strategy, out_scale, out_zero_point, activation
    )
    return Prepared(b, options, device, grow=grow)


@dataclass(slots=True)
class _KnownCall:
    """All that is the same whenever `a` and `out` have the same types and shapes."""

    call: Call
    work: Work
    ranking: Ranking
    #: What served it last, and where.
    served: tuple[Any, Device] | None = None


class Prepared(PreparedBase, Layer):
    """A weight on a device: `layer(a)` or `a @ layer`. Threads may share it."""

    __module__ = "npumat"

    def __init__(
        self,
        b: Any,
        options: Options,
        device: DeviceLike,
        was: str | None = None,
        grow: str | None = None,
    ) -> None:
        choice = parse(device)
        b, given, shape = operand(b, "b", True, options.integers)
        if grow is not None:
            check_growth(grow, shape, given, options.types)
            options = replace(options, types=options.types._replace(grows_rows=grow == "rows"))
        super().__init__(shape, given, options, device, was)
        types = options.types
        check_columns(shape, types)
        likely = signature(likely_partner(self._given, types), self._given, b.shape[-1], types)
        self._reach = reach(b, given)
        b = reshape_rows(apply_compute(b, given, types.compute, "b"), weight_rows(shape))
        self._known: dict[Any, _KnownCall] = {}
        self._growth: Growth | None = None
        load: Callable[[Connection, Matrix, Signature], Any] = PreparedWeight
        if grow is not None:
            self._growth = Growth(grow, snapshot(cut(b, COLUMNS, 0, 0)), options, given.integers)
            self._lock, load = ProcessLock(), partial(GrowingWeight, axis=self._growth.engine_axis)
        self._placements = Placements(choice, self._work(likely, 1), load, b)

    def __call__(self, a: Any, out: Array | None = None) -> Array:
        if self._growth is None:
            return self._multiply(a, out, self._options, self._known)
        with self._lock.here():
            return self._multiply(a, out, self._options, self._known)

    def topk(self, a: Any, k: int) -> tuple[Array, Array]:
        """The `k` largest of each row of `layer(a)`, and their int64 columns, the largest first.

        Ties go to the lower column, and NaN comes last. `k` is from 1 to N. It holds about a
        million scores at a time, or a few times `k` for each row. A device that cannot multiply
        part of a weight takes whole rows, at least one for each matrix.
        """
        with self._steady():
            a, known = self._check(a, None, self._options, self._known)
            call, epilogue = known.call, self._options.epilogue
            k = check_top_k(k, self._shape, call)
            search = partial(top_k, a=a, call=call, epilogue=epilogue, k=k)
            return self._placements.serve(known.ranking, known.work, search)[0]

    def append(self, more: Any) -> None:
        """Add columns [..., K, n] or rows [..., n, N] at the end. One may lack that axis."""
        growth = self._growing("append")
        with self._lock.here():
            b, peak = growth.appended(more, self._shape)
            if count := b.shape[growth.engine_axis]:
                length = self._shape[growth.axis] + count
                self._change(lambda weight, undo: weight.plan_append(b, undo), length, peak)

    def truncate(self, n: int) -> None:
        """Keep only the first `n` columns or rows."""
        growth, n = self._growing("truncate"), as_integer(n, "n")
        with self._lock.here():
            length = self._shape[growth.axis]
            if not 0 <= n <= length:
                raise ValueError(f"n must be from 0 to the {length} {growth.name}, not {n}")
            self._change(lambda weight, undo: weight.plan_truncate(n, undo), n, 0)

    def __setitem__(self, index: Any, values: Any) -> None:
        """`layer[..., i] = columns`, or `layer[..., i, :] = rows`, indexed as in NumPy."""
        growth = self._growing("assignment")
        with self._lock.here():
            indices, b, peak = growth.assigned(index, values, self._shape)
            length = self._shape[growth.axis]
            self._change(lambda weight, undo: weight.plan_assign(indices, b, undo), length, peak)

    def close(self) -> None:
        with self._steady():
            super().close()
            self._known = {}

    def _multiply(
        self, a: Any, out: Array | None, options: Options, calls: dict[Any, _KnownCall]
    ) -> Array:
        a, known = self._check(a, out, options, calls)
        call, ranking, placements = known.call, known.ranking, self._placements
        if known.served and ranking.untimed > 0 and not observers:
            ranking.untimed -= 1
            weight, placements.device = known.served
            try:
                return run(weight, a, call, options.epilogue, out)
            except UnsupportedError:
                pass  # these values may suit another device
        product = partial(run, a=a, call=call, epilogue=options.epilogue, out=out)
        result, known.served = placements.serve(ranking, known.work, product)
        return result

    def _check(
        self, a: Any, out: Array | None, options: Options, calls: dict[Any, _KnownCall]
    ) -> tuple[Matrix, _KnownCall]:
        if self._closed:
            raise ValueError(CLOSED)
        if self._imposed != names.imposed_device and self._follow_imposed_device():
            self._known.clear()
        integers, out_type = options.integers, None
        if out is not None:
            out_type, integers = check_out(out, options.types)
        a, a_type, a_shape = operand(a, "a", False, integers)
        known = calls.get(key := (a_type, a_shape, out_type))
        if known is None:
            call = plan(self._given, self._shape, options.types, *key)
            if len(calls) >= _MOST_KNOWN_CALLS:
                calls.clear()
            work = self._work(call.signature, call.rows)
            known = calls[key] = _KnownCall(call, work, self._placements.ranking(work))
        if known.call.wide:
            check_wide_sums(a, self._reach, options.epilogue.bias)
        return a, known

    def _work(self, signature: Signature, m: int) -> Work:
        shape = self._shape
        if self._growth:  # near enough, so that not each new column needs new estimates
            length = max(shape[self._growth.axis], 1)
            unit = 1 << max(length.bit_length() - 3, 0)
            shape = self._growth.resized(shape, length // unit * unit)
        return Work(signature, (*weight_rows(shape), shape[-2:][0]), m, True)

    def _steady(self) -> AbstractContextManager[Any]:
        """A block in which no other thread changes the weight."""
        return self._lock.here() if self._growth else nullcontext()

    def _growing(self, what: str) -> Growth:
        if self._growth is None:
            raise TypeError(
                f'{what} needs a weight that was prepared with grow="columns" or grow="rows"'
            )
        return self._growth

    def _change(
        self, plan_on: Callable[[GrowingWeight, ExitStack], Write], length: int, peak: int
    ) -> None:
        """On all of its devices, or on none."""
        if self._closed:
            raise ValueError(CLOSED)
        assert self._growth
        for connection in self._placements.held:
            connection.call(lambda: None)  # which raises if it is closed, or came through a fork
        with ExitStack() as undo:
            commits = [plan_on(weight, undo) for weight in self._placements.held.values()]
            with NoFork():
                for commit in commits:
                    commit()
                self._shape = self._growth.resized(self._shape, length)
                self._reach, self._known = max(self._reach, peak), {}
                undo.pop_all()

    def _matmul(self, a: Any, out: Array | None, keywords: dict[str, Any]) -> Array:
        if not keywords:
            return self(a, out)
        with self._steady():
            return self._multiply(a, out, self._with(keywords), {})

    def _explain(self, a: Any, out: Array | None, keywords: dict[str, Any]) -> Plan:
        def on(connection: Connection, a: Matrix) -> tuple[str, int]:
            weight = placements.find(connection, call.signature)
            return outline(weight or ProposedWeight(connection, placements.source()), a, call)

        with self._steady():
            options = self._with(keywords)
            a, known = self._check(a, out, options, {})
            call, placements = known.call, self._placements
            return explained(known.ranking, on, a, call, options.types)

    def _with(self, keywords: dict[str, Any]) -> Options:
        """Its options, and those that one call adds to them."""
        own, types = self._options.keywords(), self._options.types
        with defaults(compute=None):
            options = arguments.options(**{name: keywords.get(name, own[name]) for name in own})
        for name, value in keywords.items():
            if name == "device":
                agrees = all(device in parse(value) for device in self._placements.devices)
            elif own[name] is None and name != "compute":
                agrees = True
            else:  # arrays are not compared
                settled = getattr(types, name)
                agrees = isinstance(settled, str) and settled == getattr(options.types, name)
            if not agrees:
                raise TypeError(
                    f"{name}= was settled when the weight was prepared; "
                    "leave it out of this call, or prepare b again"
                )
        return replace(options, types=options.types._replace(grows_rows=types.grows_rows))

    def _contents(self) -> dict[str, Any]:
        with self._steady():
            shape = self._shape
            rows = (*shape[:-2], shape[-1]) if len(shape) > 1 else ()
            b = as_public(reshape_rows(self._placements.source(), rows))
        grow = {"grow": self._growth.name} if self._growth else {}
        return {"weight": swapped(b) if rows else b} | grow
