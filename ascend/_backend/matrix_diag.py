"""MatrixDiagV3, which has no aclnn form, through the operator compiler (aclop).

The compiler starts processes at the first call. Only aclFinalize stops them, and we never call it.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from ascend._backend.card import Card
from ascend._capi import call, make
from ascend._objects.memory import Tensor, acl_type, layout
from ascend._objects.streams import Stream
from npumat import UnsupportedError
from npumat._dtypes import Array, by_name
from npumat._ffi.library import Library, MissingSymbolError

# The operator only moves elements, so any type of the right size carries the bits: bfloat16 too.
_CARD_TYPES = {1: "int8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}
_FUNCTIONS = ("aclCreateTensorDesc", "aclopCreateAttr", "aclopCompileAndExecute")
_MOST_ELEMENTS = 2**31 - 1  # the kernel counts a matrix's elements in int32, and divides by that


def matrix_diag(
    card: Card, x: Array, k: tuple[int, int], shape: tuple[int, int], padding: Array, align: str
) -> Array:
    _check(card, x, shape)
    if x.size == 0 or 0 in shape:
        return np.full((len(x), *shape), padding, x.dtype)
    card_type = by_name(_CARD_TYPES[x.dtype.itemsize])
    bits = np.ascontiguousarray(x[:, 0] if k[0] == k[1] else x).view(card_type)
    out = np.empty((len(x), *shape), card_type)
    sizes = {"k": k, "num_rows": shape[0], "num_cols": shape[1]}
    constants = {name: np.array(value, np.int32) for name, value in sizes.items()}
    # aclop forbids one stream in several threads, so each call has its own.
    with card.working(), Stream(card.context) as stream:
        settings = [(card.stage(name, value), value) for name, value in constants.items()]
        fill = card.stage("other", padding.reshape(1).view(card_type).reshape(()))
        for batch in card.blocks(0, len(x), bits[0].nbytes + out[0].nbytes):
            inputs = [(card.stage("a", bits[batch]), None), *settings, (fill, None)]
            y = card.result(out[batch].shape, card_type)
            with card.timing("run_seconds"):
                _execute(card.lib, stream, inputs, y, align)
            card.fetch(y, out[batch])
    return out.view(x.dtype)


def _check(card: Card, x: Array, shape: tuple[int, int]) -> None:
    if not card.chip.matrix_diag:
        raise UnsupportedError(f"CANN offers no call to MatrixDiagV3 on the {card.chip.product}")
    if x.dtype.itemsize not in _CARD_TYPES or x.dtype.hasobject:
        raise UnsupportedError(f"it has no matrix_diag in {x.dtype}")
    if max(shape[0] * shape[1], x.shape[1] * x.shape[2]) > _MOST_ELEMENTS:
        raise UnsupportedError(f"its matrix_diag takes up to {_MOST_ELEMENTS} elements a matrix")
    try:
        for name in _FUNCTIONS:
            getattr(card.lib, name)
    except MissingSymbolError as error:
        raise UnsupportedError(f"matrix_diag needs CANN's operator compiler: {error}") from None


def _execute(
    lib: Library, stream: Stream, inputs: list[tuple[Tensor, Array | None]], y: Tensor, align: str
) -> None:
    """An input that comes with its values is a constant, which shape inference can read."""
    with ExitStack() as owned:
        described = [_describe(lib, owned, *pair) for pair in [*inputs, (y, None)]]
        descriptions, buffers = map(list, zip(*described, strict=True))
        attributes = make(lib, "aclopCreateAttr")
        owned.callback(lib.aclopDestroyAttr, attributes)
        call(lib, "aclopSetAttrString", attributes, b"align", align.encode())
        owned.callback(stream.synchronize)
        call(
            lib,
            "aclopCompileAndExecute",
            b"MatrixDiagV3",
            *(len(inputs), descriptions[:-1], buffers[:-1]),
            *(1, descriptions[-1:], buffers[-1:]),
            attributes,
            lib.ACL_ENGINE_SYS,
            lib.ACL_COMPILE_SYS,
            lib.ffi.NULL,
            stream._queue.pointer,
        )


def _describe(
    lib: Library, owned: ExitStack, tensor: Tensor, values: Array | None
) -> tuple[Any, Any]:
    """Its aclTensorDesc and its aclDataBuffer."""
    shape, type_name, nbytes = layout(tensor.shape, tensor.dtype)
    dimensions = (len(shape), shape or lib.ffi.NULL)
    kind = acl_type(lib, type_name)
    description = make(lib, "aclCreateTensorDesc", kind, *dimensions, lib.ACL_FORMAT_ND)
    owned.callback(lib.aclDestroyTensorDesc, description)
    if values is not None:
        call(lib, "aclSetTensorConst", description, lib.ffi.from_buffer(values), values.nbytes)
    buffer = make(lib, "aclCreateDataBuffer", tensor.buffer._handle.value, nbytes)
    owned.callback(call, lib, "aclDestroyDataBuffer", buffer)
    return description, buffer
