"""`prepare`: a weight that is packed and placed once, for many calls."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import numpy as np

from npumat import _arguments as arguments
from npumat._arguments import Options, check_out, operand
from npumat._devices.device import Device
from npumat._devices.guard import CLOSED
from npumat._devices.registry import DeviceLike, choose, parse
from npumat._dtypes import Array
from npumat._engine.plan import check_columns, likely_partner, plan, signature
from npumat._engine.prepared_weight import PreparedWeight
from npumat._engine.run import run
from npumat._errors import UnsupportedError
from npumat._ffi.handles import Closing
from npumat._lowering.batches import Shape, reshape_rows, weight_rows
from npumat._lowering.epilogue import check_wide_sums, reach
from npumat._lowering.operand_types import SCATTERED, OperandType, as_public, swapped
from npumat._lowering.precision import apply_compute

PICKLE_VERSION = 1


class PreparedBase(Closing):
    """What `Prepared` and `PreparedGrouped` share. A subclass is made from its pickled parts."""

    _device: Device

    def __init__(
        self,
        shape: Shape,
        given: OperandType,
        options: Options,
        device: DeviceLike,
        was: str | None,
    ) -> None:
        if was not in (None, given.name):  # a pickle holds the weight after `compute`
            given = OperandType(str(was), SCATTERED if OperandType(str(was)).quantized else 0)
        self._shape, self._given, self._options, self._closed = shape, given, options, False
        self._request = device if device is None or isinstance(device, str) else parse(device)

    @property
    def device(self) -> Device:
        return self._device

    @property
    def shape(self) -> Shape:
        """The shape of the weight, as it was given."""
        return self._shape

    def _contents(self) -> Any:
        """The weight after `compute`, in that shape."""
        raise NotImplementedError

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"on {self._device}"
        return f"<npumat.{type(self).__name__} {self._given.name} {self._shape} {state}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {"version": PICKLE_VERSION, "weight": self._contents(), "type": self._given.name}
        return state | {"device": self._request} | self._options.keywords()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > PICKLE_VERSION:
            raise ValueError(
                f"this pickle has format {state['version']}; upgrade npumat to read it"
            )
        *values, zero_point = (state[name] for name in arguments.KEYWORDS)
        if zero_point is not None:  # format 1 may hold it as float64
            zero_point = zero_point.astype(np.int64)
        options = arguments.options(*[*values, zero_point])
        self.__init__(state["weight"], options, state["device"], state["type"])  # type: ignore[misc]


def prepare(
    b: Any,
    *,
    bias: Any = None,
    out_dtype: Any = None,
    compute: str | None = None,
    strategy: str = "auto",
    device: DeviceLike = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
) -> Prepared:
    """Snapshot `b` on the first listed device that can multiply by it. Options as for `matmul`."""
    options = arguments.options(bias, out_dtype, compute, strategy, out_scale, out_zero_point)
    return Prepared(b, options, device)


class Prepared(PreparedBase):
    """A weight on a device: `layer(a)` or `a @ layer`. Threads may share it."""

    __module__ = "npumat"
    __array_ufunc__ = None  # so that `ndarray @ layer` comes here

    def __init__(
        self, b: Any, options: Options, device: DeviceLike, was: str | None = None
    ) -> None:
        choice, types = parse(device), options.types
        b, given, shape = operand(b, "b", True, options.integers)
        super().__init__(shape, given, options, device, was)
        check_columns(shape, types)
        likely = signature(likely_partner(self._given, types), self._given, b.shape[-1], types)
        # A cache of its own, with a shorter key, and from which no other product evicts it.
        self._plan = lru_cache(32)(partial(plan, self._given, shape, types))
        self._reach, self._rows = reach(b, given), b.shape[:-1]
        b = apply_compute(b, given, types.compute, "b")
        b = reshape_rows(b, weight_rows(shape))
        self._weight, self._device, _ = choose(choice, partial(PreparedWeight, likely=likely), b)

    def __call__(self, a: Any, out: Array | None = None) -> Array:
        if self._closed:
            raise ValueError(CLOSED)
        epilogue, integers, out_type = self._options.epilogue, self._options.integers, None
        if out is not None:
            out_type, integers = check_out(out, self._options.types)
        a, a_type, a_shape = operand(a, "a", False, integers)
        call = self._plan(a_type, a_shape, out_type)
        if call.wide:
            check_wide_sums(a, self._reach, epilogue.bias)
        try:
            return run(self._weight, a, call, epilogue, out)
        except UnsupportedError as error:
            raise UnsupportedError(f"the weight is prepared on {self._device}: {error}") from None

    def __rmatmul__(self, a: Any) -> Array:
        return self(a)

    def close(self) -> None:
        """Free the weight. Harmless when repeated."""
        self._closed = True
        self._weight.close()

    def _contents(self) -> Any:
        b = as_public(reshape_rows(self._weight.source(), self._rows))
        return swapped(b) if self._rows else b
