"""Gives each quantised layer a recipe: its layout's, or one that says why it cannot be read."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from npumat._checkpoint.config import NO_CONFIG, Config, Settings
from npumat._checkpoint.layouts import roles
from npumat._checkpoint.layouts.grouping import Layer, layers
from npumat._checkpoint.layouts.parts import Parts
from npumat._checkpoint.layouts.table import LAYOUTS, Layout
from npumat._checkpoint.messages import RAW, quoted
from npumat._checkpoint.recipe import Recipe, Value
from npumat._checkpoint.tensors import Tensor


def recipes(tensors: dict[str, Tensor], config: Config) -> Iterator[Recipe]:
    """No data is read here, and a layer's settings are looked up only when it is built."""
    for layer in layers(tensors, configured=bool(config.parts)):
        if layer.quantised or _is_declared(layer, config):
            if layer.name in tensors and layer.name != layer.codes.name:
                layer.companions["weight"] = tensors[layer.name]  # two tensors claim one name
            yield Recipe(layer.name, _used_up(layer), partial(_build, layer, config))


@cache
def _layouts_of(role: str, type: str) -> list[Layout]:
    return [x for x in LAYOUTS if x.codes.role == role and type in x.codes.types]


def _allowed(layer: Layer, settings: Settings) -> list[Layout]:
    candidates = _layouts_of(layer.role, layer.codes.type)
    return [x for x in candidates if not set(x.schemes).isdisjoint(settings.schemes)]


def _has_scale(layer: Layer, layout: Layout) -> bool:
    scale = layer.companions.get(layout.scale.role)
    return scale is not None and scale.type in layout.scale.types


def _is_declared(layer: Layer, config: Config) -> bool:
    """Whether the config expects scales for a tensor like this one, which has none."""
    try:
        settings = config.settings(layer.module)
    except ValueError:
        return True
    return NO_CONFIG not in settings.schemes and bool(_allowed(layer, settings))


def _used_up(layer: Layer) -> tuple[Tensor, ...]:
    """The tensors that are not entries of their own."""
    fitting = [x for x in _layouts_of(layer.role, layer.codes.type) if _has_scale(layer, x)]
    used = {"weight", *(role for layout in fitting for role in layout.roles)} - {"input_scale"}
    return (layer.codes, *(x for role, x in layer.companions.items() if role in used))


def _build(layer: Layer, config: Config) -> Value:
    try:
        with np.errstate(all="ignore"):  # a NaN or a huge scale in a file is no cause for a warning
            return _read(layer, config.settings(layer.module))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{str(error).removesuffix(f'; {RAW}')}; {RAW}") from None


def _read(layer: Layer, settings: Settings) -> Value:
    layout = _layout(layer, settings)
    _check_companions(layer, layout, settings)
    own = {role: x for role, x in layer.companions.items() if role in layout.roles}
    return layout.build(Parts(layer.codes, own[layout.scale.role], own), settings)


def _layout(layer: Layer, settings: Settings) -> Layout:
    allowed = _allowed(layer, settings)
    for layout in allowed:
        if _has_scale(layer, layout):
            return layout
    telling = _telling(layer)
    if allowed and NO_CONFIG not in settings.schemes:
        layout = allowed[0]
        if set(telling) <= {*layout.needs, *layout.may_have}:
            raise _missing(layer, layout.scale.role)
    shown = [layer.companions[role] for role in telling or layer.companions][:4]
    listed = ", ".join(f"{quoted(x.name)} ({x.type})" for x in shown) or "no scale"
    why = "no config beside it describes"
    if NO_CONFIG not in settings.schemes:
        why = "its config does not describe, or npumat does not read"
    raise ValueError(
        f"{quoted(layer.codes.name)} ({layer.codes.type}) comes with {listed}, "
        f"in a layout that {why}"
    )


def _telling(layer: Layer) -> list[str]:
    """The roles of the companions that may bear on the weight's values."""
    return [role for role in layer.companions if not roles.is_harmless(role)]


def _check_companions(layer: Layer, layout: Layout, settings: Settings) -> None:
    for role in (*layout.needs, *(role for role in settings.needs if role in layout.may_have)):
        if role not in layer.companions:
            raise _missing(layer, role)
    for role in _telling(layer):
        tensor = layer.companions[role]
        if role in layout.roles or role == "weight_shape":
            continue
        if not roles.ZERO_POINTS.fullmatch(role) or tensor.array().any():
            raise ValueError(
                f"it comes with {quoted(tensor.name)}, which may change its numbers "
                "and is no part of its layout"
            )


def _missing(layer: Layer, role: str) -> ValueError:
    if layer.codes.name.endswith(layer.role):
        name = layer.codes.name.removesuffix(layer.role) + role
    else:
        name = f"{layer.name}_{role.removeprefix('weight_')}"
    return ValueError(f"it needs {quoted(name)}, which is missing")
