"""A reference to one card's default context, shared with other users of CANN in the process."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from ascend._capi import call, check, output, start
from ascend._loading import load
from npumat import DeviceError, UnavailableError, UnsupportedError
from npumat._arrays import expect, whole_number
from npumat._ffi.handles import Handle
from npumat._ffi.library import Library, invoke
from npumat._ffi.log import log
from npumat._ffi.owners import Owner

if TYPE_CHECKING:
    from ascend._objects.streams import Queue

T = TypeVar("T")
# `session` is the innermost Session that this thread is inside.
_thread = threading.local()


class Context(Owner):
    """Device number `device`, through the default context that all users of CANN share.

    What is made from it may hold `memory_limit` bytes of the card in all. The device is released
    once the context, and the last object made from it, are closed.
    """

    __module__ = "ascend"

    def __init__(
        self, lib: Library | None = None, device: int = 0, *, memory_limit: int | None = None
    ) -> None:
        lib = load() if lib is None else lib
        expect(lib, Library, "lib")
        device = whole_number(device, "device")
        if memory_limit is not None:
            memory_limit = whole_number(memory_limit, "memory_limit", least=1)
        count = start(lib)
        if device >= count:
            raise UnavailableError(f"there is no Ascend device {device}; CANN sees {count}")
        self._handle = Handle(
            "Ascend context", partial(_acquire_device, lib, device, memory_limit), _release_device
        )
        self._session: Session = self._handle.value

    @contextmanager
    def current(self) -> Iterator[Any]:
        """Make it this thread's context for a block of C calls. Gives the `aclrtContext`."""
        with self._handle.borrow() as session, session.current():
            yield session.context


class Session:
    """What a Context shares with the objects that are made from it, and may outlive it."""

    def __init__(self, lib: Library, device: int, context: Any, memory_limit: int | None) -> None:
        self.lib = lib
        self.device = device
        self.context = context
        self.memory_limit = memory_limit
        self.handles = 1
        self.nbytes = 0
        #: The streams whose work nobody has waited for.
        self.busy: set[Queue] = set()

    @contextmanager
    def current(self, *, retry: bool = False) -> Iterator[None]:
        """Make the context current. `retry` repeats a failed switch, since a release runs once."""
        outer = getattr(_thread, "session", None)
        if outer is self:
            yield
            return
        previous = _retry_once(self._switch) if retry else self._switch()
        _thread.session = self
        try:
            yield
        finally:
            _thread.session = outer
            _restore(self.lib, previous, self.context)

    def _switch(self) -> Any:
        previous = _thread_context(self.lib)
        if previous != self.context:
            call(self.lib, "aclrtSetCurrentContext", self.context)
        return previous

    def own(
        self,
        kind: str,
        create: Callable[[], T],
        release: Callable[[T], object],
        context: Context,
        nbytes: int = 0,
    ) -> Handle[T]:
        """A handle that counts towards the totals, and is made and freed in this context."""

        def counted_create() -> T:
            self.nbytes += nbytes  # first, so that two threads cannot both take the last bytes
            try:
                self.check_room(nbytes, counted=nbytes)
                with self.current():
                    value = create()
            except BaseException:
                self.nbytes -= nbytes
                raise
            self.handles += 1
            return value

        def counted_release(value: T) -> None:
            self.handles -= 1
            self.nbytes -= nbytes
            self._release(partial(release, value))

        return Handle(kind, counted_create, counted_release, [context._handle])

    def _release(self, release: Callable[[], object]) -> None:
        """Free something, unless it died with the context: torch_npu resets the device at exit.

        From 9.0, CANN refuses to switch to a dead context. Before, only the next call notices.
        """
        lib, inside = self.lib, getattr(_thread, "session", None) is self
        try:
            with self.current(retry=True):
                if inside or not _context_is_dead(lib):
                    release()
        except DeviceError as error:
            dead = lib.ACL_ERROR_RT_PARAM_INVALID, lib.ACL_ERROR_RT_CONTEXT_NULL
            if error.function != "aclrtSetCurrentContext" or error.code not in dead:
                raise

    def check_room(self, nbytes: int, counted: int = 0) -> None:
        used = self.nbytes - counted
        if nbytes and self.memory_limit is not None and used + nbytes > self.memory_limit:
            raise OverLimitError(
                f"{nbytes} more bytes would pass memory_limit={self.memory_limit} "
                f"({used} are in use); close a prepared weight, or raise the limit"
            )

    def synchronize(self) -> None:
        """Wait for all launched work: aclrtMemcpy and aclrtMemset do not."""
        for queue in tuple(self.busy):
            queue.wait_if_busy()


class OverLimitError(UnsupportedError):
    """An allocation would pass `memory_limit`."""


def _acquire_device(lib: Library, device: int, memory_limit: int | None) -> Session:
    # A private context would not do: CANN cannot take a context away from a thread that had none,
    # and torch_npu adopts whichever it finds there.
    previous = _thread_context(lib)
    with ExitStack() as undo:
        call(lib, "aclrtSetDevice", device)
        undo.callback(_restore, lib, previous, None)
        undo.callback(lib.aclrtResetDevice, device)
        context = output(lib, "aclrtGetCurrentContext", "aclrtContext")
        undo.pop_all()
    _restore(lib, previous, context)
    return Session(lib, device, context, memory_limit)


def _release_device(session: Session) -> None:
    # torch_npu may use the device without a reference of its own, so leave ours until exit.
    if "torch_npu" in sys.modules:
        return
    lib = session.lib
    previous = _retry_once(partial(_thread_context, lib))
    try:
        call(lib, "aclrtResetDevice", session.device)
    finally:
        _restore(lib, previous, session.context)


def _thread_context(lib: Library) -> Any:
    """This thread's context, or NULL."""
    found = lib.ffi.new("aclrtContext *")
    code = invoke(lib, "aclrtGetCurrentContext", found)
    if code == lib.ACL_ERROR_RT_CONTEXT_NULL:
        invoke(lib, "aclGetRecentErrMsg")
        return lib.ffi.NULL
    check(lib, "aclrtGetCurrentContext", code)
    return found[0]


def _context_is_dead(lib: Library) -> bool:
    code = invoke(lib, "aclrtGetDevice", lib.ffi.new("int32_t *"))
    if code:
        invoke(lib, "aclGetRecentErrMsg")  # or it would be reported with the next real error
    return bool(code == lib.ACL_ERROR_RT_CONTEXT_NULL)


def _restore(lib: Library, previous: Any, ours: Any) -> None:
    """Give the thread its previous context back. Raising would leak a handle just created."""
    if previous and previous != ours:
        try:
            _retry_once(partial(call, lib, "aclrtSetCurrentContext", previous))
        except DeviceError as error:
            log("warning", "the thread's context was not restored: %s", error)


def _retry_once(attempt: Callable[[], T]) -> T:
    try:
        return attempt()
    except DeviceError:
        return attempt()
