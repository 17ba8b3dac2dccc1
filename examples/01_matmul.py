"""The main job: multiply on the best device here, and say where that was."""

import numpy as np

import npumat as nm

rng = np.random.default_rng(0)
a = rng.standard_normal((100, 300)).astype(np.float16)
b = rng.standard_normal((300, 200)).astype(np.float16)
exact = a.astype(np.float64) @ b.astype(np.float64)

# First wherever "auto" leads; then through the code that a board runs, on a virtual RK3588.
for request in (None, "emu:rk3588"):
    c = nm.matmul(a, b, device=request)
    device = nm.explain(a, b, device=request).device
    print(f"{c.shape} {c.dtype} ran on {device}; largest error {abs(c - exact).max():.1e}")

kernels = device.stats()["kernels"]
print("C kernels: not in use" if kernels == "numpy" else f"C kernels: in use ({kernels})")
