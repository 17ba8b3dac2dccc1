"""`prepare`: a weight that is packed and placed once, for many calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from npumat import _arguments as arguments
from npumat import _shortcut as shortcut
from npumat._device import Device
from npumat._dtypes import Array, DType, by_name, name_of
from npumat._errors import UnsupportedError
from npumat._evaluate import evaluate
from npumat._handles import Closing
from npumat._kernels.elementwise import convert
from npumat._lowering.batches import Shape, matrices, stack
from npumat._lowering.finish import Ending, choose_dtype
from npumat._lowering.forms import Form, Matrix, shape_of
from npumat._lowering.routes import Need
from npumat._matmul import deliver
from npumat._product import KeptProduct, public
from npumat._registry import DeviceLike, choose, parse

PICKLE_VERSION = 1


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
        self, b: Any, options: arguments.Settings, device: DeviceLike, given: Form | None = None
    ) -> None:
        choice = parse(device)
        integers = arguments.wants_integers(options, None)
        weight = arguments.operand(b, "b", transposed=True, integers=integers)
        matrix, right = arguments.right(weight, options)
        self._right = right = right._replace(given=given or right.given)
        self._options = options
        self._request = device if device is None or isinstance(device, str) else choice
        self._integers = integers
        self._repeats: dict[DType, Callable[[Array], Array | None] | None] = {}
        a_given, a_form = arguments.likely_partner(right, options)
        k, requantized = shape_of(matrix)[-1], options.out_scale is not None
        dtype = choose_dtype(a_given, right.given, k, options.bias, options.out_dtype, requantized)
        need = arguments.need(a_form, right.form, options, Ending(dtype, options.bias))
        self._products: Sequence[KeptProduct] | None
        (self._device, self._products), _ = choose(
            choice, lambda found: (found, keep_all(found, matrices(matrix), need))
        )
        self._nothing = None if self._products else matrix  # an empty batch has no products

    @property
    def device(self) -> Device:
        return self._device

    @property
    def shape(self) -> Shape:
        """The shape of `b`."""
        return self._right.shape

    def __call__(self, a: Any, out: Array | None = None) -> Array:
        products, right, options = self._open(), self._right, self._options
        if out is None and type(a) is np.ndarray and (repeat := self._repeats.get(a.dtype)):
            result = repeat(a)
            if result is not None:
                return result
        place = None if out is None else arguments.target(out)
        integers = self._integers or (
            place is not None and arguments.wants_integers(options, place)
        )
        left = arguments.operand(a, "a", integers=integers)
        shape, ending = arguments.check_result(left, right.shape, right.given, options, place)
        call = arguments.call(left, right, options, shape, ending, "a")
        try:
            result = evaluate(self._device, products, right.shape, call, place)
        except UnsupportedError as error:
            raise UnsupportedError(f"the weight is prepared on {self._device}: {error}") from None
        if out is None and call.a is a and len(right.shape) == 2 and a.dtype not in self._repeats:
            self._repeats[a.dtype] = shortcut.repeater(products[0], call)
        return deliver(result, out)

    def __rmatmul__(self, a: Any) -> Array:
        return self(a)

    def close(self) -> None:
        """Free the weight. Harmless when repeated."""
        products, self._products = self._products, None
        self._repeats = {}
        for product in products or ():
            product.close()

    def _open(self) -> Sequence[KeptProduct]:
        products = self._products
        if products is None:
            raise ValueError("the prepared weight is closed")
        return products

    def __repr__(self) -> str:
        state = "closed" if self._products is None else f"on {self._device}"
        return f"<npumat.Prepared {self._right.given.type} {self.shape} {state}>"

    def __getstate__(self) -> dict[str, Any]:
        sources = [product.source() for product in self._open()]
        matrix = stack(sources, self.shape[:-2]) if self._nothing is None else self._nothing
        weight = public(matrix)
        if len(self.shape) == 1:
            weight = weight[0]
        else:
            weight = weight.swapaxes(-1, -2) if isinstance(weight, np.ndarray) else weight.T
        return pickled(weight, self._right.given, self._options, self._request)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(*unpickled(state))  # type: ignore[misc]


def keep_all(device: Device, weights: Iterable[Matrix], need: Need) -> list[KeptProduct]:
    """All of the weights on the device, or none."""
    next(device._sound_routes(need))
    products: list[KeptProduct] = []
    try:
        products.extend(KeptProduct(device, weight, need) for weight in weights)
    except BaseException:
        for product in products:
            product.close()
        raise
    return products


def pickled(weight: Any, given: Form, options: arguments.Settings, device: Any) -> dict[str, Any]:
    """A stored format: public values under the names of public arguments."""
    if isinstance(weight, np.ndarray) and name_of(weight.dtype) != given.type:
        weight = convert(weight, by_name(given.type))
    state = {"version": PICKLE_VERSION, "weight": weight, "type": given.type, "device": device}
    return state | options._asdict()


def unpickled(state: dict[str, Any]) -> tuple[Any, arguments.Settings, DeviceLike, Form]:
    if state["version"] > PICKLE_VERSION:
        raise ValueError(f"this pickle has format {state['version']}; upgrade npumat to read it")
    options = arguments.Settings(*(state[name] for name in arguments.Settings._fields))
    return state["weight"], options, state["device"], Form(state["type"])
