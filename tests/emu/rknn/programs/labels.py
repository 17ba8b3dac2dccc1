"""Prints what each of npumat's reports says of the device `rknpu`."""

import sys

import numpy as np

import npumat as nm
from npumat._cli import main

a = np.ones((4, 36), "float16")
print("product:", nm.matmul(a, a.T, device="rknpu").max(), nm.device("rknpu").emulated)
with nm.prepare(a.T, device="rknpu|emu") as layer:
    for _ in range(10):
        layer(a)
    print("timed:", "measured" in str(nm.explain(a, layer)))
print(nm.explain(a, a.T, device="rknpu"))
main(["bench", "--device", "rknpu", "--sizes", "32", "--types", "int8"])
main(["probe", "--device", "rknpu", "--require", "rknpu"])
sys.exit(main(["selftest", "--device", "rknpu", "--json"]))
