"""One 2-D weight on one device: takes a route, and runs its primitive products."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from npumat._device import Device
from npumat._dtypes import Array, by_name
from npumat._errors import UnsupportedError
from npumat._guard import Resident
from npumat._lowering.forms import Matrix, form_of, shape_of
from npumat._lowering.pieces import Piece, encode, restore, run_length
from npumat._lowering.routes import Need, Route
from npumat._lowering.sums import Factor, add_up
from npumat._quant import from_rows
from npumat._quant.rows import Rows
from npumat.backend import Backend, Mode

T = TypeVar("T")


class Product:
    """B [N,K] for a single call: each piece is loaded, used and freed in one go."""

    def __init__(self, device: Device, b: Matrix) -> None:
        self.device = device
        self.form = form_of(b)
        self.n, self.k = shape_of(b)
        self._source: Matrix | None = b

    def source(self) -> Matrix:
        if self._source is None:
            raise ValueError("the prepared weight is closed")
        return self._source

    def sums(self, a: Matrix, need: Need, out: Array | None = None, precise: bool = False) -> Array:
        """The unrounded [M,N] sums: a new array, or `out` if they could go straight there."""
        return self.attempt(a, need, lambda route: self.run(a, route, out, precise))

    def attempt(self, a: Matrix | None, need: Need, use: Callable[[Route], T]) -> T:
        """`use` on the best route that it does not refuse."""
        if need.strategy == "autotune" and a is not None:
            from npumat._autotune import fastest

            return use(fastest(self, a, need))
        refusals = []
        for route in self.device._sound_routes(need):
            try:
                return use(route)
            except UnsupportedError as error:
                refusals.append(str(error))
        raise UnsupportedError("; ".join(dict.fromkeys(refusals)))

    def run(self, a: Matrix, route: Route, out: Array | None, precise: bool) -> Array:
        factors = self._factors(route)
        pieces = self.encode_a(a, route)
        c = by_name(route.mode.c)
        if out is None or out.dtype != c or len(factors) > 1 or len(pieces) > 1:
            out = np.empty((shape_of(a)[0], self.n), c)
        return add_up(pieces, factors, out, self.k, precise=precise)

    def encode_a(self, a: Matrix, route: Route) -> list[Piece]:
        return encode(a, route.a, route.mode.a, self._run_length(route), "a")

    def encode_b(self, route: Route) -> list[Piece]:
        """B's pieces, once the backend has agreed to take them."""
        pieces = encode(self.source(), route.b, route.mode.b, self._run_length(route), "b")
        for piece in pieces:
            self.device._guard.call(self.device._backend.check, route.mode, public(piece.matrix).T)
        return pieces

    def _run_length(self, route: Route) -> int:
        return run_length(route.run, route.mode.c, self.k)

    def _factors(self, route: Route) -> list[Factor]:
        def multiply(b: Matrix, a: Matrix, out: Array) -> None:
            self.device._guard.call(once, backend, route.mode, public(a), public(b).T, out)

        backend = self.device._backend
        return [
            Factor(partial(multiply, piece.matrix), *piece[1:], partial(_row_totals, piece.matrix))
            for piece in self.encode_b(route)
        ]

    def settle(self, routes: list[Route]) -> None:
        """Autotune has no further use for any but these routes."""

    def close(self) -> None:
        self._source = None


class _Loaded(NamedTuple):
    factors: list[Factor]
    residents: list[Resident]


