"""A backend's buffers on its GPU, and the limits that they are kept within."""

from __future__ import annotations

from math import inf
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from levelzero._backend.session import Session
from levelzero._backend.tiling import LARGEST_BUFFER, WORKSPACE, Tiling
from levelzero._objects.handles import Buffer
from levelzero._records import DeviceInfo
from npumat import UnsupportedError
from npumat._dtypes import Array
from npumat._ffi.library import Library
from npumat._ffi.owners import on_error

#: The memory of a weight that was used once is kept for the next, up to this size.
_LARGEST_SPARE = 2**26
#: For each GPU, the bytes that each of this process's open devices holds there.
_held: WeakKeyDictionary[Library, dict[str, dict[object, int]]] = WeakKeyDictionary()


class Workspace(NamedTuple):
    """Staging buffers for rows of A and C. On an integrated GPU `device` is `host`."""

    host: Buffer
    view: Array
    device: Buffer
    #: The steps that use it, under the first buffer of their weight. They end with either.
    steps: dict[Buffer, dict[Any, Any]]


class Memory:
    """The driver never checks the total, and pages when it is too much. So this does."""

    def __init__(self, session: Session, lib: Library, gpu: DeviceInfo, limit: int | None) -> None:
        self._session = session
        self._limit = limit or inf
        self._capacity = gpu.memory_size or inf
        self.largest_buffer = min(LARGEST_BUFFER, gpu.max_allocation)
        self.most_room = int(min(WORKSPACE, self.largest_buffer, self._capacity / 16))
        #: How many allocations a workspace has.
        self._copies = 1 if gpu.integrated else 2
        self._workspace: Workspace | None = None
        self._spare: Buffer | None = None
        self.nbytes = 0
        self._held = _held.setdefault(lib, {}).setdefault(gpu.device, {})
        #: How many resident weights need each least size of workspace.
        self._needs: dict[int, int] = {}

    def allocate(self, nbytes: int, *, host: bool = False, reuse: bool = False) -> Buffer:
        if reuse and self._spare is not None and self._spare.nbytes >= nbytes:
            spare, self._spare = self._spare, None
            return spare
        buffer = self._session.own(Buffer(self._session.context, nbytes, host=host))
        self._count(nbytes)
        return buffer

    def free(self, *buffers: Buffer) -> None:
        if self._workspace is not None:
            for buffer in buffers:
                self._workspace.steps.pop(buffer, None)
        self._count(-sum(buffer.nbytes for buffer in buffers))
        self._session.free(*buffers)

    def _count(self, change: int) -> None:
        self.nbytes = self._held[id(self)] = self.nbytes + change

    def recycle(self, buffer: Buffer) -> None:
        """Free it, or keep it for `allocate(reuse=True)`."""
        if buffer.nbytes > _LARGEST_SPARE:
            self.free(buffer)
        else:
            self._replace_spare(buffer)

    def _replace_spare(self, buffer: Buffer | None) -> None:
        old, self._spare = self._spare, buffer
        if old is not None:
            self.free(old)

    def remembered(self, buffer: Buffer) -> dict[Any, Any]:
        """The steps that were planned for the weight in `buffer`, and are still valid."""
        return {} if self._workspace is None else self._workspace.steps.get(buffer, {})

    def room(self) -> int:
        """The bytes that one copy of the workspace may have."""
        left = self._allowed() - self._weight_bytes()
        return int(min(self.most_room, left / self._copies))

    def workspace(self, nbytes: int, room: int) -> Workspace:
        """At least `nbytes`. It grows by doubling while that fits `room`."""
        if self._workspace is None or self._workspace.host.nbytes < nbytes:
            self._drop_workspace()
            size = max(nbytes, min(1 << (nbytes - 1).bit_length(), room))
            if self.nbytes + size * self._copies > self._allowed():
                self._replace_spare(None)
            host = self.allocate(size, host=True)
            with on_error(lambda: self.free(host)):
                device = host if self._copies == 1 else self.allocate(size)
            self._workspace = Workspace(host, host.view(), device, {})
        return self._workspace

    def _drop_workspace(self) -> None:
        if self._workspace is not None:
            buffers = (self._workspace.host, self._workspace.device)[: self._copies]
            self._workspace = None
            self.free(*buffers)

    def _weight_bytes(self) -> int:
        working = self._workspace.host.nbytes * self._copies if self._workspace else 0
        return self.nbytes - working - (self._spare.nbytes if self._spare else 0)

    def _elsewhere(self) -> int:
        """What other open devices hold on the same GPU."""
        return sum(list(self._held.values())) - self.nbytes  # list() excludes other threads

    def _allowed(self) -> float:
        return min(self._limit, self._capacity - self._elsewhere())

    def check_room(self, tiling: Tiling, own: int = 0, others: int = 0, workspace: int = 0) -> None:
        """Refuse a weight that does not fit beside the bytes of this device and of others."""
        workspace = max(workspace, tiling.least_workspace) * self._copies
        total = own + tiling.nbytes + workspace
        if total > self._limit:
            bound, remedy = f"memory_limit={self._limit} with {own}", "raise the limit"
        elif total + others > self._capacity:
            bound, remedy = f"the GPU's {self._capacity} bytes with {own + others}", "quantise it"
        else:
            return
        raise UnsupportedError(
            f"a weight of {tiling.nbytes} bytes and working buffers of {workspace} do not fit "
            f"{bound} in use; {remedy} or close other weights"
        )

    def suits_one_use(self, tiling: Tiling) -> bool:
        """Whether it could go in the spare buffer, and leave as much again for the workspace."""
        left = self._allowed() - self._weight_bytes() - self._least_workspace(tiling) * self._copies
        return tiling.nbytes <= min(_LARGEST_SPARE, left / 2)

    def _least_workspace(self, tiling: Tiling) -> int:
        """What that weight and the resident ones need."""
        return max(tiling.least_workspace, max(self._needs, default=0))

    def make_room(self, tiling: Tiling) -> None:
        """Refuse a new weight, or free the workspace and the spare buffer if it needs that."""
        workspace = self._least_workspace(tiling)
        if self.nbytes + tiling.nbytes + workspace * self._copies > self._allowed():
            self.check_room(tiling, self._weight_bytes(), self._elsewhere(), workspace)
            self._drop_workspace()
            self._replace_spare(None)

    def count_weight(self, tiling: Tiling, change: int) -> None:
        """Record that a weight was loaded (1) or closed (-1)."""
        if count := self._needs.pop(tiling.least_workspace, 0) + change:
            self._needs[tiling.least_workspace] = count

    def close(self) -> None:
        """Forget the buffers, which the session frees."""
        self._workspace = self._spare = None
        self.nbytes = 0
        self._held.pop(id(self), None)
