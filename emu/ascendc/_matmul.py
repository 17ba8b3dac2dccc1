"""The kernel's side: the Matmul object."""

from __future__ import annotations

import warnings
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from emu._cann._elements import BLOCK, mx_product
from emu.ascendc import _layouts as layouts
from emu.ascendc._operands import Bound, Operand, check_extent, check_tensor
from emu.ascendc._rules import require
from emu.ascendc._tensors import LocalTensor, Tensor, byte_offset
from emu.ascendc._tiling import TCubeTiling, check_core_shape
from emu.ascendc._types import (
    NZ,
    TSCM,
    MatmulConfig,
    MatmulType,
    MatmulTypeWithScale,
    check_declarations,
    check_product,
    count,
    flag,
)
from npumat._arrays import expect, round_up, slices
from npumat._dtypes import Array

_ATOMICS: dict[int, Any] = {0: lambda _old, new: new, 1: np.add, 2: np.maximum, 3: np.minimum}
_TileSlices = tuple[slice, slice]


class _Tile(NamedTuple):
    """The sums in the accumulator buffer, L0C, and where in C they belong."""

    place: _TileSlices
    sums: Array


class TPipe:
    """One core. The Matmul objects registered with it take turns."""

    def __init__(self) -> None:
        self._computing: Matmul | None = None


def regist_matmul_obj(pipe: TPipe, mm: Matmul, tiling: TCubeTiling, *more: Any) -> None:
    """REGIST_MATMUL_OBJ, without its workspace. Further objects follow, each with its tiling."""
    if len(more) % 2:
        raise TypeError("each Matmul must be followed by its tiling")
    expect(pipe, TPipe, "pipe")
    for each, its_tiling in zip((mm, *more[::2]), (tiling, *more[1::2]), strict=True):
        expect(each, Matmul, "mm")
        each.init(its_tiling, pipe)


