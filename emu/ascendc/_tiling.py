"""The host's side: MatmulApiTiling, and the TCubeTiling that it makes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from emu._cann._elements import BLOCK, ceil_div
from emu.ascendc._rules import require
from emu.ascendc._types import (
    GM,
    SCALE_TYPE,
    VECTOR,
    CubeFormat,
    Input,
    MatrixMadType,
    MatrixTraverse,
    TPosition,
    check_declarations,
    check_product,
    count,
    flag,
    member,
)
from npumat._arrays import round_up

#: The float32 sums that the 256 KiB of L0C hold.
_L0C_SUMS = 2**16


def check_core_shape(inputs: dict[str, Input], m: int, k: int) -> None:
    """The rules for a core's shape, which the kernel may change again."""
    require(inputs["A"].format != VECTOR or m == 1, "vector", f"singleCoreM is {m}")
    in_gm, blocks = inputs["A"].position == inputs["B"].position == GM, ceil_div(k, BLOCK)
    require(in_gm or blocks % 2 == 0, "even-blocks", f"K is {k}, which makes {blocks} blocks")


@dataclass(frozen=True)
class TCubeTiling:
    """What `get_tiling` gives. `dataclasses.replace` changes a field, and checks the result."""

    m: int
    n: int
    ka: int
    kb: int
    single_core_m: int
    single_core_n: int
    single_core_k: int
    base_m: int
    base_n: int
    base_k: int
    is_bias: bool
    #: 0 steps along M first, and 1 along N.
    iterate_order: int
    _inputs: dict[str, Input] = field(repr=False, hash=False)

    def __post_init__(self) -> None:
        for name in list(vars(self))[:10]:
            count(getattr(self, name), name)
        m, n, k = self.single_core_m, self.single_core_n, self.single_core_k
        fits = m <= self.m and n <= self.n and k == self.ka == self.kb
        require(fits, "tiling", f"A core has {m, n, k} of {self.m, self.n, self.ka}")
        base = self.base_m, self.base_n, self.base_k
        aligned = self.base_m % 16 == self.base_n % 16 == self.base_k % 64 == 0
        require(aligned, "tiling", f"baseM, baseN and baseK are {base}")
        require(self.base_m * self.base_n <= _L0C_SUMS, "tiling", f"{base[:2]} overflows L0C")
        require(self.iterate_order in (0, 1), "tiling", f"iterateOrder is {self.iterate_order}")
        require("bias" in self._inputs or not self.is_bias, "tiling", "SetBiasType was not called")
        check_core_shape(self._inputs, m, k)


class MatmulApiTiling:
    """Collects the types and shapes of one core's product. Where C++ returns -1, this raises."""

    def __init__(self, product: str = "Atlas 350") -> None:
        check_product(product)
        self._inputs: dict[str, Input] = {}
        self._shapes: dict[str, tuple[int, int, int]] = {}
        self._mad_type = MatrixMadType.NORMAL
        self._traverse = MatrixTraverse.NOSET
        self._split = (-1, -1)
        self._bias = False

    def set_a_type(
        self, pos: TPosition | str, format: CubeFormat | str, dtype: Any, is_trans: bool = False
    ) -> None:
        self._inputs["A"] = Input.of(pos, format, dtype, is_trans)

    def set_b_type(
        self, pos: TPosition | str, format: CubeFormat | str, dtype: Any, is_trans: bool = False
    ) -> None:
        self._inputs["B"] = Input.of(pos, format, dtype, is_trans)

    def set_scale_a_type(
        self, pos: TPosition | str, format: CubeFormat | str, is_scale_trans: bool = False
    ) -> None:
        """Without this call, scaleA is declared as A is."""
        self._inputs["scaleA"] = Input.of(pos, format, SCALE_TYPE, is_scale_trans)

    def set_scale_b_type(
        self, pos: TPosition | str, format: CubeFormat | str, is_scale_trans: bool = True
    ) -> None:
        """Without this call, scaleB is declared as B is. The flag defaults to True, as in C++."""
        self._inputs["scaleB"] = Input.of(pos, format, SCALE_TYPE, is_scale_trans)

    def set_c_type(self, pos: TPosition | str, format: CubeFormat | str, dtype: Any) -> None:
        self._inputs["C"] = Input.of(pos, format, dtype)

    def set_bias_type(self, pos: TPosition | str, format: CubeFormat | str, dtype: Any) -> None:
        self._inputs["bias"] = Input.of(pos, format, dtype)

    def set_mad_type(self, mad_type: MatrixMadType | str) -> None:
        self._mad_type = member(MatrixMadType, mad_type, "mad_type")

    def set_shape(self, m: int, n: int, k: int) -> None:
        """One core's share."""
        self._shapes["SetShape"] = count(m, "m"), count(n, "n"), count(k, "k")

    def set_org_shape(self, m: int, n: int, k: int) -> None:
        """The whole matrices, which give the strides in GM."""
        self._shapes["SetOrgShape"] = count(m, "m"), count(n, "n"), count(k, "k")

    def enable_bias(self, is_bias: bool = False) -> None:
        """The flag defaults to False, as in C++."""
        self._bias = flag(is_bias, "is_bias")

    def set_fix_split(self, base_m: int = -1, base_n: int = -1, base_k: int = -1) -> None:
        """Fix the tile. -1 leaves a size open, and is all that `base_k` may be."""
        require(base_k == -1, "tiling", f"SetFixSplit takes only -1 for baseK, not {base_k}")
        self._split = count(base_m, "base_m", -1), count(base_n, "base_n", -1)

    def set_traverse(self, traverse: MatrixTraverse | str) -> None:
        self._traverse = member(MatrixTraverse, traverse, "traverse")

    def get_tiling(self) -> TCubeTiling:
        """A legal tiling. Sizes left open need not be those that Huawei's heuristics pick."""
        missing = [f"Set{name}Type" for name in "ABC" if name not in self._inputs]
        missing += [call for call in ("SetShape", "SetOrgShape") if call not in self._shapes]
        require(not missing, "tiling", f"{' and '.join(missing)} must be called first")
        mode = self._mad_type
        require(mode == MatrixMadType.MXMODE, "mad-type", f"The mad type is {mode.name}")
        inputs = {f"scale{x}": self._inputs[x]._replace(dtype=SCALE_TYPE) for x in "AB"}
        inputs |= self._inputs
        check_declarations(inputs)
        (m, n, k), whole = self._shapes["SetShape"], self._shapes["SetOrgShape"]
        # baseN may be rounded up to a whole C0, which is at most 64.
        fits = self._split[0] <= round_up(m, 16) and self._split[1] <= round_up(n, 64)
        require(fits, "tiling", f"The tile {self._split} is larger than the core's {m, n}")
        base_m, base_n = (
            min(round_up(size, 16), 256) if fixed == -1 else fixed
            for size, fixed in zip((m, n), self._split, strict=True)
        )
        base_k, order = min(round_up(k, 64), 128), int(self._traverse == MatrixTraverse.FIRSTN)
        return TCubeTiling(
            *whole, whole[2], m, n, k, base_m, base_n, base_k, self._bias, order, inputs
        )
