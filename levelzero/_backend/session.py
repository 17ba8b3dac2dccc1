"""A backend's state on its GPU: context, command list, kernels, memory and the memory limit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeVar

from levelzero._backend.tiling import LARGEST_BUFFER, LEAST_ROWS, WORKSPACE, Tiling
from levelzero._kernels import Program
from levelzero._objects.commands import CommandList
from levelzero._objects.handles import Buffer, Context, Kernel, Module
from levelzero._probe.discovery import FoundDevice
from npumat import DeviceError, UnsupportedError
from npumat._dtypes import Array
from npumat._ffi.library import Library
from npumat._ffi.owners import Owner, on_error

T = TypeVar("T", bound=Owner)

#: The memory of a weight that was used once is kept for the next, up to this size.
_LARGEST_SPARE = 2**26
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


class Workspace(NamedTuple):
    """Staging buffers for rows of A and C. On an integrated GPU `device` is `host`."""

    host: Buffer
    view: Array
    device: Buffer


class Session:
    """Everything is made on first use, so a failure leaves nothing half made."""

    def __init__(self, lib: Library, gpu: FoundDevice, memory_limit: int | None) -> None:
        self._gpu = gpu
        self._lib = lib
        self.memory_limit = memory_limit
        self.largest_buffer = min(LARGEST_BUFFER, gpu.record.max_allocation)
        self.seconds = {"pack_seconds": 0.0, "run_seconds": 0.0, "unpack_seconds": 0.0}
        #: How many allocations a workspace has.
        self._copies = 1 if gpu.record.integrated else 2
        self._owned: dict[Owner, None] = {}  # oldest first
        self._context: Context | None = None
        self._commands: CommandList | None = None
        self.modules: dict[Program, Module] = {}
        self._refusals: dict[Program, str] = {}
        self.kernels: dict[str, Kernel] = {}
        self._workspace: Workspace | None = None
        self._spare: Buffer | None = None
        self._nbytes = 0
        self._weight_bytes = 0
        #: How many resident weights need each least size of workspace.
        self._needs: Counter[int] = Counter()

    def stats(self) -> dict[str, float]:
        return {"handles": len(self._owned), "bytes": self._nbytes, **self.seconds}

    @property
    def context(self) -> Context:
        if self._context is None:
            self._context = self._own(Context._of(self._lib, self._gpu))
        return self._context

    def _own(self, made: T) -> T:
        self._owned[made] = None
        self._nbytes += made.nbytes if isinstance(made, Buffer) else 0
        return made

    def free(self, *owners: Owner) -> None:
        """Close all of them, the last first, even if some fail."""
        with ExitStack() as stack:
            for owner in dict.fromkeys(owners):
                del self._owned[owner]
                self._nbytes -= owner.nbytes if isinstance(owner, Buffer) else 0
                stack.push(owner)

    @contextmanager
    def commands(self) -> Iterator[CommandList]:
        """The command list, idle before and after the block."""
        if self._commands is None:
            self._commands = self._own(CommandList(self.context, timeout=_WAIT_SECONDS))
        commands = self._commands
        commands.synchronize()  # a call only if the last wait failed
        with on_error(commands.synchronize):
            yield commands
            commands.synchronize()

    def build(self, program: Program) -> None:
        """Put its entry points in `kernels`; UnsupportedError if the driver cannot build it."""
        if program not in self._refusals:
            try:
                self._build(program)
                return
            except DeviceError as error:
                self._refusals[program] = self._permanent(program, error)
        raise UnsupportedError(self._refusals[program])

    def _build(self, program: Program) -> None:
        if program not in self.modules:
            self.modules[program] = self._own(Module(self.context, program.path.read_bytes()))
        for entry in self.modules[program].kernels:
            if entry not in self.kernels:
                self.kernels[entry] = self._own(Kernel(self.modules[program], entry))

    def _permanent(self, program: Program, error: DeviceError) -> str:
        """Why a build can never succeed. Raises `error` if another attempt might."""
        names = _PERMANENT.get(error.function, ())
        if error.code not in [getattr(self._lib, f"ZE_RESULT_ERROR_{name}") for name in names]:
            raise error
        if error.code == self._lib.ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE:
            return f"the driver has no compiler; install Intel's libigc ({error})"
        return f"the driver cannot build {program.name}: {error}"

    def allocate(self, nbytes: int, *, reuse: bool = False) -> Buffer:
        if reuse and self._spare is not None and self._spare.nbytes >= nbytes:
            spare, self._spare = self._spare, None
            return spare
        return self._own(Buffer(self.context, nbytes))

    def recycle(self, memory: Buffer) -> None:
        """Free it, or keep it for `allocate(reuse=True)`."""
        if memory.nbytes > _LARGEST_SPARE:
            self.free(memory)
        else:
            self._replace_spare(memory)

    def _replace_spare(self, memory: Buffer | None) -> None:
        old, self._spare = self._spare, memory
        if old is not None:
            self.free(old)

    def workspace(self, nbytes: int, room: int) -> Workspace:
        """At least `nbytes`. It grows by doubling while that fits `room`."""
        if self._workspace is None or self._workspace.host.nbytes < nbytes:
            self._drop_workspace()
            size = max(nbytes, min(1 << (nbytes - 1).bit_length(), room))
            host = self._own(Buffer(self.context, size, host=True))
            with on_error(lambda: self.free(host)):
                device = host if self._copies == 1 else self.allocate(size)
            self._workspace = Workspace(host, host.view(), device)
        return self._workspace

    def _drop_workspace(self) -> None:
        if self._workspace is not None:
            memories = (self._workspace.host, self._workspace.device)
            self._workspace = None
            self.free(*memories)

    def check_room(self, tiling: Tiling, resident: int = 0, workspace: int = 0) -> None:
        """Refuse a weight that would pass the limit, beside `resident` bytes of other weights."""
        workspace = max(workspace, tiling.workspace_bytes(LEAST_ROWS)) * self._copies
        limit = self.memory_limit
        if limit is not None and resident + tiling.nbytes + workspace > limit:
            raise UnsupportedError(
                f"a weight of {tiling.nbytes} bytes and working buffers of {workspace} do not fit "
                f"memory_limit={limit} with {resident} in use; "
                "raise the limit or close other weights"
            )

    def make_room(self, tiling: Tiling) -> None:
        """Refuse a new weight, or free the workspace and the spare buffer if it needs that."""
        if self.memory_limit is None:
            return
        self.check_room(tiling, self._weight_bytes, max(self._needs, default=0))
        if self._nbytes + tiling.nbytes > self.memory_limit:
            self._drop_workspace()
            self._replace_spare(None)

    def count_weight(self, tiling: Tiling, change: int) -> None:
        """Record that a weight was loaded (1) or closed (-1)."""
        self._weight_bytes += change * tiling.nbytes
        self._needs += Counter({tiling.workspace_bytes(LEAST_ROWS): change})  # drops zero counts

    def room(self) -> int:
        """The bytes that one copy of the workspace may have."""
        largest = self.largest_buffer
        room = min(WORKSPACE, largest, (self._gpu.record.memory_size or largest) // 16)
        if self.memory_limit is None:
            return room
        return min(room, (self.memory_limit - self._weight_bytes) // self._copies)

    def close(self) -> None:
        self._workspace = self._spare = None
        self.free(*self._owned)
