"""Tells, from names, types and shapes alone, which tensors belong to a quantised weight.

This knows no layout. It errs towards finding a companion, since codes that pass for a weight's
values give wrong numbers silently.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from npumat._checkpoint.layouts import roles
from npumat._checkpoint.tensors import TYPES, Tensor

_FLOATS = ("F16", "BF16", "F32", "F64")
_VALUES = (*_FLOATS, "C64")
#: A tensor of the last two types is codes only if it is called `weight`.
_NOT_CODES = (*_VALUES, "BOOL", "F8_E8M0")
#: The roles of the codes that make a layer's `weight`, in the order in which they claim it.
_WEIGHTS = ("qweight", "weight_packed", "weight")


class Layer(NamedTuple):
    """A tensor that may hold codes, with its companions."""

    #: The name of the weight in the unquantised model, and of its layer in a config.
    name: str
    module: str
    role: str
    codes: Tensor
    #: By role.
    companions: dict[str, Tensor]
    #: Whether the names show that it is quantised. If not, only a config can say so.
    quantised: bool = True


class _Names:
    """Tensors by the start of their names."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self._sorted = sorted(tensors)

    def after(self, prefix: str) -> dict[str, Tensor]:
        """Those whose names start with `prefix`, by the rest of the name."""
        found, names = {}, self._sorted
        index = bisect_left(names, prefix)
        while index < len(names) and names[index].startswith(prefix):
            found[names[index][len(prefix) :]] = self.tensors[names[index]]
            index += 1
        return found


def has_codes(tensors: Iterable[Tensor]) -> bool:
    """Whether any of these could be part of a quantised weight."""
    return any(x.type not in _NOT_CODES and x.type != "I64" for x in tensors)


def layers(tensors: dict[str, Tensor], *, configured: bool) -> Iterator[Layer]:
    """Float weights are among them only if the model is `configured`, and they need a transform."""
    names = _Names(tensors)
    found: dict[str, Layer] = {}
    taken: set[str] = set()
    for layer in _weights(names, configured):
        taken.update(x.name for x in (layer.codes, *layer.companions.values()))
        if (first := found.setdefault(layer.name, layer)) is not layer:
            first.companions["weight"] = layer.codes  # two tensors claim one name
    yield from found.values()
    rest = [x for x in tensors.values() if x.name not in taken and _may_be_codes(x)]
    yield from _others(rest, names, taken)


def _weights(names: _Names, configured: bool) -> Iterator[Layer]:
    """The tensors that have one of the usual names for codes."""
    by_role: dict[str, list[Tensor]] = {role: [] for role in _WEIGHTS}
    for tensor in names.tensors.values():
        if (role := tensor.name.rpartition(".")[2]) in by_role:
            by_role[role].append(tensor)
        elif tensor.name.endswith((".blocks", "_blocks")) and _is_blocks(tensor):
            name, companions = tensor.name[: -len(".blocks")], names.after(tensor.name[:-6])
            del companions["blocks"]
            yield Layer(name, name, "blocks", tensor, companions)
    for role, tensors in by_role.items():
        for tensor in tensors:
            # bitsandbytes can store its bytes under a float's type.
            disguised = f"{tensor.name}.absmax" in names.tensors
            if role != "weight" or tensor.type not in _VALUES or disguised:
                yield _weight(tensor, role, names)
            elif configured and len(tensor.shape) > 1:
                layer = _weight(tensor, role, names)
                needed = {k: x for k, x in layer.companions.items() if roles.TRANSFORM.search(k)}
                if needed:
                    yield layer._replace(companions=needed, quantised=True)


def _is_blocks(tensor: Tensor) -> bool:
    return tensor.type == "U8" and tensor.shape[-1:] == (16,)


def _weight(codes: Tensor, role: str, names: _Names) -> Layer:
    """Everything else in the module is a companion, but for modules inside it that stand alone."""
    prefix = codes.name.removesuffix(role)
    module, inside = prefix[:-1], names.after(prefix)
    companions, quantised = {}, role != "weight"
    for key, tensor in inside.items():
        child, dot, _ = key.rpartition(".")
        own = next((inside[x] for end in _WEIGHTS if (x := f"{child}.{end}") in inside), None)
        if key == role or (dot and not prefix and not key.startswith(f"{role}.")):
            continue  # at the top, the other modules are not inside this one
        if own is None or _changes_numbers(key) or roles.SCALE.search(child):
            companions[key] = tensor
            quantised = quantised or not roles.UNRELATED.fullmatch(key)
        elif own.type in _FLOATS and len(own.shape) > 1:
            companions[key] = tensor  # it could be a low-rank term, or just another layer
    outer, _, last = module.rpartition(".")
    if outer and last in roles.WRAPPED:
        around = names.after(f"{outer}.").items()
        steps = {k: x for k, x in around if k == "div.mul_scale" or _is_step(k)}
        companions, quantised = companions | steps, quantised or bool(steps)
    if not quantised:
        beside = {k: x for k, x in names.after(f"{module}_").items() if "." not in k}
        scales = {f"_{k}": x for k, x in beside.items() if roles.SCALE.match(k)}
        companions, quantised = companions | scales, bool(scales)
    return Layer(f"{prefix}weight", module, role, codes, companions, quantised)


