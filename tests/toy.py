"""The shortest backend there is: float16 only, and nothing but `load`."""

import numpy as np

from npumat.backend import Backend, Mode, Weight


class ToyWeight(Weight):
    def __init__(self, backend, b):
        self.backend, self.b, self.nbytes = backend, b.copy(), b.nbytes
        backend.live += 1

    def multiply(self, a, out):
        self.backend.during_multiply()
        out[...] = a.astype(np.float32) @ self.b.astype(np.float32)

    def read(self):
        return self.b

    def close(self):
        self.backend.live -= 1


class Toy(Backend):
    def __init__(self):
        self.live = self.loads = 0
        self.closed = False

    def modes(self):
        return [Mode("float16", "float16", "float32")]

    def load(self, mode, b, *, keep):
        self.loads += 1
        return ToyWeight(self, b)

    def during_multiply(self):
        pass

    def close(self):
        assert not self.live
        self.closed = True
