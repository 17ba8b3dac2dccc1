"""include/acl.h against the facts read from CANN's own headers."""

import pytest

import ascend
from ascend._capi import HEADER
from ascend._objects.memory import TYPES
from npumat._dtypes import by_name
from npumat._ffi.library import constant, include_folder, prototypes
from tests.ascend.helpers import ABI, compile_c

VALUES = ABI["constants"] | {n: v for members in ABI["enums"].values() for n, v in members.items()}


def pointer_type(function):
    parameters = ", ".join(kind for kind, _ in function["params"]) or "void"
    return f"{function['returns']} (*)({parameters})"


def test_cffi_sees_the_same_functions():
    ours = {name: ascend.ffi.typeof(kind) for name, kind in prototypes(HEADER).items()}
    assert ours == {n: ascend.ffi.typeof(pointer_type(f)) for n, f in ABI["functions"].items()}


def test_cffi_sees_the_same_values_and_types():
    ffi = ascend.ffi
    assert {name: constant(ffi, name) for name in VALUES} == VALUES
    assert {ffi.sizeof(name) for name in ABI["enums"]} == {4}
    for name, kind in ABI["typedefs"].items():
        assert ffi.typeof(name) is ffi.typeof(kind)
    for name, struct in ABI["structs"].items():
        fields = [(field, at.type) for field, at in ffi.typeof(name).fields]
        assert fields == [(field["name"], ffi.typeof(field["type"])) for field in struct["fields"]]
        assert ffi.sizeof(name) == struct["size"]


def test_a_c_compiler_agrees():
    facts = [f"{name} == {value}" for name, value in VALUES.items()]
    facts += [f"sizeof({name}) == 4" for name in ABI["enums"]]
    facts += [f"sizeof({name}) == {struct['size']}" for name, struct in ABI["structs"].items()]
    facts += [
        f"_Generic(&{name}, {pointer_type(function)}: 1, default: 0)"
        for name, function in ABI["functions"].items()
    ]
    source = f"#include <{HEADER}>\n" + "".join(f'_Static_assert({f}, "{f}");\n' for f in facts)
    compile_c(source, "-std=c11", "-Wall", "-Werror", "-fsyntax-only", "-I", include_folder())


@pytest.mark.parametrize("name", TYPES)
def test_each_tensor_type_exists_on_both_sides(name):
    enumerator, bits = TYPES[name]
    assert enumerator in ABI["enums"]["aclDataType"]
    assert by_name(name).itemsize == max(bits // 8, 1)
