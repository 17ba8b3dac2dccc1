"""What `npumat selftest` runs on a device, inside a child process."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

import npumat
from npumat._devices import first_use
from npumat._devices.guard import Guard
from npumat._dtypes import Array, by_name, is_float
from npumat.backend import Mode
from npumat.testing import assert_product

#: Ragged, one row, and large enough for several tiles on every device.
SHAPES = ((1, 33, 7), (17, 192, 130), (70, 1056, 96))
#: For real devices only. A Battlemage card was reported right at 64 x 64 and wrong at this size.
LARGE_SHAPE = (512, 512, 512)
#: Those of AWQ and GPTQ. Vendors have kernels of their own for these, when there are few rows.
GROUP_SIZES = (64, 128)
_OPERATIONS = {
    "grouped": first_use.check_experts,
    "grouped backward": first_use.check_backward,
    "cross": first_use.check_cross,
    "matrix_diag": first_use.check_matrix_diag,
}
Result = dict[str, Any]


def device_names() -> list[str]:
    return [device.name for device in npumat.devices()]


def run_checks(name: str, start: int) -> Iterator[Result]:
    """First the device's facts and the names of its checks; then their results from `start` on."""
    try:
        device = npumat.device(name)
    except npumat.Error as error:
        yield {"unavailable": str(error)}
        return
    guard = device._connection
    shapes = SHAPES if device.emulated else (*SHAPES, LARGE_SHAPE)
    checks: dict[str, Callable[[], Result]] = {
        str(mode): partial(_check_mode, guard, mode, shapes) for mode in guard.modes
    }
    for operation, check in _OPERATIONS.items():
        for dtype in ("float16", "float32"):
            checks[f"{operation} in {dtype}"] = partial(_check_operation, guard, check, dtype)
    facts = {**guard.call(guard.backend.describe), "emulated": device.emulated}
    yield {"facts": facts, "checks": list(checks)}
    for run in list(checks.values())[start:]:
        try:
            yield run()
        except npumat.Error as error:
            yield {"status": "error", "detail": str(error)}


def _check_operation(guard: Guard, check: Callable[..., bool], dtype: str) -> Result:
    try:
        right = check(guard, by_name(dtype))
    except npumat.UnsupportedError:
        return {"status": "absent"}
    return {"status": "pass"} if right else {"status": "wrong", "detail": "differs from NumPy"}


def _check_mode(guard: Guard, mode: Mode, shapes: Sequence[tuple[int, int, int]]) -> Result:
    verdicts = {
        shape: first_use.check_product(guard, mode, *shape) for shape in guard.backend.check_shapes
    }
    for shape in shapes:
        with suppress(npumat.UnsupportedError):  # the lowering takes another route for such a shape
            verdicts[shape] = first_use.check_product(guard, mode, *shape)
    if wrong := ["x".join(map(str, shape)) for shape, right in verdicts.items() if not right]:
        return {"status": "wrong", "detail": f"differs from NumPy at {', '.join(wrong)}"}
    for size in GROUP_SIZES if mode.b == "affine_int4" and is_float(mode.a) else ():
        with suppress(npumat.UnsupportedError):  # a device need not take every kind of group
            if not _decodes_groups(guard, mode, size):
                return {"status": "wrong", "detail": f"differs from NumPy in groups of {size}"}
    with suppress(npumat.UnsupportedError):  # a backend need not take batches
        if not first_use.check_batch(guard, mode):
            return {"status": "wrong", "detail": "differs from NumPy on a batch"}
    if not (is_float(mode.a) and is_float(mode.b) and mode.c == "float32"):
        return {"status": "pass"}

    def multiply(a: Any, b: Any) -> Array:
        return first_use.multiply(guard, mode, _as_type(a, mode.a), _as_type(b, mode.b))

    rng = np.random.default_rng(0)
    a = _as_type(rng.standard_normal((4, 4096)), mode.a)
    b = _as_type(rng.standard_normal((4096, 32)), mode.b)
    c = multiply(a, b)
    try:
        assert_product(c, a, b)
    except AssertionError as error:
        return {"status": "wrong", "detail": f"on fractions, {error}"}
    try:
        sums = multiply([[np.nan, 1], [np.inf, 1], [1, 1]], [[1], [1]])[:, 0]
    except npumat.UnsupportedError:  # a chip that saturates
        non_finite = {"nan": "refused", "inf": "refused"}
    else:
        if np.isfinite(sums).tolist() != [False, False, True]:
            detail = f"NaN + 1, inf + 1 and 1 + 1 came out as {', '.join(map(str, sums))}"
            return {"status": "wrong", "detail": detail}
        non_finite = {"nan": "kept", "inf": "kept" if np.isinf(sums[1]) else "read as nan"}
    if measure := getattr(guard.backend, "measure_non_finite", None):  # under a host's repairs
        non_finite = guard.call(measure)
    a, b = a.astype(np.float64), b.astype(np.float64)
    measured = {
        "subnormals": _subnormals(multiply, mode.a),
        "rounding": _rounding(multiply),
        **non_finite,
        # At K=4096, in units of 2^-24 of the sum of the terms' sizes.
        "summation_error": round(float(np.max(abs(c - a @ b) / (abs(a) @ abs(b)))) * 2**24, 2),
    }
    return {"status": "pass", "measured": measured}


def _decodes_groups(guard: Guard, mode: Mode, size: int) -> bool:
    """Whether two rows times int4 groups come out exact, or within 2% for compute="fast"."""
    k, n = 2 * size, 64
    a, codes = first_use.pattern(2, k, 4, 1), first_use.pattern(k, n, 4, 2)
    zero_points = first_use.pattern(2, n, 2, 3)
    scales = (2.0 ** first_use.pattern(2, n, 1, 4)).astype(np.float16)
    fast = "fast" in mode.strategies
    if not fast:
        # Each group has an outlier that meets a weight of zero. It spoils the sums only if the
        # kernel rounds a group of activations to the scale of their largest.
        a[:, ::size], codes[::size] = 1024, zero_points
    b = npumat.AffineArray(codes, scales, zero_points, format="int4", axis=0, group_size=size)
    c = first_use.multiply(guard, mode, _as_type(a, mode.a), b).astype(np.float64)
    expected = _as_type(a @ b.dequantize(np.float64), mode.c).astype(np.float64)
    return bool(np.linalg.norm(c - expected) <= (0.02 * np.linalg.norm(expected) if fast else 0))


def _as_type(values: Any, type_name: str) -> Array:
    return np.asarray(values, np.float64).astype(by_name(type_name))


def _subnormals(multiply: Callable[[Any, Any], Array], type_name: str) -> str:
    tiny = 2.0**-20 if type_name == "float16" else 2.0**-130
    return "kept" if multiply([[tiny]], [[1024]])[0, 0] == tiny * 1024 else "flushed"


def _rounding(multiply: Callable[[Any, Any], Array]) -> str:
    """How 2^24 + 1 and 2^24 + 3, each halfway between two float32 values, come out."""
    sums = multiply([[4096, 1], [4096, 3]], [[4096], [1]])[:, 0].astype(np.float64) - 2**24
    known = {(0, 4): "ties to even", (0, 2): "towards zero", (2, 4): "away from zero"}
    return known.get(tuple(sums.tolist()), f"other ({sums.tolist()})")
