"""What the virtual runtimes share: real C entry points, faults, a trace, and misuse reports."""

from __future__ import annotations

import _thread
import os
import signal
import sys
import threading
import traceback
import weakref
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from emu._cpu.virtual_product import product
from emu._faults import Faults
from npumat._dtypes import Array
from npumat._ffi.fork import NoFork, after_fork
from npumat._ffi.library import Library, prototypes

TRACE_LENGTH = 10_000


class Refusal(Exception):
    """Makes the current C function return `code`, as the real one would."""

    def __init__(self, code: int, reason: str = "") -> None:
        super().__init__(reason)
        self.code = code


class Misuse(Exception):
    """The real library would crash here, or read stale or freed memory, or return garbage."""


class Call(NamedTuple):
    """One entry of the trace. `result` is None for a function that returns no integer."""

    function: str
    result: int | None


class Runtime(ABC):
    """A vendor's library in Python. Each method named like a C function of `header` is one.

    The methods run under one lock, get cffi arguments, and raise Refusal or Misuse to fail.
    `lib` offers them as C function pointers, so cffi converts arguments as for the real library.
    """

    header: ClassVar[str]
    #: What a function that returns a status gives for misuse, `Faults.fail` and `Faults.timeout`.
    misuse_code: ClassVar[int]
    failure_code: ClassVar[int]
    timeout_code: ClassVar[int]
    #: The functions that free something. They do so even when told to fail.
    releasing: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, ffi: Any, chip: str, faults: Faults | None = None) -> None:
        self.ffi = ffi
        self.chip = chip
        self.faults = Faults.from_environment() if faults is None else faults
        #: How often each function was called, the latest calls, and the latest misuse.
        self.calls: Counter[str] = Counter()
        self.trace: deque[Call] = deque(maxlen=TRACE_LENGTH)
        self.misuse: deque[str] = deque(maxlen=TRACE_LENGTH)
        self._printing = os.environ.get("NPUMAT_TRACE", "0") not in ("", "0")
        self._lock = threading.RLock()
        self._callbacks: dict[str, Any] = {}
        self.lib = Library(ffi, self.header, f"virtual {chip}", self._entry_point, emulated=True)
        with NoFork():
            _runtimes.add(self)

    @abstractmethod
    def live(self) -> dict[str, int]:
        """How many resources of each kind are allocated. Kinds with none are left out."""

    def report(self) -> list[str]:
        """The misuse so far, and what would leak if the program ended now."""
        leaks = [f"leak: {count} x {kind}" for kind, count in self.live().items()]
        return [f"misuse: {text}" for text in self.misuse] + leaks

    def _exports(self, name: str) -> bool:
        """Whether this version of the library has the function."""
        return hasattr(self, name)

    def _prototype(self, name: str) -> str:
        """The C type of a pointer to the function, in this version of the library."""
        return prototypes(self.header)[name]

    def _on_failure(self, name: str, code: int, reason: str) -> None:  # noqa: B027
        """Called for each failure, for vendors that keep or print a last error message."""

    def _report_misuse(self, name: str, reason: str) -> None:
        """Record and print misuse. Call it directly for misuse that does not fail the call."""
        self.misuse.append(f"{name}: {reason}")
        print(f"npumat: virtual {self.chip}: {name}: {reason}", file=sys.stderr)

    def _product(self, a: Array, b: Array, out: Array | None = None) -> Array:
        """The float32 or int32 sums of `a @ b`, with the faults that change the numbers."""
        if self.faults.nan_as_zero:
            a, b = _without_nan(a), _without_nan(b)
        if self.faults.flush_subnormals:
            a, b = _without_subnormals(a), _without_subnormals(b)
        c = product(a, b, out)
        if self.faults.zeros:
            c[...] = 0
        return c

    def _address(self, pointer: Any) -> int:
        return int(self.ffi.cast("uintptr_t", pointer))

    def _text(self, characters: Any) -> str:
        return str(self.ffi.string(characters).decode(errors="replace"))

    def _entry_point(self, name: str) -> int | None:
        if not self._exports(name):
            return None
        with self._lock:
            if name not in self._callbacks:
                self._callbacks[name] = self._callback(name)
        return self._address(self._callbacks[name])

    def _callback(self, name: str) -> Any:
        signature = self.ffi.typeof(self._prototype(name))
        method = getattr(self, name)

        def failure(code: int) -> Any:
            return {"void": None, "pointer": self.ffi.NULL}.get(signature.result.kind, code)

        def entry(*arguments: Any) -> Any:
            with self._lock:
                result = self._call(name, method, arguments, failure)
                self._record(name, arguments, result)
            return result

        def on_exception(_type: object, error: BaseException, _traceback: object) -> Any:
            if isinstance(error, KeyboardInterrupt):  # it cannot propagate through C; resend it
                threading.Timer(0.01, _thread.interrupt_main).start()
            else:
                self._report_misuse(name, "".join(traceback.format_exception(error)))
            return failure(self.failure_code)

        return self.ffi.callback(signature, entry, onerror=on_exception)

    def _call(
        self,
        name: str,
        method: Callable[..., Any],
        arguments: tuple[Any, ...],
        failure: Callable[[int], Any],
    ) -> Any:
        try:
            injected = self._injected_code(name)
            if injected is None:
                return method(*arguments)
            if name in self.releasing:
                method(*arguments)
            code, reason = injected, "an injected fault"
        except Refusal as refusal:
            code, reason = refusal.code, str(refusal)
        except Misuse as misuse:
            code, reason = self.misuse_code, str(misuse)
            self._report_misuse(name, reason)
        except MemoryError:
            code, reason = self.failure_code, "the host is out of memory"
        self._on_failure(name, code, reason)
        return failure(code)

    def _injected_code(self, name: str) -> int | None:
        """Count this call against the faults; the code to fail it with, if any."""
        if self.faults.function not in (None, name):
            return None
        if self._count_down("crash"):
            os.kill(os.getpid(), signal.SIGSEGV)
        if self._count_down("interrupt"):
            _thread.interrupt_main()
        fail, timeout = self._count_down("fail"), self._count_down("timeout")
        return self.failure_code if fail else self.timeout_code if timeout else None

    def _count_down(self, fault: str) -> bool:
        """Count one call against a fault. True if the fault fires on this call."""
        left: int | None = getattr(self.faults, fault)
        if left is not None:
            setattr(self.faults, fault, left - 1 if left > 1 else None)
        return left == 1

    def _record(self, name: str, arguments: tuple[Any, ...], result: Any) -> None:
        self.calls[name] += 1
        self.trace.append(Call(name, result if isinstance(result, int) else None))
        if self._printing:
            shown = ", ".join(map(self._show, arguments))
            print(f"npumat: {name}({shown}) = {self._show(result)}", file=sys.stderr)

    def _show(self, value: Any) -> str:
        if isinstance(value, self.ffi.CData) and self.ffi.typeof(value).kind == "pointer":
            return hex(self._address(value))
        return str(value)


def _without_nan(x: Array) -> Array:
    return x if x.dtype.kind in "iu" else np.where(np.isnan(x), np.zeros((), x.dtype), x)


def _without_subnormals(x: Array) -> Array:
    if x.dtype.kind in "iu":
        return x
    smallest = 2.0**-14 if x.dtype == np.float16 else 2.0**-126
    flushed = x.copy()
    flushed[np.abs(x.astype(np.float32)) < smallest] = 0
    return flushed


_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _replace_locks() -> None:
    """A thread that held a runtime's lock at the fork does not exist in the child."""
    for runtime in _runtimes:
        runtime._lock = threading.RLock()


after_fork(_replace_locks)
