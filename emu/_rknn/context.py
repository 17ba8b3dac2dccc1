"""A matmul context: its shapes, what is bound to them, and the checks before a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from emu._rknn import layouts, npu, pages, rules
from emu._rknn.driver import Driver, Region, Reservation
from emu._rknn.quantisation import Scales
from emu._rknn.rules import Mode, Shape
from emu._rknn.tables import FAIL, NATIVE, NORMAL, TRANSPOSED
from emu._runtime import Misuse, Refusal
from npumat._dtypes import Array

_ALIGNMENT = 16


class Context:
    """`report` is called, once for each message, for misuse that does not fail the call."""

    def __init__(
        self, mode: Mode, shapes: Sequence[Shape], driver: Driver, report: Callable[[str], None]
    ) -> None:
        self._short_b = mode.version.takes_short_b and mode.b_layout == NATIVE
        self.mode, self.shapes = mode, shapes
        self._driver, self._report = driver, report
        self.tensors = [rules.tensors(mode, shape) for shape in shapes]
        self._roles = {tensor.name: role for role, tensor in self.tensors[0].items()}
        largest = rules.tensors(mode, rules.largest(shapes))["B"]
        if mode.b_layout == NORMAL:  # one converted B serves every shape
            for tensors in self.tensors:
                tensors["B"] = tensors["B"]._replace(size=largest.size)
        private_size = 2 * pages.PAGE + max(largest.size, 0) * (mode.b_layout != NATIVE)
        self.scales = Scales(mode, rules.largest(shapes))
        self.reservation: Reservation = driver.reserve(
            mode.domain, private_size, rules.private_fds(mode, shapes)
        )
        self.core_mask = 0
        #: A normal-layout B as the NPU reads it.
        self.converted: Array | None = None
        self._converted_for: tuple[int, int] | None = None
        self._source: tuple[Region, Array] | None = None
        self._selected = 0 if len(shapes) == 1 else None
        self._bound: dict[tuple[str, int | None], Region] = {}
        self._first_binding: dict[tuple[int, int], tuple[str, tuple[int, ...], Region]] = {}
        self._warned: set[str] = set()

    def warn(self, text: str | None) -> None:
        if text and text not in self._warned:
            self._warned.add(text)
            self._report(text)

    def select(self, shape: Shape) -> None:
        if shape not in self.shapes:
            raise Refusal(FAIL, f"{shape} is not one of the context's shapes")
        self._selected = self.shapes.index(shape)

    def forget(self, key: tuple[int, int]) -> None:
        self._first_binding.pop(key, None)

    def bind(self, name: str, dims: tuple[int, ...], key: tuple[int, int], region: Region) -> None:
        role = self._roles.get(name)
        if role is None:
            self.warn(f"nothing is bound: {name!r} is none of {', '.join(self._roles)}")
            return
        # The library reuses the first binding at an address, even if that memory was freed since.
        first_role, first_dims, first = self._first_binding.setdefault(key, (role, dims, region))
        if first_role != role:
            self.warn(f"memory that was {first_role} is bound as {first_role} again, not as {role}")
            role, dims = first_role, first_dims
        if role == "B" and self.mode.b_layout == NORMAL:
            self._convert(region, *dims)
        else:
            slot = self._slot(role)
            if role != "B" and first is not region and self._stays(self._bound.get(slot), region):
                self.warn(f"{role} stays where it is: it cannot go back to a place in that buffer")
                return
            self._bound[slot] = region if first.buffer.alive else first
            if slot == ("B", None) and first.buffer.alive and region.holds(first.size):
                self._driver.flush(region, first.size)

    def run(self, product: npu.Product) -> None:
        mode, index = self.mode, self._index()
        shape, tensors = self.shapes[index], self.tensors[index]
        if min(shape) <= 0:
            raise Misuse(f"the shape {shape} makes no sense")
        a, c = self._bound_region("A", index), self._bound_region("C", index)
        self._driver.flush(a, tensors["A"].size)
        b, unsynced = self._weights(index)
        self.warn(
            npu.garbage_reason(mode, shape)
            or self.scales.zero_reason()
            or npu.known_defect(mode, shape)
        )
        operands = a.device(tensors["A"].size), b, c.device(tensors["C"].size)
        if any(np.may_share_memory(operands[2], operand) for operand in operands[:2]):
            raise Misuse("C overlaps A or B")
        npu.multiply(mode, shape, self.scales, *operands, product)
        self._driver.invalidate(c, tensors["C"].size)
        if unsynced:
            raise Misuse("missing sync: B was written after binding, so the NPU read stale bytes")

    @staticmethod
    def _stays(bound: Region | None, known: Region) -> bool:
        """2.3.2 ignores a known place for A or C, if another place in its buffer is bound."""
        return bound is not None and bound.buffer is known.buffer and bound.offset != known.offset

    def _index(self) -> int:
        if self._selected is None:
            raise Misuse("no shape is selected; the real library aborts without set_dynamic_shape")
        return self._selected

    def _slot(self, role: str) -> tuple[str, int | None]:
        """Each shape has bindings of its own, except that they share a native B."""
        return role, None if role == "B" and self.mode.b_layout == NATIVE else self._index()

    def _bound_region(self, role: str, index: int) -> Region:
        region, size = self._bound.get(self._slot(role)), self.tensors[index][role].size
        if region is None:
            raise Misuse(f"{role} is not bound for the shape {self.shapes[index]}")
        if not region.buffer.alive:
            raise Misuse(
                f"use after free: the memory bound to {role} was destroyed (if that was done"
                " through another context, binding a new buffer at its address does not help)"
            )
        if not region.buffer.importers and region.buffer.reservation.domain != self.mode.domain:
            raise Misuse(
                f"{role} is in IOMMU domain {region.buffer.reservation.domain}, not the context's"
            )
        if region.offset % _ALIGNMENT:
            raise Misuse(f"{role} is at offset {region.offset}, no multiple of {_ALIGNMENT}")
        self._check_length(role, region, size)
        return region

    def _check_length(self, role: str, region: Region, size: int) -> None:
        if region.size < size or not region.holds(size):
            text = f"short buffer: {role} needs {size} bytes, but has {region.size}"
            if not region.holds(size):
                raise Misuse(f"{text} at offset {region.offset} in memory of {region.buffer.size}")
            if not (role == "B" and self._short_b and region.buffer.synced):
                self.warn(text)

    def _weights(self, index: int) -> tuple[Array, bool]:
        """B as the NPU reads it, and whether the program sees other bytes there."""
        if self.mode.b_layout == NORMAL:
            return self._converted_weights(self.shapes[index]), False
        region, size = self._bound_region("B", index), self.tensors[index]["B"].size
        if self.mode.b_layout == TRANSPOSED:
            self._driver.flush(region, size)
            return region.device(size), False
        b = region.device(size)
        return b, region.buffer.cacheable and not pages.equal(b, region.cpu(size))

    def _converted_weights(self, shape: Shape) -> Array:
        if self._converted_for not in (None, shape[1:]):
            self.warn(f"B was converted for another K and N than those of {shape}; bind it again")
        if self.converted is None:
            self.warn("B is not bound")
            self.converted = np.empty(self.tensors[-1]["B"].size, np.uint8)
            pages.fill_garbage(self.converted)
        if self._source is not None:
            region, copied = self._source
            if region.buffer.alive and not pages.equal(copied, region.cpu(copied.size)):
                self._source = None
                self.warn("a normal-layout B was written after binding; bind it again to use that")
        return self.converted

    def _convert(self, region: Region, k: int, n: int) -> None:
        """The K and N are those of the attribute that the program passed."""
        mode, size = self.mode, k * n * self.mode.elements.b.bits // 8
        rules.check_normal_b(mode, k)
        if not any((k, n) == shape[1:] for shape in self.shapes):
            raise Misuse(f"attr describes a B of {k}x{n}, which is not this context's")
        self._check_length("B", region, size)
        sub_n, sub_k = mode.chip.tile(mode.type)
        if mode.type in (5, 11):
            sub_n *= 2
            self.warn(
                f"type {mode.type} converts a normal-layout B to the wrong tiles; use native B"
            )
        copied = region.cpu(size).copy()
        values = layouts.decode(copied, mode.elements.b).reshape(k, n)
        tiles = layouts.to_tiles(values, sub_n, sub_k, mode.segment, mode.elements.b)
        rest = self.tensors[-1]["B"].size - tiles.size
        self.converted = np.pad(tiles, (0, rest)) if rest else tiles
        self._source, self._converted_for = (region, copied), (k, n)
        self._driver.count_flush(size)
