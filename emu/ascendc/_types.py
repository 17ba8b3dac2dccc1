"""The enums and template arguments of the C++ API, and their checks."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np

from emu._cann._elements import E1M2, E2M1, E4M3, E5M2, E8M0
from emu.ascendc._rules import require
from npumat._arrays import expect
from npumat._dtypes import as_dtype

E = TypeVar("E", bound=Enum)

#: The NumPy name of each C++ type.
NUMPY_NAMES = {
    "fp8_e4m3fn_t": E4M3,
    "fp8_e5m2_t": E5M2,
    "fp4x2_e2m1_t": E2M1,
    "fp4x2_e1m2_t": E1M2,
    "fp8_e8m0_t": E8M0,
    "float": "float32",
    "half": "float16",
    "bfloat16_t": "bfloat16",
    "uint8_t": "uint8",
}
_CPP_NAMES = {numpy: cpp for cpp, numpy in NUMPY_NAMES.items()}
FLOAT_TYPES = ("float", "half", "bfloat16_t")
SCALE_TYPE = "fp8_e8m0_t"
_OPERAND_TYPES = tuple(NUMPY_NAMES)[:4]


class TPosition(Enum):
    """Where a tensor is: global memory, the unified buffer (VEC...), or L1 (TSCM)."""

    GM = "GM"
    VECIN = "VECIN"
    VECOUT = "VECOUT"
    VECCALC = "VECCALC"
    TSCM = "TSCM"


class CubeFormat(Enum):
    """Row-major, fractal, or the single row of a matrix-vector product."""

    ND = "ND"
    NZ = "NZ"
    VECTOR = "VECTOR"


class MatrixMadType(IntEnum):
    NORMAL = 0
    HF32 = 1
    MXMODE = 2


class MatrixTraverse(IntEnum):
    """The axis that tiles step along first."""

    NOSET = 0
    FIRSTM = 1
    FIRSTN = 2


GM, VECOUT, TSCM = INPUT_POSITIONS = TPosition.GM, TPosition.VECOUT, TPosition.TSCM
ND, NZ, VECTOR = CubeFormat.ND, CubeFormat.NZ, CubeFormat.VECTOR


def member(kind: type[E], value: Any, argument: str) -> E:
    """An enum's member, also from its name or value."""
    for each in kind:
        if value in (each, each.name, each.value):
            return each
    names = ", ".join(each.name for each in kind)
    raise ValueError(f"{argument} must be a {kind.__name__} ({names}), not {value!r}")


def flag(value: Any, argument: str) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{argument} must be True or False, not {value!r}")
    return bool(value)