class Matmul:
    """C = (scaleA A) (scaleB B) + bias: a Matmul object with MatmulWithScalePolicy."""

    def __init__(
        self,
        a_type: MatmulTypeWithScale,
        b_type: MatmulTypeWithScale,
        c_type: MatmulType,
        bias_type: MatmulType | None = None,
        config: MatmulConfig | None = None,
        *,
        product: str = "Atlas 350",
    ) -> None:
        check_product(product)
        bias_type, self._config = bias_type or c_type, config or MatmulConfig()
        expect(a_type, MatmulTypeWithScale, "a_type")
        expect(b_type, MatmulTypeWithScale, "b_type")
        expect(c_type, MatmulType, "c_type")
        expect(bias_type, MatmulType, "bias_type")
        expect(self._config, MatmulConfig, "config")
        self._inputs = {"A": a_type._input, "scaleA": a_type._scale, "C": c_type._input}
        self._inputs |= {"B": b_type._input, "scaleB": b_type._scale}
        check_declarations(self._inputs)
        self._bias_type = bias_type._input

    def init(self, tiling: TCubeTiling, pipe: TPipe | None = None) -> None:
        """Start afresh with a tiling; `regist_matmul_obj` calls this."""
        expect(tiling, TCubeTiling, "tiling")
        inputs = self._inputs | ({"bias": self._bias_type} if tiling.is_bias else {})
        check_declarations(inputs)
        for name, ours in inputs.items():
            theirs = tiling._inputs[name]
            detail = f"{name} is {ours} in the kernel, and {theirs} in the tiling"
            require(ours[:3] == theirs[:3], "agreement", detail)
        self._tiling, self._pipe = tiling, pipe or TPipe()
        #: M, N, the K of A, the K of B, and the N of C.
        self._original = tiling.m, tiling.n, tiling.ka, tiling.kb, tiling.n
        self._shape = tiling.single_core_m, tiling.single_core_n, tiling.single_core_k
        self._bound: dict[str, Bound] = {}
        self._needed = {"A", "B", "scaleA", "scaleB"}
        self._workspace = 0
        self._l0c: _Tile | None = None
        self._restart()

    def _check_registered(self) -> None:
        require(hasattr(self, "_tiling"), "order", "The object is not registered")

    def _restart(self, by: str | None = None) -> None:
        """Go back to the first tile. `by` names the setter, after which SetOrgShape is refused."""
        self._places: deque[_TileSlices] | None = None
        self._ready = False
        self._last_setter = by

    def _refuse_dual_master(self, call: str) -> None:
        require(not self._config.enable_mix_dual_master, "dual-master", f"{call} was called")

    def set_org_shape(self, m: int, n: int, ka: int, kb: int | None = None, kc: int = 0) -> None:
        """The whole matrices; `kc` is the N of C, if that differs. Set each tensor anew."""
        self._check_registered()
        require(not self._last_setter, "order", f"SetOrgShape follows {self._last_setter}")
        sizes = count(m, "m"), count(n, "n"), count(ka, "ka")
        self._original = *sizes, count(ka if kb is None else kb, "kb"), count(kc or n, "kc")
        self._bound.clear()
        self._restart()

    def set_single_shape(self, m: int, n: int, k: int) -> None:
        """Replace singleCoreM, singleCoreN and singleCoreK."""
        self._check_registered()
        shape = count(m, "m"), count(n, "n"), count(k, "k")
        check_core_shape(self._tiling._inputs, m, k)
        self._shape = shape
        self._restart("SetSingleShape")

    def set_tail(self, m: int = -1, n: int = -1, k: int = -1) -> None:
        """As `set_single_shape`; -1 keeps a size."""
        self._check_registered()
        sizes = zip((m, n, k), self._shape, strict=True)
        self.set_single_shape(*(old if new == -1 else new for new, old in sizes))

    def set_tensor_a(self, tensor: Tensor, is_transpose_a: bool = False) -> None:
        self._set_operand("A", tensor, flag(is_transpose_a, "is_transpose_a"))

    def set_tensor_b(self, tensor: Tensor, is_transpose_b: bool = False) -> None:
        self._set_operand("B", tensor, flag(is_transpose_b, "is_transpose_b"))

    def set_tensor_scale_a(self, tensor: Tensor, is_transpose_scale_a: bool = False) -> None:
        self._set_scale("A", tensor, flag(is_transpose_scale_a, "is_transpose_scale_a"))

    def set_tensor_scale_b(self, tensor: Tensor, is_transpose_scale_b: bool = True) -> None:
        """The flag defaults to True, as in C++, and that needs SCALE_ISTRANS."""
        self._set_scale("B", tensor, flag(is_transpose_scale_b, "is_transpose_scale_b"))

    def _check_flags(self, name: str, transposed: bool, rule: str) -> None:
        ours, theirs = self._inputs[name].transposed, self._tiling._inputs[name].transposed
        detail = f"For {name} the call says {transposed}, its type {ours}, and the tiling {theirs}"
        require(transposed == ours == theirs, rule, detail)

    def _set_operand(self, side: str, tensor: Tensor, transposed: bool) -> None:
        self._check_registered()
        self._check_flags(side, transposed, "transpose")
        check_tensor(side, tensor, self._inputs[side], self._shape[side == "B"] * self._shape[2])
        self._bound[side] = Bound(tensor, self._inputs[side])
        self._restart(f"SetTensor{side}")

    def _set_scale(self, side: str, tensor: Tensor, transposed: bool) -> None:
        self._refuse_dual_master(f"SetTensorScale{side}")
        self._check_registered()
        name = f"scale{side}"
        declared = self._inputs[name]
        if declared.format == NZ:
            layouts.check_nz_scale(side, transposed)
        detail = f"The transpose flag of {name} is True, and SCALE_ISTRANS is False"
        require(declared.transposed or not transposed, "scale-istrans", detail)
        if self._tiling.is_bias:
            self._check_flags(name, transposed, "scale-bias")
        check_tensor(name, tensor, declared, self._shape[side == "B"] * self._shape[2] // BLOCK)
        self._bound[name] = Bound(tensor, declared._replace(transposed=transposed))
        self._restart(f"SetTensorScale{side}")

    def set_bias(self, tensor: Tensor) -> None:
        """One value for each column."""
        self._check_registered()
        require(self._tiling.is_bias, "bias", "The tiling has no bias")
        check_tensor("bias", tensor, self._bias_type, self._shape[1])
        start, size = byte_offset(tensor), tensor.data.nbytes
        aligned = (tensor.position, tensor.dtype) != (TSCM, "float") or start % 64 == size % 64 == 0
        require(aligned, "alignment", f"bias has {size} bytes from byte {start}")
        self._bound["bias"] = Bound(tensor, self._bias_type)
        self._needed.add("bias")
        self._restart("SetBias")

    def disable_bias(self) -> None:
        self._check_registered()
        self._needed.discard("bias")

    def get_local_workspace_size(self) -> int:
        """The bytes that `set_local_workspace` needs for this shape. C++ has no such call."""
        self._check_registered()
        m, n, k = self._shape
        sides = zip("AB", (m, n), strict=True)
        return sum(layouts.workspace_bytes(x, self._inputs[f"scale{x}"], r, k) for x, r in sides)

    def set_local_workspace(self, tensor: LocalTensor) -> None:
        """ND scales in VECOUT need it; `get_local_workspace_size` gives the bytes."""
        expect(tensor, LocalTensor, "tensor")
        self._check_registered()
        in_ub = tensor.position != TSCM
        require(in_ub, "workspace", "The workspace is in TSCM, not in the unified buffer")
        self._workspace = tensor.data.nbytes

    def _begin(self) -> deque[_TileSlices]:
        """The tiles that are left, after checking all that the setters could not."""
        self._check_registered()
        tiling = self._tiling
        require(self._pipe._computing in (None, self), "end", "Another object has not ended")
        if self._places is not None:
            return self._places
        missing = sorted(self._needed - set(self._bound))
        require(not missing, "order", f"{' and '.join(missing)} must be set first")
        (m, n, k), (org_m, org_n, ka, kb, kc) = self._shape, self._original
        within = m <= org_m and n <= min(org_n, kc) and k <= min(ka, kb)
        require(within, "shape", f"A core has {self._shape} of {self._original}")
        needed = self.get_local_workspace_size()
        detail = f"The local workspace has {self._workspace} bytes of the {needed} needed"
        require(self._workspace >= needed, "workspace", detail)
        bound, template = self._bound, self._config.template
        self._a = Operand("A", bound["A"], bound["scaleA"], (m, k), (org_m, ka), template)
        self._b = Operand("B", bound["B"], bound["scaleB"], (n, k), (org_n, kb), template)
        if "bias" in self._needed:
            check_extent("bias", bound["bias"].tensor, n)
        rows, columns = slices(0, m, tiling.base_m), slices(0, n, tiling.base_n)
        if tiling.iterate_order:
            self._places = deque((row, column) for row in rows for column in columns)
        else:
            self._places = deque((row, column) for column in columns for row in rows)
        return self._places

    def _sums(self, place: _TileSlices, earlier: Array | None = None) -> Array:
        """The bias starts a sum, so a partial sum does not get it again."""
        sums = mx_product(*self._a.read(place[0]), *self._b.read(place[1]), np.matmul)
        if earlier is None and "bias" in self._needed:
            earlier = self._bound["bias"].tensor.data[place[1]].astype(np.float32)
        with np.errstate(all="ignore"):
            return sums if earlier is None else sums + earlier

    def iterate(self, en_partial_sum: bool = False) -> bool:
        """Compute the next baseM x baseN tile; False when there is none left.

        A partial sum adds to the last tile, and does not add the bias again. Any setter of a
        tensor or a shape goes back to the first tile.
        """
        self._refuse_dual_master("Iterate")
        partial, places, earlier = flag(en_partial_sum, "en_partial_sum"), self._begin(), None
        if not places:
            self._ready, self._last_setter = False, None
            return False
        if partial:
            base = self._tiling.base_m, self._tiling.base_n
            detail = f"A core has {self._shape[:2]}, and a tile {base}"
            require(self._shape[:2] == base, "partial-sum", detail)
            earlier = self._l0c.sums if self._l0c else None
            require(earlier is not None and earlier.shape == base, "partial-sum", "L0C has no sums")
        self._l0c = _Tile(places[0], self._sums(places[0], earlier))
        places.popleft()
        self._ready, self._last_setter, self._pipe._computing = True, None, self
        return True

    def _target(self, place: _TileSlices, sequential: bool) -> tuple[Array, int]:
        """The index in C of each element of a tile, and the elements that this takes."""
        c0 = layouts.FRACTAL if self._inputs["C"].format == NZ else None
        if sequential:
            m, n = (part.stop - part.start for part in place)
            layout = layouts.matrix((m, n), (round_up(m, c0 or 1), n), c0)
            return layout.offsets(), round_up(m, c0 or 1) * round_up(n, c0 or 1)
        whole = self._original[0], self._original[4]
        layout = layouts.matrix((place[0].stop, place[1].stop), whole, c0)
        return layout.offsets(*place), layout.size

    def _check_c(self, c: Tensor, least: int, atomic: int) -> None:
        check_tensor("C", c, self._inputs["C"], least)
        require(atomic in _ATOMICS, "atomic", f"enAtomic is {atomic!r}")
        if not c.data.flags.writeable:
            raise ValueError("c must be writeable")

    def get_tensor_c(
        self, c: Tensor, en_atomic: int = 0, en_sequential_write: bool = False
    ) -> None:
        """Write the tile to its place in C, or packed at the start of `c` if sequential.

        `en_atomic` 1 adds it to what is there, 2 keeps the greater, and 3 the lesser.
        """
        self._refuse_dual_master("GetTensorC")
        self._check_registered()
        self._check_c(c, self._tiling.base_m * self._tiling.base_n, en_atomic)
        require(self._ready, "order", "GetTensorC has no tile from Iterate to write")
        assert self._l0c
        sequential = flag(en_sequential_write, "en_sequential_write")
        index, size = self._target(self._l0c.place, sequential)
        check_extent("C", c, size)
        _write(c, index, self._l0c.sums, en_atomic)
        self._ready = False

    def iterate_all(self, c: Tensor, en_atomic: int = 0, en_sequential_write: bool = False) -> None:
        """Compute and write every tile that is left; one after another in `c` if sequential."""
        places = self._begin()
        self._check_c(c, self._shape[0] * self._shape[1], en_atomic)
        require(places, "order", "Every tile is done, and no setter has been called since")
        if sequential := flag(en_sequential_write, "en_sequential_write"):
            warnings.warn(_SEQUENTIAL, stacklevel=2)
        writes, start = [], 0
        for place in places:  # nothing is written unless everything can be
            index, size = self._target(place, sequential)
            check_extent("C", c, start + size)
            writes.append((start + index, self._sums(place)))
            start += size * sequential
        for index, sums in writes:
            _write(c, index, sums, en_atomic)
        places.clear()
        self._l0c, self._ready, self._last_setter, self._pipe._computing = None, False, None, self

    def end(self) -> None:
        """Hand the core over to other Matmul objects."""
        self._check_registered()
        if self._pipe._computing is self:
            self._pipe._computing = None
        self._l0c, self._ready, self._last_setter = None, False, None


_SEQUENTIAL = (
    "IterateAll is documented to honour enSequentialWrite, but Huawei's public source ignores it; "
    "Iterate with GetTensorC is safe"
)


def _write(c: Tensor, index: Array, sums: Array, atomic: int) -> None:
    """A tile is rounded to the type of C before an atomic operation combines it with C."""
    with np.errstate(all="ignore"):
        c.data[index] = _ATOMICS[atomic](c.data[index], sums.astype(c.data.dtype))
