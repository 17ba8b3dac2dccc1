"""How `save` stores a quantised array: tensors in a peer's layout, and a description.

The tensors hold the array with its summed axis last, and `Description.parts` gives their names,
types and shapes. The header's metadata has the key `npumat`, whose text is the JSON
{"version": 1, "arrays": {name: the fields of its Description}}. Later releases must read all this.
"""

from __future__ import annotations

import json
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npumat._checkpoint.json_files import is_count, is_shape, parse_object
from npumat._checkpoint.messages import brief, quoted
from npumat._checkpoint.recipe import Recipe
from npumat._checkpoint.tensors import TYPE_NAMES, File, Tensor
from npumat._dtypes import Array, name_of
from npumat._quant import AffineArray, MXArray, QuantizedArray, array_class
from npumat._quant.base import make_rows
from npumat._quant.checks import as_integers, owned
from npumat._quant.formats import (
    BASIC_FORMATS,
    BLOCK,
    FORMATS,
    OFFSET_FORMATS,
    group_count,
    row_bytes,
)
from npumat._quant.int32_packing import (
    codes_to_words,
    data_to_words,
    in_groups,
    transposed,
    words_to_codes,
    words_to_data,
)

KEY = "npumat"
#: Version 2 only adds formats, and is written only for a file that holds one of them.
VERSIONS = (1, 2)
_CODE_TYPES = {"mxfp8_e4m3": "F8_E4M3", "mxfp8_e5m2": "F8_E5M2", "mxint8": "I8", "int8": "I8"}


class Part(NamedTuple):
    suffix: str
    type: str
    shape: tuple[int, ...]


class Description(NamedTuple):
    format: str
    shape: tuple[int, ...]
    #: The axis that is stored last. It is the array's `axis`, unless `per_layer`.
    axis: int
    per_layer: bool
    group_size: int | None
    groups: int
    scale_type: str
    zero_points: bool
    group_index: bool

    def parts(self) -> dict[str, Part]:
        """The tensors by role."""
        length = self.shape[self.axis]
        rows = (*self.shape[: self.axis], *self.shape[self.axis + 1 :])
        groups = (1,) if self.per_layer else (*rows, self.groups)
        width = row_bytes(self.format, length)
        parts = {
            "data": Part("", _CODE_TYPES.get(self.format, "U8"), (*rows, width)),
            "scales": Part("_scale", self.scale_type, groups),
        }
        if self.format == "mxfp4_e2m1":
            joint = "_" if (len(self.shape), self.axis) == (3, 1) else "."
            parts["data"] = Part(f"{joint}blocks", "U8", (*groups, BLOCK // 2))
            parts["scales"] = Part(f"{joint}scales", "U8", groups)
        if self.format == "int4":
            parts["data"] = Part("_packed", "I32", (*rows, group_count(length, 8)))
            parts["shape"] = Part("_shape", "I64", (len(self.shape),))
        if self.format in OFFSET_FORMATS:
            parts["zero_points"] = Part("_offset", self.scale_type, groups)
        elif self.zero_points and self.format == "int4" and len(groups) > 1:
            packed = (*rows[:-1], group_count(rows[-1], 8), self.groups)
            parts["zero_points"] = Part("_zero_point", "I32", packed)
        elif self.zero_points:
            parts["zero_points"] = Part("_zero_point", "I8", groups)
        if self.group_index:
            parts["group_index"] = Part("_g_idx", "I32", (length,))
        return parts


def describe(q: QuantizedArray) -> Description:
    rows = q._rows
    return Description(
        q.format,
        q.shape,
        q._position,
        q.axis is None,
        q._group_size,
        rows.scales.shape[-1],
        TYPE_NAMES[name_of(rows.scales.dtype)],
        rows.zero_points is not None,
        rows.group_index is not None,
    )


def metadata(descriptions: dict[str, Description]) -> dict[str, str]:
    arrays = {name: description._asdict() for name, description in descriptions.items()}
    version = 1 if all(d.format in BASIC_FORMATS for d in descriptions.values()) else 2
    return {"format": "pt", KEY: json.dumps({"version": version, "arrays": arrays})}


def contents(q: QuantizedArray, role: str, part: Part) -> Array:
    """An array with the bytes of one part of `q`."""
    rows = q._compact()
    if role == "shape":
        return np.array([*rows.data.shape[:-1], rows.length], np.int64)
    array: Array = getattr(rows, role)
    if role == "data" and rows.format == "int4":
        return data_to_words(array, "int4", rows.length)
    if role == "data" and rows.format == "mxfp4_e2m1" and rows.length % BLOCK:
        padding = part.shape[-2] * part.shape[-1] - array.shape[-1]
        return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, padding)])
    if role == "zero_points" and part.type == "I32":
        return codes_to_words(array.swapaxes(-1, -2), "int4").swapaxes(-1, -2)
    return array


