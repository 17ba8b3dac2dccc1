"""A plain client of the C API, independent of the ascend package's own objects."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

import emu

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E2M1, E8M0, INT4 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu, ml_dtypes.int4
CODES = {
    np.dtype(dtype): code
    for dtype, code in [
        *zip(["f4", "f2", "i1", "i4", "u1"], range(5), strict=True),
        *zip(["i2", "u2", "u4", "i8", "u8", "f8", "?"], range(6, 13), strict=True),
        *[("c8", 16), ("c16", 17), (BF16, 27), (INT4, 29), (E5M2, 35), (E4M3, 36)],
        *[(E8M0, 37), (E2M1, 40)],
    ]
}
TO_DEVICE, TO_HOST = 1, 2


class Failed(Exception):
    def __init__(self, code, message):
        super().__init__(f"{code}: {message}")
        self.code = code


class Card:
    """`card.aclrtFree(p)` raises Failed where `card.lib.aclrtFree(p)` returns a status."""

    def __init__(self, chip="ascend910b4", version=None, **options):
        self.runtime = emu.runtime(chip, emu.Faults(version=version), **options)
        self.lib, self.ffi, self.faults = self.runtime.lib, self.runtime.ffi, self.runtime.faults
        self.aclInit(None)
        self.context = self.made("aclrtCreateContext", 0)
        self.stream = self.made("aclrtCreateStream")
        self.undo = contextlib.ExitStack()
        self.addresses = {}

    def __getattr__(self, name):
        def call(*arguments):
            pointers = [self.ffi.NULL if each is None else each for each in arguments]
            if code := getattr(self.lib, name)(*pointers):
                raise Failed(code, self.ffi.string(self.lib.aclGetRecentErrMsg()).decode())

        return call

    def made(self, function, *arguments):
        result = self.ffi.new("void **")
        getattr(self, function)(result, *arguments)
        return result[0]

    def close(self):
        self.sync()
        self.undo.close()
        self.aclrtDestroyStream(self.stream)
        self.aclrtDestroyContext(self.context)

    def sync(self):
        self.aclrtSynchronizeStream(self.stream)

    def malloc(self, size):
        address = self.made("aclrtMalloc", max(size, 1), 0)
        self.undo.callback(self.aclrtFree, address)
        return address

    def upload(self, array, address=None):
        data = array.tobytes()
        address = address or self.malloc(len(data))
        self.aclrtMemcpy(address, len(data), self.ffi.from_buffer(data), len(data), TO_DEVICE)
        return address

    def download(self, address, shape, dtype):
        data = np.empty(int(np.prod(shape)) * np.dtype(dtype).itemsize, np.uint8)
        self.aclrtMemcpy(self.ffi.from_buffer(data), data.size, address, data.size, TO_HOST)
        return data.view(dtype).reshape(shape)

    def describe(self, address, shape, code, strides=None, offset=0, storage=None):
        """A tensor that the caller must destroy."""
        steps, storage = strides or self.ffi.NULL, [storage or int(np.prod(shape))]
        return self.lib.aclCreateTensor(
            list(shape), len(shape), code, steps, offset, 2, storage, 1, address
        )

    def tensor(self, array, owned=True):
        """A tensor with the strides of `array`, over a copy of all the memory that it spans."""
        strides = [step // array.itemsize for step in array.strides]
        reach = 1 + np.dot(np.subtract(array.shape, 1), strides) if array.size else 0
        bits = array.view(f"V{array.itemsize}")
        flat = np.lib.stride_tricks.as_strided(bits, [int(reach)], [array.itemsize])
        if array.dtype in (E2M1, INT4):
            nibbles = np.append(flat.view(np.uint8), np.zeros(flat.size % 2, np.uint8)) & 15
            flat = nibbles[::2] + 16 * nibbles[1::2]
        address = self.upload(flat)
        handle = self.describe(address, array.shape, CODES[array.dtype], strides, 0, int(reach))
        self.addresses[id(array)] = address
        if owned:
            self.undo.callback(self.aclDestroyTensor, handle)
        return handle

    def argument(self, value):
        if isinstance(value, np.ndarray):
            return self.tensor(value)
        if isinstance(value, list):
            handle = self.lib.aclCreateTensorList(
                [self.tensor(x, False) for x in value], len(value)
            )
            self.undo.callback(self.aclDestroyTensorList, handle)
        elif isinstance(value, float):
            handle = self.lib.aclCreateScalar(self.ffi.new("float *", value), 0)
            self.undo.callback(self.aclDestroyScalar, handle)
        else:
            return value
        return handle

    def plan(self, operation, *arguments):
        size, executor = self.ffi.new("uint64_t *"), self.ffi.new("aclOpExecutor **")
        phase_one = getattr(self, f"aclnn{operation}GetWorkspaceSize")
        phase_one(*map(self.argument, arguments), size, executor)
        return size[0], executor[0]

    def launch(self, operation, *arguments):
        """Both phases. Gives the workspace."""
        size, executor = self.plan(operation, *arguments)
        workspace = self.malloc(size)
        getattr(self, f"aclnn{operation}")(workspace, size, executor, self.stream)
        return workspace

    def result(self, array):
        return self.download(self.addresses[id(array)], array.shape, array.dtype)

    def run(self, operation, *arguments, out):
        """Run an operation; `...` among the arguments stands for `out`."""
        self.launch(operation, *(out if each is ... else each for each in arguments))
        self.sync()
        return self.result(out[0] if isinstance(out, list) else out)

    @contextlib.contextmanager
    def refuses(self, code, text=None):
        with pytest.raises(Failed, match=text) as caught:
            yield
        assert caught.value.code == code
        assert not self.runtime.misuse

    @contextlib.contextmanager
    def reports(self, text):
        """The block fails as misuse."""
        with pytest.raises(Failed, match=text):
            yield
        assert len(self.runtime.misuse) == 1
        self.runtime.misuse.clear()


def numbers(shape, dtype, seed=0, limit=4):
    """Small whole numbers, whose products are exact in any order."""
    return np.random.default_rng(seed).integers(-limit, limit + 1, shape).astype(dtype)


def wide(array):
    return array.astype(np.float32).astype(np.float64)


def restrided(array):
    """The same values with the last two axes swapped in memory."""
    return array.swapaxes(-1, -2).copy().swapaxes(-1, -2)
