"""`prepare`: a weight that is packed and placed once, for many calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from npumat import _arguments as arguments
from npumat import _shortcut as shortcut
from npumat._devices.device import Device
from npumat._devices.guard import CLOSED
from npumat._devices.registry import DeviceLike, choose, parse
from npumat._dtypes import Array, DType
from npumat._engine.executable import evaluate, is_empty
from npumat._engine.prepared_weight import KeptProduct, close_all, keep_all
from npumat._engine.weight import public
from npumat._errors import UnsupportedError
from npumat._ffi.handles import Closing
from npumat._lowering.batches import Shape, matrices, stack
from npumat._lowering.epilogue import Epilogue, choose_dtype
from npumat._lowering.operand_types import OperandType, shape_of
from npumat._ops.matmul import deliver

PICKLE_VERSION = 1
#: The dtypes of a call's `a` and `out`.
_Types: TypeAlias = "tuple[DType, DType | None]"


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
    options = arguments.settings(bias, out_dtype, compute, strategy, out_scale, out_zero_point)
    return Prepared(b, options, device)


class Prepared(Closing):
    """A weight on a device: `layer(a)` or `a @ layer`. Threads may share it."""

    __module__ = "npumat"
    __array_ufunc__ = None  # so that `ndarray @ layer` comes here

    def __init__(
        self,
        b: Any,
        options: arguments.Settings,
        device: DeviceLike,
        given: OperandType | None = None,
    ) -> None:
        choice = parse(device)
        integers = arguments.wants_integers(options, None)
        weight = arguments.operand(b, "b", transposed=True, integers=integers)
        matrix, right = arguments.right(weight, options)
        self._right = right = right._replace(given=given or right.given)
        self._options = options
        self._request = device if device is None or isinstance(device, str) else choice
        self._integers = integers
        self._repeats: dict[_Types, shortcut.Repeater | None] = {}
        a_given, a_form = arguments.likely_partner(right, options)
        k, requantized = shape_of(matrix)[-1], options.out_scale is not None
        dtype = choose_dtype(a_given, right.given, k, options.bias, options.out_dtype, requantized)
        need = arguments.need(a_form, right.form, options, Epilogue(dtype, options.bias))
        #: `b`, if it is empty: no device holds that.
        self._empty = matrix if 0 in right.shape else None

        def place(found: Device) -> tuple[Device, list[KeptProduct]]:
            return found, keep_all(found, matrices(matrix) if self._empty is None else (), need)

        self._products: Sequence[KeptProduct] | None
        (self._device, self._products), _ = choose(choice, place)

    @property
    def device(self) -> Device:
        return self._device

    @property
    def shape(self) -> Shape:
        """The shape of `b`."""
        return self._right.shape

    def __call__(self, a: Any, out: Array | None = None) -> Array:
        products = self._open()
        place = None if out is None else arguments.target(out)
        types = (a.dtype, None if place is None else place.dtype) if type(a) is np.ndarray else None
        try:
            if types and (repeat := self._repeats.get(types)):
                result = repeat(a, place)
                if result is not None:
                    return result if out is None else out
            return deliver(self._multiply(products, a, place, types), out)
        except UnsupportedError as error:
            raise UnsupportedError(f"the weight is prepared on {self._device}: {error}") from None

    def _multiply(
        self, products: Sequence[KeptProduct], a: Any, out: Array | None, types: _Types | None
    ) -> Array:
        """The general path, which leaves a shortcut behind for more calls with these `types`."""
        right, options = self._right, self._options
        integers = self._integers or (out is not None and arguments.wants_integers(options, out))
        left = arguments.operand(a, "a", integers=integers)
        shape, epilogue = arguments.check_result(left, right.shape, right.given, options, out)
        call = arguments.call(left, right, options, shape, epilogue, "a")
        result = evaluate(self._device, products, right.shape, call, out)
        usual = left.matrix is a and len(right.shape) == 2 and not is_empty(call)
        if usual and types and types not in self._repeats:
            self._repeats[types] = shortcut.repeater(products[0], call, a.dtype, options.compute)
        return result

    def __rmatmul__(self, a: Any) -> Array:
        return self(a)

    def close(self) -> None:
        """Free the weight. Harmless when repeated."""
        products, self._products = self._products, None
        self._repeats = {}
        close_all(products or ())

    def _open(self) -> Sequence[KeptProduct]:
        products = self._products
        if products is None:
            raise ValueError(CLOSED)
        return products

    def __repr__(self) -> str:
        state = "closed" if self._products is None else f"on {self._device}"
        return f"<npumat.Prepared {self._right.given.type} {self.shape} {state}>"

    def __getstate__(self) -> dict[str, Any]:
        sources = [product.source() for product in self._open()]
        weight = public(stack(sources, self.shape[:-2]) if self._empty is None else self._empty)
        if len(self.shape) > 1:
            weight = weight.swapaxes(-1, -2) if isinstance(weight, np.ndarray) else weight.T
        elif sources:
            weight = weight[0]
        return pickled(weight, self._right.given, self._options, self._request)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(*unpickled(state))  # type: ignore[misc]


def pickled(
    weight: Any, given: OperandType, options: arguments.Settings, device: Any
) -> dict[str, Any]:
    """A stored format: the weight after `compute`, the type that it had before, and the options."""
    state = {"version": PICKLE_VERSION, "weight": weight, "type": given.type, "device": device}
    return state | options._asdict()


def unpickled(state: dict[str, Any]) -> tuple[Any, arguments.Settings, DeviceLike, OperandType]:
    if state["version"] > PICKLE_VERSION:
        raise ValueError(f"this pickle has format {state['version']}; upgrade npumat to read it")
    options = arguments.Settings(*(state[name] for name in arguments.Settings._fields))
    return state["weight"], options, state["device"], OperandType(state["type"])
