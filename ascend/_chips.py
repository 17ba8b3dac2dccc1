"""What each family of Ascend chips can do, from the support tables of CANN's operator pages."""

from __future__ import annotations

import re
from typing import NamedTuple


class Chip(NamedTuple):
    product: str
    #: Matches the names that aclrtGetSocName gives.
    pattern: str
    #: The types that aclnnMm multiplies without rounding them first.
    floats: tuple[str, ...] = ("float16", "bfloat16", "float32")
    #: Whether aclnnMm promises unrounded float32 sums of 16-bit operands.
    wide_sums: bool = False
    #: int8 with int32 sums, int4 weights, and grouped products.
    int8: bool = True
    int4: bool = True
    grouped: bool = True
    mx: bool = False
    #: Whether MatrixDiagV3 can be reached through aclop.
    matrix_diag: bool = True
    #: Whether it has inf and NaN. The others clamp to the largest finite value.
    infinities: bool = True
    #: The longest K or N of a quantised or grouped product.
    longest: int = 65535


def _older(product: str, pattern: str) -> Chip:
    return Chip(
        product, pattern, ("float16",), int8=False, int4=False, grouped=False, infinities=False
    )


CHIPS = (
    Chip(
        "Ascend 950",
        r"Ascend950.*",
        wide_sums=True,
        mx=True,
        matrix_diag=False,
        longest=2**31 - 1,
    ),
    Chip("Atlas A3", r"Ascend910_93\w+"),
    Chip("Atlas A2", r"Ascend910B\d.*"),
    _older("Atlas inference", r"Ascend310P.*"),
    _older("Atlas training", r"Ascend910(A|B|Pro.*|PremiumA)"),
    _older("Atlas 200I/500 A2", r"Ascend310B.*")._replace(floats=(), matrix_diag=False),
)


def chip_named(soc: str) -> Chip | None:
    return next((chip for chip in CHIPS if re.fullmatch(chip.pattern, soc)), None)
