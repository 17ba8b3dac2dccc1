"""A matmul context, for users of the C API."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from npumat import UnavailableError, UnsupportedError
from npumat._arrays import expect, whole_number
from npumat._dtypes import Array
from npumat._ffi.handles import Closing, Handle, close_all
from rknpu import _types as types
from rknpu._calls import FROM_DEVICE, PER_LAYER, TO_DEVICE, Info
from rknpu._capi import check
from rknpu._chips import TYPES
from rknpu._discovery import Connection
from rknpu._objects import layouts, rules
from rknpu._objects.buffer import Buffer, allocate

#: The NPU reads and writes 16 bytes at a time.
_ALIGNMENT = 16


class Attributes(NamedTuple):
    """How a context stores one matrix: its `rknn_matmul_tensor_attr`."""

    dims: tuple[int, ...]
    size: int
    type: str


class _Binding(NamedTuple):
    buffer: Buffer
    offset: int
    window: Handle[Any]

    @property
    def place(self) -> tuple[int, int]:
        """The address and offset, by which the library identifies a binding."""
        return self.buffer._address, self.offset


class Context(Closing):
    """One `rknn_matmul_ctx`. Get one from `Npu.context`. Calls on it are serialised.

    `name` is "A", "B" or "C". A and C are bound for each shape, and B for each K and N.
    """

    __module__ = "rknpu"

    def __init__(self, npu: Connection, info: Info) -> None:
        rules.check_info(info, npu.chip, npu.version)
        self._npu, self._info, self._type = npu, info, TYPES[info.type]
        self._lib, self._library_lock = npu.calls.lib, npu.calls.lock
        self._lock = threading.RLock()
        self._bindings: dict[tuple[Any, ...], _Binding] = {}
        self._shape = info.shapes[0]
        #: The shape that the library has selected, and the key of its B, where that is certain.
        self._selected = self._shape if len(info.shapes) == 1 else None
        self._b: tuple[Any, ...] | None = None
        self._scales: Array | None = None
        self._handle, self._attrs = npu.calls.context(info)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The present (M, K, N); at first, the first that was listed."""
        return self._shape.m, self._shape.k, self._shape.n

    def attributes(self, name: str) -> Attributes:
        attr = self._attr(name)
        return Attributes(tuple(attr.dims[0 : attr.n_dims]), attr.size, self._element(name))

    def set_shape(self, shape: tuple[int, int, int]) -> None:
        """Switch to another of the shapes that the context was made with."""
        if tuple(shape) not in self._info.shapes:
            listed = ", ".join(str(tuple(known)) for known in self._info.shapes)
            raise ValueError(f"shape must be one of {listed}, not {shape}")
        with self._locked():
            self._shape = self._info.shapes[self._info.shapes.index(tuple(shape))]

    def set_core_mask(self, mask: int) -> None:
        """Run on the core of this one bit, or with 0 on the least busy one."""
        mask = whole_number(mask, "mask", 0, 0xFFFF)
        rules.check_core_mask(mask, self._npu.chip)
        with self._locked() as context:
            if self._npu.chip.cores > 1:  # with one core the call always fails
                self._call("rknn_matmul_set_core_mask", context, mask)

    def set_quant_params(self, scales: Any, zero_points: Any = None, *, name: str = "B") -> None:
        """Set B's scales: N of them for each channel, or (K / group_size, N) for each group.

        Only the int4 types with float results keep them. int8 to int8 keeps their ratios.
        """
        self._element(name)
        count = rules.scale_count(self._info, self._shape, name)
        if zero_points is not None and np.any(zero_points):
            raise UnsupportedError("the library ignores zero_points; subtract them yourself")
        values = np.array(scales, np.float32, order="C")
        if values.size != count or values.shape[-1:] not in ((count,), (self._shape.n,)):
            raise ValueError(f"scales must be {count} values in rows of N, not {values.shape}")
        largest = np.finfo(np.float32 if self._info.type == types.I8_I8_I8 else np.float16).max
        if not (np.all(np.abs(values) <= largest) and values.any()):
            raise ValueError(f"scales must be within +-{largest}, and not all zero")
        with self._locked() as context:
            self._with_params("rknn_matmul_set_quant_params", context, values.reshape(-1))
            self._scales = values.reshape(-1)

    def get_quant_params(self) -> float:
        """For per-channel int8 C: the library keeps only the scales' ratios, and this factor.

        It is the largest scale / 16384.
        """
        if self._info.type != types.I8_I8_I8 or self._scales is None:
            raise UnsupportedError(
                f"only {TYPES[types.I8_I8_I8].name} with scales that are set has a factor"
            )
        factor = self._npu.calls.ffi.new("float *")
        with self._locked() as context:
            self._with_params("rknn_matmul_get_quant_params", context, self._scales.copy(), factor)
        return float(factor[0])

    def bind(self, name: str, buffer: Buffer, offset: int = 0) -> None:
        """Use `buffer`, from byte `offset` on, as that matrix.

        Binding B takes in its present contents: bind it again after writing to it through a view.
        A buffer may be C now and A next, and A or C may move within it. The library alone gets
        both wrong.
        """
        expect(buffer, Buffer, "buffer")
        if buffer._npu is not self._npu:
            raise ValueError("buffer must come from the same Npu as the context")
        offset = whole_number(offset, "offset", 0, buffer.nbytes)
        with self._locked() as context, buffer._handle.borrow():
            size = self._size(name)
            if offset % _ALIGNMENT or offset + size > buffer.nbytes:
                raise ValueError(
                    f"{name} needs {size} bytes at an offset that is a multiple of {_ALIGNMENT}; "
                    f"buffer has {buffer.nbytes - offset} at offset {offset}"
                )
            if buffer._foreign and self._is_another_matrix(name, (buffer._address, offset)):
                raise UnsupportedError(
                    f"that part of the imported buffer is bound as another matrix than {name}, "
                    "and the library would bind it as that again; use a second context"
                )
            if buffer._foreign and self._is_a_move_back(name, (buffer._address, offset)):
                raise UnsupportedError(
                    f"{name} is bound elsewhere in the imported buffer, and the library would not "
                    "move it to a place that another shape has; use a second context"
                )
            binding, key = self._binding_for(name, buffer, offset), self._key(name)
            if self._is_a_move_back(name, binding.place):
                self._forget(binding)
            unused = [binding, self._bindings.pop(key, binding)]
            try:
                self._set_io_mem(context, name, binding)
                self._bindings[key] = binding
            finally:
                close_all(old.window for old in unused if old not in self._bindings.values())

    def write(self, name: str, matrix: Any) -> None:
        """Store A [M,K] or B [K,N] in the context's layout, in a new buffer if none is bound.

        int4 is an int8 array. Sums of int4 x int4 saturate silently, unless K is at most 480.
        """
        if name not in ("A", "B"):
            raise ValueError(f'name must be "A" or "B", not {name!r}')
        with self._locked() as context:
            values = self._checked(name, matrix)
            if name == "B":
                raw = layouts.stored_b(values, self._info, self._npu.chip)
            else:
                raw = layouts.stored_rows(values, self._type.a, self._group("A"))
            binding = self._bound(name)
            binding.buffer.view(np.uint8, raw.size, binding.offset)[:] = raw
            if name == "B":
                self._set_io_mem(context, name, binding)

    def run(self) -> None:
        """Multiply, syncing A before and C after. C gets a new buffer if none is bound."""
        with self._locked() as context, ExitStack() as stack:
            for name in "AB":
                if self._key(name) not in self._bindings:
                    raise ValueError(f"{name} is not bound for shape {self.shape}")
            if self._info.b_quant != PER_LAYER and self._scales is None:
                raise ValueError("the scales are not set; call set_quant_params first")
            a, b, c = map(self._bound, "ABC")
            self._check_apart(a, b, c)
            a_memory, _, c_memory = (stack.enter_context(x.window.borrow()) for x in (a, b, c))
            self._select(context)
            if self._b != self._key("B"):
                self._set_io_mem(context, "B", b)
            self._library_lock.shared(a.buffer._sync_window, context, a_memory, TO_DEVICE)
            self._call("rknn_matmul_run", context)
            self._library_lock.shared(c.buffer._sync_window, context, c_memory, FROM_DEVICE)

    def read(self) -> Array:
        """C, as a new [M,N] array."""
        with self._locked():
            if self._key("C") not in self._bindings:
                raise ValueError(f"there is no C for shape {self.shape}; call run first")
            buffer, offset, _ = self._bound("C")
            raw = buffer.view(np.uint8, self._size("C"), offset)
            return layouts.matrix_c(raw, self._type.c, self._shape.m, self._group("C"))

    def close(self) -> None:
        """Harmless when repeated. A call in another thread finishes first."""
        with suppress(ValueError, UnavailableError), self._locked():  # closed already, or forked
            windows = [binding.window for binding in self._bindings.values()]
            self._bindings, self._b = {}, None
            close_all([*windows, self._handle])

    def __repr__(self) -> str:
        state = ", closed" if self._handle.closed else ""
        return f"<rknpu.Context {self._type.name} {self.shape}{state}>"

    @contextmanager
    def _locked(self) -> Iterator[int]:
        with self._handle.borrow(), self._lock:
            yield self._handle.value

    def _call(self, function: str, *arguments: Any) -> None:
        code = self._library_lock.shared(getattr(self._lib, function), *arguments)
        check(function, code, f"{self._type.name} {self.shape}")

    def _element(self, name: str) -> str:
        if name not in ("A", "B", "C"):
            raise ValueError(f'name must be "A", "B" or "C", not {name!r}')
        element: str = getattr(self._type, name.lower())
        return element

    def _attr(self, name: str) -> Any:
        self._element(name)
        attrs = self._attrs[self._info.shapes.index(self._shape)]
        return self._npu.calls.ffi.addressof(attrs, name)

    def _size(self, name: str) -> int:
        return int(self._attr(name).size)

    def _group(self, name: str) -> int:
        return self.attributes(name).dims[-1]

    def _key(self, name: str) -> tuple[Any, ...]:
        """What a binding belongs to: (M, K, N) for A and C, and (K, N) for B."""
        return (name, *self._shape[name == "B" :])

    def _checked(self, name: str, matrix: Any) -> Array:
        values, element = np.asarray(matrix), self._element(name)
        dtype, shape = layouts.host_dtype(element), self.shape[name == "B" :][:2]
        if values.dtype != dtype:
            raise TypeError(f"matrix {name} must be {dtype}, not {values.dtype}")
        if values.shape != shape:
            raise ValueError(f"matrix {name} must have shape {shape}, not {values.shape}")
        if element == "int4" and not -8 <= values.min() <= values.max() <= 7:
            raise ValueError(f"matrix {name} is int4, so its values must be from -8 to 7")
        return values

    def _bound(self, name: str) -> _Binding:
        if self._key(name) not in self._bindings:
            self.bind(name, allocate(self._npu, self._size(name)))
        binding = self._bindings[self._key(name)]
        if binding.buffer._handle.closed:
            raise ValueError(f"the buffer that is bound as {name} is closed")
        return binding

    def _binding_for(self, name: str, buffer: Buffer, offset: int) -> _Binding:
        """One window for each place, large enough for every shape that fits there."""
        for key, known in self._bindings.items():
            if key[0] == name and known.buffer is buffer and known.offset == offset:
                return known
        size = min(buffer.nbytes - offset, max(getattr(io, name).size for io in self._attrs))
        window = self._npu.calls.window(self._handle, buffer._handle, offset, size)
        return _Binding(buffer, offset, window)

    def _is_another_matrix(self, name: str, place: tuple[int, int]) -> bool:
        return any(key[0] != name and known.place == place for key, known in self._bindings.items())

    def _is_a_move_back(self, name: str, place: tuple[int, int]) -> bool:
        """The library ignores a move of A or C within a buffer, to a place that it knows."""
        now = self._bindings.get(self._key(name))
        within = name != "B" and now is not None and now.place[0] == place[0] and now.place != place
        return within and any(known.place == place for known in self._bindings.values())

    def _forget(self, binding: _Binding) -> None:
        """The library remembers a place until any window on it is destroyed."""
        self._npu.calls.window(self._handle, binding.buffer._handle, binding.offset, 1).close()

    def _check_apart(self, a: _Binding, b: _Binding, c: _Binding) -> None:
        for name, other in ("A", a), ("B", b):
            gap = c.offset - other.offset
            if other.place[0] == c.place[0] and -self._size("C") < gap < self._size(name):
                raise ValueError(f"C overlaps {name}")

    def _select(self, context: int) -> None:
        if self._selected != self._shape:
            self._selected = None
            shape = self._npu.calls.ffi.new("rknn_matmul_shape *", self._shape)
            self._call("rknn_matmul_set_dynamic_shape", context, shape)
            self._selected = self._shape

    def _set_io_mem(self, context: int, name: str, binding: _Binding) -> None:
        if self._is_another_matrix(name, binding.place):
            self._forget(binding)  # or it would be bound as the matrix that it first was
        self._select(context)
        # Exclusive, because a B that is not native makes the library allocate.
        with binding.window.borrow() as memory, self._library_lock.exclusive():
            if name == "B":
                self._b = None
                binding.buffer._sync_window(context, memory, TO_DEVICE)
            code = self._lib.rknn_matmul_set_io_mem(context, memory, self._attr(name))
        check("rknn_matmul_set_io_mem", code, f"{name} of {self._type.name} {self.shape}")
        if name == "B":
            self._b = self._key(name)

    def _with_params(self, function: str, context: int, scales: Array, *more: Any) -> None:
        ffi = self._npu.calls.ffi
        scale, zp = ffi.from_buffer("float[]", scales), ffi.new("int32_t[]", scales.size)
        fields = {"scale": scale, "scale_len": len(scale), "zp": zp, "zp_len": len(zp)}
        self._select(context)
        self._call(
            function, context, ffi.new("rknn_quant_params *", fields | {"name": b"B"}), *more
        )
