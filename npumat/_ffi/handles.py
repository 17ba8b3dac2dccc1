"""The lifetime of every vendor's C handles.

A resource is released when its owner has closed or dropped it and its last user has gone. Calls in
progress, NumPy views and child handles are users, so no order of closing can free what C still
needs. A forked child never releases what its parent made.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Generic, Protocol, TypeVar

from npumat._errors import DeviceError, Error
from npumat._ffi.fork import Origin
from npumat._ffi.log import log
from npumat._ffi.signals import SignalsHeld, SignalsResent

T = TypeVar("T")
S = TypeVar("S", bound="Closing")
_OWNER = object()
#: Called with each new Handle. The pytest plugin looks for leaks through this.
observers: list[Callable[[Handle[Any]], None]] = []


class Closable(Protocol):
    def close(self) -> None: ...


class Closing:
    """Makes a class that has `close` a context manager."""

    __slots__ = ()

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Resource:
    """The users of one C resource. Lock-free, because finalisers run at any moment."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.origin = Origin()
        self.value: Any = None
        self.users: set[object] = {_OWNER}
        self.parents: list[_Resource] = []
        self.release: list[Callable[[Any], object]] = []  # popped, so it runs once

    def join(self, user: object) -> None:
        self.origin.check(self.kind)
        self.users.add(user)
        if _OWNER not in self.users:
            self.leave(user)
            raise ValueError(f"the {self.kind} is closed")

    def leave(self, user: object) -> None:
        self.users.discard(user)
        if self.users or self.origin.inherited:
            return
        with SignalsHeld():
            try:
                release = self.release.pop()
            except IndexError:
                return
            try:
                release(self.value)
            finally:
                self.leave_parents()

    def leave_parents(self) -> None:
        if self.parents:
            try:
                self.parents.pop().leave(self)
            finally:
                self.leave_parents()

    def leave_quietly(self, user: object) -> None:
        """For finalisers."""
        with SignalsResent():
            try:
                self.leave(user)
            except Error as error:
                log("debug", "releasing a dropped %s: %s", self.kind, error)


class _Borrow(Generic[T]):
    __slots__ = ("_resource",)

    def __init__(self, resource: _Resource) -> None:
        self._resource = resource

    def __enter__(self) -> T:
        self._resource.join(self)
        value: T = self._resource.value
        return value

    def __exit__(self, *_: object) -> None:
        self._resource.leave(self)


class Handle(Closing, Generic[T]):
    """Owns the C resource that `create` returns, until `release` is called on it.

    `parents` stay allocated for as long as this one does. `release` must not refer to the object
    that holds the Handle, or that object is never collected.
    """

    __slots__ = ("__weakref__", "_finalizer", "_resource")

    def __init__(
        self,
        kind: str,
        create: Callable[[], T],
        release: Callable[[T], object],
        parents: Sequence[Handle[Any]] = (),
    ) -> None:
        self._resource = resource = _Resource(kind)
        with SignalsHeld():
            try:
                for parent in parents:
                    parent._resource.join(resource)
                    resource.parents.append(parent._resource)
                resource.value = create()
            except BaseException:
                with suppress(Error):
                    resource.leave_parents()
                raise
            resource.release.append(release)
            self._finalizer = weakref.finalize(self, resource.leave_quietly, _OWNER)
        for observe in observers:
            observe(self)

    @property
    def closed(self) -> bool:
        return _OWNER not in self._resource.users

    @property
    def value(self) -> T:
        """The C value, for a caller that knows that no other thread can close it."""
        if self.closed:
            raise ValueError(f"the {self._resource.kind} is closed")
        value: T = self._resource.value
        return value

    def borrow(self) -> AbstractContextManager[T]:
        """The C value, valid until the `with` block ends, even if it is closed meanwhile."""
        return _Borrow(self._resource)

    def keep_for(self, user: object) -> None:
        """Keep the resource allocated until `user`, such as the base of a view, is collected."""
        token = object()
        with SignalsHeld():
            self._resource.join(token)
            # Not at exit: later exit handlers may still read the view.
            weakref.finalize(user, self._resource.leave_quietly, token).atexit = False

    def close(self) -> None:
        """Give up ownership. Harmless when repeated, and final even if the release fails."""
        with SignalsHeld():
            self._finalizer.detach()
            self._resource.leave(_OWNER)


def close_all(things: Iterable[Closable]) -> None:
    """Close every one, and then raise the first failure."""
    errors = []
    for thing in list(things):
        try:
            thing.close()
        except DeviceError as error:
            errors.append(error)
    if errors:
        raise errors[0]
