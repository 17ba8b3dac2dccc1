"""The backend's side of one card: a stream, reused staging memory, and host transfers."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import numpy as np

from ascend._capi import lacks_kernel
from ascend._chips import Chip
from ascend._objects.context import Context, OverLimitError
from ascend._objects.executors import Executor
from ascend._objects.memory import Buffer, Tensor, layout
from ascend._objects.streams import Stream
from npumat import DeviceError, UnsupportedError
from npumat._arrays import slices
from npumat._dtypes import Array, float_limits, is_float, name_of
from npumat._ffi.library import Library

#: Rows go to the card in blocks of about this many bytes, operands and results together.
BLOCK_BYTES = 2**26
#: A staging buffer or workspace above this is freed after the call that needed it.
CACHED_BYTES = 2**28
_MOST_MISSING = 256


class Card:
    def __init__(self, lib: Library, chip: Chip, context: Context, *, saturates: bool) -> None:
        self.lib = lib
        self.chip = chip
        self.context = context
        #: Whether overflow gives the largest finite value, and NaN may be lost.
        self.saturates = saturates
        self.stream = Stream(context)
        self._session = context._session
        self.block_bytes = min(BLOCK_BYTES, (self._session.memory_limit or 2**63) // 8)
        self._staging: dict[str, Buffer] = {}
        #: The calls for which CANN had no kernel. Each is tried once, since CANN searches and logs.
        self._missing: dict[str, DeviceError] = {}
        self._seconds = dict.fromkeys(("pack_seconds", "run_seconds", "unpack_seconds"), 0.0)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Make the context current for one operation, and then free oversized staging memory."""
        with self.context.current():
            try:
                yield
            except DeviceError as error:
                if lacks_kernel(error):  # no fault of the card, so another device may take the work
                    raise UnsupportedError(f"CANN has no kernel for that here: {error}") from error
                raise
            finally:
                staged = sum(held.nbytes for held in self._staging.values())
                over_budget = self._session.memory_limit is not None and staged > self.block_bytes
                self._trim(above=0 if over_budget else CACHED_BYTES)

    def blocks(self, start: int, stop: int, row_bytes: int) -> list[slice]:
        """Slices of rows that fit the staging memory."""
        return slices(start, stop, max(self.block_bytes // row_bytes, 1))

    def place(
        self, owner: ExitStack, array: Array, shape: Sequence[int] = (), dtype: str = ""
    ) -> Tensor:
        """A copy in memory of its own, until `owner` closes. It may take another shape and type."""
        # A weight is of no use without room for staging.
        needed = array.nbytes + 2 * self.block_bytes
        try:
            self._session.check_room(needed)
        except OverLimitError:
            self._trim(above=0)
            self._session.check_room(needed)
        buffer = owner.enter_context(Buffer(self.context, array.nbytes))
        return self._upload(buffer, array, shape, dtype)

    def stage(self, slot: str, array: Array, shape: Sequence[int] = (), dtype: str = "") -> Tensor:
        """As `place`, but valid only until the same slot is used again."""
        return self._upload(self._slot(slot, array.nbytes), array, shape, dtype)

    def result(self, shape: Sequence[int], dtype: Any) -> Tensor:
        """Room for an operation's output, valid until the next."""
        return Tensor(self._slot("result", layout(shape, dtype)[2]), shape, dtype)

    def run(self, operation: str, *arguments: Any) -> None:
        if self._missing and (known := self._missing.get(_form([operation, *arguments]))):
            raise copy(known)
        try:
            with self.timing("run_seconds"), Executor(self.context, operation, *arguments) as plan:
                self.stream._launch(plan)  # skips checking the group list, which we made
                self.stream.synchronize()
        except DeviceError as error:
            if lacks_kernel(error) and len(self._missing) < _MOST_MISSING:
                # A copy has no traceback, which would keep the caller's arrays alive.
                self._missing[_form([operation, *arguments])] = copy(error)
            raise

    def fetch(self, tensor: Tensor, out: Array) -> None:
        """Copy a result to `out`, which has its type and may lack its last rows and columns."""
        with self.timing("unpack_seconds"):
            if out.flags.c_contiguous and out.shape[1:] == tensor.shape[1:]:
                tensor.buffer.read(out)
            else:
                out[...] = tensor.numpy()[: len(out), ..., : out.shape[-1]]
        self._refuse_saturated(out, "a result that overflows")

    @contextmanager
    def timing(self, counter: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[counter] += time.perf_counter() - start

    def stats(self) -> dict[str, float]:
        return {"handles": self._session.handles, "bytes": self._session.nbytes, **self._seconds}

    def close(self) -> None:
        with self.context, self.stream:
            self._trim(above=-1)

    def _upload(self, buffer: Buffer, array: Array, shape: Sequence[int], dtype: str) -> Tensor:
        self._refuse_saturated(array, "inf, NaN or the largest finite value")
        with self.timing("pack_seconds"):
            buffer.write(array)
        return Tensor(buffer, shape or array.shape, dtype or array.dtype)

    def _refuse_saturated(self, array: Array, what: str) -> None:
        name = name_of(array.dtype)
        largest = float_limits(name).largest if self.saturates and is_float(name) else None
        wide = np.float64 if name == "float64" else np.float32
        if largest and not (np.abs(array.astype(wide, copy=False)) < largest).all():
            raise UnsupportedError(f"it runs in saturation mode, and cannot handle {what}")

    def _slot(self, slot: str, nbytes: int) -> Buffer:
        held = self._staging.get(slot)
        if held is not None and held.nbytes >= nbytes:
            return held
        if held is not None:
            self._staging.pop(slot).close()
            if self._session.memory_limit is None:  # so that growing sizes allocate rarely
                nbytes = max(nbytes, min(2 * held.nbytes, self.block_bytes))
        self._staging[slot] = Buffer(self.context, nbytes)
        return self._staging[slot]

    def _trim(self, above: int) -> None:
        with ExitStack() as freeing:
            freeing.callback(self.stream._queue.drop_workspace, above)
            for slot in [slot for slot, held in self._staging.items() if held.nbytes > above]:
                freeing.enter_context(self._staging.pop(slot))


def _form(argument: Any) -> str:
    """All of an argument that CANN's choice of a kernel may depend on."""
    if isinstance(argument, list):
        return f"[{', '.join(map(_form, argument))}]"
    if isinstance(argument, Tensor):
        return f"{argument.dtype}{argument.shape}{'T' * argument._swapped}"
    return repr(argument)
