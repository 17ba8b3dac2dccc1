"""Finding CANN, with small C libraries that export what each generation's files export."""

import json
import os
import shutil
import sys

import pytest

from tests.ascend.helpers import ABI, compile_c
from tests.support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CANN exists for Linux only")

PRELUDE = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}
"""
BODIES = {
    "aclInit": 'int aclInit(char *path) { return setting("INIT", 0); }',
    "aclGetRecentErrMsg": 'char *aclGetRecentErrMsg(void) { return getenv("MESSAGE"); }',
    "aclrtGetSocName": 'char *aclrtGetSocName(void) { return getenv("SOC"); }',
    "aclrtGetDeviceCount": 'int aclrtGetDeviceCount(int *n) { *n = setting("CARDS", 2); return 0;}',
    "aclrtSetDevice": 'int aclrtSetDevice(int n) { return setting("SET_DEVICE", 0); }',
    "aclrtGetDeviceSatMode": "int aclrtGetDeviceSatMode(int *mode) { *mode = 1; return 0; }",
    "aclsysGetVersionStr": 'int aclsysGetVersionStr(char *n, char *v) {return !strcpy(v, "9.0");}',
    "aclsysGetCANNVersion": 'int aclsysGetCANNVersion(int n, char *v) {return !strcpy(v, "8.1");}',
}
SCRIPT = """
import json, sys
import ascend, npumat as nm
from ascend import _entry

def mapped():
    paths = {{line.split()[-1] for line in open("/proc/self/maps") if {root!r} in line}}
    return sorted(path.rpartition("/")[2] for path in paths)

def variants():
    backend = _entry.open_backend(None)
    backend.close()
    return sorted({{mode.variant for mode in backend.modes()}})

{before}
try:
    print(json.dumps({expression}))
except nm.UnavailableError as error:
    print(json.dumps(str(error)))
