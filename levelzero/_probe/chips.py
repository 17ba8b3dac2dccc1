"""What each generation of Intel GPU has, by IP version.

The flags are those of Intel's driver. Widths, depths and types were read from the code that Intel's
compiler makes for ten products, and their siblings are inferred. float8, and the BDPAS types other
than float16, are those of its built-ins.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from levelzero._probe.operand_types import FLOAT8, OUTPUTS
from levelzero._records import DotProduct, IpVersion, Source


def absent(source: Source) -> DotProduct:
    """A path that the device is known to lack."""
    return DotProduct(False, source, source, (), (), (), (), (), ())


def dp4a(source: Source) -> DotProduct:
    """DP4A as it is defined: int8 into int32, at any SIMD width, with no matrix shape."""
    return DotProduct(True, source, source, (), (), (), ("int8",), ("int32",), ())


class Generation(NamedTuple):
    family: str
    dp4a: DotProduct
    dpas: DotProduct
    bdpas: DotProduct


_NO = absent("ip_version")
_DP4A = dp4a("ip_version")
_SIMD8 = replace(
    _DP4A,
    simd_widths=(8,),
    depths=(8,),
    row_counts=(1, 2, 4, 8),
    input_types=("int8", "int4", "float16", "bfloat16"),
    output_types=("int32", "float32"),
)
_SIMD16_INPUTS = ("int8", "int4", "tf32", "float16", "bfloat16")
_SIMD16 = replace(_SIMD8, simd_widths=(16,), input_types=_SIMD16_INPUTS, output_types=OUTPUTS)
_XE3P = replace(_SIMD16, input_types=(*_SIMD16_INPUTS, *FLOAT8, "float4_e2m1fn"))
_BDPAS = replace(
    _SIMD16,
    row_counts=(8,),
    input_types=("float16", "bfloat16", *FLOAT8, "float4_e2m1fn"),
    output_types=("float32", "float16", "bfloat16"),
    scale_types=("uint8",),
)

_GENERATIONS = {
    (12, 0): Generation("Tiger Lake", _DP4A, _NO, _NO),
    (12, 1): Generation("Rocket Lake", _DP4A, _NO, _NO),
    (12, 2): Generation("Alder Lake S, Raptor Lake S", _DP4A, _NO, _NO),
    (12, 3): Generation("Alder Lake P, Raptor Lake P", _DP4A, _NO, _NO),
    (12, 4): Generation("Alder Lake N", _DP4A, _NO, _NO),
    (12, 10): Generation("DG1", _DP4A, _NO, _NO),
    (12, 55): Generation("Alchemist G10", _DP4A, _SIMD8, _NO),
    (12, 56): Generation("Alchemist G11", _DP4A, _SIMD8, _NO),
    (12, 57): Generation("Alchemist G12", _DP4A, _SIMD8, _NO),
    (12, 60): Generation("Ponte Vecchio", _DP4A, _SIMD16, _NO),
    (12, 61): Generation("Ponte Vecchio VG", _DP4A, _NO, _NO),
    (12, 70): Generation("Meteor Lake U, Arrow Lake S and U", _DP4A, _NO, _NO),
    (12, 71): Generation("Meteor Lake H", _DP4A, _NO, _NO),
    (12, 74): Generation("Arrow Lake H", _DP4A, _SIMD8, _NO),
    (20, 1): Generation("Battlemage G21", _DP4A, _SIMD16, _NO),
    (20, 2): Generation("Battlemage G31", _DP4A, _SIMD16, _NO),
    (20, 4): Generation("Lunar Lake", _DP4A, _SIMD16, _NO),
    (30, 0): Generation("Panther Lake H", _DP4A, _SIMD16, _NO),
    (30, 1): Generation("Panther Lake U", _DP4A, _SIMD16, _NO),
    (30, 2): Generation("Xe3 (Panther, Wildcat or Nova Lake)", _DP4A, _SIMD16, _NO),
    (30, 3): Generation("Wildcat Lake", _DP4A, _SIMD16, _NO),
    (30, 4): Generation("Nova Lake S", _DP4A, _SIMD16, _NO),
    (30, 5): Generation("Nova Lake U and H", _DP4A, _SIMD16, _NO),
    (35, 10): Generation("Nova Lake P", _DP4A, _XE3P, _BDPAS),
    (35, 11): Generation("Crescent Island", _DP4A, _XE3P, _BDPAS),
}
_BEFORE_XE = {
    9: Generation("Gen9 (Skylake to Comet Lake)", _NO, _NO, _NO),
    11: Generation("Gen11 (Ice Lake, Elkhart Lake)", _NO, _NO, _NO),
}


def generation(ip: IpVersion | None) -> Generation | None:
    """The row of an IP version. Neighbours differ (12.60 has DPAS, 12.61 not), so no guessing."""
    if ip is None:
        return None
    return _GENERATIONS.get((ip.architecture, ip.release)) or _BEFORE_XE.get(ip.architecture)
