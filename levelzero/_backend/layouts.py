"""Puts A and B in the layouts that the kernels read, and takes B out again. Pure NumPy.

Every operand here is a batch, with one leading axis.
"""

from __future__ import annotations

import numpy as np

from levelzero._kernels import Program
from npumat._arrays import round_up
from npumat._dtypes import Array, by_name
from npumat._kernels.elementwise import convert, padded
from npumat.backend import QuantizedRows

_STEP_BYTES = 32  # of one row or column, in one DPAS
_STEP = np.dtype(f"V{_STEP_BYTES}")
_BLOCK_ROWS = 8
#: int4 groups are whole DPAS steps.
GROUP_MULTIPLE = 16
#: Where arrays share an allocation, each starts on a multiple of this.
ALIGNMENT = 64
_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}
#: Elements are moved as unsigned integers, which NumPy copies fastest and never changes.
_BITS = {size: np.dtype(f"u{size}") for size in _SIZES.values()}


def _in_blocks(program: Program) -> bool:
    return bool(program.width) and program.layout != "plain"


def line_bytes(program: Program, k: int) -> int:
    """A row of A with its padding, or a column of a dense B."""
    multiple = _STEP_BYTES if _in_blocks(program) else 4 if program.layout == "quads" else 1
    return round_up(k * _SIZES[program.type], multiple)


def a_bytes(program: Program, m: int, k: int) -> int:
    """One matrix. A kernel reads whole blocks, so there is room for their missing rows."""
    line = line_bytes(program, k)
    if not _in_blocks(program):
        return m * line
    if m < _BLOCK_ROWS:
        return m * line + (_BLOCK_ROWS - m) * _STEP_BYTES
    return round_up(m, _BLOCK_ROWS) * line


def b_sizes(program: Program, k: int, n: int, groups: int) -> tuple[int, ...]:
    """The bytes of one matrix in each array that a kernel takes for B."""
    columns = round_up(n, program.width if _in_blocks(program) else 1)
    if program.layout == "int4":  # codes, scales and zero points
        return columns * round_up(k, GROUP_MULTIPLE) // 2, 4 * groups * n, groups * n
    return (columns * line_bytes(program, k),)


def b_offsets(sizes: tuple[int, ...], count: int) -> list[int]:
    """Where those arrays start in the buffer of `count` matrices, and where the last one ends."""
    offsets = [0]
    for size in sizes[:-1]:
        offsets.append(offsets[-1] + round_up(count * size, ALIGNMENT))
    return [*offsets, offsets[-1] + count * sizes[-1]]


