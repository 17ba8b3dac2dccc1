"""A ctypes script with structs copied by hand. It knows nothing of npumat, or even of NumPy."""

import ctypes as c
import random
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

M, K, N = 3, 32, 16


class Attr(c.Structure):
    _fields_ = (("name", c.c_char * 256), ("dims", c.c_uint32 * 17), ("size", c.c_uint32 * 2))


class Mem(c.Structure):
    _fields_ = (("virt_addr", c.c_void_p), ("rest", c.c_char * 32))


lib = c.CDLL("/usr/lib/librknnrt.so")
lib.rknn_create_mem.restype = c.POINTER(Mem)


class Matmul:
    def __init__(self):
        self.lib, self.ctx, self.io = lib, c.c_uint64(), (Attr * 3)()
        self.mems = []
        status = lib.rknn_matmul_create(c.byref(self.ctx), (c.c_int32 * 16)(M, K, N, 1), self.io)
        if status:
            sys.exit(f"create returned {status}")
        self.mems = [lib.rknn_create_mem(self.ctx, attr.size[0]) for attr in self.io]

    def write(self, index, values):
        data = struct.pack(f"{len(values)}e", *values)
        c.memmove(self.mems[index].contents.virt_addr, data, len(data))

    def bind(self):
        for mem, attr in zip(self.mems, self.io, strict=True):
            assert lib.rknn_matmul_set_io_mem(self.ctx, mem, c.byref(attr)) == 0

    def run(self):
        assert lib.rknn_matmul_run(self.ctx) == 0
        return (c.c_float * (M * N)).from_address(self.mems[2].contents.virt_addr)[:]

    def __del__(self):
        for mem in self.mems:
            self.lib.rknn_destroy_mem(self.ctx, mem)
        self.lib.rknn_matmul_destroy(self.ctx)


def is_right(seed):
    numbers = random.Random(seed)
    a, b = ([numbers.randrange(-9, 9) / 2 for _ in range(size)] for size in (M * K, K * N))
    matmul = Matmul()
    if "bind-first" in sys.argv:
        matmul.bind()
    matmul.write(0, a)
    matmul.write(1, b)
    if "bind-first" not in sys.argv:
        matmul.bind()
    exact = [sum(a[i // N * K + k] * b[k * N + i % N] for k in range(K)) for i in range(M * N)]
    return matmul.run() == exact


with ThreadPoolExecutor(3) as pool:
    print(sum(pool.map(is_right, range(12))), "right")
freed_at_shutdown = Matmul()
