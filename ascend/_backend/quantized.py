"""Weights that the card decodes itself: affine int4, and MX."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ascend._backend.card import Card
from ascend._backend.weights import CardWeight
from ascend._objects.memory import Tensor
from npumat import AffineArray, MXArray, UnsupportedError
from npumat._arrays import round_up
from npumat._dtypes import Array, by_name, name_of
from npumat._kernels.elementwise import convert, padded
from npumat.backend import Mode, QuantizedRows

MX_TYPES = {
    "mxfp8_e4m3": "float8_e4m3fn",
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp4_e2m1": "float4_e2m1fn",
}
_MX_GROUPS = 32 | 1 << 16 | 1 << 32  # 32 along K, 1 along N and M
_NAN_SCALE = 255
#: With these group sizes and up to size / 8 rows, the A2 and A3 write each group of activations
#: as three 4-bit digits, which is off by up to 1/3361 of the group's largest.
_APPROXIMATED_GROUPS = (64, 128)


class _Int4Tile(NamedTuple):
    columns: slice
    codes: Tensor
    scales: Tensor
    offsets: Tensor | None


class Int4Weight(CardWeight):
    """aclnnWeightQuantBatchMatmulV2: x @ ((codes + offsets) * scales), all in x's type."""

    @classmethod
    def check(cls, card: Card, mode: Mode, b: Any) -> None:
        rows = b.rows(0)
        if rows.group_index is not None:
            reason = "groups that g_idx scatters"
        elif rows.group_size < rows.length and rows.group_size % 32:
            reason = f"groups of {rows.group_size}, which is no multiple of 32"
        elif rows.length > card.chip.longest:  # tiles along K would each be rounded
            reason = f"K={rows.length}, which is above {card.chip.longest}"
        elif not _decodes_in(rows, mode.a):
            reason = f"these {rows.scales.dtype} scales, since it decodes to {mode.a}"
        else:
            return
        raise UnsupportedError(f"{mode.variant} cannot take {reason}")

    def _load(self, b: Any) -> None:
        rows = b.rows(0)
        self._format, self._group_size = rows.format, rows.group_size
        self._scale_type = rows.scales.dtype
        self._b = [self._tile(n, rows.select(n)) for n in self._tiles(self._shape[1])]

    def _tile(self, columns: slice, rows: QuantizedRows) -> _Int4Tile:
        dtype = by_name(self._mode.a)
        # N must be even; whole 32-bit words are what torch_npu sends.
        width = round_up(len(rows.data), 8)

        def across(values: Array) -> Tensor:
            return self._place(padded(convert(values, dtype).T, values.shape[1], width))

        codes = _transposed_nibbles(padded(rows.data, width, rows.data.shape[1]))[: rows.length]
        return _Int4Tile(
            columns,
            self._place(codes, (rows.length, width), "int4"),
            across(rows.scales),
            None if rows.zero_points is None else across(-rows.zero_points.astype(np.float32)),
        )

    def _tiles(self, length: int) -> list[slice]:
        tiles = super()._tiles(round_up(length, 8))
        return [slice(tile.start, min(tile.stop, length)) for tile in tiles]

    def _multiply(self, a: Array, out: Array) -> None:
        card = self._card
        group = self._group_size if self._group_size < self._shape[0] else 0
        for rows in self._blocks(len(a)):
            count = self._rows_to_send(a[rows], group)
            x = card.stage("a", padded(a[rows], count, a.shape[1]))
            for columns, *weight in self._b:
                y = card.result((count, round_up(out[rows, columns].shape[1], 8)), out.dtype)
                card.run(self._operation, x, *weight, None, None, None, group, y)
                card.fetch(y, out[rows, columns])

    def _rows_to_send(self, a: Array, group: int) -> int:
        """Enough to keep CANN from picking the kernel that approximates `a`, unless it may."""
        few = group // 8 if group in _APPROXIMATED_GROUPS else 0
        if len(a) > few or not self._card.chip.approximates_few_rows:
            return len(a)
        # That kernel turns `a` into integers, which cannot hold inf or NaN.
        allowed = "fast" in self._mode.strategies and np.isfinite(a.astype(np.float32)).all()
        return len(a) if allowed else few + 1

    def read(self) -> Any:
        k, n = self._shape
        packed = np.hstack([_bytes(tile.codes, tile.codes.shape[1] // 2) for tile in self._b])
        data = _transposed_nibbles(padded(packed, round_up(k, 2), packed.shape[1]))[:n]

        def joined(tensors: list[Tensor], dtype: Any) -> Array:
            values = np.hstack([tensor.numpy() for tensor in tensors]).T[:n]
            return np.ascontiguousarray(values, np.float32).astype(dtype)

        offsets = [tile.offsets for tile in self._b if tile.offsets is not None]
        zero_points = (-joined(offsets, np.int16)).astype(np.int8) if offsets else None
        scales = joined([tile.scales for tile in self._b], self._scale_type)
        return AffineArray.from_rows(
            QuantizedRows(self._format, data, scales, zero_points, k, self._group_size)
        ).T


def _decodes_in(rows: QuantizedRows, type_name: str) -> bool:
    """Whether decoding to that type stays finite, and rounds no more than to the scales' type."""
    dtype, scales = by_name(type_name), rows.scales.astype(np.float64)
    zeros = rows.zero_points
    reach = 8 if zeros is None else max(8 + int(zeros.max()), 7 - int(zeros.min()))
    if not np.isfinite(convert(scales * reach, dtype)).all():
        return False
    return name_of(rows.scales.dtype) == type_name or all(
        np.array_equal(convert(scales * step, dtype).astype(np.float64), scales * step)
        for step in range(1, reach + 1, 2)
    )


def _transposed_nibbles(packed: Array) -> Array:
    """The transpose of a matrix of nibbles that has an even number of rows."""
    even, odd = packed[0::2], packed[1::2]
    out = np.empty((2 * packed.shape[1], len(even)), np.uint8)
    out[0::2] = ((even & 15) | (odd << 4)).T
    out[1::2] = ((even >> 4) | (odd & 240)).T
    return out


class MXWeight(CardWeight):
    """aclnnQuantMatmulV5 on [M,K] and [N,K], with K padded to 64: the form that all versions take.

    CANN does not document NaN scales, so they are sent as zeros and the host writes the NaNs.
    """

    def _load(self, b: Any) -> None:
        rows = b.rows(0)
        is_nan = rows.scales == _NAN_SCALE
        self._nan_blocks, self._nan_columns = np.nonzero(is_nan), np.flatnonzero(is_nan.any(axis=1))
        self._codes, self._scales = (self._place(*part) for part in _mx_parts(rows))

    def _multiply(self, a: Any, out: Array) -> None:
        card, whole = self._card, a.rows(1)
        for rows in self._blocks(len(out)):
            codes, scales = _mx_parts(whole.select(rows))
            x, x_scales = card.stage("a", *codes), card.stage("other", *scales)
            y = card.result(out[rows].shape, out.dtype)
            operands = (x, self._codes, x_scales, self._scales, *[None] * 5)
            card.run(self._operation, *operands, False, True, _MX_GROUPS, y)
            card.fetch(y, out[rows])
        out[(whole.scales == _NAN_SCALE).any(axis=1)] = np.nan
        out[:, self._nan_columns] = np.nan

    def read(self) -> Any:
        k, per_byte = self._shape[0], _codes_per_byte(self._mode.b)
        data = _bytes(self._codes, self._codes.shape[1] // per_byte)[:, : -(-k // per_byte)]
        scales = _bytes(self._scales, 2 * self._scales.shape[1])[:, : -(-k // 32)]
        scales[self._nan_blocks] = _NAN_SCALE
        rows = QuantizedRows(self._mode.b, data.copy(), scales.copy(), None, k, 32)
        return MXArray.from_rows(rows).T


def _mx_parts(rows: QuantizedRows) -> list[tuple[Array, tuple[int, ...], str]]:
    """The bytes, shape and type of the codes and of the scales. Padding is zero in both."""
    count, k = len(rows.data), round_up(rows.length, 64)
    per_byte = _codes_per_byte(rows.format)
    codes = padded(rows.data, count, k // per_byte)
    if rows.length % per_byte:
        codes = codes.copy()
        codes[:, rows.length // 2] &= 15
    scales = np.where(rows.scales == _NAN_SCALE, np.uint8(0), rows.scales)
    return [
        (codes, (count, k), MX_TYPES[rows.format]),
        (padded(scales, count, k // 32), (count, k // 64, 2), "float8_e8m0fnu"),
    ]


def _codes_per_byte(format: str) -> int:
    return 2 if MX_TYPES[format] == "float4_e2m1fn" else 1


def _bytes(tensor: Tensor, row_bytes: int) -> Array:
    return tensor.buffer.read(np.empty((tensor.shape[0], row_bytes), np.uint8))
