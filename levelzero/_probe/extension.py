"""Decodes ze_device_compute_dotproduct_ext_properties_t."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from levelzero._probe.chips import absent
from levelzero._probe.operand_types import FLOAT4, FLOAT8, OUTPUTS
from levelzero._records import DotProduct

T = TypeVar("T")

#: What a field is filled with before the call, since drivers return success and write nothing.
UNWRITTEN = 0xFFFFFFFF

# The bits of dp_caps, by number.
_DP4A = 0
_DPAS_WIDTHS, _DPAS_DEPTHS = {1: 8, 2: 16}, {4: 4, 5: 8}
_BDPAS_WIDTHS, _BDPAS_DEPTHS = {3: 16}, {6: 8}
_UP_TO_8_ROWS, _EXACTLY_8_ROWS = 7, 8
_NAMED_CAPABILITIES = 9


class Words(NamedTuple):
    """The struct's fields."""

    dp_caps: int
    dpv4_input_types: int
    dpv4_output_types: int
    dpas_input_types: int
    dpas_output_types: int
    bdpas_input_types: int
    bdpas_output_types: int


class _Numbering(NamedTuple):
    """The bits of an input field. Bit 0 is NONE, which names no type."""

    inputs: Mapping[int, str]
    scales: Mapping[int, str]


_COMMON = dict(
    enumerate(("int8", "int4", "int2", "tf32", "float16", "bfloat16", *FLOAT8, FLOAT4[0]), start=1)
)
_SPEC_1_16 = _Numbering({**_COMMON, 10: "int8"}, {11: "uint8"})
_SPEC_1_17 = _Numbering(
    {**_COMMON, 10: FLOAT4[1], 11: "int8"}, {12: "uint8", 13: "ue5m3", 14: "ue4m3"}
)


def decode(words: Words) -> tuple[DotProduct, DotProduct, DotProduct]:
    """DP4A, DPAS and BDPAS. The type fields of a path that is absent mean nothing."""
    numbering = _numbering(words)
    caps = words.dp_caps
    dp4a = dpas = bdpas = absent("extension")
    if caps >> _DP4A & 1:
        either = _Numbering({**_SPEC_1_17.inputs, 10: "int8"}, _SPEC_1_17.scales)
        dp4a = _path(((), (), ()), words.dpv4_input_types, words.dpv4_output_types, either)
    if shape := _shape(caps, _DPAS_WIDTHS, _DPAS_DEPTHS):
        dpas = _path(shape, words.dpas_input_types, words.dpas_output_types, numbering)
    if shape := _shape(caps, _BDPAS_WIDTHS, _BDPAS_DEPTHS):
        bdpas = _path(
            shape, words.bdpas_input_types, words.bdpas_output_types, numbering, scaled=True
        )
    return dp4a, dpas, bdpas


def unknown_capabilities(words: Words) -> int:
    return words.dp_caps >> _NAMED_CAPABILITIES << _NAMED_CAPABILITIES


def _numbering(words: Words) -> _Numbering:
    """The bits moved between two headers while the extension stayed at version 1.0.

    The newer is assumed, unless the driver set a bit that makes sense only in the older: DP4A's
    int8, or BDPAS's one scale type. The API version is no guide: it lags behind a driver's header.
    """
    dp4a = words.dpv4_input_types if words.dp_caps >> _DP4A & 1 else 0
    bdpas = words.bdpas_input_types if _shape(words.dp_caps, _BDPAS_WIDTHS, _BDPAS_DEPTHS) else 0
    dp4a, bdpas = (0 if word == UNWRITTEN else word for word in (dp4a, bdpas))
    if dp4a >> 11 & 1 or _chosen(bdpas, _SPEC_1_17.scales):
        return _SPEC_1_17
    return _SPEC_1_16 if dp4a >> 10 & 1 or _chosen(bdpas, _SPEC_1_16.scales) else _SPEC_1_17


_Sizes = tuple[int, ...] | None


def _shape(
    caps: int, widths: Mapping[int, int], depths: Mapping[int, int]
) -> tuple[_Sizes, _Sizes, _Sizes] | None:
    """The widths, depths and row counts of a systolic path; row bits alone make no path."""
    if not _chosen(caps, {**widths, **depths}):
        return None
    rows: _Sizes = (8,) if caps >> _EXACTLY_8_ROWS & 1 else None
    if caps >> _UP_TO_8_ROWS & 1:
        rows = tuple(range(1, 9))
    return _chosen(caps, widths) or None, _chosen(caps, depths) or None, rows


def _path(
    shape: tuple[_Sizes, _Sizes, _Sizes],
    inputs: int,
    outputs: int,
    numbering: _Numbering,
    scaled: bool = False,
) -> DotProduct:
    named = 1 + sum(1 << bit for bit in (*numbering.inputs, *numbering.scales))
    return DotProduct(
        True,
        "extension",
        "extension",
        *shape,
        input_types=_types(inputs, numbering.inputs),
        output_types=_types(outputs, dict(enumerate(OUTPUTS))),
        scale_types=_types(inputs, numbering.scales) if scaled else (),
        unknown_input_bits=0 if inputs == UNWRITTEN else inputs & ~named,
        unknown_output_bits=0 if outputs == UNWRITTEN else outputs >> len(OUTPUTS) << len(OUTPUTS),
    )


def _types(word: int, names: Mapping[int, str]) -> tuple[str, ...] | None:
    return None if word == UNWRITTEN else _chosen(word, names)


def _chosen(word: int, meanings: Mapping[int, T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(meaning for bit, meaning in meanings.items() if word >> bit & 1))