def recipes(file: File) -> list[Recipe]:
    """The quantised arrays that `save` put in this file."""
    index = parse_object(file.metadata[KEY], f"the {KEY} metadata of {file.path}")
    if index.get("version") not in VERSIONS:
        raise ValueError(
            f"{file.path} is in version {brief(index.get('version'))} of npumat's format, and this "
            f"npumat reads versions up to {VERSIONS[-1]}; upgrade it"
        )
    arrays = index.get("arrays")
    if not isinstance(arrays, dict):
        raise ValueError(f"{file.path}: the {KEY} metadata has no arrays")
    return [_recipe(file, name, fields) for name, fields in arrays.items()]


def _recipe(file: File, name: str, fields: Any) -> Recipe:
    description = _description(fields)
    if description is None:
        raise ValueError(
            f"{file.path}: the description of {quoted(name)} is damaged: {brief(fields)}"
        )
    tensors = {}
    for role, part in description.parts().items():
        tensor = file.tensors.get(name + part.suffix)
        if tensor is None or (tensor.type, tensor.shape) != (part.type, part.shape):
            found = "missing" if tensor is None else f"{tensor.type} of shape {tensor.shape}"
            raise ValueError(
                f"{file.path}: {quoted(name + part.suffix)} must be {part.type} of shape "
                f"{part.shape}, but is {found}"
            )
        tensors[role] = tensor
    return Recipe(name, tuple(tensors.values()), partial(_build, description, tensors))


def _description(fields: Any) -> Description | None:
    """None unless the fields describe an array that could exist."""
    if not isinstance(fields, dict) or not fields.keys() >= set(Description._fields):
        return None
    d = Description(*(fields[field] for field in Description._fields))
    typed = (
        isinstance(d.format, str)
        and d.format in FORMATS
        and is_shape(d.shape)
        and is_count(d.axis)
        and is_count(d.groups)
        and (d.group_size is None or (is_count(d.group_size) and d.group_size > 0))
        and all(isinstance(flag, bool) for flag in (d.per_layer, d.zero_points, d.group_index))
    )
    if not typed or d.axis >= len(d.shape) or (d.per_layer and (d.group_size or d.group_index)):
        return None
    format = FORMATS[d.format]
    valid = d.scale_type in [TYPE_NAMES[name] for name in format.scale_types]
    if format.block:
        valid &= (d.group_size, d.zero_points, d.group_index) == (format.block, False, False)
    elif d.format in OFFSET_FORMATS:
        valid &= d.zero_points and not d.group_index
    counted = d.group_index or d.groups == group_count(d.shape[d.axis], d.group_size)
    return d._replace(shape=tuple(d.shape)) if valid and counted else None


def _build(d: Description, tensors: dict[str, Tensor]) -> AffineArray | MXArray:
    length, scales = d.shape[d.axis], owned(tensors["scales"].array())
    if d.format == "int4":
        data = words_to_data(tensors["data"].array(), "int4", length)
    else:
        data = tensors["data"].bits()
    if d.format == "mxfp4_e2m1":
        data = data.reshape(*data.shape[:-2], d.groups * BLOCK // 2)
        data = data[..., : row_bytes(d.format, length)]
    zero_points = tensors["zero_points"].array() if d.zero_points else None
    if zero_points is not None and d.format in OFFSET_FORMATS:
        zero_points = owned(zero_points)
    elif zero_points is not None and zero_points.dtype != np.int8:
        words = zero_points.swapaxes(-1, -2)
        zero_points = transposed(words_to_codes(words, "int4", scales.shape[-2]))
    elif zero_points is not None and d.format == "int4":
        as_integers(zero_points, "zero_point", (-8, 7), "int4")
    if d.per_layer:
        scales = scales.reshape(())
        zero_points = None if zero_points is None else zero_points.reshape(())
    size = d.group_size
    rows = make_rows(d.format, data, scales, zero_points, length, size)
    if d.group_index:
        rows = in_groups(rows, tensors["group_index"].array(), None, "scale", divides=False)
        size = rows.group_size
    return array_class(d.format)._wrap(rows, d.axis, size, d.per_layer)
