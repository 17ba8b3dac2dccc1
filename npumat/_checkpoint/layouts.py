"""Tells, from names and types alone, which tensors make up one weight in a peer's layout."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

from npumat._checkpoint import weights
from npumat._checkpoint.config import Config
from npumat._checkpoint.messages import RAW
from npumat._checkpoint.recipe import Recipe, Value
from npumat._checkpoint.tensors import Tensor

_SCALE_BYTES = ("U8", "F8_E8M0")


class _Layout(NamedTuple):
    build: Callable[[weights.Parts, Config], Value]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


def recognise(tensor: Tensor, tensors: dict[str, Tensor], config: Config) -> Recipe | None:
    """The recipe of the weight whose codes are `tensor`, if it is that."""
    prefix, dot, role = tensor.name.rpartition(".")
    prefix += dot
    name = f"{prefix}weight"
    if tensor.name.endswith((".blocks", "_blocks")):
        prefix, name = tensor.name.removesuffix("blocks"), tensor.name[: -len(".blocks")]
        layout = _blocks(tensor, tensors.get(f"{prefix}scales"))
    elif role == "qweight":
        layout = _qweight(tensor, tensors.get(f"{prefix}scales"), config)
    elif role in ("weight", "weight_packed"):
        layout = _compressed(tensor, role, _scale_of(name, tensors), config)
    elif tensor.type.startswith("F8_") and (scale := _scale_of(tensor.name, tensors)):
        _refuse(tensor, scale, config)  # such as a stack of experts
    else:
        layout = None
    if layout is None:
        return None
    for role in layout.required:
        if prefix + role not in tensors:
            raise ValueError(f"{tensor.path}: {tensor.name} needs {prefix}{role}, which is missing")
    roles = (*layout.required, *layout.optional)
    parts = {role: tensors[prefix + role] for role in roles if prefix + role in tensors}
    return Recipe(name, tuple(parts.values()), partial(layout.build, parts, config))


def _scale_of(name: str, tensors: dict[str, Tensor]) -> Tensor | None:
    return tensors.get(f"{name}_scale") or tensors.get(f"{name}_scale_inv")


def _blocks(blocks: Tensor, scales: Tensor | None) -> _Layout | None:
    if blocks.type != "U8" or blocks.shape[-1:] != (16,):
        return None
    if scales is not None and scales.type not in _SCALE_BYTES:
        return None
    build = weights.blocks if blocks.name.endswith(".blocks") else weights.swapped_blocks
    return _Layout(build, ("blocks", "scales"))


def _qweight(qweight: Tensor, scales: Tensor | None, config: Config) -> _Layout:
    roles = ("qweight", "qzeros", "scales")
    if config.method == "gptq":
        return _Layout(weights.gptq, roles + ("g_idx",) * config.needs_g_idx, ("g_idx",))
    # Only AWQ's GEMM layout has these shapes. GPTQ's two versions look alike.
    gemm = scales is not None and scales.shape[-1:] == tuple(8 * n for n in qweight.shape[-1:])
    if config.method == "awq" or (config.method is None and gemm):
        return _Layout(weights.awq, roles)
    raise ValueError(
        f"{qweight.path}: the layout of {qweight.name} is unknown, since no config.json or "
        f"quantize_config.json beside it has a quantisation config for AWQ or GPTQ; {RAW}"
    )


def _compressed(codes: Tensor, role: str, scale: Tensor | None, config: Config) -> _Layout | None:
    extras = ("weight_zero_point", "weight_g_idx")
    needed = extras[:1] * config.needs_zero_points + extras[1:] * config.needs_g_idx
    microscaled = scale is not None and scale.type in _SCALE_BYTES and scale.name.endswith("scale")
    if role == "weight_packed":
        if codes.type != "U8":
            roles = (role, "weight_scale", "weight_shape", *needed)
            return _Layout(weights.packed_integers, roles, extras)
        if scale is not None and not microscaled:
            raise ValueError(f"{codes.path}: {codes.name} is NVFP4, which is unsupported; {RAW}")
        return _Layout(weights.microscaled, (role, "weight_scale"), ("weight_shape",))
    if codes.type not in ("I8", "U8") and not codes.type.startswith("F8_"):
        return None
    if config.method not in ("compressed-tensors", "fp8") or codes.type == "U8":
        return None if scale is None else _refuse(codes, scale, config)
    if codes.type == "I8":
        return _Layout(weights.plain_integers, (role, "weight_scale", *needed), extras)
    if codes.type in ("F8_E4M3", "F8_E5M2") and microscaled:
        return _Layout(weights.microscaled, (role, "weight_scale"))
    scale_role = "weight_scale" if scale is None else scale.name.rpartition(".")[2]
    return _Layout(weights.scaled_fp8, (role, scale_role))


def _refuse(codes: Tensor, scale: Tensor, config: Config) -> NoReturn:
    """Without their scale, the codes would be mistaken for the weight's values."""
    why = "npumat does not read" if config.method else "no config.json beside it describes"
    raise ValueError(
        f"{codes.path}: {codes.name} is quantised, with {scale.name}, in a layout that {why}; {RAW}"
    )
