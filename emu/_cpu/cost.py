"""What a product should take on a board's CPU. docs/performance.md has its source and limits."""

from __future__ import annotations

from npumat._dtypes import by_name
from npumat._quant.formats import BY_OPERAND
from npumat.backend import Cpu, Mode

#: Multiply-adds a cycle on a Cortex-A76, with one row of A and with many: those of a whole pass
#: in benchmarks/mca.py. float32 with one row, and the wider types, are guessed.
_FLOAT32, _HALVES, _DECODED, _WIDE = (4.0, 6.4), (1.8, 6.4), (1.0, 6.1), (1.0, 1.6)
#: For integers, with dot products and without.
_INTEGERS, _BLOCKS, _NO_DOT_PRODUCTS = (9.3, 24.9), (10.8, 20.7), (5.6, 6.1)
#: The cycles of all cores that pass during the Python around a call: guessed from x86-64.
_CALL_CYCLES = 9e4


def seconds(mode: Mode, shape: tuple[int, int, int, int], keep: bool, cpu: Cpu) -> float:
    """The longer of its arithmetic, and of moving B and the sums."""
    count, m, k, n = shape
    one, many = _rates(mode, cpu)
    cycles = k * n * (1 / one + (m - 1) / many)
    size = k * n * _bytes(mode.b)
    if "fast" in mode.strategies and not keep:
        size *= 3  # B is copied into panels first
    moved = size + m * n * by_name(mode.c).itemsize
    return _CALL_CYCLES / cpu.cycles + count * max(cycles / cpu.cycles, moved / cpu.bandwidth)


def _rates(mode: Mode, cpu: Cpu) -> tuple[float, float]:
    if "fast" in mode.strategies or mode.a == "int8":
        rates = _INTEGERS if mode.a == "int8" else _BLOCKS
        return rates if cpu.dot_products else _NO_DOT_PRODUCTS
    if mode.b in BY_OPERAND:
        return _DECODED
    return {"float32": _FLOAT32, "float16": _HALVES, "bfloat16": _HALVES}.get(mode.b, _WIDE)


def _bytes(name: str) -> float:
    """Of one value. A quantised one has a share of its group's scale."""
    if name in BY_OPERAND:
        return (0.5 if BY_OPERAND[name].bits == 4 else 1) + 1 / 16
    return 0.5 if name == "int4" else by_name(name).itemsize
