"""include/ze_api.h against the layout that was measured from Intel's headers."""

import json
import pickle
import subprocess

import pytest

import levelzero
import npumat as nm
from levelzero._capi import HEADER, check
from npumat._ffi.library import constant, prototypes
from tests.levelzero.real_loader import compile_c
from tests.support import DATA, run_python

ABI = json.loads((DATA / "levelzero" / "abi.json").read_text())
NUMBERS = ABI["constants"] | {k: v for enum in ABI["enums"].values() for k, v in enum.items()}


def signature(function):
    parameters = ", ".join(parameter["type"] for parameter in function["params"])
    return f"{function['returns']}(*)({parameters})"


def test_cffi_has_every_constant():
    assert {name: constant(levelzero.ffi, name) for name in NUMBERS} == NUMBERS
    assert {levelzero.ffi.sizeof(name) for name in ABI["enums"]} == {4}


def test_cffi_lays_out_every_struct():
    ffi = levelzero.ffi
    for name, struct in ABI["structs"].items():
        assert ffi.sizeof(name) == struct["size"], name
        ours = [(key, field.offset, field.type) for key, field in ffi.typeof(name).fields]
        theirs = [(f["name"], f["offset"], ffi.typeof(f["type"])) for f in struct["fields"]]
        assert ours == theirs, name


def test_cffi_has_every_function():
    ffi = levelzero.ffi
    ours = {name: ffi.typeof(text) for name, text in prototypes(HEADER).items()}
    assert ours == {name: ffi.typeof(signature(f)) for name, f in ABI["functions"].items()}


def test_a_c_compiler_agrees(tmp_path):
    claims = [f"{name} == {value}" for name, value in NUMBERS.items()]
    claims += [f"SAME({name}, {kind})" for name, kind in ABI["typedefs"].items()]
    claims += [f"SAME(__typeof__(&{name}), {signature(f)})" for name, f in ABI["functions"].items()]
    for name, struct in ABI["structs"].items():
        claims.append(f"sizeof({name}) == {struct['size']}")
        for field in struct["fields"]:
            claims.append(f"offsetof({name}, {field['name']}) == {field['offset']}")
            claims.append(f"sizeof((({name} *)0)->{field['name']}) == {field['size']}")
    lines = ["#include <stdio.h>", '#include "ze_api.h"', '#include "ze_api.h"']
    lines += ["#define SAME __builtin_types_compatible_p"]
    lines += [f'_Static_assert({claim}, "");' for claim in claims]
    lines += ["int main(void) {", *(f"puts({name});" for name in ABI["strings"]), "}"]
    (tmp_path / "abi.c").write_text("\n".join(lines) + "\n")
    program = compile_c(tmp_path / "abi.c", tmp_path / "abi", "-Wall", "-Werror")
    assert subprocess.check_output(program, text=True).split() == list(ABI["strings"].values())


@pytest.mark.parametrize(
    ("code", "name"), [(0x78000001, "ZE_RESULT_ERROR_UNINITIALIZED"), (0x1234, "unknown result")]
)
def test_a_failure_keeps_its_function_and_code(code, name):
    check("zeInit", 0)
    with pytest.raises(nm.DeviceError, match=f"zeInit.*{name}.*{code:#x}.*why") as caught:
        check("zeInit", code, "why")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.function, copy.code) == ("zeInit", code)


def test_importing_loads_nothing():
    run_python(
        "-c",
        "import sys, threading; from levelzero import *; "
        "assert not {'cffi', 'pycparser', 'ml_dtypes'} & set(sys.modules); "
        "assert threading.active_count() == 1; "
        "assert 'libze' not in open('/proc/self/maps').read()",
    )
