"""Every rule for reading the dot-product extension. Bits are taken from Intel's headers by name."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from levelzero._probe.extension import UNWRITTEN, Words, decode, unknown_capabilities
from tests.support import DATA

ABI = json.loads((DATA / "levelzero" / "abi.json").read_text())
INPUT_FLAGS = "ze_device_input_data_type_flag_t"
HEADERS = {(1, 16): ABI["enums_spec_1_16"][INPUT_FLAGS], (1, 17): ABI["enums"][INPUT_FLAGS]}
DP4A_INT8 = {(1, 16): 1 << 10, (1, 17): 1 << 11}
NAMES = {
    "INT8": "int8",
    "INT4": "int4",
    "INT2": "int2",
    "TF32": "tf32",
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "BF8": "float8_e5m2",
    "E2M1": "float4_e2m1fn",
    "E3M0": "float4_e3m0",
    "FP32": "float32",
    "INT32": "int32",
}


def caps(*endings):
    flags = ABI["enums"]["ze_device_dp_capability_flag_t"]
    return sum(next(v for k, v in flags.items() if k.endswith(f"_{end}")) for end in endings)


DP4A, DPAS, BDPAS = caps("DPA4_SIMD_ALL"), caps("DPAS_SIMD16"), caps("BDPAS_SIMD16")


def read(dp_caps, **fields):
    return decode(Words(dp_caps, *[0] * 6)._replace(**fields))


def test_each_capability_word_has_the_paths_of_the_specification():
    dpas = caps("DPAS_SIMD8", "DPAS_SIMD16", "DPAS_DEPTH4", "DPAS_DEPTH8")
    bdpas = caps("BDPAS_SIMD16", "BDPAS_DEPTH8")
    for word in range(1024):
        paths = read(word)
        assert [path.supported for path in paths] == [bool(word & m) for m in (DP4A, dpas, bdpas)]
        assert {path.source for path in paths} == {"extension"}


def test_row_counts_alone_are_no_path():
    paths = read(caps("UPTO8", "FIXED8"), dpas_input_types=2, bdpas_input_types=32)
    assert [(p.supported, p.row_counts, p.input_types) for p in paths] == [(False, (), ())] * 3


@pytest.mark.parametrize(
    ("bits", "widths", "depths", "rows"),
    [
        (("DPAS_SIMD8", "DPAS_DEPTH4", "FIXED8"), (8,), (4,), (8,)),
        (("DPAS_SIMD16", "DPAS_DEPTH8", "UPTO8"), (16,), (8,), (1, 2, 3, 4, 5, 6, 7, 8)),
        (("DPAS_SIMD8", "DPAS_SIMD16", "DPAS_DEPTH4", "DPAS_DEPTH8"), (8, 16), (4, 8), None),
        (("DPAS_DEPTH8", "BDPAS_SIMD16"), None, (8,), None),
    ],
)
def test_shapes(bits, widths, depths, rows):
    dpas = read(caps(*bits))[1]
    assert (dpas.simd_widths, dpas.depths, dpas.row_counts) == (widths, depths, rows)


def test_bdpas_has_its_own_shape():
    bdpas = read(caps("DPAS_SIMD8", "DPAS_DEPTH4", "BDPAS_SIMD16", "BDPAS_DEPTH8", "FIXED8"))[2]
    assert (bdpas.simd_widths, bdpas.depths, bdpas.row_counts) == ((16,), (8,), (8,))


@pytest.mark.parametrize(
    ("api", "name", "bit"), [(api, *flag) for api in HEADERS for flag in HEADERS[api].items()]
)
def test_each_input_bit_of_both_headers(api, name, bit):
    fields = {"dpas_input_types": bit, "bdpas_input_types": bit}
    _, dpas, bdpas = read(DP4A | DPAS | BDPAS, dpv4_input_types=DP4A_INT8[api], **fields)
    words = name.rpartition("INPUT_DATA_")[2].split("_")
    inputs = (NAMES[words[0]],) if words[0] in NAMES else ()
    scales = (words[1].lower(),) if words[0] == "SCALING" else ()
    assert inputs or scales or words == ["TYPE", "NONE"]
    assert (bdpas.input_types, bdpas.scale_types, bdpas.unknown_input_bits) == (inputs, scales, 0)
    assert (dpas.input_types, dpas.scale_types, dpas.unknown_input_bits) == (inputs, (), 0)


def test_each_output_bit():
    for name, bit in ABI["enums"]["ze_device_output_data_type_flag_t"].items():
        assert read(DPAS, dpas_output_types=bit)[1].output_types == (NAMES[name.split("_")[-1]],)


@pytest.mark.parametrize("word", [1 << 1, 1 << 10, 1 << 11, 1 << 1 | 1 << 11, 1 << 11 | 1 << 12])
def test_dp4a_takes_int8_under_any_of_its_bits(word):
    dp4a = read(DP4A, dpv4_input_types=word)[0]
    assert (dp4a.input_types, dp4a.scale_types) == (("int8",), ())


@pytest.mark.parametrize(
    ("dp4a", "bdpas", "inputs", "scales"),
    [
        (1 << 10, 1 << 11, (), ("uint8",)),
        (1 << 11, 1 << 10, ("float4_e3m0",), ()),
        (1 << 1, 1 << 12, (), ("uint8",)),
        (1 << 1, 1 << 11, (), ("uint8",)),
        (UNWRITTEN, 1 << 11, (), ("uint8",)),
        (1 << 1, 1 << 10, ("float4_e3m0",), ()),
        (1 << 1, 1 << 11 | 1 << 12, ("int8",), ("uint8",)),
    ],
)
def test_the_numbering_is_the_newer_unless_a_bit_shows_otherwise(dp4a, bdpas, inputs, scales):
    path = read(DP4A | BDPAS, dpv4_input_types=dp4a, bdpas_input_types=bdpas)[2]
    assert (path.input_types, path.scale_types) == (inputs, scales)


@pytest.mark.parametrize("word", [0, 1])
def test_zero_and_none_are_empty(word):
    assert read(DPAS, dpas_input_types=word)[1].input_types == ()


def test_unwritten_types_are_unknown():
    path = decode(Words(BDPAS, *[UNWRITTEN] * 6))[2]
    assert (path.input_types, path.output_types, path.scale_types) == (None, None, None)
    assert (path.supported, path.unknown_input_bits, path.unknown_output_bits) == (True, 0, 0)


@given(st.tuples(*[st.integers(0, UNWRITTEN - 1)] * 7))
def test_unknown_bits_are_kept_and_absent_paths_ignored(values):
    words = Words(*values)._replace(dpv4_input_types=1 << 11)
    words = words._replace(dp_caps=words.dp_caps | DP4A)
    assert unknown_capabilities(words) == words.dp_caps & ~0x1FF
    for path, inputs, outputs in zip(decode(words), words[1::2], words[2::2], strict=True):
        kept = (inputs & ~0x7FFF, outputs & ~0xF) if path else (0, 0)
        assert (path.unknown_input_bits, path.unknown_output_bits) == kept
        assert path or (path.input_types, path.output_types, path.scale_types) == ((), (), ())
