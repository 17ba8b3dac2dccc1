"""The C source of librknnrt.so for one chip, one version, and this Python."""

from __future__ import annotations

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import cffi

from emu._dropin.host import MARK_VARIABLE
from emu._rknn.library import VirtualRknn
from npumat._ffi.library import DROP_IN_MODULE, include_folder, prototypes

HERE = Path(__file__).resolve().parent
#: The vendor's other exports, which run models.
OUT_OF_SCOPE = (
    "rknn_custom_op_get_op_attr",
    "rknn_destroy",
    "rknn_dup_context",
    "rknn_get_device_properties",
    "rknn_init",
    "rknn_inputs_set",
    "rknn_outputs_get",
    "rknn_outputs_release",
    "rknn_register_custom_ops",
    "rknn_run",
    "rknn_set_batch_core_num",
    "rknn_set_core_mask",
    "rknn_set_input_shape",
    "rknn_set_input_shapes",
    "rknn_set_internal_mem",
    "rknn_set_io_mem",
    "rknn_set_weight_mem",
    "rknn_wait",
)
_STATE = """
struct npumat_state {
    long contexts, mems;
    char *misuse;
    void (*keep_misuse)(const char *);
    void *entries[%d];
};
"""
# Debian's Python often has cffi's backend without cffi, and the two must be of one version.
_EXTEND_PATH = """
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
roots = {roots!a}
spec = PathFinder.find_spec("_cffi_backend", roots)
if spec and spec.name not in sys.modules and not find_spec("cffi"):
    sys.modules[spec.name] = module_from_spec(spec)
sys.path += [root for root in roots if root not in sys.path]
"""
_START = """
from {module} import ffi
from emu._dropin.host import start
ffi.def_extern("npumat_start")(lambda state: start(state, {chip!r}, {version!r}, {functions!r}))
"""


def c_string(text: str) -> str:
    escaped = re.sub(rb"[^\w /.,:@()-]", lambda byte: b"\\%03o" % byte[0][0], os.fsencode(text))
    return f'"{escaped.decode()}"'


def parts(runtime: VirtualRknn, libpython: Path) -> tuple[str, str, str]:
    """What cffi makes the library of: declarations, C, and the Python that it starts with."""
    functions = [name for name in prototypes(runtime.header) if hasattr(runtime.lib, name)]
    defines = {
        "CHIP": runtime.chip,
        "BANNER": runtime.version.banner,
        "EXECUTABLE": sys.executable,
        "LIBPYTHON": str(libpython),
        "PYTHON_VERSION": "{}.{}".format(*sys.version_info),
        "EXTEND_PATH": _EXTEND_PATH.format(roots=_roots()),
        "MARK_VARIABLE": MARK_VARIABLE,
    }
    state = _STATE % len(functions)
    code = [
        *(f"#define {name} {c_string(value)}" for name, value in defines.items()),
        (include_folder() / runtime.header).read_text(encoding="utf-8"),
        state,
        (HERE / "front.c").read_text(encoding="utf-8"),
        *(_forwarder(runtime, index, name) for index, name in enumerate(functions)),
        *(f"OUT_OF_SCOPE({name})" for name in OUT_OF_SCOPE),
    ]
    start = _START.format(
        module=DROP_IN_MODULE, chip=runtime.chip, version=runtime.version.text, functions=functions
    )
    declarations = state + 'extern "Python" int npumat_start(struct npumat_state *);'
    return declarations, "\n".join(code), start


def emit(declarations: str, code: str, start: str, path: Path) -> None:
    from cffi.recompiler import make_c_source

    builder = cffi.FFI()
    builder.cdef(declarations)
    builder.embedding_api("")
    builder.embedding_init_code(start)
    make_c_source(builder, DROP_IN_MODULE, code, str(path), verbose=False)


def _roots() -> list[str]:
    """The folders that hold npumat and what it needs."""
    roots = []
    for name in "npumat", "numpy", "cffi", "_cffi_backend", "pycparser", "ml_dtypes":
        if (spec := find_spec(name)) and spec.has_location:
            folder = Path(str(spec.origin)).absolute().parent
            roots.append(str(folder.parent if spec.submodule_search_locations else folder))
    return list(dict.fromkeys(roots))


def _forwarder(runtime: VirtualRknn, index: int, name: str) -> str:
    ffi = runtime.ffi
    signature = ffi.typeof(runtime._prototype(name))
    names = [f"a{place}" for place in range(len(signature.args))]
    parameters = ", ".join(map(ffi.getctype, signature.args, names))
    failure = "NULL" if signature.result.kind == "pointer" else f'when_not_ready("{name}")'
    result, arguments = ffi.getctype(signature.result), ", ".join(names)
    return f"FORWARD({index}, {result}, {name}, ({parameters}), ({arguments}), {failure})"
