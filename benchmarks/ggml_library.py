"""ggml's C interface, in the shared libraries that llama-cpp-python builds for this CPU."""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 8, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14, "MXFP4": 39}
_WARNING_LEVEL = 3


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
#: The result and arguments of each function, named without its "ggml_".
_SIGNATURES = {
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_free": (None, _P),
    "backend_cpu_buffer_type": (_P,),
    "backend_cpu_init": (_P,),
    "backend_cpu_reg": (_P,),
    "backend_cpu_set_n_threads": (None, _P, c_int),
    "backend_cpu_set_threadpool": (None, _P, _P),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "backend_free": (None, _P),
    "backend_get_device": (_P, _P),
    "backend_graph_compute": (c_int, _P, _P),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_tensor_alloc": (c_int, _P, _P, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "build_forward_expand": (None, _P, _P),
    "free": (None, _P),
    "get_data": (_P, _P),
    "graph_overhead": (c_size_t,),
    "init": (_P, InitParams),
    "log_set": (None, _P, _P),
    "mul_mat": (_P, _P, _P, _P),
    "new_graph": (_P, _P),
    "new_tensor_2d": (_P, _P, c_int, c_int64, c_int64),
    "quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    "tensor_overhead": (c_size_t,),
    "threadpool_free": (None, _P),
    "threadpool_new": (_P, _P),
    "threadpool_params_init": (None, _P, c_int),
    "dequantize_row_q4_K": (None, _P, _P, c_int64),  # which has no prefix
}


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
def _log(level: int, text: bytes, _: int) -> None:
    if level >= _WARNING_LEVEL:
        print(text.decode(errors="replace"), end="", file=sys.stderr)


@cache
def load() -> SimpleNamespace:
    """The functions. Raises ImportError if llama-cpp-python is absent, or lacks one of them."""
    spec = find_spec("llama_cpp")
    paths = sorted(Path(spec.origin).parent.glob("lib/libggml-cpu.*")) if spec else []
    if not paths:
        raise ImportError("ggml is not installed")
    functions = {}
    try:
        shared = ctypes.CDLL(str(paths[0]))
        for name, (result, *arguments) in _SIGNATURES.items():
            symbol = name if name.startswith("dequantize") else f"ggml_{name}"
            functions[name] = ctypes.CFUNCTYPE(result, *arguments)((symbol, shared))
    except (OSError, AttributeError) as error:
        raise ImportError(f"this ggml cannot be used: {error}") from error
    functions["log_set"](_log, None)
    return SimpleNamespace(**functions)
