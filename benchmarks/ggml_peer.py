"""ggml's products, set up as llama.cpp sets them up. A lap is one graph, built beforehand."""

from __future__ import annotations

import ctypes
import itertools
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import npumat as nm
from benchmarks import ggml_library, peers
from benchmarks.ggml_library import TYPES
from benchmarks.harness import Call
from benchmarks.rotation import CHECKED, Bind, Contender, Laps, shifted


def same_weight(stack: ExitStack, w: Any) -> dict[str, Contender]:
    """F16, MXFP4, Q8_0 or Q4_0: whichever holds the very values of `w`, in blocks of 32."""
    if isinstance(w, np.ndarray):
        return Backend(stack, "F16", w, w.shape[1]).contenders()
    type = {"int4": "Q4_0", "int8": "Q8_0", "mxfp4_e2m1": "MXFP4"}[w.format]
    n, k = w.shape
    codes = (w.codes + 8 if type == "Q4_0" else w.codes).view(np.uint8).reshape(n, -1, 32)
    if type != "Q8_0":
        codes = codes[..., :16] | codes[..., 16:] << 4
    scales = np.ascontiguousarray(w.scales, np.uint8 if type == "MXFP4" else np.float16)
    blocks = np.concatenate([scales[..., None].view(np.uint8), codes], axis=-1)
    return Backend(stack, type, blocks, k).contenders()


def int4(stack: ExitStack, w: nm.AffineArray) -> dict[str, Contender]:
    """Q4_0 and Q4_K. One that cannot hold `w` gets a weight like it, and is checked on that."""
    lib, (n, k) = ggml_library.load(), w.shape
    scales = np.repeat(w.scales, w.group_size // 32, axis=1)
    symmetric = nm.AffineArray(w.codes, scales, format="int4", axis=1, group_size=32)
    stored = symmetric[CHECKED].dequantize()
    found = {name: c._replace(stored=stored) for name, c in same_weight(stack, symmetric).items()}

    values = np.ascontiguousarray(w[:256].dequantize())  # repeated, since the quantiser is slow
    blocks = np.empty((len(values), k // 256 * 144), np.uint8)
    lib.quantize_chunk(TYPES["Q4_K"], values.ctypes, blocks.ctypes, 0, *values.shape, None)
    lib.dequantize_row_q4_K(blocks.ctypes, values.ctypes, values.size)
    rows = np.arange(n) % len(values)
    return found | Backend(stack, "Q4_K", blocks[rows], k).contenders(values[rows[CHECKED]])


class Backend:
    """ggml's CPU backend with its own lasting threads, and a weight's rows of blocks."""

    def __init__(self, stack: ExitStack, type: str, rows: np.ndarray, k: int) -> None:
        self.lib = lib = ggml_library.load()
        self.stack, self.type, self.rows, self.k = stack, type, rows, k
        params = ctypes.create_string_buffer(4096)  # ample for a ggml_threadpool_params
        lib.threadpool_params_init(params, peers.threads())
        pool = self._own(lib.threadpool_new(params), lib.threadpool_free)
        self.handle = self._own(lib.backend_cpu_init(), lib.backend_free)
        self.device = lib.backend_get_device(self.handle)
        self.plain = lib.backend_cpu_buffer_type()
        lib.backend_cpu_set_n_threads(self.handle, peers.threads())
        lib.backend_cpu_set_threadpool(self.handle, pool)

    def contenders(self, stored: np.ndarray | None = None) -> dict[str, Contender]:
        """The weight as llama.cpp holds it: repacked, if this CPU has kernels for that."""
        kind = next(filter(self._repacks, self._extra_buffer_types()), self.plain)
        name = f"ggml {self.type}" + ("" if kind == self.plain else ", repacked")
        return {name: Contender(partial(self._load, kind), stored)}

    def _extra_buffer_types(self) -> list[int]:
        lib, name = self.lib, b"ggml_backend_dev_get_extra_bufts"
        address = lib.backend_reg_get_proc_address(lib.backend_cpu_reg(), name)
        getter = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)
        return list(itertools.takewhile(bool, getter(self.device)))

    def _repacks(self, kind: int) -> bool:
        lib, context = self.lib, self._context(2)
        (w,), _ = self._tensors(kind, self.type, len(self.rows), self.k)
        a = lib.new_tensor_2d(context, TYPES["F32"], self.k, 512)
        return lib.backend_dev_supports_op(self.device, lib.mul_mat(context, w, a))

    def _load(self, kind: int, laps: Laps) -> Bind:
        shifts = [shift for lap in laps for shift in lap]
        tensors, _ = self._tensors(kind, self.type, len(self.rows), self.k, len(shifts))
        weights = dict(zip(shifts, tensors, strict=True))
        for shift, tensor in weights.items():
            self._fill(tensor, shifted(self.rows, shift))
        if kind != self.plain and self.type != "F16":
            # With the bytes in a new order, only the repacked kernels can give the right product.
            held = ctypes.string_at(self.lib.get_data(weights[0]), self.rows[0].nbytes)
            assert held != self.rows[0].tobytes(), f"ggml did not repack {self.type}"
        return partial(self._bind, [[weights[shift] for shift in lap] for lap in laps])

    def _bind(self, laps: list[list[int]], a: np.ndarray) -> list[Call]:
        """Every product writes to the same memory, which llama.cpp's allocator also reuses."""
        lib, shape = self.lib, (len(a), len(self.rows))
        (x,), _ = self._tensors(self.plain, "F32", *a.shape)
        self._fill(x, np.ascontiguousarray(a, np.float32))
        (y,), buffer = self._tensors(self.plain, "F32", *shape)
        address = lib.get_data(y)
        result = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), shape)

        def compute(graph: int) -> np.ndarray:
            if status := lib.backend_graph_compute(self.handle, graph):
                raise RuntimeError(f"ggml's graph failed with status {status}")
            return result

        calls: list[Call] = []
        for weights in laps:
            context = self._context(len(weights))
            graph = lib.new_graph(context)
            for w in weights:
                product = lib.mul_mat(context, w, x)
                lib.backend_tensor_alloc(buffer, product, address)
                lib.build_forward_expand(graph, product)
            calls.append(partial(compute, graph))
        return calls

    def _tensors(self, kind: int, type: str, n: int, k: int, count: int = 1) -> tuple[Any, int]:
        """New matrices [n,k], and the buffer of that kind which holds them."""
        lib, context = self.lib, self._context(count)
        tensors = [lib.new_tensor_2d(context, TYPES[type], k, n) for _ in range(count)]
        buffer = lib.backend_alloc_ctx_tensors_from_buft(context, kind)
        return tensors, self._own(buffer, lib.backend_buffer_free)

    def _fill(self, tensor: int, x: np.ndarray) -> None:
        self.lib.backend_tensor_set(tensor, x.ctypes, 0, x.nbytes)

    def _context(self, tensors: int) -> int:
        size = tensors * self.lib.tensor_overhead() + self.lib.graph_overhead()
        return self._own(self.lib.init(ggml_library.InitParams(size, None, True)), self.lib.free)

    def _own(self, pointer: int | None, free: Any) -> int:
        if not pointer:
            raise MemoryError("ggml could not allocate")
        self.stack.callback(free, pointer)
        return pointer
