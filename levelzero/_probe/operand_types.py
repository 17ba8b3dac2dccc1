"""Which operand types go together in one instruction.

A driver lists input and output types apart. The legal pairs are those of the DPAS page of Intel's
vISA manual and, for BDPAS, of its compiler's built-ins. Other 4- and 8-bit pairs are unknown.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from npumat._ffi.fork import NoFork

if TYPE_CHECKING:
    from levelzero._records import DotProduct

INTEGERS = ("int8", "int4", "int2")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
FLOAT4 = ("float4_e2m1fn", "float4_e3m0")
INPUTS = (*INTEGERS, "tf32", "float16", "bfloat16", *FLOAT8, *FLOAT4)
OUTPUTS = ("int32", "float32", "float16", "bfloat16")
SCALES = ("uint8", "ue5m3", "ue4m3")

# Intel's spellings. Its uint8 scale is the E8M0 exponent of the MX formats.
_ALIASES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "bf8": "float8_e5m2",
    "e2m1": "float4_e2m1fn",
    "e3m0": "float4_e3m0",
    "float8_e8m0fnu": "uint8",
}
# The elements of torch's packed and quantized dtypes.
_TORCH_ELEMENTS = {
    "float4_e2m1fn_x2": "float4_e2m1fn",
    "qint8": "int8",
    "quint8": "uint8",
    "qint32": "int32",
    "quint4x2": "uint4",
    "quint2x4": "uint2",
}


def element_type(value: Any, argument: str) -> str:
    """The name that the records use for a type, given as a name or as a dtype."""
    if value is None:  # which NumPy would take for float64
        raise TypeError(f"{argument} must be a dtype or the name of a type, not None")
    # Whoever holds one of torch's dtypes has imported torch.
    if isinstance(value, getattr(sys.modules.get("torch"), "dtype", ())):
        name = str(value).removeprefix("torch.")
        value = _TORCH_ELEMENTS.get(name, name)
    elif not isinstance(value, str) or value not in (*INPUTS, *OUTPUTS, *SCALES, *_ALIASES):
        with NoFork():
            from npumat._dtypes import as_dtype
        try:
            value = as_dtype(value, argument).name
        except TypeError:
            names = ", ".join(dict.fromkeys((*INPUTS, *OUTPUTS, *SCALES)))
            error = ValueError if isinstance(value, str) else TypeError
            raise error(f"{argument} must be a dtype or one of {names}, not {value!r}") from None
    if value == "float8_e8m0fnu" and argument != "scale":  # as an operand it is no uint8
        return str(value)
    return _ALIASES.get(value, str(value))


def offers(
    name: str, path: DotProduct, a: str, b: str, out: str | None, scale: str | None
) -> bool | None:
    """Whether `path`, which is called `name`, has that product."""
    # Each integer type stands for its signed and its unsigned form.
    a, b = (kind[1:] if kind.startswith("uint") else kind for kind in (a, b))
    # Only the type fields of the extension could show that DP4A takes more than its name says.
    possible = ("int8",) if name == "dp4a" and path.input_types is None else INPUTS
    outputs = (
        all_of([_legal(name, a, b, kind), _is_listed(path.output_types, kind)])
        for kind in (OUTPUTS if out is None else [out])
    )
    return all_of(
        [
            path.supported,
            a in possible and b in possible,
            _is_listed(path.input_types, a),
            _is_listed(path.input_types, b),
            any_of(outputs),
            scale is None
            or (name == "bdpas" and scale in SCALES and _is_listed(path.scale_types, scale)),
        ]
    )


def _legal(name: str, a: str, b: str, out: str) -> bool | None:
    if a in INTEGERS or b in INTEGERS:
        return a in INTEGERS and b in INTEGERS and out == "int32"
    if out not in OUTPUTS or out == "int32":
        return False
    if a in FLOAT8 + FLOAT4 and b in FLOAT8 + FLOAT4:
        alike = a == b or (a in FLOAT8 and b in FLOAT8)
        known = out == "float32" or (out == "bfloat16" and name == "bdpas")
        return True if alike and known else None
    return a == b and out in ("float32", a)


def _is_listed(types: tuple[str, ...] | None, kind: str) -> bool | None:
    return None if types is None else kind in types


def all_of(answers: list[bool | None]) -> bool | None:
    """Three-valued AND, where None is unknown."""
    return False if False in answers else None if None in answers else True


def any_of(answers: Iterable[bool | None]) -> bool | None:
    """Three-valued OR, where None is unknown."""
    seen = set(answers)
    return True if True in seen else None if None in seen else False
