"""`Target`: the device and the precision that one call of `offload` chose."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch

import npumat
from npumat._arguments import compute_name, default_compute
from npumat._devices import names
from npumat._devices.names import DeviceLike, as_given, default_device, groups_of, parse
from npumat._devices.registry import present
from npumat._dtypes import Array, by_name
from npumat.torch import _journal as journal
from npumat.torch._runtime import as_tensor, on_torch_threads, type_name

T = TypeVar("T")
_PROBE_SHAPE = (32, 32)


class Target:
    """It keeps the `npumat.defaults` of its making. Its calls run in a new Context, without any."""

    def __init__(self, device: DeviceLike, compute: Any) -> None:
        parse(device)
        self.device = as_given(default_device.get() if device is None else device)
        self.compute = compute_name(default_compute.get() if compute is None else compute)
        self._answers: dict[tuple[Any, ...], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"device": self.device, "compute": self.compute}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Context().run(Target.__init__, self, state["device"], state["compute"])

    def __deepcopy__(self, _memo: Any) -> Target:
        return self  # a copy of a Device would be a second one, opened anew

    def prepare(self, b: torch.Tensor, bias: torch.Tensor | None) -> npumat.Prepared:
        prepared: npumat.Prepared = self._product(npumat.prepare, b.dtype, b, bias=bias)
        return prepared

    def matmul(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        product: Array = self._product(npumat.matmul, b.dtype, a, b)
        if recording := journal.current():
            recording.add(self._product(npumat.explain, b.dtype, a, b), product.size * a.shape[-1])
        return as_tensor(product)

    def check(self, dtype: torch.dtype) -> None:
        """Raises if no device multiplies that type."""
        probe = _zeros(_PROBE_SHAPE, dtype)
        self._product(npumat.explain, dtype, probe, probe)

    def rounds(self, dtype: torch.dtype) -> bool:
        return self.compute not in (None, type_name(dtype))

    def gives_float16(self, dtype: torch.dtype) -> bool:
        """Whether the device has only float16 results, to which it can add no bias."""

        def find() -> bool:
            first = self._first_with(dtype, "float16") if dtype.is_floating_point else None
            return bool(first) and first != self._first_with(dtype, None)

        return self._once(find, "gives_float16", dtype)

    @property
    def is_cpu(self) -> bool:
        return self._once(lambda: self._present()[:1] == [["emu"]], "is_cpu")

    @property
    def for_activations(self) -> Target:
        """For products without a weight, which do not repay int8; the CPU need not round at all."""
        compute = None if self.compute is None or self.is_cpu else "float16"
        return self._once(lambda: Context().run(Target, self.device, compute), "for_activations")

    def prefers_cpu(self, dtype: torch.dtype, count: int, m: int, k: int, n: int) -> bool:
        """Whether `device="a|emu"` gives emu a batch of unprepared products of about that size."""

        def find() -> bool:
            rivals = next(iter(self._present()), [])
            a, b = _zeros((count, m, k), dtype), _zeros((count, k, n), dtype)
            return len(rivals) > 1 and self._product(npumat.explain, dtype, a, b).device == "emu"

        sizes = count.bit_length(), m.bit_length(), k.bit_length(), n.bit_length()
        return self._once(find, "prefers_cpu", dtype, sizes)

    def _once(self, find: Callable[[], T], *question: Any) -> T:
        """An answer about the devices, which holds until the pytest plugin imposes another."""
        key = names.imposed_device, *question
        if key not in self._answers:
            self._answers[key] = find()
        answer: T = self._answers[key]
        return answer

    def passed_by(self, name: str) -> list[npumat.Device]:
        """The devices that lack that type, and would be tried for a product of it."""
        passed: list[npumat.Device] = []
        for group in self._present():
            passed += [device for device in group if not device.supports(name, name)]
            if not all(device in passed for device in group):
                break
        return passed

    def _present(self) -> list[list[npumat.Device]]:
        """The devices that are here, in the groups that commas separate."""
        with npumat.defaults(device=None):
            groups = groups_of(parse(self.device))
        return [found for group in groups if (found := [*filter(None, map(present, group))])]

    def _first_with(self, dtype: torch.dtype, out_dtype: str | None) -> npumat.Device | None:
        probe, in_order = _zeros(_PROBE_SHAPE, dtype), [*chain(*self._present())] or self.device
        with suppress(npumat.UnsupportedError):
            plan = self._call(npumat.explain, probe, probe, device=in_order, out_dtype=out_dtype)
            return plan.device  # type: ignore[no-any-return]
        return None

    def _product(self, function: Any, dtype: torch.dtype, *operands: Any, **options: Any) -> Any:
        out_dtype = "float16" if self.gives_float16(dtype) else None
        return self._call(function, *operands, device=self.device, out_dtype=out_dtype, **options)

    def _call(self, function: Any, *operands: Any, **options: Any) -> Any:
        call = partial(function, *operands, compute=self.compute, **options)
        return Context().run(on_torch_threads, call)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Array:
    return np.zeros(shape, by_name(type_name(dtype)))
