"""The second phase of an aclnn operation, and the waiting that CANN leaves to its caller."""

from __future__ import annotations

import threading
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from ascend._capi import call, output
from ascend._objects.arguments import Arguments
from ascend._objects.context import Context, Session
from ascend._objects.executors import Executor
from ascend._objects.memory import Buffer
from npumat import DeviceError
from npumat._arrays import expect
from npumat._ffi.owners import Owner


class Stream(Owner):
    """A queue of work, with one workspace that its operations reuse.

    Whatever launched work needs stays allocated until it has been waited for, closed or not.
    Closing the stream waits for its work.
    """

    __module__ = "ascend"

    def __init__(self, context: Context) -> None:
        expect(context, Context, "context")
        self._context = context
        self._session = session = context._session
        create = partial(Queue, session, weakref.ref(self))
        self._handle = session.own("Ascend stream", create, Queue.destroy, context)
        self._queue = self._handle.value

    def run(self, operation: str, *arguments: Any) -> None:
        """Plan an operation as Executor does, and launch it."""
        with Executor(self._context, operation, *arguments) as executor:
            self.launch(executor)

    def launch(self, executor: Executor) -> None:
        """Queue an executor's operation, and return without waiting for it. It runs once.

        It first waits for another stream that it would race with. A grouped product waits for all
        work, since its group list is read back and checked.
        """
        expect(executor, Executor, "executor")
        if executor._session is not self._session:
            raise ValueError("the executor belongs to another Context")
        with executor._handle.borrow() as plan, self._session.current():
            if plan.groups:
                plan.groups.check(self._session)
        self._launch(executor)

    def _launch(self, executor: Executor) -> None:
        with self._handle.borrow() as queue, self._session.current():
            with executor._handle.borrow() as plan:
                for other in tuple(self._session.busy):
                    if other is not queue and other.conflicts_with(plan.arguments):
                        other.wait_if_busy()
            queue.launch(self._context, executor)

    def synchronize(self) -> None:
        """Wait for all that was launched. A kernel's failure is raised here."""
        with self._handle.borrow() as queue, self._session.current():
            queue.wait()


class Queue:
    """An aclrtStream and what its work holds. It can be waited for while its Stream is closing.

    The caller of each method has made the context current.
    """

    def __init__(self, session: Session, owner: weakref.ref[Stream]) -> None:
        self.pointer = output(session.lib, "aclrtCreateStream", "aclrtStream")
        self._session = session
        self._owner = owner
        self._lock = threading.RLock()
        self._workspace: Buffer | None = None
        self._in_flight = ExitStack()
        self._used: set[Any] = set()
        self._written: set[Any] = set()

    def conflicts_with(self, arguments: Arguments) -> bool:
        return not (
            self._written.isdisjoint(arguments.used) and self._used.isdisjoint(arguments.written)
        )

    def launch(self, context: Context, executor: Executor) -> None:
        lib = self._session.lib
        with self._lock:
            with ExitStack() as needed:
                plan = needed.enter_context(executor._handle.borrow())
                size, workspace = plan.workspace_size, lib.ffi.NULL
                if size:
                    buffer = self._workspace_for(context, size)
                    workspace = needed.enter_context(buffer._handle.borrow())
                pointer = plan.take()
                self._in_flight.push(needed.pop_all())
            self._used.update(plan.arguments.used)
            self._written.update(plan.arguments.written)
            self._session.busy.add(self)
            try:
                if pointer:  # NULL where the first phase did all the work
                    call(lib, executor._operation, workspace, size, pointer, self.pointer)
            except DeviceError:
                with suppress(DeviceError):
                    self.wait()
                raise

    def wait(self) -> None:
        synchronize = partial(call, self._session.lib, "aclrtSynchronizeStream", self.pointer)
        with self._lock, self._in_flight:
            try:
                synchronize()
            except DeviceError:
                with suppress(DeviceError):  # a failed wait may have left the work running
                    synchronize()
                raise
            finally:
                self._session.busy.discard(self)
                self._used, self._written = set(), set()

    def wait_if_busy(self) -> None:
        """Wait if there is work. A destroyed queue has none."""
        _stream = self._owner()  # held, so that it is not garbage-collected during the wait
        with self._lock:
            if self in self._session.busy:
                self.wait()

    def drop_workspace(self, above: int = -1) -> None:
        with self._lock:
            workspace = self._workspace
            if workspace is not None and workspace.nbytes > above:
                self._workspace = None
                workspace.close()

    def destroy(self) -> None:
        with ExitStack() as last:
            last.callback(self.drop_workspace)
            last.callback(call, self._session.lib, "aclrtDestroyStream", self.pointer)
            self.wait_if_busy()

    def _workspace_for(self, context: Context, size: int) -> Buffer:
        if self._workspace is None or self._workspace.nbytes < size:
            self.drop_workspace()
            self._workspace = Buffer(context, size)
        return self._workspace
