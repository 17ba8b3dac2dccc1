"""The arguments of an aclnn operation: how they become C objects, and what C does not check."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ascend._capi import HEADER, call, make
from ascend._objects.context import Session
from ascend._objects.memory import Tensor, acl_type, layout
from npumat._arrays import expect
from npumat._ffi.library import Library, prototypes

# The header's `const` does not tell outputs from inputs, but its names do.
_OUTPUT = re.compile(r"out|y|yRef|weightInt4Pack|\w+Out(Optional)?")
_COUNTS = 1  # groupListType
_BY_SUMMED_AXIS = 2  # groupType


@cache
def parameters(operation: str) -> tuple[str, ...]:
    """The names of the first phase's parameters, without the size and the executor."""
    prototype = prototypes(HEADER).get(f"{operation}GetWorkspaceSize")
    if prototype is None:
        raise ValueError(f"operation must be an aclnn function of {HEADER}, not {operation!r}")
    return tuple(re.findall(r"(\w+),", prototype)[:-1])


class Arguments:
    """Makes C arguments, which `owned` destroys. Operations modify them, so none is reused."""

    def __init__(self, session: Session, owned: ExitStack) -> None:
        self._session = session
        self._lib = session.lib
        self.owned = owned
        #: The addresses of the buffers that are used, each with its first parameter.
        self.used: dict[Any, str] = {}
        self.written: set[Any] = set()

    def convert(self, name: str, kind: Any, value: Any) -> Any:
        ffi = self._lib.ffi
        if kind.kind != "pointer":
            return _integer(self._lib, name, kind, value)
        if value is None:
            return ffi.NULL
        item = kind.item.cname.removeprefix("struct ")
        if item == "aclTensor":
            return self._own("Tensor", *self._describe(name, value))
        if item == "aclTensorList":
            return self._tensor_list(name, value)
        if item == "aclIntArray":
            values = [_integer(self._lib, name, "int64_t", each) for each in _list(name, value)]
            return self._own("IntArray", values, len(values))
        if item == "aclScalar":
            number = np.array([value])
            if number.ndim != 1 or number.dtype.kind in "OSU":
                raise TypeError(f"{name} must be a number, not {value!r}")
            data_type = acl_type(self._lib, layout((), number.dtype)[1])
            return self._own("Scalar", ffi.from_buffer(number.view(np.uint8)), data_type)
        expect(value, str, name)
        return value.encode()

    def group_list(self, given: Mapping[str, Any]) -> GroupList | None:
        """A grouped operation's list, after `convert`. None if absent, or if CANN refuses it."""
        groups = given.get("groupList") or given.get("groupListOptional")
        if groups is None or len(groups.shape) != 1 or groups.dtype != np.int64:
            return None
        x = given["x"] or []
        axis = -1 if given["groupType"] == _BY_SUMMED_AXIS else 0
        tensors, axis = ([x], 0) if isinstance(x, Tensor) else (x, axis)
        rows = sum(each.shape[axis] for each in tensors if each.shape)
        pointer = self.owned.enter_context(groups.buffer._handle.borrow())
        return GroupList(pointer, groups.shape[0], given.get("groupListType") == _COUNTS, rows)

    def _own(self, kind: str, *arguments: Any) -> Any:
        pointer = make(self._lib, f"aclCreate{kind}", *arguments)
        self.owned.callback(call, self._lib, f"aclDestroy{kind}", pointer)
        return pointer

    def _describe(self, name: str, tensor: Any) -> tuple[Any, ...]:
        expect(tensor, Tensor, name)
        if tensor.buffer._session is not self._session:
            raise ValueError(f"{name} belongs to another Context")
        pointer = self.owned.enter_context(tensor.buffer._handle.borrow())
        if _OUTPUT.fullmatch(name):
            self.written.add(pointer)
        if pointer in self.used and pointer in self.written:
            raise ValueError(f"{name} shares its buffer with {self.used[pointer]}")
        self.used.setdefault(pointer, name)
        description: tuple[Any, ...] = tensor._description(self._lib, pointer)
        return description

    def _tensor_list(self, name: str, tensors: Any) -> Any:
        with ExitStack() as undo:
            members = []
            for tensor in _list(name, tensors):
                members.append(make(self._lib, "aclCreateTensor", *self._describe(name, tensor)))
                undo.callback(call, self._lib, "aclDestroyTensor", members[-1])
            pointer = self._own("TensorList", members, len(members))
            undo.pop_all()  # the list destroys its members
        return pointer


def _list(name: str, values: Any) -> list[Any]:
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"{name} must be a list, not {type(values).__name__}")
    return list(values)


def _integer(lib: Library, name: str, kind: Any, value: Any) -> int:
    try:
        number = int(value) if isinstance(value, np.bool_) else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if int(lib.ffi.cast(kind, number)) != number:
        raise ValueError(f"{name} is out of range for its C type: {number}")
    return number


class GroupList(NamedTuple):
    """Group sizes or ends in card memory. CANN does not check them, and would overrun tensors."""

    pointer: Any
    length: int
    holds_counts: bool
    rows: int

    def check(self, session: Session) -> None:
        session.synchronize()
        lib, values = session.lib, np.empty(self.length, np.int64)
        host, size = lib.ffi.from_buffer(values), values.nbytes
        call(lib, "aclrtMemcpy", host, size, self.pointer, size, lib.ACL_MEMCPY_DEVICE_TO_HOST)
        ends = [0, *(accumulate(values.tolist()) if self.holds_counts else values.tolist())]
        if ends != sorted(ends) or ends[-1] > self.rows:
            raise ValueError(f"the group list {values} does not divide {self.rows} rows")
