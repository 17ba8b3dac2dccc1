"""`Device`: what users see of an open backend."""

from __future__ import annotations

from functools import partial
from typing import Any

import npumat
from npumat._arrays import is_numeric
from npumat._devices.connection import Connection
from npumat._dtypes import as_dtype, name_of
from npumat._ffi.handles import Closing
from npumat._kernels import describe
from npumat._lowering.operand_types import OperandType
from npumat._lowering.routes import Request, check_strategy
from npumat._quant.formats import FORMATS
from npumat.backend import Backend

#: These name a format too, but here they mean the dtype.
_ALSO_DTYPES = ("int8", "uint8", "uint4")


class Device(Closing):
    """A place where products run. Get one from `npumat.device`. It compares equal to its name."""

    __module__ = "npumat"

    def __init__(self, backend: Backend, name: str, options: dict[str, Any] | None) -> None:
        self._name = name
        #: What opens it again; None for a Backend of the caller's, which no name finds.
        self._options = options
        self._connection = Connection(backend, name, self)

    @property
    def name(self) -> str:
        return self._name

    @property
    def emulated(self) -> bool:
        """Whether software stands in for hardware."""
        return self._connection.backend.emulated

    def supports(self, a_dtype: Any, b_dtype: Any, *, strategy: str = "auto") -> bool:
        """Whether it multiplies these dtypes, or quantised formats, without `compute=`."""
        a, b = _named_type(a_dtype, "a_dtype"), _named_type(b_dtype, "b_dtype")
        return self._connection.has_route(Request(a, b, check_strategy(strategy)))

    def stats(self) -> dict[str, Any]:
        """Live `weights`, `handles` and `bytes`, the host `kernels`, and the backend's counters."""
        connection = self._connection
        counters = connection.call(lambda: dict(connection.backend.stats()))
        shared = {"weights": len(connection.weights), "kernels": describe()}
        return {"handles": 0, "bytes": 0, **counters, **shared}

    def close(self) -> None:
        """Free all that it holds. Weights prepared on it become unusable."""
        self._connection.close()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and other == self._name)

    def __hash__(self) -> int:
        return hash(self._name)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"<npumat.Device {self._name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._options is None:
            raise TypeError(f"cannot pickle device {self}: it was made from a Backend, not a name")
        options = dict(self._options)
        if self._name.startswith("emu:"):  # the copy gets a virtual runtime of its own
            options.pop("runtime", None)
        return partial(npumat.device, **options), (self._name,)


def _named_type(name: Any, argument: str) -> OperandType:
    if isinstance(name, str) and name in FORMATS and name not in _ALSO_DTYPES:
        return OperandType(FORMATS[name].operand, FORMATS[name].block or 0)
    dtype = as_dtype(name, argument)
    if name is None or not is_numeric(dtype):
        raise TypeError(f"{argument} must be a type of numbers or a quantised format, not {name!r}")
    return OperandType(name_of(dtype))
