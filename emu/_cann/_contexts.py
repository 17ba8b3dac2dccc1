"""Start-up, versions, devices, per-thread contexts, error messages, and the table of handles."""

from __future__ import annotations

import itertools
import os
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ascend._capi import HEADER, get_ffi
from emu._cann import _status as status
from emu._cann._memory import Memory, Span
from emu._cann._platform import V8_5, V9_0, Platform
from emu._cann._status import need
from emu._faults import Faults
from emu._runtime import Misuse, Refusal, Runtime

T = TypeVar("T")
SATURATION, INF_NAN = 0, 1
_HANDLE_BASE = 0x00B0_0000_0000_0000
_PACKAGES = (b"runtime", b"opbase", b"ops_math", b"ops_nn", b"ops_transformer", b"ge_executor")


class Task(NamedTuple):
    run: Callable[[], None]
    spans: list[Span]


@dataclass(eq=False)
class Stream:
    context: Context
    tasks: deque[Task] = field(default_factory=deque)


class Context:
    def __init__(self, device: int) -> None:
        self.device = device
        self.handle = 0
        self.process = os.getpid()
        #: What a NULL stream means.
        self.stream = Stream(self)
        self.streams = [self.stream]


class _ThreadState(threading.local):
    context = 0
    message = ""
    text: Any = None
    #: The executor of the latest first phase.
    planned: object = None