class KeptProduct(Product):
    """B [N,K], resident. The host keeps a copy only where the device's cannot give it back.

    There are no locks: threads that race load twice, and the spare copy is dropped.
    """

    def __init__(self, device: Device, b: Matrix, need: Need) -> None:
        super().__init__(device, b)
        self._loaded: dict[tuple[Mode, str, int], _Loaded] = {}
        self._read_back: Callable[[], Matrix] | None = None
        self._closed = False
        self._used = False
        #: The route that served each need, unless the values of `a` could change the choice.
        self.served: dict[Need, Route] = {}
        if math.prod(shape_of(b)) == 0:
            self._source = b if isinstance(b, Rows) else b.copy()
            next(device._sound_routes(need))
        else:
            self.attempt(None, need, self._load)

    def source(self) -> Matrix:
        source = self._source
        read_back = self._read_back
        return read_back() if source is None and read_back else super().source()

    def attempt(self, a: Matrix | None, need: Need, use: Callable[[Route], T]) -> T:
        if a is None or need.strategy == "autotune":
            return super().attempt(a, need, use)
        if route := self.served.get(need):
            return use(route)

        def remember(route: Route) -> T:
            result = use(route)
            if route.a != "terms":
                self.served[need] = route
            return result

        return super().attempt(a, need, remember)

    def _factors(self, route: Route) -> list[Factor]:
        loaded = self._loaded.get(_key(route))
        if loaded is None:
            loaded = self._load(route)
            if not self._used:  # what `prepare` guessed was not needed
                self.settle([route])
        self._used = True
        return loaded.factors

    def whole(self, route: Route) -> Resident | None:
        """The one matrix that is all of B on this route, if it is loaded."""
        loaded = self._loaded.get(_key(route))
        if loaded is None or len(loaded.factors) != 1:
            return None
        plain = loaded.factors[0].scales is None and loaded.factors[0].offsets is None
        return loaded.residents[0] if plain else None

    def _load(self, route: Route) -> _Loaded:
        guard, backend = self.device._guard, self.device._backend
        source = self.source()
        loaded = _Loaded([], [])
        try:
            for piece in Product(self.device, source).encode_b(route):
                b = public(piece.matrix).T
                resident = guard.load(partial(backend.load, route.mode, b, keep=True))
                assert resident is not None
                loaded.residents.append(resident)
                loaded.factors.append(_kept_factor(resident, piece, route.mode, b.shape))
        except BaseException:
            _close(loaded)
            raise
        loaded = self._loaded.setdefault(_key(route), loaded)
        if not self._used:
            self._remember(source, route, loaded)
        if self._closed:
            self.close()
        return loaded

    def _remember(self, source: Matrix, route: Route, loaded: _Loaded) -> None:
        read_back = _reader(source, route, loaded.residents)
        if read_back is None:
            self._source, self._read_back = source, None  # quantised, so it cannot change
        else:
            self._read_back, self._source = read_back, None

    def settle(self, routes: list[Route]) -> None:
        keys = {_key(route) for route in routes}
        spare = [key for key in list(self._loaded) if key not in keys]
        if spare and (loaded := self._loaded.get(_key(routes[0]))):
            self._remember(self.source(), routes[0], loaded)
            for key in spare:
                self._loaded.pop(key, None)  # freed when the last call has let go of it

    def close(self) -> None:
        self._closed = True
        self._source = self._read_back = None
        loaded, self._loaded = self._loaded, {}
        for each in list(loaded.values()):
            _close(each)


def once(backend: Backend, mode: Mode, a: Any, b: Any, out: Array) -> None:
    weight = backend.load(mode, b, keep=False)
    try:
        weight.multiply(a, out)
    finally:
        weight.close()


def public(x: Matrix) -> Any:
    """A matrix as backends and users see it."""
    return from_rows(x) if isinstance(x, Rows) else x


def _key(route: Route) -> tuple[Mode, str, int]:
    return route.mode, route.b, route.run


def _close(loaded: _Loaded) -> None:
    for resident in loaded.residents:
        resident.close()


def _row_totals(matrix: Any) -> Array:
    totals: Array = matrix.sum(axis=1, dtype=np.int32)
    return totals


def _kept_factor(resident: Resident, piece: Piece, mode: Mode, shape: tuple[int, int]) -> Factor:
    def multiply(a: Matrix, out: Array) -> None:
        resident.multiply(public(a), out)

    @cache
    def totals() -> Array:
        out = np.empty((1, shape[1]), mode.c)
        resident.multiply(np.ones((1, shape[0]), np.int8), out)
        return out.reshape(-1)

    return Factor(multiply, *piece[1:], totals)


def _reader(source: Matrix, route: Route, residents: list[Resident]) -> Callable[[], Matrix] | None:
    """A function that rebuilds `source` from the device, if its pieces there allow that."""
    if not isinstance(source, Rows):
        type_name = form_of(source).type
        return lambda: restore([resident.read().T for resident in residents], type_name)
    if route.b == "same":
        return lambda: residents[0].read()._rows_along(0)
    if source.format == route.mode.b == "int8":
        rest = source._replace(data=np.empty(0, np.uint8))

        def read() -> Matrix:
            codes = restore([resident.read().T for resident in residents], "int8")
            return rest._replace(data=np.ascontiguousarray(codes).view(np.uint8))

        return read
    return None
