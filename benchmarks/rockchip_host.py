"""The host's share of a call on Rockchip, over a C stand-in for librknnrt that computes nothing."""

from __future__ import annotations

import ctypes
import itertools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import npumat as nm
import rknpu
from benchmarks.harness import Case, Race
from npumat._ffi.library import include_folder

TABLE = "Host's share on Rockchip"
WEIGHTS = 200
SIZE = 2048
#: The columns of each core, in whole tiles.
COLUMNS = ((0, 704), (704, 1376), (1376, 2048))


class StandIn:
    """The compiled stand-in, and a device on it that has passed its first-use check."""

    def __init__(self, stack: ExitStack) -> None:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "librknnrt.so"
        compiler = shutil.which(os.environ.get("CC", "cc"))
        if compiler is None:
            raise ImportError("the stand-in needs a C compiler")
        source = Path(__file__).with_name("rockchip_stand_in.c")
        options = ["-O3", "-shared", "-fPIC", f"-I{include_folder()}"]
        subprocess.run([compiler, *options, source, "-o", path], check=True)
        self._shared = ctypes.CDLL(str(path))
        with mock.patch.dict(os.environ, NPUMAT_RKNN_LIBRARY=str(path)):
            self.lib = rknpu.load()
            self.device = stack.enter_context(nm.device("rknpu", chip="rk3588"))
        with self.computing():
            assert self.device.supports("int8", "int8")

    def variable(self, name: str) -> ctypes.c_long:
        return ctypes.c_long.in_dll(self._shared, f"stand_in_{name}")

    @contextmanager
    def computing(self) -> Iterator[None]:
        self.variable("computes").value = 1
        yield
        self.variable("computes").value = 0

    def verify(self, call: Callable[[], np.ndarray], a: np.ndarray, b: np.ndarray) -> None:
        """Run `call` once with the arithmetic switched on."""
        with self.computing():
            assert np.array_equal(call(), a.astype(np.float64) @ b.astype(np.float64))

    def flushed_by(self, call: Callable[[], Any]) -> int:
        before = self.variable("flushed").value
        call()
        return self.variable("flushed").value - before


