"""The errors that a device can cause. A wrong argument is a plain ValueError or TypeError."""

from __future__ import annotations

from typing import Any


class Error(Exception):
    """The base of npumat's errors."""

    __module__ = "npumat"


class UnavailableError(Error):
    """There is no such device here."""

    __module__ = "npumat"


class UnsupportedError(Error):
    """The device is here, but cannot do that."""

    __module__ = "npumat"


class DeviceError(Error):
    """The vendor's C function `function` failed with `code` (None if it returns no status)."""

    __module__ = "npumat"

    def __init__(self, function: str, code: int | None, detail: str = "") -> None:
        status = "" if code is None else f" with code {code}"
        super().__init__(f"{function} failed{status}{': ' if detail else ''}{detail}")
        self.function = function
        self.code = code
        self._detail = detail

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.function, self.code, self._detail)


class OpeningError(UnavailableError, DeviceError):
    """A C call failed while a device was being opened. Callers may catch either kind."""

    def __init__(self, error: DeviceError) -> None:
        DeviceError.__init__(self, error.function, error.code, error._detail)

    def __reduce__(self) -> tuple[Any, ...]:
        return UnavailableError, self.args


class AbsentError(UnsupportedError):
    """A backend lacks an optional operation, so that there is no use in asking again."""
