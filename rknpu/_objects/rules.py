"""What librknnrt refuses, crashes on or gets wrong, so that it can be refused before the call."""

from __future__ import annotations

from itertools import pairwise

from npumat import UnsupportedError
from rknpu import _types as types
from rknpu._calls import (
    MAX_BUFFER,
    NATIVE,
    NORMAL,
    PER_CHANNEL,
    PER_GROUP,
    PER_LAYER,
    TRANSPOSED,
    Info,
    Shape,
)
from rknpu._chips import TYPES, Chip, Version, dotted, nbytes, runtime_max_k

_MAX_SHAPES = 512
_SCALED = {
    PER_CHANNEL: (types.I8_I8_I8, types.F16_I4_F32, types.F16_I4_F16),
    PER_GROUP: (types.F16_I4_F32, types.F16_I4_F16, types.I8_I4_F16),
}
_ZEROED = {
    PER_CHANNEL: (types.I8_I8_I32, types.F16_I8_F32, types.I8_I4_I32),
    PER_GROUP: (types.I8_I8_F32,),
}
_SCALE_ON_HOST = "leave b_quant alone and apply the scales to C yourself"


def check_info(info: Info, chip: Chip, version: Version | None) -> None:
    """ValueError for what no chip takes, and UnsupportedError for what this one does not."""
    type_ = TYPES[info.type]
    if info.type not in chip.tiles:
        offered = ", ".join(TYPES[code].name for code in sorted(chip.tiles))
        raise UnsupportedError(f"an {chip.name} has no {type_.name}; it has {offered}")
    _check_shapes(info, chip)
    _check_groups(info, chip)
    reason = _version_fault(info, version) or _layout_fault(info) or _scale_fault(info)
    for shape in info.shapes:
        reason = reason or _shape_fault(info, shape, chip)
    if reason:
        raise UnsupportedError(f"{type_.name} on an {chip.name}: {reason}")


def _check_shapes(info: Info, chip: Chip) -> None:
    shapes, tile = info.shapes, chip.tiles[info.type]
    if not 0 < len(set(shapes)) == len(shapes) <= _MAX_SHAPES:
        raise ValueError(f"shapes must be 1 to {_MAX_SHAPES} different shapes")
    for shape in shapes:
        if shape.k % tile.k or shape.n % tile.n:
            raise ValueError(
                f"K must be a multiple of {tile.k} and N of {tile.n} for this type on an "
                f"{chip.name}, not K={shape.k} and N={shape.n}; npumat.matmul pads for you"
            )
        for name, size in TYPES[info.type].sizes(*shape).items():
            if size > MAX_BUFFER:
                raise ValueError(f"{name} of shape {tuple(shape)} is not under 2 GiB")
    if any(later.k < first.k or later.n < first.n for first, later in pairwise(shapes)):
        raise ValueError("neither K nor N may shrink along shapes")


def _check_groups(info: Info, chip: Chip) -> None:
    size, step = info.group_size, chip.tiles[info.type].k
    if info.b_quant != PER_GROUP:
        if size:
            raise ValueError('group_size needs b_quant="group"')
    elif not size or size % step or any(shape.k % size for shape in info.shapes):
        raise ValueError(f"group_size must be a multiple of {step} that divides K, not {size}")
    elif not info.b_layout == info.ac_layout == NATIVE:
        raise ValueError('b_quant="group" needs native b_layout and ac_layout')


def _version_fault(info: Info, version: Version | None) -> str | None:
    ragged = info.ac_layout == NATIVE and any(m > 1 and m % 4 for m, _, _ in info.shapes)
    features = (
        (ragged, "native A with an M that is neither 1 nor a multiple of 4", (2, 0, 0)),
        (True, "the type", TYPES[info.type].since),
        (info.b_quant != PER_LAYER, "b_quant", (2, 1, 0)),  # earlier, it means something else
        (info.b_layout == TRANSPOSED, "a transposed B", (2, 1, 0)),
        (len(info.shapes) > 1, "more than one shape", (2, 0, 0)),
        (info.shapes[-1].k > runtime_max_k(TYPES[info.type], version), "so large a K", (1, 6, 0)),
    )
    for used, feature, since in features:
        if used and version is not None and version < since:
            return f"{feature} needs runtime {dotted(since)}, and this is {dotted(version)}"
    return None