def _is_step(key: str) -> bool:
    """Whether a tensor of a wrapper, such as lora_A.default.weight, alters the wrapped layer."""
    first = key.partition(".")[0]
    return bool(roles.TRANSFORM.search(first)) or first.lower().startswith("lora_")


def _changes_numbers(role: str) -> bool:
    return bool(roles.TRANSFORM.search(role) or roles.CORRECTION.search(role))


def _may_be_codes(tensor: Tensor) -> bool:
    if tensor.type in _NOT_CODES or not tensor.shape:
        return False
    return not roles.SCALE.search(tensor.name.rpartition(".")[2])


def _others(tensors: list[Tensor], names: _Names, taken: set[str]) -> Iterator[Layer]:
    """Codes under any other name, such as a stack of experts. Most such tensors are plain."""
    named = [_named_after(tensor, names) for tensor in tensors]
    taken = taken | {x.name for x in tensors} | {x.name for own in named for x in own.values()}
    modules = {_module(tensor.name) for tensor in tensors}
    loose: dict[str, dict[str, Tensor]] = {module: {} for module in modules}
    for name, tensor in names.tensors.items():
        module, role = _module(name), name.rpartition(".")[2]
        if module in loose and name not in taken and not roles.UNRELATED.fullmatch(role):
            loose[module].setdefault(_kind(role, tensor), tensor)
    for codes, own in zip(tensors, named, strict=True):
        module = _module(codes.name)
        quantised = any(not roles.UNRELATED.fullmatch(role) for role in own)
        for kind in ("transform",) if quantised else _telling_kinds(codes, loose[module]):
            if found := loose[module].get(kind):
                own, quantised = own | {f".{kind}": found}, True
        stack = codes.type.startswith("F8_") or (_is_narrow(codes) and "expert" in codes.name)
        if quantised or (stack and len(codes.shape) == 3):
            yield Layer(codes.name, codes.name, "weight", codes, own, quantised)


def _module(name: str) -> str:
    """The parts of a weight belong together at any depth, as quanto's `weight._data._data` does."""
    head, weight, _ = name.partition(".weight.")
    return f"{head}.weight" if weight else name.rpartition(".")[0]


def _named_after(codes: Tensor, names: _Names) -> dict[str, Tensor]:
    """The companions NAME_xyz and NAME.xyz, under the roles they would have beside `weight`."""
    role = codes.name.rpartition(".")[2]
    likely = _is_narrow(codes) or roles.WEIGHT.search(role)
    found = {}
    for end, tensor in (names.after(f"{codes.name}_") | names.after(f"{codes.name}.")).items():
        small = tensor.type in _FLOATS and math.prod(tensor.shape) < math.prod(codes.shape)
        if roles.INDEX.search(role) and not roles.WEIGHT.search(role):
            counts = roles.CODEBOOK.search(end) or (likely and end.startswith("scale"))
        else:
            counts = roles.SCALE.search(end) or _changes_numbers(end) or (likely and small)
        if counts and not end.endswith(".weight"):
            found[f"weight_{end}" if end in ("scale", "scale_inv") else end] = tensor
    return found


def _kind(role: str, tensor: Tensor) -> str:
    """What a tensor that is named after no codes could be to the codes in its module."""
    if role == "weight":
        return "weight"
    if roles.CODEBOOK.search(role):
        return "codebook"
    if _changes_numbers(role):
        return "transform"
    if roles.SCALE.search(role):
        return "scale"
    return "float" if tensor.type in (*_FLOATS, "F8_E8M0") and "bias" not in role else "other"


def _telling_kinds(codes: Tensor, loose: dict[str, Tensor]) -> tuple[str, ...]:
    """The kinds of tensor in the same module which show that these are codes."""
    module, _, role = codes.name.rpartition(".")
    if roles.INDEX.search(role):
        return ("codebook",)
    if roles.WEIGHT.search(role):
        # The top of a file can hold any arrays at all, so there a name has to tell.
        return ("codebook", "scale", "float") if module else ("codebook", "scale")
    # Beside a float `weight`, a scale is that weight's.
    if _is_narrow(codes) and len(codes.shape) > 1 and "weight" not in loose:
        return ("codebook", "scale")
    return ()


def _is_narrow(tensor: Tensor) -> bool:
    return TYPES[tensor.type][1] <= 8
