"""One route, ready to run: encode A, multiply each part by B's, and add the products up."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from npumat._dtypes import Array, by_name
from npumat._engine.plan import Signature
from npumat._lowering.batches import broadcast
from npumat._lowering.operand_types import Matrix
from npumat._lowering.parts import OperandPart, activation_encoder, encoder
from npumat._lowering.routes import Route
from npumat._lowering.sums import added, scaled, shifted

if TYPE_CHECKING:
    from npumat._engine.weight import DeviceWeight


class Executable:
    """All that a device need decide only once for a signature and a route."""

    def __init__(self, signature: Signature, route: Route) -> None:
        self.route, self.mode = route, route.mode
        self.encode_a = activation_encoder(
            route, signature.given, signature.compute, signature.name
        )
        self.encode_b = encoder(route, "b")
        #: Routes with the same one hand B to the device in the same form.
        self.weight_form: Hashable = route.mode, route.b, route.run
        #: Whether its mode has passed the first-use check.
        self.verified = False
        self._dtype = by_name(route.mode.c)
        self._precise = signature.precise

    def sums(self, weight: DeviceWeight, a: Matrix, out: Array | None, bias: Array | None) -> Array:
        """The unrounded [..., M, N] sums, plus a float32 `bias` [N].

        They are in a new array, or in `out` if they could go straight there.
        """
        b_parts, a_parts = weight.parts(self), self.encode_a(a)
        shape = weight.shape[:-2] + (a.shape[-2], weight.shape[-2])  # noqa: RUF005
        if len(a_parts) == len(b_parts) == 1:
            if out is None or out.dtype is not self._dtype:
                out = np.empty(shape, self._dtype)
            return self._product(weight, a_parts[0], b_parts[0], out, bias)
        by_start: dict[int, list[OperandPart]] = {}
        for part in a_parts:
            by_start.setdefault(part.start, []).append(part)
        total = scratch = None
        for b_part in b_parts:
            for a_part in by_start[b_part.start]:
                if scratch is None or scratch is total:
                    scratch = np.empty(shape, self._dtype)
                term = self._product(weight, a_part, b_part, scratch, None)
                total = term if total is None else added(total, term)
        assert total is not None
        return scaled(total, None, None, self._precise, bias)

    def _product(
        self, weight: DeviceWeight, a: OperandPart, b: OperandPart, c: Array, bias: Array | None
    ) -> Array:
        rows = a.matrix if c.ndim == 2 else broadcast(a.matrix, c.shape[:-2])
        weight.multiply(self.mode, rows, b, c)
        if a.offsets is not None or b.offsets is not None:
            c = shifted(c, a, b, None if a.offsets is None else weight.totals(self.mode, b, a))
        if a.scales is b.scales is bias is None:
            return c
        return scaled(c, a.scales, b.scales, self._precise, bias)
