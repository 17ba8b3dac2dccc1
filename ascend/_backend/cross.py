"""Cross products through aclnnLinalgCross."""

from __future__ import annotations

import numpy as np

from ascend._backend.card import Card
from npumat import UnsupportedError
from npumat._dtypes import Array, by_name, name_of
from npumat._kernels.elementwise import convert

# The type on the card. Narrow types are widened, because CANN does not document how it rounds or
# wraps their products; unsigned integers wrap as signed ones do.
_CARD_TYPES = {
    **dict.fromkeys(("int8", "uint8", "int16", "int32"), "int32"),
    **dict.fromkeys(("uint16", "uint32", "int64", "uint64"), "int64"),
    **dict.fromkeys(("float16", "bfloat16", "float32"), "float32"),
    **{name: name for name in ("float64", "complex64", "complex128")},
}


def cross(card: Card, a: Array, b: Array) -> Array:
    if name_of(a.dtype) not in _CARD_TYPES:
        raise UnsupportedError(f"it has no cross product in {a.dtype}")
    if not hasattr(card.lib, "aclnnLinalgCross"):
        raise UnsupportedError("this CANN has no aclnnLinalgCross; install its ops package")
    card_type = by_name(_CARD_TYPES[name_of(a.dtype)])
    out = np.empty(a.shape, card_type)
    with card.working():
        for rows in card.blocks(0, len(a), 9 * card_type.itemsize):
            left = card.stage("a", convert(a[rows], card_type))
            right = card.stage("other", convert(b[rows], card_type))
            y = card.result(left.shape, card_type)
            card.run("aclnnLinalgCross", left, right, 1, y)
            card.fetch(y, out[rows])
    return convert(out, a.dtype)
