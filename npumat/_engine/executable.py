"""One route, ready to run: encode A, multiply each part by B's, and add the products up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numpy import empty

from npumat._devices.guard import WeightHandle
from npumat._dtypes import Array, by_name
from npumat._engine.plan import Signature
from npumat._lowering.batches import Shape, broadcast
from npumat._lowering.operand_types import Matrix
from npumat._lowering.parts import OperandPart, activation_encoder, encoder
from npumat._lowering.routes import Route
from npumat._lowering.sums import added, scaled, shifted
from npumat._quant.formats import BY_OPERAND

if TYPE_CHECKING:
    from npumat._engine.weight import DeviceWeight

_FLOAT32 = by_name("float32")


class Executable:
    """All that a device need decide only once for a signature and a route."""

    def __init__(self, signature: Signature, route: Route) -> None:
        self.route, self.mode = route, route.mode
        given, compute = signature.given, signature.compute
        self.encode_a = activation_encoder(route, given, compute, signature.name, signature.long)
        self.encode_b = encoder(route, "b")
        #: Routes with the same one hand B to the device in the same form.
        self.weight_form = repr((route.mode, route.b, route.run))
        #: Whether its mode has passed the first-use check.
        self.verified = False
        self._dtype = by_name(route.mode.c)
        self._precise = signature.precise
        #: Whether scales turn the device's sums into float32, which it may then do itself.
        scales = "codes" in route[1:3] or self.mode.c == "float32"
        arrays = self.mode.a not in BY_OPERAND
        self._in_float32 = scales and arrays and signature.sums == "float32" and not self._precise
        #: Whether each operand is its own one part, so that there is nothing to encode.
        self._whole = route.a == route.b == "same" and signature.as_given

    def sums(self, weight: DeviceWeight, a: Matrix, out: Array | None, bias: Array | None) -> Array:
        """The unrounded [..., M, N] sums, plus a float32 `bias` [N].

        They are in a new array, or in `out` if they could go straight there.
        """
        shape: Shape = weight.shape
        shape = (a.shape[0], shape[0]) if len(shape) == 2 else (*shape[:-2], a.shape[-2], shape[-2])
        if self._whole:
            if out is None or out.dtype is not self._dtype:
                out = empty(shape, self._dtype)
            weight.multiply_whole(self, a, out)
            return out if bias is None else scaled(out, None, None, False, bias)
        b_parts, a_parts = weight.parts(self), self.encode_a(a)
        if len(a_parts) + len(b_parts) == 2:
            return self._product(weight, a_parts[0], b_parts[0], shape, out, bias)
        by_start: dict[int, list[OperandPart]] = {}
        for part in a_parts:
            by_start.setdefault(part[1], []).append(part)
        total = scratch = None
        for b_part in b_parts:
            for a_part in by_start[b_part[1]]:
                if scratch is None or scratch is total:
                    scratch = empty(shape, self._dtype)
                term = self._product(weight, a_part, b_part, shape, scratch, None)
                total = term if total is None else added(total, term)
        assert total is not None
        return scaled(total, None, None, self._precise, bias)

    def _product(
        self,
        weight: DeviceWeight,
        x: OperandPart,
        y: OperandPart,
        shape: Shape,
        c: Array | None,
        bias: Array | None,
    ) -> Array:
        """The product of two parts. `c` may be written to, if it is of a suitable type."""
        a, _, a_scales, a_offsets = x
        b, _, b_scales, b_offsets = y
        if self._in_float32 and type(b) is WeightHandle and b.scales and a_offsets is None:
            if c is None or c.dtype is not _FLOAT32:
                c = empty(shape, _FLOAT32)
            scales = not (a_scales is b_scales is bias is None)
            if scales and b.multiply_scaled(a, a_scales, b_scales, bias, c):
                return c
        if c is None or c.dtype is not self._dtype:
            c = empty(shape, self._dtype)
        weight.multiply(self.mode, a if c.ndim == 2 else broadcast(a, c.shape[:-2]), b, c)
        if a_offsets is not None or b_offsets is not None:
            totals = None if a_offsets is None else weight.totals(self.mode, b, a.shape[-1])
            c = shifted(c, a, a_offsets, b_offsets, totals)
        return scaled(c, a_scales, b_scales, self._precise, bias)
