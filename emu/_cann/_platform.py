"""The chip and the CANN release that the runtime acts as."""

from __future__ import annotations

import re
from dataclasses import dataclass

from emu._cann._status import NN_RUNTIME_ERROR, need

V8_1, V8_5, V9_0, V9_1 = (8, 1), (8, 5), (9, 0), (9, 1)
_RELEASES = {V8_1: "8.1.RC1", V8_5: "8.5.0", V9_0: "9.0.0", V9_1: "9.1.0"}
_SOCS = {"ascend910b4": "Ascend910B4", "ascend950": "Ascend950PR_9599"}
_FAMILIES = {
    "950": r"Ascend(950PR|950DT|350)_\w+",
    "A3": r"Ascend910_93\d\d",
    "A2": r"Ascend910B([1-4]|2C|4-1)",
    "310P": r"Ascend310P\w*",
    "910": r"Ascend910(A|B|Pro\w*|PremiumA)",
    "310B": r"Ascend310B\w*",
}
#: The families with bfloat16, HF32, and int8, int4 and grouped products.
MODERN = ("950", "A3", "A2")

_SINCE_8_5 = (
    "aclFinalizeReference",
    "aclsysGetVersion",
    "aclnnQuantMatmulV5",
    "aclnnGroupedMatmulV5",
    "aclnnDynamicMxQuant",
)


@dataclass(frozen=True, slots=True)
class Platform:
    soc: str
    family: str
    version: tuple[int, int]

    @classmethod
    def of(cls, chip: str, soc: str | None, version: str | None) -> Platform:
        name = _SOCS[chip] if soc is None else soc
        family = next((f for f, form in _FAMILIES.items() if re.fullmatch(form, name)), None)
        if family is None:
            raise ValueError(f"soc must be a name such as Ascend910B4 or Ascend310P3, not {soc!r}")
        for number, release in _RELEASES.items():
            if (version or _RELEASES[V9_1]) in (release, release[:3], release[:3] + ".0"):
                return cls(name, family, number)
        known = ", ".join(_RELEASES.values())
        raise ValueError(f"fault version must be one of {known} for CANN, not {version!r}")

    @property
    def release(self) -> str:
        return _RELEASES[self.version]

    @property
    def modern(self) -> bool:
        return self.family in MODERN

    @property
    def is_950(self) -> bool:
        return self.family == "950"

    def exports(self, function: str) -> bool:
        return self.version >= V8_5 or not function.startswith(_SINCE_8_5)

    def runs(self, what: str, *families: str, since: tuple[int, int] = V8_1) -> None:
        """Refuse `what` unless this is one of `families`, and the release is recent enough."""
        need(self.family in families, f"{self.soc} does not support {what}", NN_RUNTIME_ERROR)
        need(self.version >= since, f"{what} needs CANN {_RELEASES[since]}, not {self.release}")