def _layout_fault(info: Info) -> str | None:
    if info.b_layout == TRANSPOSED and info.type not in (
        types.F16_F16_F32,
        types.I8_I8_I32,
        types.F16_F16_F16,
    ):
        return 'the library takes no transposed B; use b_layout="native"'
    if info.b_layout == NORMAL and info.type in (
        types.F16_I4_F16,
        types.I8_I8_F32,
        types.I4_I4_I16,
        types.I8_I4_I32,
        types.F16_I4_BF16,
        types.I8_I4_F16,
    ):
        return 'binding a normal B kills the process; use b_layout="native"'
    if info.b_layout == NORMAL and info.type == types.F16_I8_F32:
        return 'the library converts a normal B to tiles of the wrong width; use b_layout="native"'
    return None


def _scale_fault(info: Info) -> str | None:
    if info.b_quant == PER_LAYER or info.type in _SCALED[info.b_quant]:
        return None
    if info.type in _ZEROED[info.b_quant]:
        return f"with the library's scales C is all zero; {_SCALE_ON_HOST}"
    return f"the library has no such scales for it; {_SCALE_ON_HOST}"


def _shape_fault(info: Info, shape: Shape, chip: Chip) -> str | None:
    (m, k, n), normal = shape, info.ac_layout == NORMAL
    if k > chip.max_k:
        return f"K may be at most {chip.max_k}; split it"
    if chip.name == "rk3576":
        if info.type == types.F16_I4_F16 and info.b_quant == PER_LAYER and k > chip.segment:
            return f"K above {chip.segment} kills the process; split it"
        if not normal and m >= 16384:
            return "with native A and C an M of 16384 or more overflows a register; split it"
    if chip.name == "rk3588":
        if k > chip.segment and (
            (info.type == types.F16_F16_F16 and normal and m > 1)
            or (info.type in (types.I8_I8_I8, types.I4_I4_I16) and (normal or m == 1))
        ):
            return f"with K above {chip.segment} the partial sums are added wrongly; split K"
        last = k % chip.segment
        if (
            info.type == types.I4_I4_I16
            and not normal
            and last > 7680
            and m * last > 196608
            and n > 64
        ):
            return "so many rows with a K just short of a multiple of 8192 kill the process; pad K"
        if normal and m >= 2048 and nbytes(TYPES[info.type].a, k) <= 128:
            return 'so many short rows overflow a register; split M, or use ac_layout="native"'
    return None


def scale_count(info: Info, shape: Shape, name: str) -> int:
    """How many scales `rknn_matmul_set_quant_params` takes for matrix `name`."""
    if info.b_quant == PER_LAYER:
        effect = (
            "kill the process"
            if info.type in (types.F16_I4_F32, types.F16_I4_F16, types.I8_I8_F32, types.I8_I4_F16)
            else "are ignored by the library"
        )
        raise UnsupportedError(f"per-layer scales {effect}; apply them to C yourself")
    if name != "B":
        effect = "are ignored" if info.type == types.I8_I8_I8 else "overwrite those of B"
        raise UnsupportedError(f"scales for {name} {effect}; fold them into B's")
    return shape.n * (shape.k // info.group_size if info.b_quant == PER_GROUP else 1)


def check_core_mask(mask: int, chip: Chip) -> None:
    if mask & (mask - 1):
        raise UnsupportedError(
            f"a matmul runs on one core, so the library treats core mask {mask} as 0; "
            "split N over one context for each core"
        )
    if mask >> chip.cores:
        raise ValueError(f"mask {mask} names a core that an {chip.name} does not have")
