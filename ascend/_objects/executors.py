"""The first phase of an aclnn operation."""

from __future__ import annotations

import threading
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from ascend._capi import call
from ascend._objects.arguments import Arguments, GroupList, parameters
from ascend._objects.context import Context, Session
from npumat import DeviceError
from npumat._arrays import expect
from npumat._ffi.library import Library
from npumat._ffi.owners import Owner

_WORKS_IN_FIRST_PHASE = "aclnnConvertWeightToINT4Pack"
# `latest` identifies this thread's most recent plan, by its `unlaunched` list, until a launch.
_thread = threading.local()


class Plan(NamedTuple):
    #: Holds the aclOpExecutor until it is launched. Popped, so that it is launched once.
    unlaunched: list[Any]
    workspace_size: int
    arguments: Arguments
    groups: GroupList | None

    def take(self) -> Any:
        """The aclOpExecutor, for a second phase or to be destroyed."""
        _thread.latest = None
        try:
            return self.unlaunched.pop()
        except IndexError:
            raise ValueError("the executor has been launched already") from None


class Executor(Owner):
    """One run of `operation`, such as "aclnnMm", planned by its GetWorkspaceSize function.

    `arguments` are that function's, without the last two: a Tensor for an aclTensor, a list of
    them for an aclTensorList, a number for an aclScalar, integers for an aclIntArray, and None
    for NULL. The executor owns the C objects that it makes of them. An output may not share its
    buffer with another argument.
    """

    __module__ = "ascend"

    def __init__(self, context: Context, operation: str, *arguments: Any) -> None:
        expect(context, Context, "context")
        names = parameters(operation)
        if len(arguments) != len(names):
            raise TypeError(
                f"{operation} takes {len(names)} arguments ({', '.join(names)}), "
                f"not {len(arguments)}"
            )
        self._operation = operation
        self._session = session = context._session
        create = partial(_plan, session, operation, dict(zip(names, arguments, strict=True)))
        release = partial(_discard, session.lib)
        self._handle = session.own(f"{operation} executor", create, release, context)

    @property
    def workspace_size(self) -> int:
        return int(self._handle.value.workspace_size)


def _plan(session: Session, operation: str, given: dict[str, Any]) -> Plan:
    lib, function = session.lib, f"{operation}GetWorkspaceSize"
    kinds = lib.ffi.typeof(getattr(lib, function)).args[:-2]
    size, executor = lib.ffi.new("uint64_t *"), lib.ffi.new("aclOpExecutor **")
    if operation == _WORKS_IN_FIRST_PHASE:
        session.synchronize()
    with ExitStack() as owned:
        arguments = Arguments(session, owned)
        values = list(map(arguments.convert, given, kinds, given.values()))
        groups = arguments.group_list(given)
        _thread.latest = unlaunched = []
        call(lib, function, *values, size, executor)
        unlaunched.append(executor[0])
        arguments.owned = owned.pop_all()
    return Plan(unlaunched, int(size[0]), arguments, groups)


def _discard(lib: Library, plan: Plan) -> None:
    with plan.arguments.owned:
        is_latest = getattr(_thread, "latest", None) is plan.unlaunched
        if plan.unlaunched and (executor := plan.take()):
            # CANN documents destroying only repeatable executors, though it frees others too.
            # Making one repeatable uses thread-local state, so it is safe only for the latest.
            if is_latest:
                with suppress(DeviceError):
                    call(lib, "aclSetAclOpExecutorRepeatable", executor)
            call(lib, "aclDestroyAclOpExecutor", executor)
