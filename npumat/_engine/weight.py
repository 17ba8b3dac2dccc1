"""One 2-D weight on one device: takes a route, and runs its primitive products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from npumat._devices.device import Device
from npumat._dtypes import Array, by_name
from npumat._errors import UnsupportedError
from npumat._lowering.operand_types import Matrix, shape_of, type_of
from npumat._lowering.parts import OperandPart, encode
from npumat._lowering.routes import Request, Route
from npumat._lowering.sums import Factor, add_up
from npumat._quant import from_rows
from npumat._quant.rows import QuantizedRows
from npumat.backend import Backend, Mode

T = TypeVar("T")


class Product:
    """B [N,K] for a single call: each piece is loaded, used and freed in one go."""

    def __init__(self, device: Device, b: Matrix) -> None:
        self.device = device
        self.form = type_of(b)
        self.n, self.k = shape_of(b)
        #: The caller's own B, for as long as it is read in place.
        self.borrowed: Matrix | None = b

    def source(self) -> Matrix:
        assert self.borrowed is not None
        return self.borrowed

    def sums(
        self, a: Matrix, need: Request, out: Array | None = None, precise: bool = False
    ) -> Array:
        """The unrounded [M,N] sums: a new array, or `out` if they could go straight there."""
        return self.attempt(a, need, lambda route: self.run(a, route, out, precise))

    def attempt(self, a: Matrix, need: Request, use: Callable[[Route], T]) -> T:
        """`use` on the route that should multiply `a`."""
        if need.strategy != "autotune":
            return self.first_route(need, use)
        from npumat._engine.autotune import fastest

        return use(fastest(self, a, need))

    def first_route(self, need: Request, use: Callable[[Route], T]) -> T:
        """`use` on the cheapest route that it does not refuse."""
        refusals = []
        for route in self.device._sound_routes(need):
            try:
                return use(route)
            except UnsupportedError as error:
                refusals.append(str(error))
        raise UnsupportedError("; ".join(dict.fromkeys(refusals)))

    def run(self, a: Matrix, route: Route, out: Array | None, precise: bool) -> Array:
        factors = self.factors(route)
        pieces = encode(a, route, "a")
        c = by_name(route.mode.c)
        if out is None or out.dtype != c or len(factors) > 1 or len(pieces) > 1:
            out = np.empty((shape_of(a)[0], self.n), c)
        return add_up(pieces, factors, out, precise=precise)

    def pieces(self, route: Route) -> list[OperandPart]:
        """B's pieces, once the backend has agreed to take them."""
        return self._agreed(encode(self.source(), route, "b"), route.mode)

    def _agreed(self, pieces: list[OperandPart], mode: Mode) -> list[OperandPart]:
        for piece in pieces:
            self.device._guard.call(self.device._backend.check, mode, public(piece.matrix).T)
        return pieces

    def factors(self, route: Route) -> list[Factor]:
        """B's pieces, ready to multiply."""

        def multiply(b: Matrix, a: Matrix, out: Array) -> None:
            self.device._guard.call(once, backend, route.mode, public(a), public(b).T, out)

        backend = self.device._backend
        return [
            Factor(partial(multiply, piece.matrix), *piece[1:], partial(_row_totals, piece.matrix))
            for piece in self.pieces(route)
        ]

    def keep_only(self, routes: list[Route]) -> None:
        """Free what is loaded for any but these routes."""


def once(backend: Backend, mode: Mode, a: Any, b: Any, out: Array) -> None:
    weight = backend.load(mode, b, keep=False)
    try:
        weight.multiply(a, out)
    finally:
        weight.close()


def public(x: Matrix) -> Any:
    """A matrix as backends and users see it."""
    return from_rows(x) if isinstance(x, QuantizedRows) else x


def _row_totals(matrix: Any) -> Array:
    totals: Array = matrix.sum(axis=1, dtype=np.int32)
    return totals
