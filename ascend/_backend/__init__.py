"""One Ascend card as a npumat backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from ascend._backend import grouped
from ascend._backend.batches import BatchWeight, matrices_per_launch
from ascend._backend.card import Card
from ascend._backend.cross import cross
from ascend._backend.matrix_diag import matrix_diag
from ascend._backend.modes import modes_of
from ascend._backend.quantized import MX_TYPES, Int4Weight, MXWeight
from ascend._backend.weights import CardWeight, FloatWeight, Int8Weight
from ascend._capi import output
from ascend._chips import Chip
from ascend._objects.context import Context, OverLimitError
from npumat._dtypes import Array
from npumat._ffi.library import Library
from npumat.backend import Backend, Experts, Mode, Weight


class AscendBackend(Backend):
    def __init__(
        self, lib: Library, chip: Chip, index: int, facts: dict[str, Any], memory_limit: int | None
    ) -> None:
        with ExitStack() as undo:
            context = undo.enter_context(Context(lib, index, memory_limit=memory_limit))
            with context.current():
                saturates = not chip.infinities or _saturation_is_on(lib)
                # Saturation is detected on the host, in floats, so it rules out MX operands.
                self._modes = modes_of(
                    chip._replace(mx=chip.mx and not saturates), partial(hasattr, lib)
                )
                self._card = Card(lib, chip, context, saturates=saturates)
            undo.pop_all()
        self._facts = {**facts, "saturates": saturates}
        self.emulated = lib.emulated

    def modes(self) -> Sequence[Mode]:
        return self._modes

    def check(self, mode: Mode, b: Any) -> None:
        _weight_class(mode).check(self._card, mode, b)

    def load(self, mode: Mode, b: Any, *, keep: bool) -> Weight:
        self.check(mode, b)
        return self._place(mode, b)

    def load_batch(self, mode: Mode, b: Any, *, keep: bool) -> Weight | None:
        step = matrices_per_launch(self._card, mode, *b.shape[-2:])
        return BatchWeight(partial(self._place, mode), b, step, keep=keep) if step > 1 else None

    def _place(self, mode: Mode, b: Any) -> CardWeight:
        with self._card.context.current():
            return _weight_class(mode)(self._card, mode, b)

    def load_experts(self, w: Array, strategy: str, *, keep: bool) -> Experts | None:
        operation = grouped.operation_for(self._card, w, strategy)
        if operation is None:
            return None
        try:
            with self._card.context.current():
                return grouped.CardExperts(self._card, operation, w)
        except OverLimitError:
            if keep:
                raise
            return None  # one expert at a time may fit

    def grouped_backward(
        self, x: Array, w: Array, grad: Array, offsets: Array, strategy: str
    ) -> tuple[Array, Array] | None:
        with suppress(OverLimitError):  # one expert at a time may fit
            return grouped.backward(self._card, x, w, grad, offsets, strategy)
        return None

    def cross(self, a: Array, b: Array) -> Array:
        return cross(self._card, a, b)

    def matrix_diag(
        self, x: Array, k: tuple[int, int], shape: tuple[int, int], padding: Array, align: str
    ) -> Array:
        return matrix_diag(self._card, x, k, shape, padding, align)

    def describe(self) -> dict[str, Any]:
        return dict(self._facts)

    def stats(self) -> Mapping[str, float]:
        return self._card.stats()

    def close(self) -> None:
        self._card.close()


def _saturation_is_on(lib: Library) -> bool:
    """Another user of CANN may have switched inf and NaN off. A new stream inherits that."""
    mode = output(lib, "aclrtGetDeviceSatMode", "aclrtFloatOverflowMode")
    return bool(mode == lib.ACL_RT_OVERFLOW_MODE_SATURATION)


def _weight_class(mode: Mode) -> type[CardWeight]:
    if mode.b in MX_TYPES:
        return MXWeight
    if mode.b == "affine_int4":
        return Int4Weight
    return Int8Weight if mode.b == "int8" else FloatWeight
