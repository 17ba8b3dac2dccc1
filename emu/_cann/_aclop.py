"""aclop, the older interface that runs an operator by name. It knows MatrixDiagV3."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emu._cann import _status as status
from emu._cann._elements import BF16, PLAIN_TYPES, TYPES, bytes_of, storage_type
from emu._cann._matrix_diag import Band
from emu._cann._memory import DEVICE_BASE, Span
from emu._cann._status import need
from emu._cann._streams import Streams
from emu._cann._tensors import ND, Shape
from emu._runtime import Misuse
from npumat._dtypes import Array

_NAMES = ("x", "k", "num_rows", "num_cols", "padding_value", "y")
_COMPILED_LIMIT = 1024


@dataclass
class TensorDesc:
    dtype: str
    shape: Shape
    format: int
    on_host: bool = False
    constant: bytes | None = None

    @property
    def nbytes(self) -> int:
        return bytes_of(self.dtype, math.prod(self.shape))

    def view(self, data: Any) -> Array:
        return np.ndarray(self.shape, storage_type(self.dtype), data)


@dataclass
class DataBuffer:
    address: int
    size: int


@dataclass
class OpAttr:
    values: dict[str, object] = field(default_factory=dict)


def _check(condition: object, reason: str) -> None:
    need(condition, reason, status.GE_FAILURE)


class Aclop(Streams):
    def _required_text(self, pointer: Any) -> str:
        self._check_not_null(pointer)
        return self._text(pointer)

    def _host_bytes(self, address: int, size: int, what: str) -> bytes:
        if not 0 < address < DEVICE_BASE:
            raise Misuse(f"{what} must be in host memory")
        return bytes(self.ffi.buffer(self.ffi.cast("char *", address), size))

    def aclCreateDataBuffer(self, data: Any, size: int) -> Any:
        return self._new(DataBuffer(self._address(data), size))

    def aclDestroyDataBuffer(self, handle: Any) -> int:
        self._remove(DataBuffer, handle)
        return 0

    def aclCreateTensorDesc(self, code: int, rank: int, dims: Any, layout: int) -> Any:
        need(rank == 0 or (rank > 0 and dims), "numDims or dims is wrong", status.INVALID_PARAM)
        shape = tuple(self.ffi.unpack(dims, rank)) if rank else ()
        desc = TensorDesc(TYPES.get(code, f"unknown type {code}"), shape, layout)
        return self._new(desc)

    def aclDestroyTensorDesc(self, handle: Any) -> None:
        self._discard(TensorDesc, handle)

    def aclSetTensorConst(self, handle: Any, data: Any, length: int) -> int:
        desc = self._get(TensorDesc, handle)
        self._check_not_null(data, length)
        if length != desc.nbytes:
            raise Misuse(f"the tensor has {desc.nbytes} bytes, not {length}")
        desc.constant = self._host_bytes(self._address(data), length, "a constant")
        return 0

    def aclSetTensorPlaceMent(self, handle: Any, placement: int) -> int:
        need(0 <= placement <= 2, f"there is no placement {placement}", status.INVALID_PARAM)
        self._get(TensorDesc, handle).on_host = placement != 0
        return 0

    def aclSetTensorDescName(self, handle: Any, _name: Any) -> None:
        self._get(TensorDesc, handle)

    def aclGetTensorDescSize(self, handle: Any) -> int:
        return max(0, self._get(TensorDesc, handle).nbytes) if handle else 0

    def aclopCreateAttr(self) -> Any:
        return self._new(OpAttr())

    def aclopDestroyAttr(self, handle: Any) -> None:
        self._discard(OpAttr, handle)

    def aclopSetAttrInt(self, handle: Any, name: Any, value: object) -> int:
        self._get(OpAttr, handle).values[self._required_text(name)] = value
        return 0

    def aclopSetAttrBool(self, handle: Any, name: Any, value: int) -> int:
        return self.aclopSetAttrInt(handle, name, bool(value))

    def aclopSetAttrString(self, handle: Any, name: Any, value: Any) -> int:
        return self.aclopSetAttrInt(handle, name, self._required_text(value))

    def _check_aclop(self) -> None:
        need(not self.platform.is_950, f"{self.platform.soc} has no aclop", status.UNSUPPORTED)
        self._check_started()

    def aclSetCompileopt(self, option: int, value: Any) -> int:
        self._check_aclop()
        self._check_not_null(value)
        need(0 <= option <= 16, f"there is no option {option}", status.INVALID_PARAM)
        return 0

    def _describe(
        self, name: Any, count: int, inputs: Any, results: int, outputs: Any, attr: Any
    ) -> tuple[list[TensorDesc], str]:
        """Check what is known without any value. Gives the six descriptions, and `align`."""
        self._check_aclop()
        self._current()
        operator = self._required_text(name)
        known = operator == "MatrixDiagV3" and self.platform.family != "310B"
        need(known, f"virtual {self.platform.soc} has no operator {operator}", status.OP_NOT_FOUND)
        _check((count, results) == (5, 1), "MatrixDiagV3 has five inputs and one output")
        self._check_not_null(inputs, outputs)
        descs = [self._get(TensorDesc, handle) for handle in (*inputs[0:5], outputs[0])]
        dtype = descs[0].dtype
        _check(dtype in PLAIN_TYPES - {BF16}, f"MatrixDiagV3 does not take {dtype}")
        for what, desc in zip(_NAMES, descs, strict=True):
            wanted = "int32" if what in _NAMES[1:4] else dtype
            _check(desc.dtype == wanted, f"{what} must be {wanted}, not {desc.dtype}")
            _check(desc.format == ND, f"{what} must have format ND")
            _check(min(desc.shape, default=0) >= 0, f"{what} must have a known shape")
            _check(what not in _NAMES[2:5] or not desc.shape, f"{what} must have rank 0")
        values = self._get(OpAttr, attr).values if attr else {}
        return descs, str(values.get("align", "RIGHT_LEFT"))

    def _compile(self, descs: list[TensorDesc], align: str, engine: int, flag: int) -> None:
        need(engine == flag == 0, "use ACL_ENGINE_SYS and ACL_COMPILE_SYS", status.OP_NOT_FOUND)
        self._compiled[hash(repr((descs, align)))] = None
        if len(self._compiled) > _COMPILED_LIMIT:
            del self._compiled[next(iter(self._compiled))]

    def _execute(self, descs: list[TensorDesc], align: str, ins: Any, outs: Any, on: Any) -> int:
        stream = self._stream(on)
        self._check_not_null(ins, outs)
        spans: list[Span] = []

        def bind(what: str, desc: TensorDesc, handle: Any) -> Array:
            buffer, size = self._get(DataBuffer, handle), desc.nbytes
            if desc.constant is not None or not size:
                return desc.view(desc.constant)
            if buffer.size < size:
                raise Misuse(f"the buffer of {what} has {buffer.size} bytes of the {size} needed")
            if desc.on_host and what != "y":
                return desc.view(self._host_bytes(buffer.address, size, what))
            _check(what not in _NAMES[1:4], f"{what} must be a constant or placed on the host")
            device = stream.context.device
            spans.append(self._memory.on_device(buffer.address, size, what == "y", what, device))
            return desc.view(spans[-1].data)

        x, k, rows, columns, padding, y = map(bind, _NAMES, descs, (*ins[0:5], outs[0]))
        band = Band.infer(x.shape, k, int(rows), int(columns), align)
        _check(y.shape == band.shape, f"y must have shape {band.shape}, not {y.shape}")
        if not 0 < math.prod(band.shape[-2:]) < 2**31:
            raise Misuse(
                "the kernel divides by num_rows * num_cols, which must be an int32 above 0"
            )
        self._enqueue(stream, lambda: band.fill(y, x, padding), spans)
        return 0

    def aclopCompile(self, *arguments: Any) -> int:
        *operator, engine, flag, _path = arguments
        self._compile(*self._describe(*operator), engine, flag)
        return 0

    def aclopExecuteV2(self, *arguments: Any) -> int:
        name, count, inputs, ins, results, outputs, outs, attr, stream = arguments
        described = self._describe(name, count, inputs, results, outputs, attr)
        compiled = hash(repr(described)) in self._compiled
        need(compiled, "no such operator was compiled", status.OP_NOT_FOUND)
        return self._execute(*described, ins, outs, stream)

    def aclopCompileAndExecute(self, *arguments: Any) -> int:
        name, count, inputs, _, results, outputs, _, attr, engine, flag, path, stream = arguments
        self.aclopCompile(name, count, inputs, results, outputs, attr, engine, flag, path)
        return self.aclopExecuteV2(*arguments[:8], stream)

    aclopCompileAndExecuteV2 = aclopCompileAndExecute
