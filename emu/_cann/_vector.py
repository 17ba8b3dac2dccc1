"""aclnnLinalgCross, aclnnCast and aclnnTransQuantParamV2."""

from __future__ import annotations

import numpy as np

from emu._cann._elements import BF16, F16, F32, PLAIN_TYPES, TYPES
from emu._cann._platform import MODERN, V8_1, Platform
from emu._cann._status import NN_INNER_NULLPTR, modelled, need
from emu._cann._tensors import Job, Kernel, Tensor, broadcast, check

INTEGERS = ("int8", "int16", "int32", "int64", "uint8")
COMPLEX = ("complex64", "complex128")


def cross(platform: Platform, self: Tensor, other: Tensor, dim: int, out: Tensor) -> Job:
    bf16 = [BF16] if platform.modern else []
    check("self", self, *INTEGERS, F16, *bf16, F32, "float64", *COMPLEX)
    for name, tensor in (("self", self), ("other", other), ("out", out)):
        check(name, tensor, self.dtype, ranks=range(1, 9))
    shape = broadcast(self.shape, other.shape)
    need(out.shape == shape, f"out must have shape {shape}, not {out.shape}")
    need(-len(shape) <= dim < len(shape), f"dim {dim} is out of range for {shape}")
    need(shape[dim] == 3, f"dim {dim} of {shape} must have size 3")
    on_ai_cpu = self.dtype in ("int64", "float64", *COMPLEX)
    has_kernel = on_ai_cpu or (platform.family, platform.version) != ("310P", V8_1)
    # A general code: only the text, in CANN's own grammar, tells that a kernel is missing.
    need(has_kernel, "Op Cross does not has any binary.", NN_INNER_NULLPTR)

    def run(kernel: Kernel) -> None:
        read = kernel.floats if self.dtype in (F16, BF16) else kernel.read
        a, b = (np.broadcast_to(read(tensor), shape) for tensor in (self, other))
        (a1, b1), (a2, b2) = ([np.roll(x, -step, dim) for x in (a, b)] for step in (1, 2))
        kernel.write(out, a1 * b2 - a2 * b1)

    return Job([out], run)


def cast(platform: Platform, self: Tensor, code: int, out: Tensor) -> Job:
    check("out", out, TYPES.get(code, f"type {code}"))
    types = {self.dtype, out.dtype}
    modelled(types <= PLAIN_TYPES - set(COMPLEX), f"a cast from {self.dtype} to {out.dtype}")
    if BF16 in types:
        platform.runs("bfloat16", *MODERN)
    check("self", self, ranks=range(9))
    need(out.shape == self.shape, f"out must have shape {self.shape}, not {out.shape}")
    return Job([out], lambda kernel: kernel.write(out, kernel.read(self)))


def trans_quant_param(platform: Platform, scale: Tensor, offset: Tensor | None, out: Tensor) -> Job:
    platform.runs("aclnnTransQuantParamV2", *MODERN, "310P")
    inputs = {"scale": scale} | ({"offset": offset} if offset else {})
    for name, tensor in inputs.items():
        check(name, tensor, F32, ranks=[1, 2], dense=True)
        need(tensor.size, f"{name} is empty")
    shape = broadcast(scale.shape, offset.shape[-1:]) if offset else scale.shape
    check("out", out, "uint64", "int64")
    need(out.shape == shape, f"out must have shape {shape}, not {out.shape}")

    def run(kernel: Kernel) -> None:
        words = kernel.read(scale).view(np.uint32).astype(np.int64) & 0xFFFFE000 | 1 << 46
        if offset:
            shift = np.clip(np.rint(kernel.read(offset).reshape(-1)), -256, 255).astype(np.int64)
            words = words | (shift & 0x1FF) << 37
        kernel.write(out, words)

    return Job([out], run)
