"""The root of the objects that own librknnrt's handles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from npumat import UnsupportedError
from npumat._arrays import expect, whole_number
from npumat._ffi.handles import Closing, close_all
from npumat._ffi.library import Library
from rknpu._calls import AC_LAYOUTS, B_LAYOUTS, MAX_BUFFER, QUANTS, Info, Shape
from rknpu._chips import TYPES
from rknpu._discovery import connect
from rknpu._objects.buffer import Buffer, allocate, import_buffer
from rknpu._objects.context import Context

T = TypeVar("T", Buffer, Context)
_TYPES = {type_.name.lower().removeprefix("rknn_"): code for code, type_ in TYPES.items()}
_ASYMMETRIC = (1, 3, 5)


class Npu(Closing):
    """One IOMMU domain of the NPU. Closing it closes the contexts and buffers that it made.

    `lib` is `rknpu.load()` unless given. `chip` overrides NPUMAT_RKNN_CHIP and the device tree.
    """

    __module__ = "rknpu"

    def __init__(
        self, lib: Library | None = None, *, iommu_domain: int = 0, chip: str | None = None
    ) -> None:
        if lib is not None:
            expect(lib, Library, "lib")
        self._npu = connect(lib, chip, iommu_domain)
        self._made: WeakValueDictionary[int, Buffer | Context] = WeakValueDictionary()

    @property
    def chip(self) -> str:
        return self._npu.chip.name

    @property
    def cores(self) -> int:
        return self._npu.chip.cores

    @property
    def runtime_version(self) -> str:
        return self._npu.runtime

    @property
    def driver_version(self) -> str:
        return self._npu.driver

    def context(
        self,
        type: str | int,
        *shapes: Sequence[int],
        b_layout: str | int = "native",
        ac_layout: str | int = "normal",
        b_quant: str | int = "layer",
        group_size: int = 0,
    ) -> Context:
        """A context for one (M, K, N), or a dynamic one for several.

        `type` is such as "int8_mm_int8_to_int32". `b_layout` is "normal", "native" or
        "transposed", `ac_layout` either of the first two, and `b_quant` "layer", "channel" or
        "group". Each takes the C value too. K and N must be whole tiles.
        """
        if b_quant in _ASYMMETRIC:
            raise UnsupportedError("b_quant cannot be asymmetric: the library ignores zero points")
        info = Info(
            _choice(type, "type", _TYPES),
            tuple(map(_shape, shapes)),
            _choice(b_layout, "b_layout", B_LAYOUTS),
            _choice(ac_layout, "ac_layout", AC_LAYOUTS),
            _choice(b_quant, "b_quant", QUANTS),
            whole_number(group_size, "group_size", 0, 2**15 - 1),
        )
        with self._npu.owner.borrow():
            return self._track(Context(self._npu, info))

    def allocate(self, nbytes: int, *, cacheable: bool = True) -> Buffer:
        """`nbytes`, not cleared. Memory that is not `cacheable` is slow, and unsafe on a board."""
        nbytes, npu = whole_number(nbytes, "nbytes", 1, MAX_BUFFER), self._npu
        if not (cacheable or npu.calls.has_flags):
            raise UnsupportedError(f"cacheable=False needs runtime 2.0, and this is {npu.runtime}")
        return self._track(allocate(npu, nbytes, cacheable))

    def import_fd(self, fd: int, nbytes: int | None = None) -> Buffer:
        """The first `nbytes`, or all, of a dma-buf. `fd` stays the caller's to close.

        It is synced through the kernel, because `rknn_mem_sync` ignores such memory.
        """
        with self._npu.owner.borrow():
            return self._track(import_buffer(self._npu, fd, nbytes))

    def close(self) -> None:
        made = [reference() for reference in self._made.valuerefs()]  # other threads may be adding
        close_all([*filter(None, made), self._npu.owner])

    def _track(self, made: T) -> T:
        self._made[id(made)] = made
        return made

    def __repr__(self) -> str:
        return f"<rknpu.Npu {self.chip}, domain {self._npu.calls.domain}>"


def _choice(value: Any, argument: str, options: Mapping[str, int]) -> int:
    if isinstance(value, str):
        value = options.get(value.lower().removeprefix("rknn_"), value)
    if isinstance(value, (bool, float)) or value not in options.values():
        raise ValueError(f"{argument} must be one of {', '.join(options)}, not {value!r}")
    return int(value)


def _shape(shape: Any) -> Shape:
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise TypeError(f"each of shapes must be (M, K, N), not {shape!r}")
    return Shape(
        *(whole_number(x, name, 1, MAX_BUFFER) for x, name in zip(shape, "MKN", strict=True))
    )
