"""Just enough OpenCL to run SPIR-V on the CPU runtime that .ci/install-opencl sets up."""

import ctypes as c
import os
from functools import cache
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "npumat"
PREFIX = Path(os.environ.get("NPUMAT_OPENCL_DIR") or CACHE / "opencl")
LOADER = PREFIX / "lib" / "libOpenCL.so.1"
STAND_IN = Path(__file__).with_name("dpas_stand_in.cl")

_DEVICE_TYPE_CPU = 2
_PROGRAM_BUILD_LOG = 0x1183
size_t, pointer = c.c_size_t, c.c_void_p


class OpenCL:
    """One CPU device, on which every host address is a valid kernel argument."""

    def __init__(self):
        os.environ["OCL_ICD_VENDORS"] = str(PREFIX / "etc" / "OpenCL" / "vendors")
        os.environ.setdefault("POCL_CACHE_DIR", str(PREFIX / "kernel-cache"))
        self.lib = c.CDLL(str(LOADER))
        platform, self.device = pointer(), pointer()
        self.call("clGetPlatformIDs", 1, c.byref(platform), None)
        self.devices = c.byref(self.device)
        self.call("clGetDeviceIDs", platform, c.c_uint64(_DEVICE_TYPE_CPU), 1, self.devices, None)
        self.context = self.create("clCreateContext", None, 1, self.devices, None, None)
        self.queue = self.create("clCreateCommandQueue", self.context, self.device, c.c_uint64(0))

    def call(self, name, *arguments):
        code = getattr(self.lib, name)(*arguments)
        assert code == 0, f"{name} returned {code}"

    def create(self, name, *arguments):
        function, code = getattr(self.lib, name), c.c_int()
        function.restype = pointer
        made = pointer(function(*arguments, c.byref(code)))
        assert code.value == 0, f"{name} returned {code.value}"
        return made

    def compiled(self, program, options=b""):
        code = self.lib.clCompileProgram(program, 1, self.devices, options, 0, *[None] * 4)
        log = c.create_string_buffer(1 << 16)
        query = (_PROGRAM_BUILD_LOG, size_t(len(log)), log, None)
        self.call("clGetProgramBuildInfo", program, self.device, *query)
        assert code == 0, log.value.decode()
        return program

    @cache  # noqa: B019
    def stand_in(self):
        source = c.c_char_p(STAND_IN.read_bytes())
        program = self.create("clCreateProgramWithSource", self.context, 1, c.byref(source), None)
        return self.compiled(program, b"-cl-std=CL3.0")

    @cache  # noqa: B019
    def program(self, spirv):
        """The unchanged module, linked with software for DPAS if it calls for that."""
        module = self.create("clCreateProgramWithIL", self.context, spirv, size_t(len(spirv)))
        if b"matrix_mad" not in spirv:
            self.call("clBuildProgram", module, 1, self.devices, b"", None, None)
            return module
        parts = (pointer * 2)(self.compiled(module), self.stand_in())
        return self.create(
            "clLinkProgram", self.context, 1, self.devices, b"", 2, parts, None, None
        )

    def run(self, spirv, entry, arguments, group_size, group_count, offset=(0, 0, 0)):
        """Launch and wait. An argument is an address, or the bytes of a scalar."""
        kernel = self.create("clCreateKernel", self.program(spirv), entry.encode())
        for index, value in enumerate(arguments):
            if isinstance(value, bytes):
                self.call("clSetKernelArg", kernel, index, size_t(len(value)), value)
            else:
                self.call("clSetKernelArgSVMPointer", kernel, index, pointer(value))
        total = [size * count for size, count in zip(group_size, group_count, strict=True)]
        grid = ((size_t * 3)(*each) for each in (offset, total, group_size))
        self.call("clEnqueueNDRangeKernel", self.queue, kernel, 3, *grid, 0, None, None)
        self.call("clFinish", self.queue)
        self.call("clReleaseKernel", kernel)


@cache
def cpu():
    return OpenCL()
