"""`matmul` and `explain`."""

from __future__ import annotations

from typing import Any, TypeAlias

from npumat import _arguments as arguments
from npumat._arguments import Options, check_out, operand
from npumat._devices.connection import Connection
from npumat._devices.names import DeviceLike, parse
from npumat._devices.registry import choose
from npumat._dtypes import Array
from npumat._engine.estimate import Work
from npumat._engine.observation import observed, observers
from npumat._engine.plan import Call, plan
from npumat._engine.ranking import ranking_for
from npumat._engine.run import outline, run
from npumat._engine.weight import DeviceWeight
from npumat._lowering.batches import reshape_rows, weight_rows
from npumat._lowering.epilogue import Epilogue, check_wide_sums, reach
from npumat._lowering.operand_types import Matrix
from npumat._lowering.precision import apply_compute
from npumat._ops.numpy_calls import Layer
from npumat._ops.plans import Plan, explained


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    out: Array | None = None,
    out_dtype: Any = None,
    compute: Any = None,
    strategy: str = "auto",
    device: DeviceLike = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    activation: str | None = None,
) -> Array:
    """`activation(a @ b + bias)`, shaped as by np.matmul, on the first listed device that can.

    The operands may be arrays of any kind, or quantised arrays. Integers of up to 8 bits give
    exact int32; floats are summed in float32 (float64 if an operand is) and rounded once, to
    `out_dtype` if given. `compute` ("fast", "float16" or "int8") allows rounding the inputs.
    `out_scale` and `out_zero_point` requantise the result to int8. `b` may be a prepared weight.
    """
    given = bias, out_dtype, compute, strategy, out_scale, out_zero_point, activation
    if isinstance(b, Layer):
        return b._matmul(a, out, _keywords(given, device))
    options, choice = arguments.options(*given), parse(device)
    job = _check(a, b, options, out)
    if type(choice) is tuple:
        found = choose(choice, _multiply, job)
    else:
        found = ranking_for(choice, _work(job)).choose(_multiply, job)
    return observed(found, choice, _work(job)) if observers else found[0]


def _keywords(given: tuple[Any, ...], device: DeviceLike) -> dict[str, Any]:
    """Those that are not at their defaults."""
    keywords = dict(zip(arguments.KEYWORDS, given, strict=True), device=device)
    if keywords["strategy"] == "auto":
        del keywords["strategy"]
    return {name: value for name, value in keywords.items() if value is not None}


#: A, B as the engine takes it, the plan, the epilogue and `out`.
_Job: TypeAlias = "tuple[Matrix, Matrix, Call, Epilogue, Array | None]"


def _check(a: Any, b: Any, options: Options, out: Array | None) -> _Job:
    types, integers, out_type = options.types, options.integers, None
    if out is not None:
        out_type, integers = check_out(out, types)
    a, a_type, a_shape = operand(a, "a", False, integers)
    b, b_type, b_shape = operand(b, "b", True, integers)
    call = plan(b_type, b_shape, types, a_type, a_shape, out_type)
    if call.wide:
        check_wide_sums(a, reach(b, b_type), options.epilogue.bias)
    if types.compute:
        b = apply_compute(b, b_type, types.compute, "b")
    if len(b_shape) != 2:
        b = reshape_rows(b, weight_rows(b_shape))
    return a, b, call, options.epilogue, out


def _work(job: _Job) -> Work:
    _, b, call, *_ = job
    return Work(call.signature, b.shape, call.rows, False)


def _multiply(connection: Connection, job: _Job) -> Array:
    a, b, call, epilogue, out = job
    return run(DeviceWeight(connection, b), a, call, epilogue, out)


def _outline(connection: Connection, job: _Job) -> tuple[str, int]:
    a, b, call, *_ = job
    return outline(DeviceWeight(connection, b), a, call)


def explain(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    out: Array | None = None,
    out_dtype: Any = None,
    compute: Any = None,
    strategy: str = "auto",
    device: DeviceLike = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    activation: str | None = None,
) -> Plan:
    """The plan that `matmul` would follow with these arguments, or the error that it would raise.

    Only first-use checks and autotune's timings run on a device.
    """
    given = bias, out_dtype, compute, strategy, out_scale, out_zero_point, activation
    if isinstance(b, Layer):
        found: Plan = b._explain(a, out, _keywords(given, device))
        return found
    options, choice = arguments.options(*given), parse(device)
    job = _check(a, b, options, out)
    return explained(ranking_for(choice, _work(job)), _outline, job, job[2], options.types)
