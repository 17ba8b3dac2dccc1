"""Runs a planned product on the device of its weight, or says how it would."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from npumat._dtypes import Array
from npumat._engine.executable import Executable
from npumat._engine.plan import Call, Signature
from npumat._engine.select import attempt
from npumat._engine.weight import DeviceWeight
from npumat._errors import AbsentError, UnsupportedError
from npumat._kernels.elementwise import convert
from npumat._lowering.batches import broadcast, fold, matrices, unfold
from npumat._lowering.epilogue import NO_EPILOGUE, Epilogue, finish
from npumat._lowering.operand_types import Matrix
from npumat._lowering.parts import nbytes
from npumat._lowering.routes import describe
from npumat._lowering.slicing import COLUMNS, ROWS, cut
from npumat._lowering.sums import added, scaled

T = TypeVar("T")
_FLOAT32 = np.dtype(np.float32)
#: Copying a result of up to this many elements to `out` is quicker than testing for overlap.
_SMALL_OUT = 2**14


def run(
    weight: DeviceWeight, a: Matrix, call: Call, epilogue: Epilogue, out: Array | None
) -> Array:
    """The result, as np.matmul gives it: in `out`, which may overlap the operands, or new."""
    signature, folding, transposed = call.signature, call.folding, call.transposed
    fused = direct = None
    if folding:
        a = fold(a, folding)
    if call.fused:
        fused, epilogue = epilogue, NO_EPILOGUE
    if out is not None and out.size > _SMALL_OUT and _takes_sums(out, call, a, weight.borrowed):
        direct = np.asarray(out).reshape(folding.sums if folding else out.shape)
    try:
        if call.empty:
            weight.connection.require_route(signature.request)  # it is refused like any other
            sums = np.zeros(folding.sums if folding else call.shape, signature.sums)
        elif transposed and (flipped := _swap(Executable.sums, weight, transposed, a)) is not None:
            sums = scaled(np.ascontiguousarray(flipped.T), None, None, fused, _FLOAT32)
        elif weight.segments:
            sums = _segment_by_segment(weight, a, signature, direct, fused)
        else:
            sums = attempt(Executable.sums, weight, signature, a, direct, fused)
    except AbsentError:
        sums = _matrix_by_matrix(weight, a, signature, fused)
    if out is not None:
        place = np.asarray(out)
        sums = place if sums is direct else unfold(sums, folding, call.shape) if folding else sums
        finish(sums, signature.dtype, epilogue, place, signature.exact)
        return out
    if folding:
        sums = unfold(sums, folding, call.shape)
    if epilogue is not NO_EPILOGUE or sums.dtype is not signature.dtype:
        sums = finish(sums, signature.dtype, epilogue, None, signature.exact)
    return sums if call.shape else sums[()]  # type: ignore[return-value, unused-ignore]


def _swap(
    use: Callable[..., T], weight: DeviceWeight, transposed: Signature, a: Matrix
) -> T | None:
    """`attempt` with A as the weight, if the device gains by that and does not refuse."""
    connection = weight.connection
    if connection.backend.reads_in_place:
        with suppress(UnsupportedError):
            return attempt(use, DeviceWeight(connection, a), transposed, weight.source())
    return None


def _takes_sums(out: Array, call: Call, *operands: Matrix | None) -> bool:
    """Whether the device may write to `out` itself."""
    if call.signature.precise or (call.folding and call.folding.order):
        return False
    arrays = [y for x in operands for y in (x if isinstance(x, tuple) else [x])]
    overlap = any(isinstance(x, np.ndarray) and np.may_share_memory(out, x) for x in arrays)
    return out.flags.c_contiguous and out.flags.aligned and not overlap


def _sums(
    weight: DeviceWeight, a: Matrix, signature: Signature, out: Array | None, fused: Epilogue | None
) -> Array:
    try:
        return attempt(Executable.sums, weight, signature, a, out, fused)
    except AbsentError:
        return _matrix_by_matrix(weight, a, signature, fused)


def _gathered(weight: DeviceWeight, a: Matrix, signature: Signature) -> Array:
    """Room for sums that come in pieces, in a type that loses nothing of any."""
    name = signature.sums
    if name == "int32" and signature.dtype != np.int32:
        name = "int64"
    elif name == "float32" and signature.precise:
        name = "float64"
    return np.empty((*weight.shape[:-2], a.shape[-2], weight.shape[-2]), name)


def _store(part: Array, place: Array) -> None:
    if part is not place:
        convert(part, place.dtype, place)


def _matrix_by_matrix(
    weight: DeviceWeight, a: Matrix, signature: Signature, fused: Epilogue | None
) -> Array:
    """The sums of a batch, on a device that has no batched product for it."""
    sums = _gathered(weight, a, signature)
    places = sums.reshape(-1, *sums.shape[-2:])
    for (each, rows), place in zip(_pairs(weight, a), places, strict=True):
        _store(attempt(Executable.sums, each, signature, rows, place, fused), place)
    return sums


def _segment_by_segment(
    weight: Any, a: Matrix, signature: Signature, out: Array | None, fused: Epilogue | None
) -> Array:
    """The sums of a GrowingWeight: its segments' side by side, or added up."""
    segments, start = weight.segments, 0
    if len(segments) == 1:
        sums = _sums(segments[0], a, signature, out, fused)
    elif weight.axis == COLUMNS:
        sums, n = _gathered(weight, a, signature), weight.shape[COLUMNS]
        for segment in segments:
            stop = start + segment.shape[COLUMNS]
            place, own = sums[..., start:stop], fused and fused.of_columns(n, start, stop)
            direct = place if place.flags.c_contiguous else None
            _store(_sums(segment, a, signature, direct, own), place)
            start = stop
    else:
        partial_sums = signature.of_partial_sums()
        # Scales of A that span segments, or a device that rounds its sums, need B in one piece.
        if signature.request.a.quantized or not weight.connection.has_route(partial_sums.request):
            return _sums(DeviceWeight(weight.connection, weight.source()), a, signature, out, fused)
        total = None
        for segment in segments:
            rows = cut(a, ROWS, start, start + segment.shape[ROWS])
            part = _sums(segment, rows, partial_sums, None, None)
            total = part if total is None else added(total, part)
            start += segment.shape[ROWS]
        assert total is not None
        sums = scaled(total, None, None, fused, _FLOAT32)
    weight.likely = signature
    return sums


