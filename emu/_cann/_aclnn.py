"""aclnn: tensors, executors, and the two phases that every operation shares."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partialmethod
from typing import Any

import numpy as np

from emu._cann import _dense, _grouped, _mx_quant, _quant_matmul, _vector, _weight_quant
from emu._cann import _status as status
from emu._cann._contexts import SATURATION
from emu._cann._elements import PLAIN_TYPES, TYPES, bytes_of, storage_type
from emu._cann._memory import GARBAGE, Span
from emu._cann._platform import V8_5
from emu._cann._status import modelled, need
from emu._cann._streams import Streams
from emu._cann._tensors import ND, IntArray, Job, Kernel, Scalar, Tensor, TensorList, dense_strides
from emu._runtime import Misuse
from npumat._arrays import round_up

#: Each takes the platform and the first phase's arguments. `X | None` marks those that may be NULL.
OPERATIONS: dict[str, Callable[..., Job]] = {
    "aclnnMatmul": _dense.matmul,
    "aclnnMm": _dense.mm,
    "aclnnBatchMatMul": _dense.batch_matmul,
    "aclnnAddmm": _dense.addmm,
    "aclnnQuantMatmulV4": _quant_matmul.v4,
    "aclnnQuantMatmulV5": _quant_matmul.v5,
    "aclnnWeightQuantBatchMatmulV2": _weight_quant.matmul,
    "aclnnGroupedMatmulV4": _grouped.matmul,
    "aclnnGroupedMatmulV5": _grouped.matmul,
    "aclnnGroupedMatmulAdd": _grouped.add,
    "aclnnLinalgCross": _vector.cross,
    "aclnnCast": _vector.cast,
    "aclnnTransQuantParamV2": _vector.trans_quant_param,
    "aclnnDynamicMxQuant": _mx_quant.dynamic_mx_quant,
}
_KINDS = {kind.__name__: kind for kind in (Tensor, TensorList, Scalar, IntArray)}
_FIRST_NARROW_TYPE = 34

#: The members of one tensor or tensor-list parameter.
Group = Sequence[Tensor | None]


@dataclass(eq=False)
class Executor:
    operation: str
    job: Job
    names: dict[Tensor, str]
    inputs: list[Group]
    outputs: list[Group]
    workspace: int
    #: Whether the operation first makes a contiguous copy of something.
    copies: bool
    repeatable: bool = False


class Aclnn(Streams):
    def aclnnInit(self, _config: Any) -> int:
        return 0

    def aclnnFinalize(self) -> int:
        return 0

    def aclDataTypeSize(self, code: int) -> int:
        """As the real one, which is wrong for the types below 8 bits."""
        return 8 if 38 <= code <= 41 else bytes_of(TYPES[code], 1) if code in TYPES else 0

    def _integers(self, pointer: Any, count: int) -> tuple[int, ...]:
        need(pointer or not count, "an array is NULL", status.NN_NULLPTR)
        return tuple(self.ffi.unpack(pointer, count)) if count else ()

    def aclCreateTensor(
        self,
        dims: Any,
        rank: int,
        code: int,
        steps: Any,
        offset: int,
        layout: int,
        storage_dims: Any,
        storage_rank: int,
        data: Any,
    ) -> Any:
        shape = self._integers(dims, rank)
        strides = self._integers(steps, rank) if steps else dense_strides(shape)
        storage = self._integers(storage_dims, storage_rank)
        known = code < _FIRST_NARROW_TYPE or self.platform.version >= V8_5
        dtype = TYPES[code] if known and code in TYPES else f"unknown type {code}"
        if min(offset, 0, *shape, *strides, *storage) < 0:
            raise Misuse(f"shape {shape}, strides {strides} or offset {offset} is negative")
        tensor = Tensor(dtype, shape, strides, offset, layout, self._address(data))
        if tensor.size and offset + tensor.extent > math.prod(storage):
            raise Misuse(f"shape {shape} with strides {strides} leaves its storage {storage}")
        return self._new(tensor)

    def aclDestroyTensor(self, handle: Any) -> int:
        if handle:
            self._remove(Tensor, handle).destroyed = True
        return 0

    def aclCreateTensorList(self, handles: Any, count: int) -> Any:
        addresses = list(map(self._address, self._integers(handles, count)))
        members = [self._get(Tensor, address) for address in addresses]
        return self._new(TensorList(members, addresses))

    def aclDestroyTensorList(self, handle: Any) -> int:
        """Destroys the member tensors too."""
        for member in self._remove(TensorList, handle).handles if handle else ():
            self.aclDestroyTensor(member)
        return 0

    def aclCreateIntArray(self, values: Any, count: int) -> Any:
        return self._new(IntArray(self._integers(values, count)))

    def aclDestroyIntArray(self, handle: Any) -> int:
        return self._discard(IntArray, handle)

    def aclCreateScalar(self, value: Any, code: int) -> Any:
        self._check_not_null(value)
        need(TYPES.get(code) in PLAIN_TYPES, f"a scalar cannot have type {code}")
        dtype = storage_type(TYPES[code])
        number = np.frombuffer(self.ffi.buffer(value, dtype.itemsize), dtype)[0]
        return self._new(Scalar(complex(number)))

    def aclDestroyScalar(self, handle: Any) -> int:
        return self._discard(Scalar, handle)

    def _plan(self, operation: str, plan: Callable[..., Job], arguments: Any) -> Executor:
        self._current()
        values: list[Any] = []
        groups: dict[str, Group] = {}
        for (name, kind, optional), value in zip(_parameters(plan), arguments, strict=True):
            if kind == "str":
                value = self._text(value) if value else None
            elif kind in _KINDS:
                need(value or optional, f"{name} is NULL", status.NN_NULLPTR)
                value = self._get(_KINDS[kind], value) if value else None
                if isinstance(value, TensorList):
                    groups[name] = value.members
                elif kind.startswith("Tensor"):
                    groups[name] = [value if isinstance(value, Tensor) else None]
            values.append(value)
        names = {tensor: name for name, group in groups.items() for tensor in group if tensor}
        for tensor, name in names.items():
            _check_alive(tensor, name)
            modelled(tensor.format == ND, f"format {tensor.format} of {name}, only ND")
        job = plan(self.platform, *values)
        written = [group for group in groups.values() if group and group[0] in job.outputs]
        if len(written) > len(job.outputs):
            raise Misuse("one tensor is both an input and an output")
        read = [group for group in groups.values() if group not in written]
        copied = [t for t in names if not (t.contiguous or t.transposed)]
        # Never zero for real work, and growing with it, so that callers must ask each time.
        size = sum(bytes_of(tensor.dtype, tensor.size) for tensor in job.outputs + copied)
        return Executor(operation, job, names, read, written, round_up(size, 512), bool(copied))

    def _phase_one(self, operation: str, *arguments: Any) -> int:
        *operands, size, handle = arguments
        need(size and handle, "workspaceSize or executor is NULL", status.NN_NULLPTR)
        if operation == "aclnnGroupedMatmulV4":  # V5 without tuningConfig, before the 3 outputs
            operands.insert(-3, self.ffi.NULL)
        self._thread.planned = None
        executor = self._thread.planned = self._plan(operation, OPERATIONS[operation], operands)
        size[0], handle[0] = executor.workspace, self._new(executor)
        return 0

    def _bind(self, executor: Executor) -> tuple[Callable[[], None], list[Span]]:
        """The job over the memory that its tensors point to now."""
        device, spans = self._current().device, {}
        for tensor, name in executor.names.items():
            _check_alive(tensor, name)
            if not tensor.size:
                continue
            if tensor.address % 32:
                raise Misuse(f"the data of {name} is not aligned to 32 bytes")
            first = bytes_of(tensor.dtype, 2 * tensor.offset) // 2
            size = bytes_of(tensor.dtype, tensor.offset + tensor.extent) - first
            writes = tensor in executor.job.outputs
            address = tensor.address and tensor.address + first
            spans[tensor] = self._memory.on_device(address, size, writes, name, device)
        memory = {tensor: span.data for tensor, span in spans.items()}
        kernel = Kernel(memory, self._product, self._overflow[device] == SATURATION)

        def run() -> None:
            if any(tensor.size for tensor in executor.job.outputs):
                with np.errstate(all="ignore"):
                    executor.job.run(kernel)

        return run, list(spans.values())

    def _phase_two(self, operation: str, workspace: Any, size: int, handle: Any, on: Any) -> int:
        executor = self._get(Executor, handle, status.NN_NULLPTR)
        if not executor.repeatable:
            self._remove(Executor, handle)
        self._thread.planned = None
        if self._fault is not None:
            return 0
        if executor.operation != operation:
            raise Misuse(f"the executor was made for {executor.operation}")
        if size < executor.workspace:
            raise Misuse(f"the workspace has {size} bytes of the {executor.workspace} asked for")
        stream = self._stream(on)
        work, spans = self._bind(executor)
        scratch = None
        if executor.workspace:
            address, device = self._address(workspace), stream.context.device
            if address % 32:
                raise Misuse("the workspace is not aligned to 32 bytes")
            whole = self._memory.on_device(address, size, True, "the workspace", device)
            scratch = whole._replace(stop=whole.start + executor.workspace)
            spans.append(scratch)
        for span in filter(lambda span: span.writes, spans):
            for other in spans:
                if other is not span and other.overlaps(span):
                    raise Misuse(f"{span.what} overlaps {other.what}")

        def run() -> None:
            work()
            if scratch:
                scratch.data.fill(GARBAGE)

        self._enqueue(stream, run, spans)
        return 0

    def aclnnConvertWeightToINT4PackGetWorkspaceSize(self, *arguments: Any) -> int:
        """Does all the work at once, and writes neither the size nor the executor."""
        run, spans = self._bind(self._plan("", _weight_quant.pack_int4, arguments[:2]))
        return self._submit(run, spans, None)

    def aclnnConvertWeightToINT4Pack(self, *_arguments: Any) -> int:
        return 0

    def aclSetAclOpExecutorRepeatable(self, handle: Any) -> int:
        executor = self._get(Executor, handle, status.NN_NULLPTR)
        if self._thread.planned is not executor:
            raise Misuse("it must follow the executor's first phase at once, on the same thread")
        need(not executor.copies, "the operation copies a strided tensor", status.NN_INNER)
        executor.repeatable = True
        return 0

    def aclDestroyAclOpExecutor(self, handle: Any) -> int:
        need(handle, "the executor is NULL", status.NN_NULLPTR)
        self._remove(Executor, handle)
        return 0

    def _rebind(self, side: str, handle: Any, index: int, *rest: Any) -> int:
        """aclSet...TensorAddr. No document says whether an index counts absent tensors."""
        executor = self._get(Executor, handle, status.NN_NULLPTR)
        if not executor.repeatable:
            raise Misuse("the executor was not made repeatable")
        groups = {"Input": executor.inputs, "Output": executor.outputs}.get(
            side, executor.inputs + executor.outputs
        )
        *member, target, address = rest
        if member:
            members = self._get(TensorList, target, status.NN_NULLPTR).members
            need(index < len(groups) and member[0] < len(members), "an index is out of range")
            tensor, right = members[member[0]], groups[index] is members
        else:
            tensor = self._get(Tensor, target, status.NN_NULLPTR)
            flat = [each for group in groups for each in group]
            need(index < len(flat), f"index {index} is out of range")
            right = tensor in (flat[index], *[each for each in flat if each][index : index + 1])
        if not right:
            raise Misuse(f"the executor has another tensor at index {index}")
        tensor.address = self._address(address)
        return 0


def _check_alive(tensor: Tensor, name: str) -> None:
    if tensor.destroyed:
        raise Misuse(f"the tensor {name} was destroyed too early")


@cache
def _parameters(plan: Callable[..., Job]) -> list[tuple[str, str, bool]]:
    """The name and type of each parameter after the platform, and whether it may be NULL."""
    parameters = list(inspect.signature(plan).parameters.values())[1:]
    return [(p.name, p.annotation.split()[0], p.annotation.endswith("None")) for p in parameters]


for _name in OPERATIONS:
    setattr(Aclnn, f"{_name}GetWorkspaceSize", partialmethod(Aclnn._phase_one, _name))
    setattr(Aclnn, _name, partialmethod(Aclnn._phase_two, _name))
for _side in ("Input", "Output", ""):
    for _name in (f"aclSet{_side}TensorAddr", f"aclSetDynamic{_side}TensorAddr"):
        setattr(Aclnn, _name, partialmethod(Aclnn._rebind, _side))
