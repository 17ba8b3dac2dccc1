"""`prepare_grouped`: experts that stay on their device."""

from __future__ import annotations

from typing import Any

from npumat import _arguments as arguments
from npumat._arguments import Options
from npumat._devices.connection import Connection
from npumat._devices.guard import WeightHandle
from npumat._devices.registry import DeviceLike, choose, parse
from npumat._dtypes import Array
from npumat._engine.prepared_weight import PreparedWeight, prepare_each
from npumat._errors import UnsupportedError
from npumat._ffi.handles import close_all
from npumat._lowering.batches import matrices, stack
from npumat._lowering.operand_types import Matrix, OperandType, as_public
from npumat._lowering.precision import apply_compute
from npumat._ops.grouped.forward import by_expert
from npumat._ops.grouped.job import FLOATS, Job, check_job, check_weights, expert_signature
from npumat._ops.grouped.native import is_native, load_experts
from npumat._ops.prepared import PreparedBase


def prepare_grouped(
    w: Any,
    *,
    out_dtype: Any = None,
    compute: str | None = None,
    strategy: str = "auto",
    device: DeviceLike = None,
) -> PreparedGrouped:
    """Snapshot the experts w [E,N,K] on a device. Options as for `grouped_matmul`."""
    options = arguments.options(None, out_dtype, compute, strategy, None, None)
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

        def place(
            connection: Connection, w: Matrix
        ) -> tuple[WeightHandle | None, list[PreparedWeight]]:
            connection.require_route(likely.request)
            native = load_experts(connection, likely, w)
            return native, [] if native else prepare_each(connection, matrices(w), likely)

        (self._native, self._each), self._device, _ = choose(choice, place, w)

    def __call__(self, x: Any, row_experts: Any = None, *, offsets: Any = None) -> Array:
        self._check_open()
        job = check_job(x, self._shape, self._given, row_experts, offsets, self._options.types)
        try:
            return job.routing.scatter(self._multiply(job), job.rows)
        except UnsupportedError as error:
            raise UnsupportedError(f"the experts are prepared on {self._device}: {error}") from None

    def _multiply(self, job: Job) -> Array:
        connection = self._device._connection
        connection.require_route(job.signature.request)
        if self._native is not None and len(job.x):
            if is_native(job.signature):
                y: Array = self._native.multiply(job.x, job.routing.all_offsets(self._shape[0]))
                return y
            if not self._each:  # another type of x than the native product takes
                self._each = prepare_each(connection, matrices(self._native.read()), job.signature)
                if self._closed:  # by another thread, meanwhile
                    self.close()
        return by_expert(job, self._shape[1], self._each.__getitem__)

    def close(self) -> None:
        """Free the experts. Harmless when repeated."""
        self._closed = True
        close_all(self._each)
        if self._native is not None:
            self._native.close()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the prepared experts are closed")

    def _contents(self) -> Any:
        self._check_open()
        if self._native is not None:
            return self._native.read()
        return as_public(stack([each.source() for each in self._each], self._shape[:1]))