def _pairs(weight: DeviceWeight, a: Matrix) -> Iterator[tuple[DeviceWeight, Matrix]]:
    return zip(weight.matrices(), matrices(broadcast(a, weight.shape[:-2])), strict=True)


def outline(weight: DeviceWeight, a: Matrix, call: Call) -> tuple[str, int]:
    """What `run` would do, in words, and the bytes of the weight in that form."""
    if call.empty:
        weight.connection.require_route(call.signature.request)
        return "nothing to multiply", 0
    a = fold(a, call.folding) if call.folding else a
    if call.transposed:
        use = partial(_outline, call.transposed, "ba")
        if flipped := _swap(use, weight, call.transposed, a):
            return f"{flipped[0]}; run as b.T @ a.T", flipped[1]
    use, found = partial(_outline, call.signature, "ab"), []
    for segment in weight.segments or [weight]:
        try:
            found.append(attempt(use, segment, call.signature, _stretch_for(segment, a)))
        except AbsentError:
            pairs = _pairs(segment, _stretch_for(segment, a))
            found += [attempt(use, each, call.signature, rows) for each, rows in pairs]
    return " | ".join(dict.fromkeys(text for text, _ in found)), sum(size for _, size in found)


def _stretch_for(segment: DeviceWeight, a: Matrix) -> Matrix:
    """An A that suits a segment of B's rows, for autotune to time."""
    return a[..., : segment.shape[ROWS]] if isinstance(a, np.ndarray) else a


def _outline(
    signature: Signature,
    names: str,
    executable: Executable,
    weight: DeviceWeight,
    a: Matrix,
    *_: Any,
) -> tuple[str, int]:
    mode, b_parts, a_parts = executable.mode, weight.check(executable), executable.encode_a(a)
    parts, target = (b_parts, mode.b) if names == "ab" else (a_parts, mode.a)
    terms = sum(start == 0 for _, start, *_ in b_parts)
    text = describe(signature.request, executable.route, terms, names)
    if signature.unrounded and not weight.repays_rounding(signature, a):
        subject = "b" if weight.kept else "this call alone"
        text += f'; {subject} is too small for compute="fast" to pay'
    return text, sum(nbytes(matrix, target) for matrix, *_ in parts)
