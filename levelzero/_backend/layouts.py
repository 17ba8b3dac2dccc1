"""Puts A and B in the layouts that the kernels read, and takes B out again. Pure NumPy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from levelzero._kernels import Program
from npumat._arrays import round_up
from npumat._dtypes import Array, by_name
from npumat._kernels.elementwise import convert, padded
from npumat.backend import QuantizedRows

_STEP_BYTES = 32  # of one row or column, in one DPAS
_BLOCK_ROWS = 8
#: int4 groups are whole DPAS steps.
GROUP_MULTIPLE = 16
#: Where arrays share an allocation, each starts on a multiple of this.
ALIGNMENT = 64
_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}


class Packed(NamedTuple):
    """The arrays that a kernel takes for B, in one buffer."""

    data: Array
    offsets: tuple[int, ...] = (0,)


def _in_blocks(program: Program) -> bool:
    return bool(program.width) and program.layout != "plain"


def line_bytes(program: Program, k: int) -> int:
    """A row of A with its padding, or a column of a dense B."""
    multiple = _STEP_BYTES if _in_blocks(program) else 4 if program.layout == "quads" else 1
    return round_up(k * _SIZES[program.type], multiple)


def a_bytes(program: Program, m: int, k: int) -> int:
    return round_up(m, _BLOCK_ROWS if _in_blocks(program) else 1) * line_bytes(program, k)


def b_bytes(program: Program, k: int, n: int, groups: int) -> int:
    if program.layout == "int4":
        return _int4_offsets(k, n, groups)[-1]
    return round_up(n, program.width if _in_blocks(program) else 1) * line_bytes(program, k)


def _bits(x: Array) -> Array:
    """The same elements as unsigned integers, which NumPy copies fastest and never changes."""
    return x.view(f"u{x.itemsize}")


def pack_a(program: Program, a: Array, target: Array) -> None:
    """Write all of `target`, which is `a_bytes` of uint8."""
    a, (m, k) = _bits(a), a.shape
    pitch = line_bytes(program, k) // a.itemsize
    if _in_blocks(program):
        rows = round_up(m, _BLOCK_ROWS)
        steps = padded(a, rows, pitch).view(f"V{_STEP_BYTES}")
        blocks = steps.reshape(rows // _BLOCK_ROWS, _BLOCK_ROWS, -1).transpose(0, 2, 1)
        target.view(steps.dtype).reshape(blocks.shape)[...] = blocks
    else:
        lines = target.view(a.dtype).reshape(m, pitch)
        convert(a, a.dtype, lines[:, :k])
        lines[:, k:] = 0


def pack_b(program: Program, b: Array) -> Packed:
    b, (k, n) = _bits(b), b.shape
    if program.layout == "plain":
        # Never the caller's own memory, which may be a mapped file: Ponte Vecchio fails on those.
        copy = convert(b, b.dtype, np.empty((k, n), b.dtype))
        return Packed(copy.reshape(-1).view(np.uint8))
    width = program.width or n  # quads are one block
    columns, depth, to_a_word = round_up(n, width), line_bytes(program, k) // 4, 4 // b.itemsize
    blocks = np.empty((columns // width, depth, width), np.uint32)
    if abs(b.strides[0]) < abs(b.strides[1]):  # K is the fast axis, so the words exist already
        words = padded(b.T, columns, depth * to_a_word).view(np.uint32)
        blocks[...] = words.reshape(-1, width, depth).transpose(0, 2, 1)
    else:
        lines = padded(b, depth * to_a_word, columns).reshape(depth, to_a_word, -1, width)
        for i in range(to_a_word):
            blocks.view(b.dtype)[..., i::to_a_word] = lines[:, i].transpose(1, 0, 2)
    return Packed(blocks.reshape(-1).view(np.uint8))


def unpack_b(program: Program, data: Array, k: int, n: int) -> Array:
    dtype = by_name(program.type)
    if program.layout == "plain":
        return data.view(dtype).reshape(k, n)
    depth = line_bytes(program, k) // 4
    blocks = data.view(np.uint32).reshape(-1, depth, program.width or n)
    columns = np.ascontiguousarray(blocks.transpose(0, 2, 1)).reshape(-1, depth)
    return columns.view(dtype)[:n, :k].T


def _int4_offsets(k: int, n: int, groups: int) -> tuple[int, int, int, int]:
    """Where the codes, the scales and the zero points start, and where they end."""
    scales = round_up(round_up(k, GROUP_MULTIPLE) // 2 * n, ALIGNMENT)
    zeros = scales + round_up(4 * groups * n, ALIGNMENT)
    return 0, scales, zeros, zeros + groups * n


def _int4_parts(data: Array, k: int, n: int, groups: int) -> tuple[Array, Array, Array]:
    """Views of the words of codes, the scales and the zero points, each with N first."""
    _, scales, zeros, _ = _int4_offsets(k, n, groups)
    words = round_up(k, GROUP_MULTIPLE) // 8
    return (
        data[: 4 * words * n].view(np.uint32).reshape(words, n).T,
        data[scales : scales + 4 * groups * n].view(np.float32).reshape(groups, n).T,
        data[zeros:].view(np.int8).reshape(groups, n).T,
    )


def pack_int4(rows: QuantizedRows) -> Packed:
    n, groups = rows.scales.shape
    *offsets, size = _int4_offsets(rows.length, n, groups)
    data = np.zeros(size, np.uint8)
    words, scales, zeros = _int4_parts(data, rows.length, n, groups)
    words[...] = padded(rows.data, n, 4 * words.shape[1]).view(np.uint32)
    scales[...] = rows.scales.astype(np.float32)
    if rows.zero_points is not None:
        zeros[...] = rows.zero_points
    return Packed(data, tuple(offsets))


def unpack_int4(like: QuantizedRows, parts: list[tuple[Array, int]]) -> QuantizedRows:
    """The rows in (buffer, columns) parts. `like` has their types and sizes along K."""
    views = [_int4_parts(data, like.length, n, like.scales.shape[1]) for data, n in parts]
    words, scales, zeros = (
        np.ascontiguousarray(np.concatenate(each)) for each in zip(*views, strict=True)
    )
    return like._replace(
        data=words.view(np.uint8)[:, : like.data.shape[1]].copy(),
        scales=scales.astype(like.scales.dtype),
        zero_points=None if like.zero_points is None else zeros,
    )
