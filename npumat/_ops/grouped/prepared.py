"""`prepare_grouped`: experts that stay on their device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from npumat import _arguments as arguments
from npumat._arguments import Options, OptionTypes
from npumat._devices.connection import Connection
from npumat._devices.names import DeviceLike, parse
from npumat._dtypes import Array
from npumat._engine.estimate import Work
from npumat._engine.placements import Placements
from npumat._engine.plan import Signature
from npumat._engine.prepared_weight import PreparedWeight, prepare_each
from npumat._ffi.handles import close_all
from npumat._lowering.batches import are_alike, stack
from npumat._lowering.operand_types import Matrix, OperandType, as_public
from npumat._ops.grouped.forward import by_expert, require_routes
from npumat._ops.grouped.job import FLOATS, Job, check_job, expert_signature
from npumat._ops.grouped.native import is_native, load_experts
from npumat._ops.grouped.weights import Listed, Stacked, Weights, check_weights
from npumat._ops.prepared_base import MIXED, PreparedBase


def prepare_grouped(
    w: Any,
    *,
    out_dtype: Any = None,
    compute: Any = None,
    strategy: str = "auto",
    device: DeviceLike = None,
) -> PreparedGrouped:
    """Snapshot the experts on a device: w [E,N,K], or a list of matrices [N,K].

    Options as for `grouped_matmul`.
    """
    options = arguments.options(None, out_dtype, compute, strategy)
    return PreparedGrouped(w, options, device)


class PreparedGrouped(PreparedBase):
    """Experts that are resident on a device: `experts(x, row_experts)`."""

    __module__ = "npumat"

    def __init__(
        self, w: Any, options: Options, device: DeviceLike, was: str | None = None
    ) -> None:
        choice, weights = parse(device), check_weights(w)
        shape = weights.shape
        self._types = types = [weights.type(index) for index in range(shape[0])]
        given = types[0] if len({each.name for each in types}) == 1 else MIXED
        super().__init__(shape, given, options, device, was)
        floats = (each for each in (self._given, *types) if each.name in FLOATS)
        x = next(floats, OperandType("float16"))
        likely = Work(
            expert_signature(x, types[0], shape[2], options.types), (1, *shape[1:]), 1, True
        )
        load = partial(_Experts, options=options.types)
        self._placements = Placements(choice, likely, load, weights)

    def __call__(self, x: Any, row_experts: Any = None, *, offsets: Any = None) -> Array:
        self._check_open()
        expert_type, options = self._types.__getitem__, self._options.types
        job = check_job(x, self._shape, expert_type, row_experts, offsets, options)
        self._follow_imposed_device()
        placements, work = self._placements, job.work(self._shape, kept=True)
        y, _ = placements.serve(placements.ranking(work), work, partial(_Experts.multiply, job=job))
        return job.routing.scatter(y, job.rows)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the prepared experts are closed")

    def _contents(self) -> dict[str, Any]:
        """Experts that one array can hold are pickled as one, which older releases read."""
        self._check_open()
        w: Weights = self._placements.source()
        each = [w.matrix(index) for index in range(w.shape[0])]
        if are_alike(each):
            return {"weight": as_public(stack(each, w.shape[:1]))}
        return {"weight": [as_public(matrix) for matrix in each]}


class _Experts:
    """On one device: in its own grouped product, or else each as a weight."""

    def __init__(
        self, connection: Connection, w: Weights, likely: Signature, options: OptionTypes
    ) -> None:
        self._connection, self._shape, self._options = connection, w.shape, options
        self._closed = False
        signatures = self._signatures(w, likely.given)
        require_routes(connection, signatures)
        self._native = load_experts(connection, signatures, w)
        self._each = [] if self._native else self._prepare(w, signatures)

    def _signatures(self, w: Weights, x: OperandType) -> list[Signature]:
        experts, _, k = self._shape
        return [expert_signature(x, w.type(index), k, self._options) for index in range(experts)]

    def _prepare(self, w: Weights, signatures: Sequence[Signature]) -> list[PreparedWeight]:
        """The experts are converted one at a time."""
        matrices = (w.matrix(index, self._options.compute) for index in range(len(signatures)))
        return prepare_each(self._connection, zip(matrices, signatures, strict=True))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self._native, *self._each) if each)

    def multiply(self, job: Job) -> Array:
        require_routes(self._connection, job.signatures)
        if self._native is not None and len(job.x):
            if is_native(job.signatures):
                y: Array = self._native.multiply(job.x, job.routing.all_offsets(self._shape[0]))
                return y
            if not self._each:  # another type of x than the native product takes
                self._each = self._prepare(self.source(), [job.signature] * self._shape[0])
                if self._closed:  # by another thread, meanwhile
                    self.close()
        return by_expert(job, self._shape[1], self._each.__getitem__)

    def source(self) -> Weights:
        if self._native is not None:
            return Stacked(self._native.read())
        return Listed([as_public(each.source()) for each in self._each])

    def share_source(self, source: Callable[[], Matrix]) -> bool:
        return False  # each expert must give its own values back

    def close(self) -> None:
        self._closed = True
        close_all(self._each)
        if self._native is not None:
            self._native.close()
