"""What creating a context accepts, and the tensors that it then describes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from emu._rknn import tables
from emu._rknn.tables import FAIL, NATIVE, NORMAL, PARAM_INVALID, PER_CHANNEL, PER_GROUP, TRANSPOSED
from emu._runtime import Misuse, Refusal

DOMAINS = 16


class Shape(NamedTuple):
    m: int
    k: int
    n: int

    def __str__(self) -> str:
        return f"{self.m}x{self.k}x{self.n}"


class Tensor(NamedTuple):
    """An rknn_matmul_tensor_attr."""

    name: str
    dims: tuple[int, ...]
    size: int
    element: tables.Element


@dataclass(frozen=True, slots=True)
class Mode:
    """All of an rknn_matmul_info but the shape, as one version of the library reads it."""

    chip: tables.Chip
    version: tables.Version
    type: int
    b_layout: int
    ac_layout: int
    quant: int = 0
    group_size: int = 0
    domain: int = 0
    #: Whether B_layout or AC_layout is exactly 1, which per-group scales require.
    has_native_flag: bool = False

    @property
    def elements(self) -> tables.Elements:
        return tables.TYPES[self.type]

    @property
    def native_ac(self) -> bool:
        """The attributes take any value but 0 for native; the NPU's commands only 1."""
        return self.ac_layout == NATIVE

    @property
    def segment(self) -> int:
        """The rows of B that are tiled together."""
        grouped = self.quant == PER_GROUP and self.group_size > 0
        return self.group_size if grouped else self.chip.k_segment

    @property
    def c_run(self) -> int:
        if self.version.number < (2, 0) and self.elements.c.bits == 32:
            return 4
        return self.chip.run(self.elements.c)


def read_mode(ffi: Any, info: Any, chip: tables.Chip, version: tables.Version) -> Mode:
    """An unknown layout of B means native, and an unknown quantisation per-layer."""
    if version.number < (2, 0):
        old = ffi.cast("rknn_matmul_info_1_6 *", info)  # 1.5.2's has the same fields and numbers
        return Mode(chip, version, old.type, int(old.B_layout != 0), int(old.AC_layout != 0))
    b_layout, quant, group_size = info.B_layout, info.B_quant_type, info.group_size
    if version.number < (2, 1):
        b_layout, quant, group_size = int(b_layout != 0), PER_CHANNEL * (quant == 1), 0
    b_layout = b_layout if b_layout in (NORMAL, TRANSPOSED) else NATIVE
    quant = quant if quant in (PER_CHANNEL, PER_GROUP) else 0
    rest = group_size, info.iommu_domain_id, NATIVE in (info.B_layout, info.AC_layout)
    return Mode(chip, version, info.type, b_layout, info.AC_layout, quant, *rest)


def check(mode: Mode, shapes: Sequence[Shape]) -> None:
    """Refuse what rknn_matmul_create refuses. The order matters where the codes differ."""
    if mode.chip.name == "rk3576" and mode.version.number < (2, 0):
        raise Misuse(f"librknnrt {mode.version.text} predates this chip, and crashes on it")
    _check_options(mode)
    shrinks = any(after.k < before.k or after.n < before.n for before, after in pairwise(shapes))
    if shrinks and mode.b_layout != TRANSPOSED:
        raise Refusal(PARAM_INVALID, "K and N must not shrink along the list of shapes")
    if mode.type not in mode.chip.types or not mode.version.has_type(mode.type):
        raise Refusal(PARAM_INVALID, f"this chip and version have no matmul type {mode.type}")
    for shape in shapes:
        _check_size(mode, shape)
    for shape in shapes:
        _check_crashes(mode, shape)
    if not 0 <= mode.domain < DOMAINS:
        raise Misuse(f"iommu_domain_id is {mode.domain}, but the driver has only 0 to 15")


