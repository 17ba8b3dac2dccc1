"""include/rknn_matmul_api.h against the figures of Rockchip's own headers."""

import json
import platform
import shutil
import subprocess

import cffi
import pytest

import rknpu
from npumat._ffi.library import constant, declarations, include_folder, prototypes
from rknpu._capi import HEADER, prelude
from rknpu._chips import TYPES, parse_version
from tests.support import DATA, require, run_python

ABI = json.loads((DATA / "rknpu" / "abi.json").read_text())
VALUES = ABI["constants"] | {k: v for enum in ABI["enums"].values() for k, v in enum.items()}
STRUCTS = ABI["structs"] | {
    "rknn_matmul_info_1_5": ABI["older"]["1.5.2"]["structs"]["rknn_matmul_info"],
    "rknn_matmul_info_1_6": ABI["older"]["1.6.0"]["structs"]["rknn_matmul_info"],
}
BETA = ABI["older"]["2.0.0b0"]["functions"]
FUNCTIONS = BETA | ABI["functions"]


def pointer_type(function):
    return f"{function['returns']} (*)({', '.join(p['type'] for p in function['params'])})"


def test_values():
    assert {name: constant(rknpu.ffi, name) for name in VALUES} == VALUES
    assert {rknpu.ffi.sizeof(name) for name in ABI["enums"]} == {4}


@pytest.mark.parametrize("name", STRUCTS)
def test_structs(name):
    ffi, struct = rknpu.ffi, STRUCTS[name]
    assert ffi.sizeof(name) == struct["size"]
    found = [(field, member.type, member.offset) for field, member in ffi.typeof(name).fields]
    assert found == [(f["name"], ffi.typeof(f["type"]), f["offset"]) for f in struct["fields"]]


def test_functions():
    typeof = rknpu.ffi.typeof
    declared = {name: typeof(text) for name, text in prototypes(HEADER).items()}
    assert declared == {name: typeof(pointer_type(f)) for name, f in FUNCTIONS.items()}
    old = BETA["rknn_B_normal_layout_to_native_layout"]
    assert typeof("rknn_B_normal_layout_to_native_layout_2_0") == typeof(pointer_type(old))


def test_the_type_table():
    assert {t.name: code for code, t in TYPES.items()} == ABI["enums"]["rknn_matmul_type"]
    for type_ in list(TYPES.values())[2:]:  # 1.5.2 has the first two under other names
        assert type_.since == parse_version(ABI["since"][type_.name])


def test_cffi_on_armhf_has_a_narrow_context():
    ffi = cffi.FFI()
    ffi.cdef(prelude(4) + declarations(HEADER))
    assert (ffi.sizeof("rknn_matmul_ctx"), rknpu.ffi.sizeof("rknn_matmul_ctx")) == (4, 8)


DIALECTS = {"c": ("c", []), "c++": ("c++", [])}
if platform.machine() == "x86_64":
    DIALECTS["ilp32"] = "c", ["-m32", "-malign-double"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_compiler_agrees(dialect):
    """With -malign-double, i386 lays structs out as armhf does. No 32-bit library is needed."""
    require(shutil.which("cc"), "there is no C compiler")
    (language, options), narrow = DIALECTS[dialect], dialect == "ilp32"
    command = ["cc", "-x", language, "-fsyntax-only", "-ffreestanding", *options, "-"]
    able = subprocess.run(command, input="", text=True, capture_output=True).returncode == 0
    require(able, f"cc cannot do {language} {options}")
    facts = [f"{name} == {value}" for name, value in VALUES.items()]
    facts.append(f"sizeof(rknn_context) == {4 if narrow else 8}")
    for name, struct in (STRUCTS | (ABI["ilp32"]["structs"] if narrow else {})).items():
        facts.append(f"sizeof({name}) == {struct['size']}")
        facts += [f"offsetof({name}, {f['name']}) == {f['offset']}" for f in struct["fields"]]
    keyword = "_Static_assert" if language == "c" else "static_assert"
    source = f'#include <stddef.h>\n#include "{include_folder() / HEADER}"\n'
    source += "".join(f'{keyword}({fact}, "");\n' for fact in facts)
    strict = [*command, "-Wall", "-Wextra", "-pedantic", "-Werror"]
    done = subprocess.run(strict, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_importing_parses_and_loads_nothing():
    names = "{'cffi', 'pycparser', 'rknpu._capi'}"
    run_python(
        "-c", f"import sys; from rknpu import __all__; assert not {names} & set(sys.modules)"
    )
