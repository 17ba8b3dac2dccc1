"""Ask where a product would run, and why not elsewhere."""

import numpy as np

import npumat as nm

a, b = np.ones((8, 64), np.float32), np.ones((64, 32), np.float32)

# The NPU has no float32, and npumat never rounds unasked: the next listed device takes it.
print(nm.explain(a, b, device="emu:rk3588,emu"), end="\n\n")

# With your word that float16 is good enough, it runs on the NPU.
print(nm.explain(a, b, device="emu:rk3588,emu", compute="float16"))
