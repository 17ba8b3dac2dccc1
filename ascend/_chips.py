"""What each family of Ascend chips can do, from CANN's operator pages and its source."""

from __future__ import annotations

import re
from typing import NamedTuple

_OLDEST_RELEASE = (8, 1)
_FIRST_MX_RELEASE = (9, 0)
#: These count as 9.0. On the A2 and A3 they still round a batch's sums, at some shapes only, which
#: the first-use check may miss.
_BETAS_OF_9_1 = r"9\.1\.0\W?(alpha|beta)"


class Chip(NamedTuple):
    product: str
    #: Matches the names that aclrtGetSocName gives.
    pattern: str
    #: The types that aclnnMm multiplies without rounding them first.
    floats: tuple[str, ...] = ("float16", "bfloat16", "float32")
    #: The first release in which aclnnMm gives unrounded float32 sums of 16-bit operands, and the
    #: first in which aclnnBatchMatMul does at every shape. Earlier ones round, and report success.
    wide_sums_since: tuple[int, int] = (8, 5)
    wide_batches_since: tuple[int, int] = (9, 1)
    #: Whether it has aclnnBatchMatMul.
    batches: bool = True
    #: int8 with int32 sums, int4 weights, and grouped products.
    int8: bool = True
    int4: bool = True
    grouped: bool = True
    mx: bool = False
    #: Whether its int4 product approximates the activations when they have few rows.
    approximates_few_rows: bool = False
    #: Whether MatrixDiagV3 can be reached through aclop.
    matrix_diag: bool = True
    #: Whether it has inf and NaN. The others clamp to the largest finite value.
    infinities: bool = True
    #: The longest K or N of a quantised or grouped product.
    longest: int = 65535
    #: The installed CANN's major and minor number. If it does not tell, no sums are trusted.
    release: tuple[int, int] = _OLDEST_RELEASE

    @property
    def wide_sums(self) -> bool:
        return self.release >= self.wide_sums_since

    @property
    def wide_batches(self) -> bool:
        return self.release >= self.wide_batches_since

    def under(self, version: str | None) -> Chip:
        """The chip under a CANN such as "8.5.0" or "8.1.RC1"."""
        numbers = re.match(r"(\d+)\.(\d+)", version or "")
        if numbers is None:
            return self
        early = re.match(_BETAS_OF_9_1, numbers.string)
        release = (9, 0) if early else (int(numbers[1]), int(numbers[2]))
        return self._replace(release=release, mx=self.mx and release >= _FIRST_MX_RELEASE)


def _older(product: str, pattern: str) -> Chip:
    return Chip(
        product,
        pattern,
        ("float16",),
        wide_batches_since=(8, 5),
        int8=False,
        int4=False,
        grouped=False,
        infinities=False,
    )


CHIPS = (
    Chip(
        "Ascend 950",
        r"Ascend(950|350_).*",
        wide_sums_since=(9, 1),
        mx=True,
        matrix_diag=False,
        longest=2**31 - 1,
    ),
    Chip("Atlas A3", r"Ascend910_93\w+", approximates_few_rows=True),
    Chip("Atlas A2", r"Ascend910B\d.*", approximates_few_rows=True),
    _older("Atlas inference", r"Ascend310P.*"),
    _older("Atlas training", r"Ascend910(A|B|Pro.*|PremiumA)"),
    # Huawei's pages give the 310B no product, but CANN accepts aclnnMm and has a kernel for it.
    _older("Atlas 200I/500 A2", r"Ascend310B.*")._replace(batches=False, matrix_diag=False),
)


def chip_named(soc: str) -> Chip | None:
    return next((chip for chip in CHIPS if re.fullmatch(chip.pattern, soc)), None)
