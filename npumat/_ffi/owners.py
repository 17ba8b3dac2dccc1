"""What the vendors' handle-owning classes share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from npumat._errors import DeviceError
from npumat._ffi.handles import Closing, Handle


class Owner(Closing):
    """An object that owns one C handle."""

    _handle: Handle[Any]

    def close(self) -> None:
        self._handle.close()


@contextmanager
def on_error(clean_up: Callable[[], object]) -> Iterator[None]:
    """Call `clean_up` if the block raises. A DeviceError from it does not hide the first error."""
    try:
        yield
    except BaseException:
        with suppress(DeviceError):
            clean_up()
        raise