"""
SPLIT = ["libopapi_math.so", "libopapi_nn.so", "libopapi_transformer.so"]


def build(path, names, *options):
    bodies = (BODIES.get(name, f"int {name}(void) {{ return 0; }}") for name in names)
    path.parent.mkdir(parents=True, exist_ok=True)
    compile_c(PRELUDE + "\n".join(bodies), "-shared", "-fPIC", "-o", path, *options)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("cann")
    for generation, key in (("new", "library"), ("old", "library_in_8.1")):
        files = {}
        for name, function in ABI["functions"].items():
            files.setdefault(function[key], []).append(name)
        for file in filter(None, files):
            build(root / generation / "lib64" / file, files[file], f"-Wl,-soname,{file}")
    shutil.copy(root / "old/lib64/libopapi.so", root / "new/lib64")  # as in a real 8.5
    return root


def ask(root, expression, home="new", before="", **environment):
    script = SCRIPT.format(root=str(root), before=before, expression=expression)
    environment = {"SOC": "Ascend910B4", "ASCEND_HOME_PATH": home and root / home, **environment}
    return json.loads(run_python("-c", script, **environment).stdout)


def test_importing_loads_nothing(root):
    assert ask(root, "[mapped(), 'cffi' in sys.modules]") == [[], False]


@pytest.mark.parametrize(("home", "key"), [("new", "library"), ("old", "library_in_8.1")])
def test_each_function_is_found_where_its_release_keeps_it(root, home, key):
    found = ask(root, f"[n for n in {list(ABI['functions'])} if hasattr(ascend.lib, n)]", home)
    assert found == [name for name, function in ABI["functions"].items() if function[key]]


def test_libraries_open_when_needed(root):
    steps = (
        "_entry.survey(), mapped(), variants(), mapped(), bool(ascend.lib.aclopCompile), mapped()"
    )
    cards, surveyed, variants, opened, _, compiling = ask(root, f"[{steps}]")
    assert [card["device"] for card in cards] == ["ascend:0", "ascend:1"]
    assert (cards[0]["name"], cards[0]["cann"]) == ("Ascend910B4", "9.0")
    assert surveyed == ["libacl_rt.so"]
    assert opened == ["libacl_rt.so", "libnnopbase.so", *SPLIT]
    assert "aclnnQuantMatmulV5" in variants
    aclop = {"libacl_mdl.so", "libacl_op_compiler.so", "libacl_op_executor.so"}
    assert set(compiling) - set(opened) == aclop


def test_the_older_generation_on_the_loaders_path(root):
    expression = "[_entry.survey()[0], variants(), mapped()]"
    facts, variants, mapped = ask(root, expression, "", LD_LIBRARY_PATH=root / "old/lib64")
    assert (facts["cann"], facts["library"]) == ("8.1", str(root / "old/lib64/libascendcl.so"))
    assert "aclnnQuantMatmulV4" in variants
    assert mapped == ["libascendcl.so", "libnnopbase.so", "libopapi.so"]


@pytest.mark.parametrize(
    "before",
    ["import ctypes; ctypes.CDLL('libopapi.so')", "sys.modules['torch_npu'] = sys"],
    ids=["loaded", "about to be"],
)
def test_torch_npus_operator_library_is_shared(root, before):
    path = root / "new/lib64"
    _, mapped = ask(
        root, "[variants(), mapped()]", before=before, LD_LIBRARY_PATH=path, INIT=100002
    )
    assert mapped == ["libacl_rt.so", "libnnopbase.so", "libopapi.so"]


def test_a_given_home_is_used_or_fails(root):
    expression = "[ascend.load().path]"
    assert ask(root, expression, "old", LD_LIBRARY_PATH=root / "new/lib64") == [
        str(root / "old/lib64/libascendcl.so")
    ]
    said = ask(root, expression, "nowhere", LD_LIBRARY_PATH=root / "new/lib64")
    assert f"ASCEND_HOME_PATH={root / 'nowhere'} has no libacl_rt.so" in said


@pytest.mark.skipif(os.path.exists("/usr/local/Ascend"), reason="CANN is installed")
def test_absence_is_told_without_parsing_c(root):
    before = "import atexit, os; atexit.register(lambda: 'cffi' in sys.modules and os._exit(3))"
    assert "set_env.sh" in ask(root, "variants()", "", before, LD_LIBRARY_PATH="")


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ({"INIT": 100039}, "is a stub for linking"),
        ({"INIT": 500000, "MESSAGE": "EL0002: no driver"}, "ACL_ERROR_INTERNAL_ERROR: EL0002"),
        ({"CARDS": 0}, "CANN sees no card"),
        ({"SOC": "Ascend9999"}, "does not know the chip 'Ascend9999'"),
        ({"SET_DEVICE": 507033}, "another container"),
    ],
)
def test_a_library_that_loads_is_not_yet_a_card(root, environment, words):
    assert words in ask(root, "variants()", **environment)


def test_a_stub_is_known_by_its_folder_before_it_can_print(root):
    folder = root / "stubs/devlib/linux/x86_64"
    folder.mkdir(parents=True)
    shutil.copy(root / "new/lib64/libacl_rt.so", folder)
    assert "is a stub for linking" in ask(root, "variants()", "", LD_LIBRARY_PATH=folder)


@pytest.mark.parametrize("broken", ["libacl_rt.so", "libopapi_nn.so"])
def test_a_missing_dependency_is_named(root, broken):
    folder = root / f"broken-{broken}" / "lib64"
    shutil.copytree(root / "new/lib64", folder)
    build(folder / "libascend_hal.so", [])
    build(folder / broken, [], "-L", folder, "-Wl,--no-as-needed", "-lascend_hal")
    (folder / "libascend_hal.so").unlink()
    assert "libascend_hal.so" in ask(root, "variants()", folder.parent.name)


def test_a_toolkit_without_its_ops_package(root):
    shutil.copytree(root / "new", root / "bare", ignore=shutil.ignore_patterns("libopapi*"))
    assert "install CANN's ops package for the Atlas A2" in ask(root, "variants()", "bare")


def test_a_forked_child_is_refused(root):
    before = "import os; _entry.survey(); os.fork() and os._exit(os.wait()[1])"
    assert "'spawn'" in ask(root, "variants()", before=before)
