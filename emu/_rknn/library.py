"""The C functions of librknnrt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from emu._faults import Faults
from emu._rknn import layouts, pages, rules, tables
from emu._rknn.context import Context
from emu._rknn.driver import Driver
from emu._rknn.mems import Mems
from emu._rknn.quantisation import SHIFT
from emu._rknn.rules import Shape, Tensor
from emu._rknn.tables import CTX_INVALID, FAIL, NO_MEMORY, PARAM_INVALID, TYPES, Version
from emu._runtime import Misuse, Refusal, Runtime
from npumat._dtypes import Array, by_name
from npumat._ffi.fork import Origin
from rknpu._capi import HEADER, get_ffi

_CONVERTER = "rknn_B_normal_layout_to_native_layout"
_FIRST_HANDLE = 0x10000
#: The process that made each live context, of every runtime.
makers: dict[tuple[object, int], Origin] = {}


class VirtualRknn(Runtime):
    header = HEADER
    misuse_code = failure_code = FAIL
    timeout_code = tables.TIMEOUT
    releasing = frozenset({"rknn_destroy_mem", "rknn_matmul_destroy"})

    def __init__(self, chip: str, faults: Faults | None = None) -> None:
        super().__init__(get_ffi(), chip, faults)
        self.version = Version.parse(self.faults.version)
        #: Runs on "core0", "core1" and "core2", and bytes "flushed" and "invalidated".
        self.counters: Counter[str] = Counter()
        #: Why the latest call that failed did so. The real library prints that.
        self.last_error = ""
        self._chip = tables.CHIPS[chip]
        self._driver = Driver(lambda: self.faults, self.counters)
        self._mems = Mems(self.ffi, self._driver, self._address)
        #: None stands for a context whose creation ran out of memory.
        self._contexts: dict[int, Context | None] = {}
        self._next_handle = _FIRST_HANDLE
        self._identity = object()
        self._function = ""

    def live(self) -> dict[str, int]:
        return dict(Counter(context=len(self._contexts)) + self._mems.counts)

    # Contexts

    def rknn_matmul_create(self, ctx: Any, info: Any, io_attr: Any) -> int:
        self._require(info, "info")
        return self._create(ctx, info, [Shape(info.M, info.K, info.N)], io_attr)

    def rknn_matmul_create_dynamic_shape(
        self, ctx: Any, info: Any, shape_num: int, shapes: Any, io_attrs: Any
    ) -> int:
        if shape_num <= 0 or not shapes:
            raise Refusal(PARAM_INVALID, "there are no shapes")
        self._require(info, "info")
        listed = self._array(shapes, 3 * shape_num, "int32", "dynamic_shapes").reshape(-1, 3)
        return self._create(ctx, info, [Shape(*row) for row in listed.tolist()], io_attrs)

    rknn_matmul_create_dyn_shape = rknn_matmul_create_dynamic_shape

    def _create(self, ctx: Any, info: Any, shapes: Sequence[Shape], io_attrs: Any) -> int:
        if not ctx:
            raise Refusal(CTX_INVALID, "ctx is NULL")
        if not io_attrs:
            raise Refusal(PARAM_INVALID, "io_attr is NULL")
        mode = rules.read_mode(self.ffi, info, self._chip, self.version)
        rules.check(mode, shapes)
        handle = ctx[0] = self._next_handle
        self._next_handle += 1
        try:
            context = Context(mode, shapes, self._driver, self._warn)
        except Refusal as refusal:
            self._contexts[handle] = None
            raise Refusal(NO_MEMORY, f"{refusal}; ctx is set, and must be destroyed") from None
        self._contexts[handle] = context
        makers[self._identity, handle] = Origin()
        for index, tensors in enumerate(context.tensors):
            for role, tensor in tensors.items():
                _describe(getattr(io_attrs[index], role), tensor)
            if min(shapes[index]) <= 0:
                context.warn(f"the shape {shapes[index]} makes no sense, nor do its attributes")
        return 0

    def rknn_matmul_destroy(self, ctx: int) -> int:
        if ctx not in self._contexts or self._contexts[ctx] is not None:
            self._driver.release(self._context(ctx).reservation)
        del self._contexts[ctx]
        makers.pop((self._identity, ctx), None)
        return 0

    def rknn_matmul_set_io_mem(self, ctx: int, mem: Any, attr: Any) -> int:
        context = self._context(ctx)
        if not attr:
            raise Refusal(PARAM_INVALID, "attr is NULL")
        region = self._mems.region(mem)
        context.bind(self._text(attr.name), tuple(attr.dims[0:2]), self._mems.key(mem), region)
        return 0

    def rknn_matmul_set_dynamic_shape(self, ctx: int, shape: Any) -> int:
        context = self._context(ctx)
        if not shape:
            raise Refusal(PARAM_INVALID, "shape is NULL")
        context.select(Shape(shape.M, shape.K, shape.N))
        return 0

    def rknn_matmul_set_core_mask(self, ctx: int, core_mask: int) -> int:
        context = self._context(ctx)
        context.core_mask = 0
        if self._chip.cores == 1:
            raise Refusal(FAIL, "this chip has one core")
        any_core = 0xFFFF if self.version.number >= (2, 0) else 0
        if core_mask not in (0, 1, 2, 4, any_core):
            raise Refusal(FAIL, f"mask {core_mask} is not one core; any core will be used")
        context.core_mask = core_mask % 0xFFFF
        return 0

    def rknn_matmul_run(self, ctx: int) -> int:
        context = self._context(ctx)
        core = context.core_mask // 2  # runs never overlap here, so "any core" picks core 0
        if core >= self._chip.cores:
            raise Refusal(FAIL, f"this chip has no core {core}")
        if (self.faults.dead_cores or 0) >> core & 1:
            raise Refusal(FAIL, f"core {core} is dead")
        context.run(self._product)
        self.counters[f"core{core}"] += 1
        return 0

    def rknn_query(self, ctx: int, cmd: int, info: Any, size: int) -> int:
        self._context(ctx)
        if cmd != self.lib.RKNN_QUERY_SDK_VERSION:
            raise Refusal(PARAM_INVALID, f"only the SDK version is emulated, not query {cmd}")
        if not info or size < self.ffi.sizeof("rknn_sdk_version"):
            raise Refusal(PARAM_INVALID, "info must hold an rknn_sdk_version")
        versions = self.ffi.cast("rknn_sdk_version *", info)
        versions.api_version = self.version.banner.encode()
        versions.drv_version = tables.DRIVER_VERSION.encode()
        return 0

    # Quantisation

    def rknn_matmul_set_quant_params(self, ctx: int, params: Any) -> int:
        context, scales = self._context(ctx), self._scales(params)
        # Programs that have no zero points leave these two fields unset.
        count = params.zp_len if 0 < params.zp_len <= params.scale_len else 0
        count *= pages.is_mapped(self._address(params.zp), 4 * count)
        zero_points = self._array(params.zp, count, "int32", "zp")
        for warning in context.scales.set(self._text(params.name), scales, zero_points):
            context.warn(warning)
        return 0

    def rknn_matmul_get_quant_params(self, ctx: int, params: Any, scale: Any) -> int:
        self._context(ctx)
        scales = self._scales(params)
        if not params.zp or params.zp_len <= 0:
            raise Refusal(PARAM_INVALID, "there are no zero points")
        if self._array(params.zp, params.zp_len, "int32", "zp").any():
            raise Refusal(PARAM_INVALID, "zero points must be 0")
        if scale:
            scale[0] = float(scales.max()) / 2**SHIFT
        return 0

    def _scales(self, params: Any) -> Array:
        if not params or not params.scale or params.scale_len <= 0:
            raise Refusal(PARAM_INVALID, "there are no scales")
        return self._array(params.scale, params.scale_len, "float32", "scale")

    # Memory

    def rknn_create_mem(self, ctx: int, size: int) -> Any:
        return self.rknn_create_mem2(ctx, size, 0)

    def rknn_create_mem2(self, ctx: int, size: int, flags: int) -> Any:
        alone = flags & self.lib.RKNN_MEM_FLAG_ALLOC_NO_CONTEXT and self.version.number >= (2, 1)
        domain = 0 if alone and not ctx else self._context(ctx).mode.domain
        cacheable = not flags & self.lib.RKNN_FLAG_MEMORY_NON_CACHEABLE
        return self._mems.allocate(domain, size, cacheable)

    def rknn_create_mem_from_fd(
        self, ctx: int, fd: int, virt_addr: Any, size: int, offset: int
    ) -> Any:
        return self._mems.from_fd(self._context(ctx).mode.domain, fd, virt_addr, size, offset)

    def rknn_create_mem_from_phys(self, ctx: int, phys_addr: int, virt_addr: Any, size: int) -> Any:
        self._context(ctx)
        return self._mems.from_physical(phys_addr, virt_addr, size)

    def rknn_destroy_mem(self, ctx: int, mem: Any) -> int:
        context = self._context(ctx, "; destroy memory before its context")
        self._mems.destroy(mem)
        context.forget(self._mems.key(mem))
        return 0

    def rknn_mem_sync(self, ctx: int, mem: Any, mode: int) -> int:
        if ctx:
            self._context(ctx)
        region = self._mems.region(mem)
        if not region.holds(region.size):
            raise Misuse(f"{region.size} bytes at {region.offset} are not all inside the buffer")
        if mode & self.lib.RKNN_MEMORY_SYNC_TO_DEVICE or not mode:
            self._driver.flush(region, region.size)
            region.buffer.synced = True
        if mode & self.lib.RKNN_MEMORY_SYNC_FROM_DEVICE or not mode:
            self._driver.invalidate(region, region.size)
        return 0

    # The layout converter

    def rknn_B_normal_layout_to_native_layout(
        self, source: Any, target: Any, k: int, n: int, *more: Any
    ) -> int:
        if len(more) == 3:  # the arguments of 2.0.0b0
            sub_n, sub_k, type_ = more
            self._check_convertible(type_)
            segment = self._chip.k_segment
        else:
            self._require(more[0], "info")
            mode = rules.read_mode(self.ffi, more[0], self._chip, self.version)
            self._check_convertible(mode.type)
            (sub_n, sub_k), segment, type_ = self._chip.tile(mode.type), mode.segment, mode.type
        if k < 0 or n < 0 or min(sub_n, sub_k) <= 0:
            raise Misuse(f"K={k} and N={n} with tiles of {sub_n}x{sub_k} make no sense")
        if n % sub_n or k % sub_k or segment % sub_k:
            self._warn(f"K={k} and N={n} fill no whole tiles of {sub_n}x{sub_k}; the rest is lost")
        if k >= sub_k and n >= sub_n:
            element = TYPES[type_].b
            values = self._array(source, k * n, element.dtype, "B_input").reshape(k, n)
            tiles = layouts.to_tiles(values, sub_n, sub_k, segment, element)
            output = self._array(target, tiles.size, "uint8", "B_output")
            if np.may_share_memory(values, output):
                raise Misuse("B_input and B_output overlap, which corrupts B")
            output[...] = tiles
        return 0

    def _check_convertible(self, type_: int) -> None:
        if type_ not in TYPES or not self.version.has_type(type_):
            raise Refusal(FAIL, f"there is no matmul type {type_}")
        if type_ == 6:
            raise Refusal(PARAM_INVALID, "type 6 is not supported")

    # Arguments, and the hooks of Runtime

    def _context(self, handle: int, hint: str = "") -> Context:
        context = self._contexts.get(handle)
        if context is not None:
            return context
        if not handle:
            raise Refusal(CTX_INVALID, "ctx is 0")
        if handle in self._contexts:
            raise Misuse("the creation of this context failed; it can only be destroyed")
        if _FIRST_HANDLE <= handle < self._next_handle:
            raise Misuse(f"use after free: this context was destroyed{hint}")
        raise Misuse(f"{handle:#x} is not a context")

    def _require(self, pointer: Any, name: str, size: int = 1) -> None:
        if not pages.is_mapped(self._address(pointer), size):
            raise Misuse(f"{name} is NULL, or points at too little memory")

    def _array(self, pointer: Any, count: int, dtype: str, name: str) -> Array:
        if not count:
            return np.empty(0, dtype)
        size = count * by_name(dtype).itemsize
        self._require(pointer, name, size)
        return pages.at(self._address(pointer), size).view(dtype)

    def _warn(self, text: str) -> None:
        self._report_misuse(self._function, text)

    def _injected_code(self, name: str) -> int | None:
        self._function = name
        return super()._injected_code(name)

    def _on_failure(self, name: str, code: int, reason: str) -> None:
        self.last_error = f"{name}: {reason}"

    def _exports(self, name: str) -> bool:
        return super()._exports(name) and self.version.has_function(name)

    def _prototype(self, name: str) -> str:
        old = name == _CONVERTER and self.version.number < (2, 1)
        return f"{name}_2_0" if old else super()._prototype(name)


def _describe(attr: Any, tensor: Tensor) -> None:
    """Sizes wrap, as they do in C."""
    attr.name = tensor.name.encode()
    attr.n_dims = len(tensor.dims)
    attr.dims = [size % 2**32 for size in tensor.dims]
    attr.size = tensor.size % 2**32
    attr.type = tensor.element.code
