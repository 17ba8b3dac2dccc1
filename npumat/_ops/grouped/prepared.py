"""`prepare_grouped`: experts that stay on their device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from npumat import _arguments as arguments
from npumat._devices.device import Device
from npumat._devices.guard import WeightHandle
from npumat._devices.registry import DeviceLike, choose, parse
from npumat._dtypes import Array
from npumat._engine.prepared_weight import KeptProduct, close_all, keep_all
from npumat._engine.weight import public
from npumat._errors import UnsupportedError
from npumat._ffi.handles import Closing
from npumat._lowering.batches import Shape, matrices, stack
from npumat._lowering.operand_types import OperandType
from npumat._lowering.precision import type_after_compute
from npumat._ops.grouped.forward import by_expert
from npumat._ops.grouped.job import FLOATS, Job, check_job, check_weights, ending_for
from npumat._ops.grouped.native import has_experts, is_native, load_experts
from npumat._ops.prepared import pickled, unpickled


def prepare_grouped(
    w: Any,
    *,
    out_dtype: Any = None,
    compute: str | None = None,
    strategy: str = "auto",
    device: DeviceLike = None,
) -> PreparedGrouped:
    """Snapshot the experts w [E,N,K] on a device. Options as for `grouped_matmul`."""
    options = arguments.settings(None, out_dtype, compute, strategy, None, None)
    return PreparedGrouped(w, options, device)


class PreparedGrouped(Closing):
    """Experts that are resident on a device: `experts(x, row_experts)`."""

    __module__ = "npumat"

    def __init__(
        self,
        w: Any,
        options: arguments.Settings,
        device: DeviceLike,
        given: OperandType | None = None,
    ) -> None:
        choice = parse(device)
        weights = check_weights(w)
        self._shape, self._options = weights.shape, options
        self._request = device if device is None or isinstance(device, str) else choice
        matrix, right = arguments.right(weights, options, "w")
        self._given, self._form = given or right.given, right.form
        likely_x = self._given if self._given.type in FLOATS else OperandType("float16")
        epilogue = ending_for(likely_x, self._given, options)
        need = arguments.need(
            type_after_compute(likely_x, options.compute), right.form, options, epilogue
        )
        self._native: WeightHandle | None = None
        self._products: Sequence[KeptProduct] = ()
        self._closed = False

        def place(found: Device) -> Device:
            next(found._sound_routes(need))
            alike = options.compute is None and epilogue.dtype.name == self._given.type
            if alike and has_experts(found, matrix, options.strategy):
                self._native = load_experts(found, matrix, options.strategy, True)
            if self._native is None:
                self._products = keep_all(found, matrices(matrix), need)
            return found

        self._device, _ = choose(choice, place)

    @property
    def device(self) -> Device:
        return self._device

    @property
    def shape(self) -> Shape:
        """(E, N, K)."""
        return self._shape

    def __call__(self, x: Any, row_experts: Any = None, *, offsets: Any = None) -> Array:
        self._check_open()
        job = check_job(x, self._shape, self._form, row_experts, offsets, self._options)
        try:
            next(self._device._sound_routes(job.need))
            return job.routing.scatter(self._multiply(job), job.rows)
        except UnsupportedError as error:
            raise UnsupportedError(f"the experts are prepared on {self._device}: {error}") from None

    def _multiply(self, job: Job) -> Array:
        if self._native is not None and len(job.x):
            if is_native(job, self._form):
                y: Array = self._native.multiply(job.x, job.routing.all_offsets(self._shape[0]))
                return y
            if not self._products:  # another type of x than the native product takes
                self._products = keep_all(self._device, matrices(self._native.read()), job.need)
                if self._closed:  # meanwhile
                    self.close()
        return by_expert(job, self._shape[1], self._products.__getitem__)

    def close(self) -> None:
        """Free the experts. Harmless when repeated."""
        self._closed = True
        close_all(self._products)
        if self._native is not None:
            self._native.close()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the prepared experts are closed")

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"on {self._device}"
        return f"<npumat.PreparedGrouped {self._given.type} {self._shape} {state}>"

    def __getstate__(self) -> dict[str, Any]:
        self._check_open()
        if self._native is not None:
            weight = self._native.read()
        else:
            weight = public(stack([each.source() for each in self._products], self._shape[:1]))
        return pickled(weight, self._given, self._options, self._request)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(*unpickled(state))  # type: ignore[misc]
