"""The rules of MxMatmul, by name."""

from __future__ import annotations

from typing import Any

RULES = {
    "product": "MxMatmul and its scale setters exist on the Atlas 350 (Ascend 950) only",
    "template": "MxMatmul needs the Norm or the MDL template",
    "dual-master": "enableMixDualMaster forbids the scale setters, Iterate and GetTensorC",
    "type": "A and B are both fp8 or both fp4, C and bias are float, half or bfloat16_t, "
    "and a tensor has its declared type",
    "scale-type": "a scale is fp8_e8m0_t",
    "position": "an input is in GM, VECOUT or TSCM, C is in GM or VECIN, "
    "and a tensor is where it was declared",
    "scale-position": "a local scale is in TSCM or VECOUT, and a scale is where it was declared",
    "format": "A, B and their scales are ND or NZ and NZ in TSCM, C is ND or NZ, and bias is ND",
    "vector": "VECTOR is for A and scaleA together, with one row, in GM and untransposed",
    "mad-type": "the tiling needs SetMadType(MXMODE)",
    "tiling": "the tiling is complete, singleCoreM <= M, singleCoreN <= N, singleCoreK = K, "
    "baseM and baseN are multiples of 16 that fit the core, and baseK is one of 64",
    "agreement": "the tiling and the kernel declare the same positions, formats and types",
    "transpose": "an operand's flag, ISTRANS and the tiling's flag are equal",
    "scale-nz": "in NZ, scaleA is never transposed and scaleB always is",
    "scale-istrans": "a scale is transposed only with SCALE_ISTRANS, or the values are wrong",
    "scale-bias": "with bias, a scale's flag, SCALE_ISTRANS and the tiling's flag are equal",
    "size": "a tensor holds all that the core reads or writes, padding included",
    "scale-size": "a scale holds at least singleCoreM (or N) x singleCoreK / 32 elements, "
    "and all that its layout reads",
    "scale-padding": "an odd ceil(K / 32) is made even with scales of zero",
    "nz-padding": "an NZ operand is padded along K with zeros",
    "even-blocks": "ceil(K / 32) is even unless A and B are both in GM",
    "fp4-inner": "an fp4 operand has an even inner axis",
    "alignment": "a local tensor starts on 32 bytes, and a float bias in TSCM is aligned to 64",
    "workspace": "ND scales in VECOUT need SetLocalWorkspace",
    "bias": "SetBias needs isBias in the tiling",
    "shape": "a core's shape lies within the original shape",
    "partial-sum": "partial sums need earlier sums, singleCoreM = baseM and singleCoreN = baseN",
    "atomic": "enAtomic is 0 (none), 1 (add), 2 (max) or 3 (min)",
    "order": "the calls go: register, SetOrgShape, the setters, Iterate, GetTensorC",
    "end": "End is called before another Matmul object computes",
}


class RuleError(ValueError):
    """A kernel breaks the rule named `rule`. A card may run it, and give wrong numbers."""

    __module__ = "emu.ascendc"

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f"{detail}. Rule {rule!r}: {RULES[rule]}.")
        self.rule = rule
        self._detail = detail

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rule, self._detail)


def require(condition: object, rule: str, detail: str) -> None:
    if not condition:
        raise RuleError(rule, detail)
