"""Cross products through aclnnLinalgCross."""

from __future__ import annotations

import numpy as np

from ascend._backend.card import Card
from npumat import UnsupportedError
from npumat._dtypes import Array, by_name, name_of
from npumat._kernels.elementwise import convert

# The type on the card. Narrow types are widened, because the operation's page does not say how it
# rounds or wraps their products; unsigned integers wrap as signed ones do.
_CARRIERS = {
    **dict.fromkeys(("int8", "uint8", "int16", "int32"), "int32"),
    **dict.fromkeys(("uint16", "uint32", "int64", "uint64"), "int64"),
    **dict.fromkeys(("float16", "bfloat16", "float32"), "float32"),
    **{name: name for name in ("float64", "complex64", "complex128")},
}


def cross(card: Card, a: Array, b: Array) -> Array:
    if name_of(a.dtype) not in _CARRIERS:
        raise UnsupportedError(f"it has no cross product in {a.dtype}")
    if not hasattr(card.lib, "aclnnLinalgCross"):
        raise UnsupportedError("this CANN has no aclnnLinalgCross; install its ops package")
    carrier = by_name(_CARRIERS[name_of(a.dtype)])
    out = np.empty(a.shape, carrier)
    with card.working():
        for rows in card.blocks(0, len(a), 9 * carrier.itemsize):
            left = card.stage("a", convert(a[rows], carrier))
            right = card.stage("other", convert(b[rows], carrier))
            y = card.result(left.shape, carrier)
            card.run("aclnnLinalgCross", left, right, 1, y)
            card.fetch(y, out[rows])
    return convert(out, a.dtype)
