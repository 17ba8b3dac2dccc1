"""Compares a result with the exact product, at the tolerance that npumat promises."""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat._arguments import compute_name, default_compute, operand
from npumat._arrays import as_array
from npumat._dtypes import Array, integer_range
from npumat._lowering.operand_types import Matrix, sum_type
from npumat._lowering.precision import apply_compute, type_after_compute
from npumat._quant import decode_rows
from npumat._quant.formats import ELEMENTS
from npumat.backend import QuantizedRows

__all__ = ["assert_product"]

# The relative error of one rounding, and the absolute error among subnormals.
_ROUNDING = {
    "float16": (2.0**-11, 2.0**-25),
    "bfloat16": (2.0**-8, 2.0**-134),
    "float32": (2.0**-24, 2.0**-150),
    "complex64": (2.0**-22, 2.0**-149),
    "float64": (2.0**-52, 0.0),  # twice: the reference is float64 too
    "complex128": (2.0**-50, 0.0),
}
_FAST_RMS = 0.02


def assert_product(result: Any, a: Any, b: Any, *, bias: Any = None, compute: Any = None) -> None:
    """Assert that `result` is `a @ b + bias`, as `matmul` with this `compute` may give it.

    Integers must be exact. Floats get the worst-case error of K additions in the type of the
    sums, one rounding to the result's type, and what decoding a quantised operand may lose.
    Where the exact product is NaN or inf, the result must be one of them too.

    With "fast", the error may be 2% of the sums' typical size in RMS, and 16% in any one.
    """
    __tracebackhide__ = True
    got = as_array(result, "result")
    compute = default_compute.get() if compute is None else compute_name(compute)
    integers = got.dtype.kind in "iu"
    left, a_type, _ = operand(a, "a", False, integers)
    right, b_type, _ = operand(b, "b", True, integers)
    sums = sum_type(type_after_compute(a_type, compute), type_after_compute(b_type, compute))
    left, right = (
        apply_compute(left, a_type, compute, "a"),
        apply_compute(right, b_type, compute, "b"),
    )
    exact = integer_range(got.dtype.name) and integer_range(sums)
    wide = "int64" if exact else "complex128" if sums.startswith("complex") else "float64"
    x, y = _values(left, wide), _values(right, wide)
    y = y.swapaxes(-1, -2) if y.ndim > 1 else y
    addend = np.zeros((), wide) if bias is None else as_array(bias, "bias").astype(wide)
    with np.errstate(all="ignore"):
        expected = np.asarray(x @ y + addend)
        if got.shape != expected.shape:
            raise AssertionError(f"the result has shape {got.shape}, not {expected.shape}")
        if exact:
            allowed = np.zeros(expected.shape)
            wrong = got != (expected != 0 if got.dtype == bool else expected)
        else:
            relative = _decoding(left, compute, False) + _decoding(right, compute, True)
            step, floor = _ROUNDING.get(sums, (2.0**-52, 0.0))
            relative += (x.shape[-1] + 4) * step
            slack = relative * (np.abs(x) @ np.abs(y) + np.abs(addend)) + x.shape[-1] * floor
            allowed, wrong = _compare(got, expected, slack)
            if compute == "fast" and not (a_type.is_integer and b_type.is_integer):
                typical = _typical(x, y)
                excess = np.maximum(np.abs(got.astype(wide) - expected) - allowed, 0) / typical
                allowed, wrong = _compare(got, expected, slack + 8 * _FAST_RMS * typical)
                if not wrong.any():
                    _assert_rms(np.asarray(excess))
    if wrong.any():
        at = tuple(map(int, np.argwhere(np.atleast_1d(wrong))[0]))[: got.ndim]
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are wrong; at {at} the result is {got[at]}, "
            f"not {expected[at]} +- {allowed[at]:.3g}"
        )


def _typical(x: Array, y: Array) -> Array:
    """The size of each sum if its terms had random signs, and if they were shuffled too."""
    x, y, k = x * x, y * y, max(x.shape[-1], 1)
    shuffled = (x.sum(axis=-1, keepdims=True) / k) @ y.sum(axis=max(y.ndim - 2, 0), keepdims=True)
    return np.asarray(np.sqrt(np.maximum(x @ y, shuffled)))


def _assert_rms(errors: Array) -> None:
    __tracebackhide__ = True
    errors = errors[np.isfinite(errors)]
    count = max(errors.size, 1)
    rms = float(np.linalg.norm(errors)) / count**0.5
    if rms > _FAST_RMS * (1 + 4 / count**0.5):  # few errors are a poor sample
        raise AssertionError(f'the RMS error is {rms:.1%}, and compute="fast" allows 2%')


def _values(x: Matrix, wide: str) -> Array:
    values = decode_rows(x, np.dtype("float64")) if isinstance(x, QuantizedRows) else x
    return values.astype(wide)


def _decoding(x: Matrix, compute: str | None, is_weight: bool) -> float:
    """The relative error that dequantising may add."""
    if not isinstance(x, QuantizedRows):
        return 0.0
    error = 2.0**-10 if compute == "float16" else 2.0**-21
    if is_weight and x.format not in ELEMENTS:
        error += _ROUNDING[x.scales.dtype.name][0]
    return error


def _compare(got: Array, expected: Array, slack: Array) -> tuple[Array, Array]:
    step, floor = _ROUNDING.get(got.dtype.name, (0.0, 0.0))
    allowed = np.asarray(slack + step * (np.abs(expected) + slack) + floor)
    values = got.astype(np.result_type(expected.dtype, got.dtype if got.dtype.kind == "c" else "f"))
    close = np.abs(values - expected) <= allowed
    overflows = ~np.isfinite(np.asarray(np.abs(expected) + slack).astype(got.dtype))
    return allowed, ~np.where(np.isfinite(values), close & np.isfinite(expected), overflows)
