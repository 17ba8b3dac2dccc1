"""What `Prepared` and `PreparedGrouped` share: their attributes, and their pickles."""

from __future__ import annotations

from typing import Any

import numpy as np

from npumat import _arguments as arguments
from npumat._arguments import Options
from npumat._devices import names
from npumat._devices.device import Device
from npumat._devices.leaks import replacing
from npumat._devices.names import DeviceLike, as_given, default_device, parse
from npumat._dtypes import DType, by_name
from npumat._engine.placements import Placements
from npumat._ffi.handles import Closing
from npumat._lowering.batches import Shape
from npumat._lowering.operand_types import SCATTERED, OperandType
from npumat._ops.defaults import defaults

#: Format 2 adds `activation` and `grow`, and format 3 experts that are not alike.
#: A pickle is written in the oldest format that holds it.
PICKLE_VERSION = 3
#: The type of experts that are not all of one.
MIXED = OperandType("mixed")


class PreparedBase(Closing):
    """A subclass is made from its pickled parts."""

    _placements: Placements[Any]

    def __init__(
        self,
        shape: Shape,
        given: OperandType,
        options: Options,
        device: DeviceLike,
        was: str | None,
    ) -> None:
        if was not in (None, given.name):  # a pickle holds the weight after `compute`
            given = OperandType(str(was), SCATTERED if OperandType(str(was)).quantized else 0)
        self._shape, self._given, self._options, self._closed = shape, given, options, False
        self._request = as_given(default_device.get() if device is None else device)
        self._imposed = names.imposed_device

    @property
    def device(self) -> Device:
        """Where it is. With `device="a|b"`, where the latest call ran."""
        return self._placements.device

    @property
    def shape(self) -> Shape:
        """The shape of the weight, as it was given or has grown."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """The type of the weight as it was given; float32 if it was quantised, or of many types."""
        given = self._given
        return by_name("float32" if given.quantized or given == MIXED else given.name)

    @property
    def nbytes(self) -> int:
        """The memory that it holds now, on its devices and on the host."""
        return self._placements.nbytes

    def close(self) -> None:
        """Free the weight. Harmless when repeated."""
        self._closed = True
        self._placements.close()

    def _follow_imposed_device(self) -> bool:
        """Whether it had to move, as a model that outlives one device's tests must."""
        name, moves = names.imposed_device, self._request is None
        if name == self._imposed:
            return False
        if moves:  # the old copy is dropped, not closed: another thread may still be using it
            with defaults(device=None), replacing():
                self._placements = self._placements.copied_to(parse(name))
        self._imposed = name
        return moves

    def _contents(self) -> dict[str, Any]:
        """The "weight" after `compute`, in that shape, and any further arguments that make it."""
        raise NotImplementedError

    def __repr__(self) -> str:
        where = "|".join(map(str, self._placements.devices))
        state = "closed" if self._closed else f"on {where}"
        return f"<npumat.{type(self).__name__} {self._given.name} {self._shape} {state}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {"type": self._given.name, "device": self._request}
        state |= self._options.keywords() | self._contents()
        return {"version": _oldest_format(state)} | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > PICKLE_VERSION:
            raise ValueError(
                f"this pickle has format {state['version']}; upgrade npumat to read it"
            )
        keywords = {name: state.get(name) for name in arguments.KEYWORDS}
        if keywords["out_zero_point"] is not None:  # format 1 may hold it as float64
            keywords["out_zero_point"] = state["out_zero_point"].astype(np.int64)
        with defaults(compute=None):
            options = arguments.options(**keywords)
        more = {"grow": state["grow"]} if "grow" in state else {}
        self.__init__(state["weight"], options, state["device"], state["type"], **more)  # type: ignore[misc]


def _oldest_format(state: dict[str, Any]) -> int:
    if isinstance(state["weight"], list) or state["type"] == MIXED.name:
        return 3
    return 2 if state["activation"] or "grow" in state else 1
