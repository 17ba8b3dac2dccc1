"""One route, ready to run: encode A, multiply each part by B's, and add the products up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numpy import empty

from npumat._dtypes import Array, DType, by_name
from npumat._engine.plan import Signature
from npumat._lowering.batches import Shape, broadcast
from npumat._lowering.epilogue import Epilogue
from npumat._lowering.operand_types import Matrix
from npumat._lowering.parts import OperandPart, activation_encoder, encoder
from npumat._lowering.routes import Route
from npumat._lowering.sums import added, scaled, shifted
from npumat._quant.formats import BY_OPERAND

if TYPE_CHECKING:
    from npumat._engine.weight import DeviceWeight

_FLOAT32, _FLOAT64 = by_name("float32"), by_name("float64")
#: Up to this many sums stay in the cache until a second pass finishes them.
_CACHED_SUMS = 2**14


class Executable:
    """All that a device need decide only once for a signature and a route."""

    def __init__(self, signature: Signature, route: Route, on_host: bool) -> None:
        """`on_host` says that the device's sums are already in the CPU's cache."""
        self.route, self.mode = route, route.mode
        given, compute = signature.given, signature.compute
        self.encode_a = activation_encoder(route, given, compute, signature.name, signature.long)
        self.encode_b = encoder(route, "b")
        #: Routes with the same one hand B to the device in the same form.
        self.weight_form = repr((route.mode, route.b, route.run))
        #: Whether its mode has passed the first-use check.
        self.verified = False
        self._dtype = by_name(route.mode.c)
        #: The type of the scaled sums: if an epilogue is still to come, and if nothing is.
        self._wide = _FLOAT64 if signature.precise else _FLOAT32
        halves = signature.dtype.itemsize == 2 and signature.sums == "float32"
        self._final = signature.dtype if halves else self._wide
        self._has_epilogue = signature.has_epilogue
        #: Whether scales turn the device's sums into floats, which it may then do itself.
        scales = route.a in ("codes", "rotate") or route.b == "codes" or self.mode.c == "float32"
        arrays = self.mode.a not in BY_OPERAND
        self._fusable = scales and arrays and signature.sums == "float32" and not signature.precise
        #: With no more sums than this, a second pass is quicker than asking the device.
        self._most_unfused = _CACHED_SUMS if on_host else 0
        #: Whether each operand is its own one part, so that there is nothing to encode.
        self._whole = route.a == route.b == "same" and signature.as_given

    def sums(
        self, weight: DeviceWeight, a: Matrix, out: Array | None, fused: Epilogue | None
    ) -> Array:
        """The [..., M, N] sums, through the `fused` epilogue. If that is all, they may be rounded.

        They are in a new array, or in `out` if they could go straight there.
        """
        shape: Shape = weight.shape
        shape = (a.shape[0], shape[0]) if len(shape) == 2 else (*shape[:-2], a.shape[-2], shape[-2])
        dtype = self._wide if self._has_epilogue and fused is None else self._final
        nothing_follows = fused is None and dtype is self._wide
        if self._whole and (nothing_follows or not self._may_fuse(shape)):
            c = out if out is not None and out.dtype is self._dtype else empty(shape, self._dtype)
            weight.multiply_whole(self, a, c)
            return c if fused is None else scaled(c, None, None, fused, dtype, out)
        b_parts, a_parts = weight.parts(self), self.encode_a(a)
        if len(a_parts) + len(b_parts) == 2:
            return self._product(weight, a_parts[0], b_parts[0], shape, out, fused, dtype)
        by_start: dict[int, list[OperandPart]] = {}
        for part in a_parts:
            by_start.setdefault(part[1], []).append(part)
        total = scratch = None
        for b_part in b_parts:
            for a_part in by_start[b_part[1]]:
                if scratch is None or scratch is total:
                    scratch = empty(shape, self._dtype)
                term = self._product(weight, a_part, b_part, shape, scratch, None, self._wide)
                total = term if total is None else added(total, term)
        assert total is not None
        return scaled(total, None, None, fused, dtype, out)

    def _may_fuse(self, shape: Shape) -> bool:
        """Whether the device is asked to scale sums of this shape, and to finish them."""
        return self._fusable and len(shape) == 2 and shape[0] * shape[1] > self._most_unfused

    def _product(
        self,
        weight: DeviceWeight,
        x: OperandPart,
        y: OperandPart,
        shape: Shape,
        out: Array | None,
        fused: Epilogue | None,
        dtype: DType,
    ) -> Array:
        """The product of two parts, scaled as `dtype`. `out` is written to if its type suits."""
        a, _, a_scales, a_offsets = x
        b, _, b_scales, b_offsets = y
        nothing_follows = a_scales is b_scales is None and not fused and dtype is self._wide
        if not nothing_follows and a_offsets is b_offsets is None and self._may_fuse(shape):
            if out is None or out.dtype is not dtype:
                out = empty(shape, dtype)
            if weight.multiply_scaled(self.mode, a, b, (a_scales, b_scales, fused), out):
                return out
        c = out if out is not None and out.dtype is self._dtype else empty(shape, self._dtype)
        weight.multiply(self.mode, a if c.ndim == 2 else broadcast(a, c.shape[:-2]), b, c)
        if a_offsets is not None or b_offsets is not None:
            totals = None if a_offsets is None else weight.totals(self.mode, b, a.shape[-1])
            c = shifted(c, a, a_offsets, b_offsets, totals)
        return c if nothing_follows else scaled(c, a_scales, b_scales, fused, dtype, out)
