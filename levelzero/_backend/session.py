"""A backend's state on its GPU: its context, command list and kernels."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TypeVar

from levelzero._kernels import Program
from levelzero._objects.commands import CommandList
from levelzero._objects.handles import Context, Kernel, Module
from levelzero._probe.discovery import FoundDevice
from npumat import DeviceError, UnsupportedError
from npumat._ffi.library import Library
from npumat._ffi.owners import Owner

T = TypeVar("T", bound=Owner)

#: The xe driver never ends a kernel that hangs, and Ctrl-C is held back during a product.
_WAIT_SECONDS = 60
_PERMANENT = {
    "zeModuleCreate": (
        "DEPENDENCY_UNAVAILABLE",
        "MODULE_BUILD_FAILURE",
        "MODULE_LINK_FAILURE",
        "UNSUPPORTED_FEATURE",
    ),
    "zeKernelCreate": (
        "INVALID_GROUP_SIZE_DIMENSION",
        "INVALID_KERNEL_NAME",
        "INVALID_MODULE_UNLINKED",
    ),
}


class Session:
    """Everything is made on first use, so a failure leaves nothing half made."""

    def __init__(self, lib: Library, gpu: FoundDevice) -> None:
        self._gpu = gpu
        self._lib = lib
        self.seconds = {"pack_seconds": 0.0, "run_seconds": 0.0, "unpack_seconds": 0.0}
        self.owned: dict[Owner, None] = {}  # oldest first
        self._context: Context | None = None
        self._commands: CommandList | None = None
        self.modules: dict[Program, Module] = {}
        self._built: set[Program] = set()
        self._refusals: dict[Program, str] = {}
        self.kernels: dict[str, Kernel] = {}

    @property
    def context(self) -> Context:
        if self._context is None:
            self._context = self.own(Context._of(self._lib, self._gpu))
        return self._context

    def own(self, made: T) -> T:
        self.owned[made] = None
        return made

    def free(self, *owners: Owner) -> None:
        """Close all of them, the last first, even if some fail."""
        with ExitStack() as stack:
            for owner in owners:
                del self.owned[owner]
                stack.push(owner)

    def commands(self) -> CommandList:
        """The command list, with nothing pending."""
        if self._commands is None:
            self._commands = self.own(CommandList(self.context, timeout=_WAIT_SECONDS))
        if self._commands._pending.busy:  # the last wait failed
            self._commands.synchronize()
        return self._commands

    def build(self, program: Program) -> None:
        """Put its entry points in `kernels`; UnsupportedError if the driver cannot build it."""
        if program in self._built:
            return
        if program not in self._refusals:
            try:
                self._build(program)
                self._built.add(program)
                return
            except DeviceError as error:
                self._refusals[program] = self._permanent(program, error)
        raise UnsupportedError(self._refusals[program])

    def _build(self, program: Program) -> None:
        if program not in self.modules:
            self.modules[program] = self.own(Module(self.context, program.path.read_bytes()))
        for entry in self.modules[program].kernels:
            if entry not in self.kernels:
                self.kernels[entry] = self.own(Kernel(self.modules[program], entry))

    def _permanent(self, program: Program, error: DeviceError) -> str:
        """Why a build can never succeed. Raises `error` if another attempt might."""
        names = _PERMANENT.get(error.function, ())
        if error.code not in [getattr(self._lib, f"ZE_RESULT_ERROR_{name}") for name in names]:
            raise error
        if error.code == self._lib.ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE:
            return f"the driver has no compiler; install Intel's libigc ({error})"
        return f"the driver cannot build {program.name}: {error}"

    def close(self) -> None:
        self.free(*self.owned)
