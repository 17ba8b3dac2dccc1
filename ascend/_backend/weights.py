"""Plain weights on the card, in tiles that the operations can take."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import ExitStack
from typing import Any

import numpy as np

from ascend._backend.card import Card
from ascend._chips import Chip
from ascend._objects.memory import Tensor
from npumat._arrays import slices
from npumat._dtypes import Array, by_name
from npumat._ffi.owners import on_error
from npumat._kernels.elementwise import convert
from npumat.backend import Mode, Weight

BATCHED = "aclnnBatchMatMul"


class OnCard:
    """Owns the memory that `_place` takes."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._owned = ExitStack()
        self.nbytes = 0

    def _place(self, array: Array, shape: tuple[int, ...] = (), dtype: str = "") -> Tensor:
        with on_error(self.close):
            tensor = self._card.place(self._owned, array, shape, dtype)
        self.nbytes += array.nbytes
        return tensor

    def close(self) -> None:
        self._owned.close()


class CardWeight(OnCard, Weight):
    """B for a mode whose `variant` starts with the name of its operation."""

    def __init__(self, card: Card, mode: Mode, b: Any) -> None:
        super().__init__(card)
        self._mode = mode
        self._operation = mode.variant.split()[0]
        self._shape: tuple[int, int] = b.shape[-2:]
        #: The matrices, if `b` is a batch [count, K, N]. Only floats and int8 come that way.
        self._count: int = b.shape[0] if b.ndim == 3 else 1
        self._load(b)

    @classmethod
    def check(cls, card: Card, mode: Mode, b: Any) -> None:
        """Raise UnsupportedError if the operation cannot take `b` exactly."""

    @abstractmethod
    def _load(self, b: Any) -> None: ...

    @abstractmethod
    def _multiply(self, a: Any, out: Array) -> None: ...

    def multiply(self, a: Any, out: Array) -> None:
        with self._card.working():
            self._multiply(a, out)

    def _blocks(self, rows: int) -> list[slice]:
        return self._card.blocks(0, rows, 4 * self._count * sum(self._shape))

    def _tiles(self, length: int) -> list[slice]:
        """K or N, in slices that are short enough for a quantised product."""
        longest = self._card.chip.longest
        return slices(0, length, length if length <= longest else longest // 64 * 64)


class FloatWeight(CardWeight):
    """aclnnMm, or aclnnBatchMatMul for a batch."""

    def _load(self, b: Array) -> None:
        batched = b.ndim == 3
        if batched:
            self._operation = BATCHED
        widened = must_widen(self._card.chip, self._mode, batched=batched)
        self._card_type = by_name(self._mode.c if widened else self._mode.b)
        if _by_columns(b):
            self._b = self._place(convert(b.swapaxes(-1, -2), self._card_type)).mT
        else:
            self._b = self._place(convert(b, self._card_type))

    def _multiply(self, a: Array, out: Array) -> None:
        card = self._card
        for rows in self._blocks(a.shape[-2]):
            x = card.stage("a", convert(a[..., rows, :], self._card_type))
            y = card.result(out[..., rows, :].shape, out.dtype)
            card.run(self._operation, x, self._b, y, card.lib.KEEP_DTYPE)
            card.fetch(y, out[..., rows, :])

    def read(self) -> Array:
        return convert(self._b.numpy(), by_name(self._mode.b))


def must_widen(chip: Chip, mode: Mode, *, batched: bool) -> bool:
    """Whether 16-bit operands go to the card as float32, because CANN would round their sums."""
    wide = chip.wide_batches if batched else chip.wide_sums
    return mode.c == "float32" and mode.b != "float32" and not wide


class Int8Weight(CardWeight):
    """aclnnQuantMatmulV5 or V4, with int32 output."""

    def _load(self, b: Array) -> None:
        # Transposition is passed as a flag, since CANN misreads the strides of one-column views.
        self._transposed = _by_columns(b)
        self._depths, self._widths = map(self._tiles, self._shape)
        self._unused_scale = self._place(np.ones(1, np.float32))

        def place(tile: Array) -> Tensor:
            return self._place(tile.swapaxes(-1, -2) if self._transposed else tile)

        self._b = [[place(b[..., k, n]) for n in self._widths] for k in self._depths]

    def _multiply(self, a: Array, out: Array) -> None:
        for rows in self._blocks(a.shape[-2]):
            for k, tiles in zip(self._depths, self._b, strict=True):
                x = self._card.stage("a", a[..., rows, k])
                for n, tile in zip(self._widths, tiles, strict=True):
                    total = out[..., rows, n]
                    sums = np.empty_like(total) if k.start else total
                    self._product(x, tile, sums)
                    if k.start:
                        total += sums

    def _product(self, x: Tensor, tile: Tensor, out: Array) -> None:
        y, scale = self._card.result(out.shape, "int32"), self._unused_scale
        if self._operation.endswith("V5"):
            rest = [None, scale, None, None, None, None, None, False, self._transposed, 0]
        else:
            rest = [scale, None, None, None, False, self._transposed]
        self._card.run(self._operation, x, tile, *rest, y)
        self._card.fetch(y, out)

    def read(self) -> Array:
        return np.block(
            [[(t.mT if self._transposed else t).numpy() for t in tiles] for tiles in self._b]
        )


def _by_columns(b: Array) -> bool:
    """Whether B lies as [N,K], like a torch weight, and is quicker to copy that way."""
    return min(b.shape[-2:]) > 1 and abs(b.strides[-2]) < abs(b.strides[-1])
