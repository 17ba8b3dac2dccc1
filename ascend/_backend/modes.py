"""The primitive products of a chip under one installation of CANN."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ascend._backend.weights import BATCHED
from ascend._chips import Chip
from npumat.backend import Mode

_HALVES = ("float16", "bfloat16")
_FP8 = ("mxfp8_e4m3", "mxfp8_e5m2")
_MX_PAIRS = (
    *((a, b, "float32") for a in _FP8 for b in _FP8),
    ("mxfp4_e2m1", "mxfp4_e2m1", "float32"),
    ("mxfp8_e4m3", "mxfp4_e2m1", "bfloat16"),
)
_MATRIX_UNIT = ("auto", "tensor_core")
_INT4 = "aclnnWeightQuantBatchMatmulV2"


def modes_of(chip: Chip, has: Callable[[str], bool]) -> list[Mode]:
    """`has` says whether CANN has an operation. Each variant starts with its operation's name."""
    int8 = "aclnnQuantMatmulV5" if has("aclnnQuantMatmulV5") else "aclnnQuantMatmulV4"
    return [mode for mode in _candidates(chip, int8) if has(mode.variant.split()[0])]


def _candidates(chip: Chip, int8: str) -> Iterator[Mode]:
    halves = [name for name in _HALVES if name in chip.floats]
    # A plan shows the mode whatever the shapes, so its variant must hold for a batch too.
    dense = f"aclnnMm or {BATCHED}" if chip.batches else "aclnnMm"
    for half in halves:
        yield Mode(half, half, half, _MATRIX_UNIT, dense)
    if chip.wide_sums:
        variant = dense if chip.wide_batches else f"aclnnMm or, in float32, {BATCHED}"
        yield from (Mode(half, half, "float32", _MATRIX_UNIT, variant) for half in halves)
    if "float32" in chip.floats:
        yield Mode("float32", "float32", "float32", variant=dense)
        if not chip.wide_sums:
            for half in halves:
                yield Mode(half, half, "float32", _MATRIX_UNIT, f"{dense}, in float32")
    if chip.int8:
        yield Mode("int8", "int8", "int32", _MATRIX_UNIT, int8)
    if chip.int4:
        yield from (Mode(half, "affine_int4", half, variant=_INT4) for half in halves)
    if chip.approximates_few_rows:
        variant = f"{_INT4} with a rounded to 12 bits if it has few rows, in groups of 64 or 128"
        yield from (Mode(half, "affine_int4", half, ("fast",), variant) for half in halves)
    if chip.mx:
        yield from (Mode(a, b, c, variant="aclnnQuantMatmulV5") for a, b, c in _MX_PAIRS)
