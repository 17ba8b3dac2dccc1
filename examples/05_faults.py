"""See how your code meets a failing NPU, without one."""

import numpy as np

import emu
import npumat as nm

a = np.ones((32, 32), np.int8)

with nm.device("emu:rk3588", cores=[0]) as device:
    nm.matmul(a, a, device=device)
    faults = emu.runtime_of(device).faults
    faults.function, faults.fail = "rknn_matmul_run", 1
    try:
        nm.matmul(a, a, device=device)
    except nm.DeviceError as error:
        print("caught:", error)
    print("the next call gives", nm.matmul(a, a, device=device)[0, 0])