class Contexts(Runtime):
    header = HEADER
    misuse_code = status.INVALID_PARAM
    failure_code = status.INTERNAL_ERROR
    timeout_code = status.SYNC_TIMEOUT

    def __init__(self, chip: str, faults: Faults | None, soc: str | None, devices: int) -> None:
        super().__init__(get_ffi(), chip, faults)
        if not isinstance(devices, int) or devices < 0:
            raise ValueError(f"devices must be a count of cards, not {devices!r}")
        self.platform = Platform.of(chip, soc, self.faults.version)
        self._devices = devices
        self._memory = Memory()
        self._objects: dict[int, Any] = {}
        self._handles = itertools.count(_HANDLE_BASE, 16)
        self._thread = _ThreadState()
        self._soc_name = self.ffi.new("char[]", self.platform.soc.encode())
        self._users = 0
        self._finalized = False
        self._contexts: list[Context] = []
        self._defaults: dict[int, Context] = {}
        self._device_users: Counter[int] = Counter()
        self._overflow = [INF_NAN if self.platform.modern else SATURATION] * devices
        self._compiled: dict[int, None] = {}
        #: The code that the call in progress was told to fail with.
        self._fault: int | None = None

    def live(self) -> dict[str, int]:
        with self._lock:
            counts = Counter(map(_display_name, map(type, list(self._objects.values()))))
            counts["context"] -= len(self._defaults)
            counts["device"] = self._device_users.total()
            for block in list(self._memory.blocks.values()):
                counts["host memory" if block.device is None else "device memory"] += 1
            return dict(+counts)

    def _exports(self, name: str) -> bool:
        return super()._exports(name) and self.platform.exports(name)

    def _on_failure(self, name: str, code: int, reason: str) -> None:
        if name != "aclGetRecentErrMsg":
            self._thread.message = f"{name}: {reason}"

    def _injected_code(self, name: str) -> int | None:
        returns_size = name in ("aclDataTypeSize", "aclGetTensorDescSize")
        self._fault = None if returns_size else super()._injected_code(name)
        return self._fault

    # Handles are never reused, so a stale one is always detected.

    def _new(self, value: object) -> Any:
        handle = next(self._handles)
        self._objects[handle] = value
        return self.ffi.cast("void *", handle)

    def _get(self, kind: type[T], pointer: Any, null: int = status.INVALID_PARAM) -> T:
        value = self._objects.get(self._address(pointer))
        if isinstance(value, kind):
            return value
        need(pointer, f"the {_display_name(kind)} is NULL", null)
        raise Misuse(f"the {_display_name(kind)} was destroyed already, or never was one")

    def _remove(self, kind: type[T], pointer: Any) -> T:
        value = self._get(kind, pointer)
        del self._objects[self._address(pointer)]
        return value

    def _discard(self, kind: type, pointer: Any) -> int:
        """Destroy an object, for the functions that accept NULL."""
        if pointer:
            self._remove(kind, pointer)
        return 0

    def _check_not_null(self, *pointers: Any) -> None:
        need(all(pointers), "a required pointer is NULL", status.INVALID_PARAM)

    def _write_output(self, pointer: Any, value: object) -> int:
        self._check_not_null(pointer)
        pointer[0] = value
        return 0

    def _current(self) -> Context:
        context: Context | None = self._objects.get(self._thread.context)
        if context is None:
            raise Refusal(status.CONTEXT_NULL, "this thread has no current context")
        if context.process != os.getpid():
            raise Misuse("a context does not survive fork")
        return context

    def _check_started(self) -> None:
        need(self._users, "aclInit was not called, or aclFinalize was", status.UNINITIALIZED)

    def _check_device(self, device: int) -> None:
        self._check_started()
        need(0 <= device < self._devices, f"there is no device {device}", status.INVALID_DEVICE)

    def _open(self, device: int) -> Context:
        context = Context(device)
        context.handle = self._address(self._new(context))
        self._contexts.append(context)
        return context

    def _close(self, context: Context) -> None:
        """Closing the last context of a device invalidates all of that device's memory."""
        busy = any(stream.tasks for stream in context.streams)
        self._contexts.remove(context)
        del self._objects[context.handle]
        if all(other.device != context.device for other in self._contexts):
            for block in list(self._memory.blocks.values()):
                block.lost |= block.device == context.device
        if busy or len(context.streams) > 1:
            raise Misuse("the context still has streams or queued work; finish with those first")

    def aclInit(self, config: Any) -> int:
        if config and (path := self.ffi.string(config)):
            need(os.path.isfile(path), "configPath is not a file", status.INVALID_FILE)
        restartable = self.platform.version >= V8_5 or not self._finalized
        need(restartable, "this release cannot start again", status.REPEAT_INITIALIZE)
        self._users += 1
        need(self._users == 1, "repeatedly initialized", status.REPEAT_INITIALIZE)
        return 0

    def aclFinalize(self) -> int:
        need(self._users, "nothing is initialized", status.REPEAT_FINALIZE)
        self._users, self._finalized = 0, True
        if self._contexts:
            self._thread = _ThreadState()
            raise Misuse("the runtime ends for the whole process, and a context is still in use")
        return 0

    def aclFinalizeReference(self, count: Any) -> int:
        if self._users > 1:
            self._users -= 1
        else:
            self.aclFinalize()
        return self._write_output(count, self._users) if count else 0

    def aclrtGetVersion(self, major: Any, minor: Any, patch: Any) -> int:
        """The version of the interface, which says nothing of the release."""
        self._check_not_null(major, minor, patch)
        major[0], minor[0], patch[0] = 1, 17, 0
        return 0

    def aclsysGetCANNVersion(self, package: int, version: Any) -> int:
        self._check_not_null(version)
        need(0 <= package <= 7, f"there is no package {package}", status.INVALID_PARAM)
        self.ffi.buffer(version)[:] = bytes(self.ffi.sizeof(version[0]))
        version.version = self.platform.release.encode()
        parts = version.majorVersion, version.minorVersion, version.releaseVersion
        for part, text in zip(parts, self.platform.release.split("."), strict=True):
            self.ffi.memmove(part, text.encode(), len(text))
        return 0

    def _check_package(self, name: Any, result: Any) -> None:
        self._check_not_null(name, result)
        known = self.ffi.string(name).replace(b"-", b"_") in _PACKAGES
        need(known, "no such package is installed", status.INVALID_FILE)

    def aclsysGetVersionStr(self, package: Any, text: Any) -> int:
        self._check_package(package, text)
        release = self.platform.release.encode() + b"\0"
        self.ffi.memmove(text, release, len(release))
        return 0

    def aclsysGetVersionNum(self, package: Any, number: Any) -> int:
        self._check_package(package, number)
        major, minor = self.platform.version
        return self._write_output(number, major * 10_000_000 + minor * 100_000)

    def aclGetRecentErrMsg(self) -> Any:
        thread = self._thread
        message, thread.message = thread.message, ""
        thread.text = self.ffi.new("char[]", message.encode()) if message else self.ffi.NULL
        return thread.text

    def aclrtGetSocName(self) -> Any:
        return self._soc_name if self._devices else self.ffi.NULL

    def aclrtGetRunMode(self, mode: Any) -> int:
        return self._write_output(mode, 1)  # ACL_HOST

    def aclrtGetDeviceCount(self, count: Any) -> int:
        return self._write_output(count, self._devices)

    def aclrtSetDevice(self, device: int) -> int:
        self._check_device(device)
        if device not in self._defaults:
            self._defaults[device] = self._open(device)
        self._device_users[device] += 1
        self._thread.context = self._defaults[device].handle
        return 0

    def aclrtGetDevice(self, device: Any) -> int:
        return self._write_output(device, self._current().device)

    def aclrtResetDevice(self, device: int) -> int:
        self._check_device(device)
        need(device in self._defaults, f"device {device} is not set", status.CONTEXT_NULL)
        self._device_users[device] -= 1
        if not self._device_users[device]:
            self._close(self._defaults.pop(device))
        return 0

    def aclrtResetDeviceForce(self, device: int) -> int:
        if device in self._defaults:
            self._device_users[device] = 1
        return self.aclrtResetDevice(device)

    def aclrtSetDeviceSatMode(self, mode: int) -> int:
        device = self._current().device
        need(mode in (SATURATION, INF_NAN), f"there is no mode {mode}", status.RT_PARAM_INVALID)
        possible = self.platform.modern or mode == SATURATION
        need(possible, f"{self.platform.soc} always saturates", status.RT_UNSUPPORTED)
        self._overflow[device] = mode
        return 0

    def aclrtGetDeviceSatMode(self, mode: Any) -> int:
        return self._write_output(mode, self._overflow[self._current().device])

    def aclrtCreateContext(self, context: Any, device: int) -> int:
        self._check_not_null(context)
        self._check_device(device)
        self._thread.context = self._open(device).handle
        return self.aclrtGetCurrentContext(context)

    def aclrtDestroyContext(self, handle: Any) -> int:
        context = self._get(Context, handle)
        default = self._defaults.get(context.device) is context
        need(not default, "only aclrtResetDevice ends a default context", status.RT_PARAM_INVALID)
        self._close(context)
        return 0

    def aclrtSetCurrentContext(self, context: Any) -> int:
        self._check_not_null(context)
        alive = isinstance(self._objects.get(self._address(context)), Context)
        # Before 9.0 it takes a dead context, and the next call that needs one fails.
        checked = self.platform.version >= V9_0
        need(alive or not checked, "the context does not exist", status.RT_PARAM_INVALID)
        self._thread.context = self._address(context)
        return 0

    def aclrtGetCurrentContext(self, context: Any) -> int:
        return self._write_output(context, self.ffi.cast("void *", self._current().handle))

    def aclrtCtxSetSysParamOpt(self, option: int, value: int) -> int:
        """Results here are deterministic whatever the options say."""
        self._current()
        known = 0 <= option <= (2 if self.platform.version >= V8_5 else 1) and value in (0, 1)
        need(known, f"option {option} cannot be {value}", status.INVALID_PARAM)
        return 0


def _display_name(kind: type) -> str:
    """The name of a class in messages: "tensor list" for TensorList."""
    return "".join(f" {c.lower()}" if c.isupper() else c for c in kind.__name__).strip()