class ByHand:
    """What a user would write: a context for each core, driven through cffi from an executor."""

    def __init__(self, stack: ExitStack, lib: Any, b: np.ndarray) -> None:
        self.lib, self.ffi = lib, lib.ffi
        self.pool = stack.enter_context(ThreadPoolExecutor(len(COLUMNS)))
        self.cores = [self._core(stack, b[:, start:stop]) for start, stop in COLUMNS]

    def _core(self, stack: ExitStack, b: np.ndarray) -> tuple[Any, ...]:
        lib, ffi, (k, n) = self.lib, self.ffi, b.shape
        handle, attrs = ffi.new("rknn_matmul_ctx *"), ffi.new("rknn_matmul_io_attr *")
        info = ffi.new("rknn_matmul_info *", {"M": 1, "K": k, "N": n, "type": 2, "B_layout": 1})
        assert lib.rknn_matmul_create(handle, info, attrs) == 0
        ctx = handle[0]
        stack.callback(lib.rknn_matmul_destroy, ctx)

        def allocate(size: int, dtype: type) -> tuple[Any, np.ndarray]:
            memory = lib.rknn_create_mem(ctx, size)
            stack.callback(lib.rknn_destroy_mem, ctx, memory)
            return memory, np.frombuffer(ffi.buffer(memory.virt_addr, size), dtype)

        a, c = allocate(k, np.int8), allocate(4 * n, np.int32)
        lib.rknn_matmul_set_io_mem(ctx, a[0], ffi.addressof(attrs, "A"))
        lib.rknn_matmul_set_io_mem(ctx, c[0], ffi.addressof(attrs, "C"))
        weights = [allocate(k * n, np.int8) for _ in range(WEIGHTS)]
        weights[0][1][:] = b.reshape(k // 32, 32, n // 32, 32).transpose(2, 0, 3, 1).ravel()
        return ctx, a, c, weights, ffi.addressof(attrs, "B"), attrs

    def __call__(self, x: np.ndarray, index: int) -> np.ndarray:
        out = np.empty((1, SIZE), np.int32)
        jobs = [self.pool.submit(self._run, core, x, index, out) for core in range(len(COLUMNS))]
        for job in jobs:
            job.result()
        return out

    def _run(self, core: int, x: np.ndarray, index: int, out: np.ndarray) -> None:
        lib, (ctx, a, c, weights, b_attr, _) = self.lib, self.cores[core]
        a[1][:] = x[0]
        lib.rknn_mem_sync(ctx, a[0], 1)
        lib.rknn_matmul_set_io_mem(ctx, weights[index][0], b_attr)
        lib.rknn_matmul_run(ctx)
        lib.rknn_mem_sync(ctx, c[0], 2)
        out[0, slice(*COLUMNS[core])] = c[1]


def integers(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(-128, 128, shape, dtype=np.int8)


def verified_already(_name: str, _result: Any) -> None:
    """A timed call computes nothing, so each case checks its contenders with `verify` first."""


def prepared(stack: ExitStack, rows: int) -> tuple[StandIn, np.ndarray, Callable[[], np.ndarray]]:
    stand_in, a, b = StandIn(stack), integers(rows, SIZE), integers(SIZE, SIZE)
    call = partial(nm.prepare(b, device=stand_in.device), a)
    stand_in.verify(call, a, b)
    return stand_in, a, call


def rotation(stack: ExitStack) -> Race:
    stand_in, a, b = StandIn(stack), integers(1, SIZE), integers(SIZE, SIZE)
    layers = itertools.cycle([nm.prepare(b, device=stand_in.device) for _ in range(WEIGHTS)])
    by_hand, indices = ByHand(stack, stand_in.lib, b), itertools.cycle(range(WEIGHTS))
    calls = {"npumat": lambda: next(layers)(a), "by hand": lambda: by_hand(a, next(indices))}
    for call in calls.values():
        stand_in.verify(call, a, b)
    flushed = {f"bytes flushed, {name}": stand_in.flushed_by(call) for name, call in calls.items()}
    peers = {"cffi from three threads": calls["by hand"]}
    return Race(calls["npumat"], peers, verified_already, lambda: flushed)


def quantising(stack: ExitStack) -> Race:
    stand_in, a, plain = prepared(stack, 1)
    x, b = (codes.clip(-127).astype(np.float32) for codes in (a, integers(SIZE, SIZE)))
    x[0, 0] = b[0] = 127  # with scales of 1, the result is exact
    layer = nm.prepare(b, compute="int8", bias=np.zeros(SIZE, np.float32), device=stand_in.device)
    stand_in.verify(partial(layer, x), x, b)
    return Race(partial(layer, x), {"the plain int8 call": plain}, verified_already)


def many_rows(stack: ExitStack) -> Race:
    _, a, call = prepared(stack, 512)
    device_a, device_c = a.copy(), np.ones((512, SIZE), np.int32)

    def copy() -> np.ndarray:
        device_a[...] = a
        return device_c.copy()

    return Race(call, {"copying A and C": copy}, verified_already)


def preparing(transposed: bool, stack: ExitStack) -> Race:
    stand_in, a, stored = StandIn(stack), integers(1, 4096), integers(4096, 4096)
    b, lib = stored.T if transposed else stored, stand_in.lib
    with nm.prepare(b, device=stand_in.device) as layer:
        stand_in.verify(partial(layer, a), a, b)

    def copy() -> None:  # malloc would hand NumPy the same warm pages again
        memory = lib.rknn_create_mem(0, stored.size)
        lib.ffi.memmove(memory.virt_addr, stored, stored.size)
        lib.rknn_destroy_mem(0, memory)

    def ours() -> None:
        nm.prepare(b, device=stand_in.device).close()

    return Race(ours, {"copying it into fresh memory": copy}, verified_already)


def overlap(stack: ExitStack) -> Race:
    stand_in, _, call = prepared(stack, 1)
    stand_in.variable("sleep_ns").value = 1_000_000
    return Race(call, {"one run": partial(stand_in.lib.rknn_matmul_run, 0)}, verified_already)


def cases() -> Iterable[Case]:
    yield Case(TABLE, f"int8 1x2048x2048, {WEIGHTS} weights in rotation", 0.5, rotation)
    yield Case(TABLE, '1x2048x2048 with compute="int8" and a bias', 1.3, quantising)
    yield Case(TABLE, "int8 512x2048x2048", 2, many_rows)
    yield Case(TABLE, "prepare int8 4096x4096 from [K,N]", 2.5, partial(preparing, False))
    yield Case(TABLE, "prepare int8 4096x4096 from [N,K]", 2.5, partial(preparing, True))
    yield Case(TABLE, "three cores, when a run sleeps 1 ms", 1.15, overlap)
