"""`matmul` and `explain`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from npumat import _arguments as arguments
from npumat._arguments import Options, check_out, operand
from npumat._devices.connection import Connection
from npumat._devices.device import Device
from npumat._devices.registry import DeviceLike, choose, parse
from npumat._dtypes import Array, DType
from npumat._engine.plan import Call, plan
from npumat._engine.run import outline, run
from npumat._engine.weight import DeviceWeight
from npumat._lowering.batches import reshape_rows, weight_rows
from npumat._lowering.epilogue import Epilogue, check_wide_sums, reach
from npumat._lowering.operand_types import Matrix
from npumat._lowering.precision import apply_compute


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    out: Array | None = None,
    out_dtype: Any = None,
    compute: str | None = None,
    strategy: str = "auto",
    device: DeviceLike = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
) -> Array:
    """`a @ b + bias`, with the shapes of np.matmul, on the first listed device that can do it.

    The operands may be arrays of any kind, or quantised arrays. Integers of up to 8 bits give
    exact int32; floats are summed in float32 (float64 if an operand is) and rounded once, to
    `out_dtype` if given. `compute` ("fast", "float16" or "int8") allows rounding the inputs.
    `out_scale` and `out_zero_point` requantise the result to int8.
    """
    options = arguments.options(bias, out_dtype, compute, strategy, out_scale, out_zero_point)
    return choose(parse(device), _multiply, _check(a, b, options, out))[0]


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


def _multiply(connection: Connection, job: _Job) -> Array:
    a, b, call, epilogue, out = job
    return run(DeviceWeight(connection, b), a, call, epilogue, out)


def _outline(connection: Connection, job: _Job) -> tuple[str, int]:
    a, b, call, *_ = job
    return outline(DeviceWeight(connection, b), a, call)


class Plan(NamedTuple):
    """Where and how `matmul` would run."""

    device: Device
    strategy: str
    #: The device's primitive product, and what the host does around it.
    route: str
    #: Why each earlier device of the list was passed over.
    skipped: Mapping[str, str]
    out_dtype: DType
    #: What b takes in the form that the device gets, before padding.
    weight_bytes: int

    def __str__(self) -> str:
        lines = {
            "device": f"{self.device}{' (emulated)' if self.device.emulated else ''}",
            "strategy": self.strategy,
            "route": self.route,
            "result": str(self.out_dtype),
            "weight": f"{self.weight_bytes:,} bytes",
        }
        skips = [("skipped", f"{name}: {reason}") for name, reason in self.skipped.items()]
        return "\n".join(f"{label:9}{text}" for label, text in [*lines.items(), *skips])


Plan.__module__ = "npumat"  # what its pickles name


def explain(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    out: Array | None = None,
    out_dtype: Any = None,
    compute: str | None = None,
    strategy: str = "auto",
    device: DeviceLike = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
) -> Plan:
    """The plan that `matmul` would follow with these arguments, or the error that it would raise.

    Only first-use checks and autotune's timings run on a device.
    """
    options = arguments.options(bias, out_dtype, compute, strategy, out_scale, out_zero_point)
    job = _check(a, b, options, out)
    (route, size), chosen, skipped = choose(parse(device), _outline, job)
    if compute not in (None, "fast"):  # whose route says what it rounds
        route += f'; inputs rounded as compute="{compute}" allows'
    return Plan(chosen, strategy, route, skipped, job[2].signature.dtype, size)
