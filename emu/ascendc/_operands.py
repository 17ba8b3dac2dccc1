"""One side of a product, as a core reads it."""

from __future__ import annotations

from typing import NamedTuple

from emu._cann._elements import BLOCK, ceil_div, values_of
from emu.ascendc import _layouts as layouts
from emu.ascendc._rules import require
from emu.ascendc._tensors import Tensor, byte_offset, capacity, gather
from emu.ascendc._types import GM, NUMPY_NAMES, TSCM, Input, TPosition
from npumat._dtypes import Array


def _rule(name: str, rule: str) -> str:
    """Scales have rules of their own."""
    return f"scale-{rule}" if name.startswith("scale") else rule


def check_tensor(name: str, tensor: Tensor, declared: Input, least: int) -> None:
    """What a setter can check. A tail may be set later, so the size is the whole buffer's."""
    if not isinstance(tensor, Tensor):
        kind = type(tensor).__name__
        raise TypeError(f"{name} must be a GlobalTensor or a LocalTensor, not {kind}")
    found = f"{name} is {tensor.dtype} in {tensor.position.name}, and is declared {declared}"
    require(tensor.dtype == declared.dtype, _rule(name, "type"), found)
    require(tensor.position == declared.position, _rule(name, "position"), found)
    detail = f"{name} has {capacity(tensor)} elements of the {least} needed"
    require(capacity(tensor) >= least, _rule(name, "size"), detail)
    start = byte_offset(tensor)
    require(tensor.position == GM or start % 32 == 0, "alignment", f"{name} is at byte {start}")


def check_extent(name: str, tensor: Tensor, size: int) -> None:
    detail = f"{name} has {tensor.get_size()} elements from its start, and the core uses {size}"
    require(tensor.get_size() >= size, _rule(name, "size"), detail)


class Bound(NamedTuple):
    """A tensor, and its declaration with the flag of the call that set it."""

    tensor: Tensor
    declared: Input


class Operand:
    """A or B with its scale. `shape` and `original` are (rows, K)."""

    def __init__(
        self,
        side: str,
        data: Bound,
        scale: Bound,
        shape: tuple[int, int],
        original: tuple[int, int],
        template: str,
    ) -> None:
        def stored(position: TPosition) -> tuple[int, int]:
            """A core's own buffers hold its share only, except L1 under MDL."""
            return original if position == GM or (position, template) == (TSCM, "MDL") else shape

        self._side, self._k, self._data, self._scale = side, shape[1], data.tensor, scale.tensor
        self._layout = layouts.operand(side, data.declared, shape, stored(data.tensor.position))
        whole = stored(scale.tensor.position)
        self._scale_layout = layouts.scale(side, scale.declared, shape, whole)
        self._real_scales = ceil_div(whole[1], BLOCK)
        check_extent(side, data.tensor, self._layout.size)
        check_extent(f"scale{side}", scale.tensor, self._scale_layout.size)

    def read(self, rows: slice) -> tuple[Array, Array]:
        """The elements' values and the scales' bytes."""
        codes = gather(self._data, self._layout.offsets(rows))
        scales = gather(self._scale, self._scale_layout.offsets(rows))
        values = values_of(NUMPY_NAMES[self._data.dtype])[codes]
        side, k = self._side, self._k
        require(not values[:, k:].any(), "nz-padding", f"{side} is not zero beyond K = {k}")
        padded = not scales[:, self._real_scales :].any()
        require(padded, "scale-padding", f"scale{side} is not zero beyond K = {k}")
        return values[:, :k], scales
