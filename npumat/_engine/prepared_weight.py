"""Weights that stay on their device, in the form of each route that they have served."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np

from npumat._devices.device import Device
from npumat._devices.guard import CLOSED, WeightHandle
from npumat._dtypes import Array
from npumat._engine.weight import Product, public
from npumat._lowering.operand_types import Matrix, shape_of, type_of
from npumat._lowering.parts import OperandPart, encode, restore
from npumat._lowering.routes import Request, Route
from npumat._lowering.sums import Factor
from npumat._quant.rows import QuantizedRows
from npumat.backend import Mode

T = TypeVar("T")
#: The part of a route that decides B's form.
_Key = tuple[Mode, str, int]


class Loaded(NamedTuple):
    """B in one form. Dropping it frees it."""

    factors: list[Factor]
    residents: list[WeightHandle]
    #: Gives B as it was prepared.
    source: Callable[[], Matrix]


class KeptProduct(Product):
    """B [N,K], not empty. The host keeps a copy only where the device's cannot give it back.

    There are no locks: threads that race load twice, and the spare copy is dropped.
    """

    def __init__(self, device: Device, b: Matrix, need: Request) -> None:
        super().__init__(device, b)
        self.borrowed = None
        self._closed = False
        #: Whether the one form that is loaded is for activations that have not come yet.
        self._guessing = True
        #: The route that served each need, unless the values of `a` could change the choice.
        self.served: dict[Request, Route] = {}
        #: Replaced whole and never changed, and empty only once closed.
        self._loaded = super().first_route(need, lambda route: {_key(route): self._load(b, route)})

    def source(self) -> Matrix:
        for loaded in self._loaded.values():
            return loaded.source()
        raise ValueError(CLOSED)

    def first_route(self, need: Request, use: Callable[[Route], T]) -> T:
        if route := self.served.get(need):
            return use(route)

        def remember(route: Route) -> T:
            result = use(route)
            if route.a != "terms":
                self.served[need] = route
            return result

        return super().first_route(need, remember)

    def factors(self, route: Route) -> list[Factor]:
        return self.loaded(route).factors

    def loaded(self, route: Route) -> Loaded:
        key = _key(route)
        loaded = self._loaded.get(key)
        if loaded is None:
            loaded = self._load(self.source(), route)
            self._keep(({} if self._guessing else self._loaded) | {key: loaded})
        self._guessing = False
        return loaded

    def keep_only(self, routes: list[Route]) -> None:
        keys = set(map(_key, routes))
        if kept := {key: loaded for key, loaded in self._loaded.items() if key in keys}:
            self._keep(kept)

    def _keep(self, loaded: dict[_Key, Loaded]) -> None:
        self._loaded = loaded
        if self._closed:
            self.close()

    def _load(self, b: Matrix, route: Route) -> Loaded:
        guard, backend, mode = self.device._guard, self.device._backend, route.mode
        factors: list[Factor] = []
        residents: list[WeightHandle] = []
        try:
            for piece in self._agreed(encode(b, route, "b"), mode):
                load = partial(backend.load, mode, public(piece.matrix).T, keep=True)
                resident = guard.load(load)
                assert resident is not None
                residents.append(resident)
                factors.append(_factor(resident, piece, mode))
        except BaseException:
            close_all(residents)
            raise
        return Loaded(factors, residents, _reader(b, route, residents))

    def close(self) -> None:
        self._closed = True
        loaded, self._loaded = self._loaded, {}
        for each in loaded.values():
            close_all(each.residents)


def keep_all(device: Device, weights: Iterable[Matrix], need: Request) -> list[KeptProduct]:
    """All of the weights on the device, or none."""
    next(device._sound_routes(need))
    products: list[KeptProduct] = []
    try:
        products.extend(KeptProduct(device, weight, need) for weight in weights)
    except BaseException:
        close_all(products)
        raise
    return products


def close_all(parts: Iterable[WeightHandle | KeptProduct]) -> None:
    for part in parts:
        part.close()


def _key(route: Route) -> _Key:
    return route.mode, route.b, route.run


def _factor(resident: WeightHandle, piece: OperandPart, mode: Mode) -> Factor:
    n, k = shape_of(piece.matrix)

    def multiply(a: Matrix, out: Array) -> None:
        resident.multiply(public(a), out)

    @cache
    def totals() -> Array:
        out = np.empty((1, n), mode.c)
        resident.multiply(np.ones((1, k), np.int8), out)
        return out.reshape(-1)

    return Factor(multiply, *piece[1:], totals)


def _reader(b: Matrix, route: Route, residents: list[WeightHandle]) -> Callable[[], Matrix]:
    """A function that gives `b` again: from the device, if its pieces there have lost nothing."""

    def read(type_name: str) -> Array:
        return restore([resident.read().T for resident in residents], type_name)

    if not isinstance(b, QuantizedRows):
        type_name = type_of(b).type
        if type_name not in ("int64", "uint64") or route.mode.b == "int64":
            return partial(read, type_name)
        b = b.copy()  # float64 has rounded it
    elif route.b == "same":
        return lambda: residents[0].read()._rows_along(0)
    elif b.format == route.mode.b == "int8":
        rest = b._replace(data=np.empty(0, np.uint8))
        return lambda: rest._replace(data=np.ascontiguousarray(read("int8")).view(np.uint8))
    return lambda: b
