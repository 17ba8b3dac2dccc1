"""The two phases of an aclnn operation: an Executor plans it, and a Stream runs it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ascend._capi import HEADER, call, make
from ascend._context import Context, Session
from ascend._memory import Buffer, Tensor, acl_type, layout
from npumat._errors import DeviceError
from npumat._handles import Closing
from npumat._library import Library, prototypes


@dataclass
class _Plan:
    #: Holds the aclOpExecutor until it is launched. Popped, so that it is launched once.
    unlaunched: list[Any]
    workspace_size: int
    #: Destroys the tensors and lists that it was given.
    arguments: ExitStack


class Executor(Closing):
    """One run of `operation`, such as "aclnnMm", planned by its GetWorkspaceSize function.

    `arguments` are that function's, without the last two: a Tensor for an aclTensor, a list of
    them for an aclTensorList, a number for an aclScalar, integers for an aclIntArray, and None
    for NULL. The executor owns the C objects that it makes of them.
    """

    __module__ = "ascend"

    def __init__(self, context: Context, operation: str, *arguments: Any) -> None:
        if f"{operation}GetWorkspaceSize" not in prototypes(HEADER):
            raise ValueError(f"operation must be an aclnn function of {HEADER}, not {operation!r}")
        self._operation = operation
        with context._handle.borrow() as session:
            self._session = session
            self._handle = session.own(
                f"{operation} executor",
                partial(_plan, session, operation, arguments),
                partial(_discard, session.lib),
                [context._handle],
            )

    @property
    def workspace_size(self) -> int:
        return int(self._handle.value.workspace_size)

    def close(self) -> None:
        self._handle.close()


def _plan(session: Session, operation: str, arguments: Sequence[Any]) -> _Plan:
    lib, function = session.lib, f"{operation}GetWorkspaceSize"
    kinds = lib.ffi.typeof(getattr(lib, function)).args[:-2]
    if len(arguments) != len(kinds):
        raise TypeError(f"{operation} takes {len(kinds)} arguments, not {len(arguments)}")
    size, executor = lib.ffi.new("uint64_t *"), lib.ffi.new("aclOpExecutor **")
    with ExitStack() as owned:
        maker = _Arguments(session, owned)
        values = [maker.convert(*pair) for pair in zip(kinds, arguments, strict=True)]
        call(lib, function, *values, size, executor)
        return _Plan([executor[0]], int(size[0]), owned.pop_all())


def _discard(lib: Library, plan: _Plan) -> None:
    with plan.arguments:
        if plan.unlaunched and (executor := plan.unlaunched.pop()):
            # Destroying is documented for repeatable executors, and deletes the others too.
            with suppress(DeviceError):
                call(lib, "aclSetAclOpExecutorRepeatable", executor)
            call(lib, "aclDestroyAclOpExecutor", executor)


class _Arguments:
    """Makes C arguments, which `owned` destroys. Operations alter them, so none is used twice."""

    def __init__(self, session: Session, owned: ExitStack) -> None:
        self._session = session
        self._lib = session.lib
        self._owned = owned

    def convert(self, kind: Any, value: Any) -> Any:
        if kind.kind != "pointer":
            return value
        if value is None:
            return self._lib.ffi.NULL
        name = kind.item.cname.removeprefix("struct ")
        if name == "aclTensor":
            return self._own("Tensor", *self._describe(value))
        if name == "aclTensorList":
            return self._tensor_list(value)
        if name == "aclIntArray":
            return self._own("IntArray", list(value), len(value))
        if name == "aclScalar":
            number = np.array([value])
            type_name = layout((), number.dtype)[1]
            data = self._lib.ffi.from_buffer(number.view(np.uint8))
            return self._own("Scalar", data, acl_type(self._lib, type_name))
        return value.encode() if isinstance(value, str) else value

    def _own(self, kind: str, *arguments: Any) -> Any:
        pointer = make(self._lib, f"aclCreate{kind}", *arguments)
        self._owned.callback(call, self._lib, f"aclDestroy{kind}", pointer)
        return pointer

    def _describe(self, tensor: Any) -> tuple[Any, ...]:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"an aclTensor must be a Tensor or None, not {type(tensor).__name__}")
        if tensor.buffer._session is not self._session:
            raise ValueError("a Tensor belongs to another Context")
        pointer = self._owned.enter_context(tensor.buffer._handle.borrow())
        return tensor._description(self._lib, pointer)

    def _tensor_list(self, tensors: Any) -> Any:
        if not isinstance(tensors, (list, tuple)):
            raise TypeError(f"an aclTensorList must be a list, not {type(tensors).__name__}")
        with ExitStack() as loose:
            members = []
            for tensor in tensors:
                members.append(make(self._lib, "aclCreateTensor", *self._describe(tensor)))
                loose.callback(call, self._lib, "aclDestroyTensor", members[-1])
            pointer = self._own("TensorList", members, len(members))
            loose.pop_all()  # the list destroys its members
        return pointer


class Stream(Closing):
    """A queue of work, with one workspace that its operations reuse.

    Whatever launched work needs stays allocated until it has been waited for, closed or not.
    """

    __module__ = "ascend"

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.RLock()
        self._workspace: Buffer | None = None
        self._in_flight = ExitStack()
        self._reference = weakref.ref(self)
        hash(self._reference)  # a weak reference can be hashed later only if it was while alive
        with context._handle.borrow() as session:
            self._session = session
            self._handle = session.own(
                "Ascend stream",
                partial(_create_stream, session.lib),
                partial(_destroy_stream, session, self._reference, self._in_flight),
                [context._handle],
            )

    def run(self, operation: str, *arguments: Any) -> None:
        """Plan an operation as Executor does, and launch it."""
        with Executor(self._context, operation, *arguments) as executor:
            self.launch(executor)

    def launch(self, executor: Executor) -> None:
        """Queue an executor's operation, and return without waiting. An executor runs once."""
        if executor._session is not self._session:
            raise ValueError("the executor belongs to another Context")
        lib = self._session.lib
        with self._handle.borrow() as stream, self._lock, self._session.current():
            with ExitStack() as needed:
                plan = needed.enter_context(executor._handle.borrow())
                size, workspace = plan.workspace_size, lib.ffi.NULL
                if size:
                    workspace = needed.enter_context(self._room(size)._handle.borrow())
                try:
                    pointer = plan.unlaunched.pop()
                except IndexError:
                    raise ValueError("the executor has been launched already") from None
                self._in_flight.push(needed.pop_all())
            self._session.busy.add(self._reference)
            try:
                if pointer:  # NULL where the first phase did all the work
                    call(lib, executor._operation, workspace, size, pointer, stream)
            except DeviceError:
                with suppress(DeviceError):
                    self.synchronize()
                raise

    def synchronize(self) -> None:
        """Wait for all that was launched. A kernel's failure is raised here."""
        with self._handle.borrow() as stream, self._lock, self._session.current():
            _wait(self._session, self._reference, self._in_flight, stream)

    def close(self) -> None:
        """Wait for its work, and free it."""
        try:
            self._handle.close()
        finally:
            self._drop_workspace()

    def _settle(self) -> None:
        with suppress(ValueError):  # closing it has waited
            self.synchronize()

    def _room(self, size: int) -> Buffer:
        if self._workspace is None or self._workspace.nbytes < size:
            self._drop_workspace()
            self._workspace = Buffer(self._context, size)
        return self._workspace

    def _drop_workspace(self, above: int = -1) -> None:
        with self._lock:
            workspace = self._workspace
            if workspace is not None and workspace.nbytes > above:
                self._workspace = None
                workspace.close()


def _create_stream(lib: Library) -> Any:
    stream = lib.ffi.new("aclrtStream *")
    call(lib, "aclrtCreateStream", stream)
    return stream[0]


def _wait(session: Session, owner: weakref.ref[Stream], in_flight: ExitStack, stream: Any) -> None:
    with in_flight:
        try:
            call(session.lib, "aclrtSynchronizeStream", stream)
        except DeviceError:
            with suppress(DeviceError):  # a failed wait may have left the work running
                call(session.lib, "aclrtSynchronizeStream", stream)
            raise
        finally:
            session.busy.discard(owner)


def _destroy_stream(
    session: Session, owner: weakref.ref[Stream], in_flight: ExitStack, stream: Any
) -> None:
    try:
        if owner in session.busy:
            _wait(session, owner, in_flight, stream)
    finally:
        call(session.lib, "aclrtDestroyStream", stream)
