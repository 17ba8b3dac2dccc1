"""`prepare_grouped`: experts that stay on their device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from npumat import _arguments as arguments
from npumat._arguments import Options
from npumat._devices.connection import Connection
from npumat._devices.names import DeviceLike, parse
from npumat._dtypes import Array
from npumat._engine.estimate import Work
from npumat._engine.placements import Placements
from npumat._engine.plan import Signature
from npumat._engine.prepared_weight import prepare_each
from npumat._ffi.handles import close_all
from npumat._lowering.batches import matrices, stack
from npumat._lowering.operand_types import Matrix, OperandType, as_public
from npumat._lowering.precision import apply_compute
from npumat._ops.grouped.forward import by_expert
from npumat._ops.grouped.job import FLOATS, Job, check_job, check_weights, expert_signature
from npumat._ops.grouped.native import is_native, load_experts
from npumat._ops.prepared_base import PreparedBase


def prepare_grouped(
    w: Any,
    *,
    out_dtype: Any = None,
    compute: Any = None,
    strategy: str = "auto",
    device: DeviceLike = None,
) -> PreparedGrouped:
    """Snapshot the experts w [E,N,K] on a device. Options as for `grouped_matmul`."""
    options = arguments.options(None, out_dtype, compute, strategy)
    return PreparedGrouped(w, options, device)


class PreparedGrouped(PreparedBase):
    """Experts that are resident on a device: `experts(x, row_experts)`."""

    __module__ = "npumat"

    def __init__(
        self, w: Any, options: Options, device: DeviceLike, was: str | None = None
    ) -> None:
        choice = parse(device)
        w, given, shape = check_weights(w)
        super().__init__(shape, given, options, device, was)
        x = self._given if self._given.name in FLOATS else OperandType("float16")
        likely = expert_signature(x, self._given, shape[2], options.types)
        w = apply_compute(w, given, options.types.compute, "w")
        self._placements = Placements(choice, Work(likely, (1, *shape[1:]), 1, True), _Experts, w)

    def __call__(self, x: Any, row_experts: Any = None, *, offsets: Any = None) -> Array:
        self._check_open()
        job = check_job(x, self._shape, self._given, row_experts, offsets, self._options.types)
        ranking = self._placements.ranking(partial(job.work, self._shape, kept=True))
        y, _ = self._placements.serve(ranking, job.signature, partial(_Experts.multiply, job=job))
        return job.routing.scatter(y, job.rows)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the prepared experts are closed")

    def _contents(self) -> dict[str, Any]:
        self._check_open()
        return {"weight": as_public(self._placements.source())}


class _Experts:
    """On one device: in its own grouped product, or else each as a weight."""

    def __init__(self, connection: Connection, w: Matrix, likely: Signature) -> None:
        connection.require_route(likely.request)
        self._connection, self._shape, self._closed = connection, w.shape, False
        self._native = load_experts(connection, likely, w)
        self._each = [] if self._native else prepare_each(connection, matrices(w), likely)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self._native, *self._each) if each)

    def multiply(self, job: Job) -> Array:
        self._connection.require_route(job.signature.request)
        if self._native is not None and len(job.x):
            if is_native(job.signature):
                y: Array = self._native.multiply(job.x, job.routing.all_offsets(self._shape[0]))
                return y
            if not self._each:  # another type of x than the native product takes
                self._each = prepare_each(self._connection, matrices(self.source()), job.signature)
                if self._closed:  # by another thread, meanwhile
                    self.close()
        return by_expert(job, self._shape[1], self._each.__getitem__)

    def source(self) -> Matrix:
        if self._native is not None:
            w: Array = self._native.read()
            return w
        return stack([each.source() for each in self._each], self._shape[:1])

    def share_source(self, source: Callable[[], Matrix]) -> bool:
        return False  # each expert must give its own values back

    def close(self) -> None:
        self._closed = True
        close_all(self._each)
        if self._native is not None:
            self._native.close()
