"""librknnrt as a C program calls it, with layouts written out index by index."""

import numpy as np

import emu
from emu._rknn import create_runtime
from npumat._dtypes import by_name

NORMAL, NATIVE, TRANSPOSED = 0, 1, 2
TO_DEVICE, FROM_DEVICE = 1, 2
NON_CACHEABLE = 2
INT4 = 10
DTYPES = {0: "float32", 1: "float16", 2: "int8", 4: "int16", 6: "int32", 10: "int8", 11: "bfloat16"}
SEGMENTS = {"rk3588": 8192, "rk3576": 4096, "rk3562": 4096}


def virtual(chip="rk3588", **faults):
    return create_runtime(chip, emu.Faults(**faults))


def packed(values, tensor_type):
    raw = np.ascontiguousarray(values, DTYPES[tensor_type]).ravel().view(np.uint8)
    return raw[0::2] & 15 | raw[1::2] << 4 if tensor_type == INT4 else raw


def tiled(b, sub_n, sub_k, segment):
    k, n = np.indices(b.shape)
    first = k // segment * segment
    depth, k = np.minimum(segment, len(b) - first), k - first
    tile = n // sub_n * (depth // sub_k) + k // sub_k
    out = np.empty(b.size, b.dtype)
    out[first * b.shape[1] + (tile * sub_n + n % sub_n) * sub_k + k % sub_k] = b
    return out


class Matmul:
    """A context, for one shape or for a list of them. `status` is what create returned."""

    def __init__(self, runtime, shape=(4, 64, 64), **fields):
        self.runtime, self.ffi, self.lib = runtime, runtime.ffi, runtime.lib
        dynamic = isinstance(shape, list)
        self.shapes = shape if dynamic else [shape]
        sizes = {} if dynamic else dict(zip("MKN", shape, strict=True))
        fields = {"type": 2, "B_layout": NATIVE} | sizes | fields
        self.info = self.ffi.new("rknn_matmul_info *", fields)
        self.attrs = self.ffi.new("rknn_matmul_io_attr[]", max(1, len(self.shapes)))
        handle = self.ffi.new("rknn_matmul_ctx *")
        if dynamic:
            create = getattr(self.lib, "rknn_matmul_create_dynamic_shape", None)
            create = create or self.lib.rknn_matmul_create_dyn_shape
            listed = self.ffi.new("rknn_matmul_shape[]", shape)
            self.status = create(handle, self.info, len(shape), listed, self.attrs)
        else:
            self.status = self.lib.rknn_matmul_create(handle, self.info, self.attrs)
        self.ctx, self.index, self.mems, self.values = handle[0], 0, {}, {}
        self.rng = np.random.default_rng(0)

    def attr(self, role):
        return self.ffi.addressof(self.attrs[self.index], role)

    def described(self):
        return {
            role: {
                "name": self.ffi.string(attr.name).decode(),
                "dims": list(attr.dims)[: attr.n_dims],
                "size": attr.size,
                "type": attr.type,
            }
            for role in "ABC"
            for attr in [self.attr(role)]
        }

    def allocate(self, size, flags=0):
        if flags:
            return self.lib.rknn_create_mem2(self.ctx, size, flags)
        return self.lib.rknn_create_mem(self.ctx, size)

    def window(self, mem, offset, size):
        return self.lib.rknn_create_mem_from_fd(self.ctx, mem.fd, mem.virt_addr, size, offset)

    def mem(self, role):
        if role not in self.mems:
            self.mems[role] = self.allocate(max(getattr(io, role).size for io in self.attrs))
        return self.mems[role]

    def view(self, mem):
        return np.frombuffer(self.ffi.buffer(mem.virt_addr + mem.offset, mem.size), np.uint8)

    def bind(self, role, mem=None):
        if mem is not None:
            self.mems[role] = mem
        return self.lib.rknn_matmul_set_io_mem(self.ctx, self.mem(role), self.attr(role))

    def select(self, shape):
        status = self.lib.rknn_matmul_set_dynamic_shape(
            self.ctx, self.ffi.new("rknn_matmul_shape *", shape)
        )
        if status == 0:
            self.index = self.shapes.index(shape)
        return status

    def write(self, role, values=None):
        """Small whole numbers unless given, so that every sum is exact."""
        (m, k, n), attr = self.shapes[self.index], self.attr(role)
        if values is None:
            values = self.rng.integers(-2, 3, (m, k) if role == "A" else (k, n))
        self.values[role] = values
        if attr.n_dims == 3:
            values = values.reshape(m, -1, attr.dims[2]).transpose(1, 0, 2)
        elif attr.n_dims == 4:
            segment = self.info.group_size or SEGMENTS.get(self.runtime.chip, k)
            values = tiled(values, attr.dims[2], attr.dims[3], segment)
        elif role == "B" and self.info.B_layout == TRANSPOSED:
            values = values.T
        raw = packed(values, attr.type)
        self.view(self.mem(role))[: raw.size] = raw

    def load(self, roles="ABC", **values):
        assert self.status == 0
        for role in roles:
            if role != "C":
                self.write(role, values.get(role))
            assert self.bind(role) == 0
        return self

    def set_scales(self, scales, name="B", zero_point=0):
        scales = self.ffi.new("float[]", list(scales))
        self.params = self.ffi.new("rknn_quant_params *", {"name": name.encode()})
        self.params.scale, self.params.scale_len = scales, len(scales)
        zero_points = self.ffi.new("int32_t[]", [zero_point or 0] * len(scales))
        if zero_point is not None:
            self.params.zp, self.params.zp_len = zero_points, len(scales)
        self.kept = scales, zero_points
        return self.lib.rknn_matmul_set_quant_params(self.ctx, self.params)

    def run(self):
        return self.lib.rknn_matmul_run(self.ctx)

    def output(self):
        (m, _, n), attr = self.shapes[self.index], self.attr("C")
        c = self.view(self.mem("C"))[: attr.size].view(by_name(DTYPES[attr.type])).copy()
        if attr.n_dims == 3:
            c = c.reshape(-1, m, attr.dims[2]).transpose(1, 0, 2)
        return c.reshape(m, n)

    def result(self):
        assert self.run() == 0
        return self.output()

    def exact(self):
        return self.values["A"].astype(float) @ self.values["B"].astype(float)

    def is_right(self):
        return np.array_equal(self.result(), self.exact())

    def close(self):
        for mem in self.mems.values():
            assert self.lib.rknn_destroy_mem(self.ctx, mem) == 0
        assert self.lib.rknn_matmul_destroy(self.ctx) == 0
