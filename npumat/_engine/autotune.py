"""strategy="autotune": times a device's routes on the caller's operands, once for each shape."""

from __future__ import annotations

import time
from functools import partial

import numpy as np

from npumat._dtypes import Array
from npumat._engine.executable import Executable
from npumat._engine.plan import Signature
from npumat._engine.weight import DeviceWeight
from npumat._errors import AbsentError, DeviceError, UnsupportedError
from npumat._lowering.operand_types import Matrix
from npumat._lowering.routes import Request
from npumat._quant import decode_rows
from npumat._quant.packing import row_blocks
from npumat.backend import QuantizedRows

_ROUNDS = 3
_HOPELESS = 4  # times the best so far: not worth another round
_MOST_REMEMBERED = 1024


def fastest(
    weight: DeviceWeight, signature: Signature, executables: list[Executable], a: Matrix
) -> Executable:
    """The quickest. Numbers of rows share a verdict up to the next power of two."""
    if len(weight.shape) > 2:
        raise AbsentError
    tuned = weight.connection.tuned
    kind = (weight.kind(), signature.request.b)
    key = (kind, signature, (a.shape[0] - 1).bit_length())
    winner: Executable | None = tuned.get(key)
    if winner is None or not _accepts(winner, weight, signature.request, a):
        winners = [won for (other, *_), won in list(tuned.items()) if other == kind]
        winner = _race(weight, signature.request, executables, a, winners)
        if len(tuned) >= _MOST_REMEMBERED:
            tuned.clear()
        tuned[key] = winner
    return winner


def _accepts(executable: Executable, weight: DeviceWeight, request: Request, a: Matrix) -> bool:
    """Whether a remembered route takes these values too. Only quantised ones can be refused."""
    try:
        if request.a.quantized or request.b.quantized:
            weight.check(executable)
            executable.encode_a(a)
    except UnsupportedError:
        return False
    return True


def _race(
    weight: DeviceWeight,
    request: Request,
    executables: list[Executable],
    a: Matrix,
    winners: list[Executable],
) -> Executable:
    """Time each one. A loser's form of B is freed at once, unless an earlier winner has it too."""
    times: dict[Executable, float] = {}
    refusals = []
    reference: tuple[Executable, Array] | None = None
    tolerance = _tolerance(a, weight.source(), request)
    for executable in executables:
        run = partial(executable.sums, weight, a, None, None)
        try:
            weight.connection.require_mode(executable.mode)
            sums = run()  # loads the weight, so it is not timed
        except UnsupportedError as error:
            refusals.append(str(error))
            continue
        reference = reference or (executable, sums)
        if not _agree(sums, reference[1], tolerance):
            detail = f"{executable.mode} disagrees with {reference[0].mode}"
            raise DeviceError("autotune", None, detail)
        best = min(times.values(), default=np.inf)
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            run()
            times[executable] = min(times.get(executable, np.inf), time.perf_counter() - start)
            if times[executable] > _HOPELESS * best:
                break
        weight.keep_only([min(times, key=times.__getitem__), *winners])
    if not times:
        raise UnsupportedError("; ".join(dict.fromkeys(refusals)))
    return min(times, key=times.__getitem__)


def _tolerance(a: Matrix, b: Matrix, request: Request) -> Array:
    """How far right answers may differ. The rows' norms bound the sum of the terms' sizes."""
    rounded = request.a.quantized or request.b.quantized or request.final
    relative = (a.shape[1] + 2) * 2.0**-22 + (2.0**-7 if rounded else 0) + 2.0**-5 * request.fast
    with np.errstate(all="ignore"):
        bound: Array = relative * np.multiply.outer(_norms(a), _norms(b)) + 2.0**-24
    return bound


def _norms(x: Matrix) -> Array:
    norms = np.empty(x.shape[0])
    for block in row_blocks(x.shape):
        values = decode_rows(x.select(block)) if isinstance(x, QuantizedRows) else x[block]
        wide = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
        norms[block] = np.linalg.norm(wide, axis=1)
    return norms


def _agree(x: Array, y: Array, tolerance: Array) -> bool:
    if x.dtype.kind == "i":
        return bool(np.array_equal(x, y))
    with np.errstate(all="ignore"):
        gap = np.abs(np.subtract(x, y, dtype=np.complex128 if x.dtype.kind == "c" else np.float64))
        return not np.any(np.isfinite(gap) & (gap > tolerance))