class RowPacker:
    """Writes any A of one `shape` to `target`, which has `a_bytes` of uint8 for each matrix."""

    def __init__(self, program: Program, shape: tuple[int, int, int], target: Array) -> None:
        count, m, k = shape
        line = line_bytes(program, k)
        self._bits = _BITS[_SIZES[program.type]]
        self._shape = m, line // self._bits.itemsize
        self._in_blocks = _in_blocks(program)
        if not self._in_blocks:
            self._lines = target.view(self._bits).reshape(count, *self._shape)
            return
        height, steps = min(m, _BLOCK_ROWS), line // _STEP_BYTES
        used = target.view(_STEP).reshape(count, -1)[:, : round_up(m, height) * steps]
        blocks = used.reshape(count, -1, steps, height).swapaxes(2, 3)
        self._whole_rows = m - m % height
        self._whole = blocks[:, : m // height]
        self._ragged = blocks[:, -1, : m % height] if m % height else None

    def pack(self, a: Array) -> None:
        lines = padded(a.view(self._bits), *self._shape)
        if not self._in_blocks:
            convert(lines, self._bits, self._lines)
            return
        steps = lines.view(_STEP)
        if self._ragged is not None:
            self._ragged[...], steps = steps[:, self._whole_rows :], steps[:, : self._whole_rows]
        self._whole[...] = steps.reshape(self._whole.shape)


def _to_blocks(columns: Array, blocks: Array) -> None:
    """Write the words [count, N, depth] of whole blocks to [count, N / width, depth, width]."""
    count, _, depth, width = blocks.shape
    blocks[...] = columns.reshape(count, -1, width, depth).swapaxes(2, 3)


def _from_blocks(blocks: Array, n: int) -> Array:
    """The inverse, as a new array."""
    count, _, depth, _ = blocks.shape
    return blocks.swapaxes(2, 3).copy().reshape(count, -1, depth)[:, :n]


def pack_b(program: Program, b: Array) -> Array:
    """The bytes of a buffer."""
    b, (count, k, n) = b.view(_BITS[b.itemsize]), b.shape
    if program.layout == "plain":
        # Never the caller's own memory, which may be a mapped file: Ponte Vecchio fails on those.
        return convert(b, b.dtype, np.empty(b.shape, b.dtype)).reshape(-1).view(np.uint8)
    width = program.width or n  # quads are one block
    columns, depth, to_a_word = round_up(n, width), line_bytes(program, k) // 4, 4 // b.itemsize
    blocks = np.empty((count, columns // width, depth, width), np.uint32)
    if abs(b.strides[1]) < abs(b.strides[2]):  # K is the fast axis, so the words exist already
        _to_blocks(padded(b.swapaxes(1, 2), columns, depth * to_a_word).view(np.uint32), blocks)
    else:
        lines = padded(b, depth * to_a_word, columns).reshape(count, depth, to_a_word, -1, width)
        for i in range(to_a_word):
            blocks.view(b.dtype)[..., i::to_a_word] = lines[:, :, i].swapaxes(1, 2)
    return blocks.reshape(-1).view(np.uint8)


def unpack_b(program: Program, data: Array, shape: tuple[int, int, int]) -> Array:
    (count, k, n), dtype = shape, by_name(program.type)
    if program.layout == "plain":
        return data.view(dtype).reshape(shape)
    depth = line_bytes(program, k) // 4
    blocks = data.view(np.uint32).reshape(count, -1, depth, program.width or n)
    return _from_blocks(blocks, n).view(dtype)[..., :k].swapaxes(1, 2)


def _int4_arrays(program: Program, data: Array, rows: QuantizedRows) -> tuple[Array, Array, Array]:
    """Views of the buffer for `rows`: blocks of codes, and scales and zero points like theirs."""
    count, n, groups = rows.scales.shape
    sizes = b_sizes(program, rows.length, n, groups)
    places = zip(b_offsets(sizes, count)[:-1], sizes, strict=True)
    codes, scales, zeros = (data[start : start + count * size] for start, size in places)
    depth = round_up(rows.length, GROUP_MULTIPLE) // 8
    return (
        codes.view(np.uint32).reshape(count, -1, depth, program.width or n),
        scales.view(np.float32).reshape(count, groups, n).swapaxes(1, 2),
        zeros.view(np.int8).reshape(count, groups, n).swapaxes(1, 2),
    )


def pack_int4(program: Program, rows: QuantizedRows) -> Array:
    """The bytes of a buffer."""
    count, n, groups = rows.scales.shape
    data = np.zeros(b_offsets(b_sizes(program, rows.length, n, groups), count)[-1], np.uint8)
    blocks, scales, zeros = _int4_arrays(program, data, rows)
    _, across, depth, width = blocks.shape
    _to_blocks(padded(rows.data, across * width, 4 * depth).view(np.uint32), blocks)
    scales[...] = rows.scales.astype(np.float32)
    if rows.zero_points is not None:
        zeros[...] = rows.zero_points
    return data


def unpack_int4(program: Program, data: Array, rows: QuantizedRows) -> None:
    """Fill the arrays of `rows` from a buffer."""
    blocks, scales, zeros = _int4_arrays(program, data, rows)
    _, n, length = rows.data.shape
    rows.data[...] = _from_blocks(blocks, n).view(np.uint8)[..., :length]
    rows.scales[...] = scales
    if rows.zero_points is not None:
        rows.zero_points[...] = zeros