def _check_options(mode: Mode) -> None:
    if mode.quant == PER_GROUP and not mode.has_native_flag:
        raise Refusal(PARAM_INVALID, "per-group scales need native layouts")
    for option, chosen, types in (
        ("per-channel scales", mode.quant == PER_CHANNEL, tables.PER_CHANNEL_TYPES),
        ("per-group scales", mode.quant == PER_GROUP, tables.PER_GROUP_TYPES),
        ("a transposed B", mode.b_layout == TRANSPOSED, tables.TRANSPOSED_TYPES),
    ):
        if chosen and mode.type not in types:
            raise Refusal(PARAM_INVALID, f"only types {types} take {option}, not {mode.type}")


def _check_size(mode: Mode, shape: Shape) -> None:
    if mode.quant == PER_GROUP and (not mode.group_size or shape.k % mode.group_size):
        raise Refusal(FAIL, f"K={shape.k} must be a multiple of group_size={mode.group_size}")
    sub_n, sub_k = mode.chip.tile(mode.type)
    for name, size, multiple in ("K", shape.k, sub_k), ("N", shape.n, sub_n):
        if size % multiple:
            raise Refusal(PARAM_INVALID, f"{name}={size} must be a multiple of {multiple}")
    max_k = 4096 * 8 // mode.elements.a.bits if mode.version.number < (1, 6) else mode.chip.max_k
    if max_k and shape.k > max_k:
        raise Refusal(PARAM_INVALID, f"K={shape.k} must be at most {max_k}")


def _check_crashes(mode: Mode, shape: Shape) -> None:
    """RK3588 survives a negative N, and the others any M; their attributes are then garbage."""
    chip = mode.chip.name
    if shape.k <= 0 or shape.n == 0 or (shape.m <= 0 if chip == "rk3588" else shape.n < 0):
        raise Misuse(f"the shape {shape} crashes the real library")
    row_bytes = shape.k % mode.chip.k_segment // 2
    overfull = shape.n > 64 and row_bytes > 3840 and shape.m * row_bytes > 3 * 2**15
    if mode.type == 10 and mode.native_ac and overfull:
        raise Misuse(f"type 10 with native A and the shape {shape} crashes the real library")
    if mode.quant == PER_GROUP:
        if mode.type == 15 and mode.group_size == 1:
            raise Misuse("type 15 with groups of 1 crashes the real library")
    elif (chip, mode.type) == ("rk3576", 8) and shape.k > mode.segment:
        raise Misuse(f"type 8 with K > {mode.segment} and no groups crashes the real library")


def check_normal_b(mode: Mode, k: int) -> None:
    if mode.type in tables.NATIVE_ONLY_TYPES and not (mode.type == 11 and k > mode.segment):
        raise Misuse(f"a normal-layout B of type {mode.type} kills the real library; use native B")


def tensors(mode: Mode, shape: Shape) -> dict[str, Tensor]:
    """A, B and C for one shape. Only the transposed B goes by another name."""
    (m, k, n), (a, b, c) = shape, mode.elements
    sub_n, sub_k = mode.chip.tile(mode.type)
    b_dims = {NORMAL: (k, n), TRANSPOSED: (n, k), NATIVE: (n // sub_n, k // sub_k, sub_n, sub_k)}
    b_name = "feature_B" if mode.b_layout == TRANSPOSED else "B"

    def rows(name: str, width: int, run: int, element: tables.Element) -> Tensor:
        dims = (width // run, m, run) if mode.ac_layout else (m, width)
        return Tensor(name, dims, m * width * element.bits // 8, element)

    return {
        "A": rows("A", k, mode.chip.run(a), a),
        "B": Tensor(b_name, b_dims[mode.b_layout], k * n * b.bits // 8, b),
        "C": rows("C", n, mode.c_run, c),
    }


def largest(shapes: Sequence[Shape]) -> Shape:
    return Shape(*map(max, zip(*shapes, strict=True)))


def private_fds(mode: Mode, shapes: Sequence[Shape]) -> int:
    """A context's own buffers: commands, tasks for each shape, B, scales, and partial sums."""
    own_b, partial_sums = mode.b_layout != NATIVE, largest(shapes).k > mode.segment
    return 1 + len(shapes) + own_b + bool(mode.quant) + partial_sums
