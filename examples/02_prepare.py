"""Prepare a weight once, and call it with any number of rows."""

import numpy as np

import npumat as nm

weight = np.ones((256, 128), np.int8)

with nm.prepare(weight, bias=np.arange(128), device="rknpu,emu:rk3588") as layer:
    for rows in (1, 7, 300):
        y = np.ones((rows, 256), np.int8) @ layer
        print(y.shape, y.dtype, y[0, :3], "on", layer.device)