def count(value: Any, argument: str, least: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be an integer, not {value!r}") from None
    if number < least:
        raise ValueError(f"{argument} must be at least {least}, not {number}")
    return number


def type_name(dtype: Any) -> str:
    """The C++ name of a type given by that name or as NumPy knows it."""
    if isinstance(dtype, str) and dtype in NUMPY_NAMES:
        return dtype
    name = (
        dtype if isinstance(dtype, str) and dtype in _CPP_NAMES else as_dtype(dtype, "dtype").name
    )
    return _CPP_NAMES.get(name, name)


def is_fp4(dtype: str) -> bool:
    return dtype.startswith("fp4")


def check_product(product: str) -> None:
    expect(product, str, "product")
    known = re.match(r"(?i)(atlas ?350|(emu:)?ascend ?950)(?!\d)", product)
    require(known, "product", f"The product is {product!r}")


class Input(NamedTuple):
    """How one tensor is declared. The kernel's types and the tiling both come down to these."""

    position: TPosition
    format: CubeFormat
    dtype: str
    transposed: bool = False

    @classmethod
    def of(cls, position: Any, format: Any, dtype: Any, transposed: Any = False) -> Input:
        place, form = member(TPosition, position, "position"), member(CubeFormat, format, "format")
        return cls(place, form, type_name(dtype), flag(transposed, "a transpose flag"))

    def __str__(self) -> str:
        return f"{self.dtype}, {self.format.name}, in {self.position.name}"


def check_operand(name: str, operand: Input, scale: Input) -> None:
    """The rules for A or B and its scale."""
    require(operand.dtype in _OPERAND_TYPES, "type", f"{name} is {operand}")
    for what, each, rule in (
        (name, operand, "position"),
        (f"scale{name}", scale, "scale-position"),
    ):
        require(each.position in INPUT_POSITIONS, rule, f"{what} is {each}")
        require(each.position != TSCM or each.format == NZ, "format", f"{what} is {each}")
    if VECTOR in (operand.format, scale.format):
        plain = all(x[:2] == (GM, VECTOR) and not x.transposed for x in (operand, scale))
        require(name == "A" and plain, "vector", f"{name} is {operand}; scale{name} is {scale}")


def check_declarations(inputs: dict[str, Input]) -> None:
    for name in "AB":
        check_operand(name, inputs[name], inputs[f"scale{name}"])
    a, b = inputs["A"].dtype, inputs["B"].dtype
    require(is_fp4(a) == is_fp4(b), "type", f"A is {a} and B is {b}")
    allowed = {"C": ((GM, TPosition.VECIN), (ND, NZ)), "bias": (INPUT_POSITIONS, (ND,))}
    for name, (positions, formats) in allowed.items():
        if each := inputs.get(name):
            require(each.dtype in FLOAT_TYPES, "type", f"{name} is {each}")
            require(each.position in positions, "position", f"{name} is {each}")
            require(each.format in formats, "format", f"{name} is {each}")


class MatmulType:
    """The type of C or of the bias: float, half or bfloat16_t, by name or as a NumPy dtype."""

    def __init__(self, position: TPosition | str, format: CubeFormat | str, dtype: Any) -> None:
        self._input = Input.of(position, format, dtype)
        self.position, self.format, self.dtype, _ = self._input

    def __repr__(self) -> str:
        return f"<MatmulType {self._input}>"


class MatmulTypeWithScale:
    """The type of A or B and of its scale. As in C++, the scale's defaults are the operand's.

    `dtype` is fp8_e4m3fn_t, fp8_e5m2_t, fp4x2_e2m1_t or fp4x2_e1m2_t, by name or as a NumPy dtype.
    """

    def __init__(
        self,
        position: TPosition | str,
        scale_position: TPosition | str,
        format: CubeFormat | str,
        dtype: Any,
        is_trans: bool = False,
        src_pos: TPosition | str = TPosition.GM,
        scale_format: CubeFormat | str | None = None,
        scale_is_trans: bool | None = None,
        scale_src_pos: TPosition | str | None = None,
    ) -> None:
        self._input = Input.of(position, format, dtype, is_trans)
        transposed = is_trans if scale_is_trans is None else scale_is_trans
        self._scale = Input.of(scale_position, scale_format or format, SCALE_TYPE, transposed)
        self.position, self.format, self.dtype, self.is_trans = self._input
        self.scale_position, self.scale_format, _, self.scale_is_trans = self._scale
        self.src_pos = member(TPosition, src_pos, "src_pos")
        self.scale_src_pos = member(TPosition, scale_src_pos or src_pos, "scale_src_pos")
        for source in (self.src_pos, self.scale_src_pos):
            detail = f"Data comes to TSCM from GM or VECOUT, not from {source.name}"
            require(source in (GM, VECOUT), "position", detail)

    def __repr__(self) -> str:
        return f"<MatmulTypeWithScale {self._input}; scale {self._scale}>"


@dataclass(frozen=True)
class MatmulConfig:
    """The template, "Norm" (CFG_NORM) or "MDL" (CFG_MDL), and the dual-master switch."""

    template: str = "Norm"
    enable_mix_dual_master: bool = False

    def __post_init__(self) -> None:
        flag(self.enable_mix_dual_master, "enable_mix_dual_master")
        require(self.template in ("Norm", "MDL"), "template", f"The template is {self.template!r}")
