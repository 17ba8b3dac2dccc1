"""One open device: what it can do, and whether it has shown that it does it right."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from npumat._arrays import is_numeric
from npumat._devices.first_use import check_mode
from npumat._devices.guard import Guard
from npumat._dtypes import as_dtype, name_of
from npumat._errors import UnsupportedError
from npumat._ffi.handles import Closing
from npumat._kernels import describe
from npumat._lowering.operand_types import OperandType
from npumat._lowering.precision import type_after_compute
from npumat._lowering.routes import HALVES, Request, Route, check_strategy, routes, strategy_refusal
from npumat._quant.formats import MX_FORMATS
from npumat.backend import Backend, Mode


class Device(Closing):
    """A place where products run. Get one from `npumat.device`. It compares equal to its name."""

    __module__ = "npumat"

    def __init__(self, backend: Backend, name: str, options: dict[str, Any] | None) -> None:
        self._backend = backend
        self._name = name
        #: What opens it again; None for a Backend of the caller's, which no name finds.
        self._options = options
        self._guard = Guard(backend, name)
        self._guard.close_with(self)
        self._modes = tuple(self._guard.call(backend.modes))
        self._routes: dict[Request, list[Route]] = {}
        #: What each first-use check found wrong; "" for nothing.
        self._verdicts: dict[Hashable, str] = {}
        #: The winners of autotune.
        self._tuned: dict[tuple[Any, Request, int], Route] = {}
        #: Modes that take two small plain matrices as they are.
        self._shortcuts: dict[Hashable, Any] = {}

    @property
    def name(self) -> str:
        return self._name

    @property
    def emulated(self) -> bool:
        """Whether software stands in for hardware."""
        return self._backend.emulated

    def supports(self, a_dtype: Any, b_dtype: Any, *, strategy: str = "auto") -> bool:
        """Whether it multiplies these dtypes, or quantised formats, without `compute=`."""
        a, b = _named_type(a_dtype, "a_dtype"), _named_type(b_dtype, "b_dtype")
        need = Request(a, b, check_strategy(strategy))
        try:
            return next(self._sound_routes(need)) is not None
        except UnsupportedError:
            return False

    def stats(self) -> dict[str, Any]:
        """Live `weights`, `handles` and `bytes`, the host `kernels`, and the backend's counters."""
        counters = self._guard.call(lambda: dict(self._backend.stats()))
        shared = {"weights": len(self._guard.residents), "kernels": describe()}
        return {"handles": 0, "bytes": 0, **counters, **shared}

    def close(self) -> None:
        """Free all that it holds. Weights prepared on it become unusable."""
        self._guard.close()

    def _sound_routes(self, need: Request) -> Iterator[Route]:
        """The routes whose modes pass their first-use check; UnsupportedError if there is none."""
        found = self._routes.get(need)
        if found is None:
            found = self._routes[need] = routes(need, self._modes)
        faults = []
        for route in found:
            fault = self._fault_of(route.mode)
            if fault:
                faults.append(fault)
            else:
                yield route
        if len(faults) == len(found):
            raise UnsupportedError("; ".join(faults) or self._refusal(need))

    def _fault_of(self, mode: Mode) -> str:
        verdict = self._verdicts.get(mode)
        if verdict is None:
            verdict = self._judge(mode, lambda: check_mode(self._guard, mode))
        return verdict

    def _judge(self, key: Mode | str, check: Callable[[], bool]) -> str:
        """Run a first-use check once. A failed C call is raised, and leaves the question open."""
        if key not in self._verdicts:
            try:
                passed = check()
            except UnsupportedError as error:
                return str(error)
            if passed:
                return self._verdicts.setdefault(key, "")
            self._verdicts[key] = f"{key} gave wrong numbers in its first-use check"
            warnings.warn(
                f"{self.name}: {self._verdicts[key]}, so it will not be used; "
                f"`npumat selftest --device {self.name}` tells more",
                RuntimeWarning,
                stacklevel=2,
            )
        return self._verdicts[key]

    def _require(self, what: str, check: Callable[[], bool]) -> None:
        """Refuse an operation that is missing, or that fails its first-use check."""
        if fault := self._judge(what, check):
            raise UnsupportedError(fault)

    def _refusal(self, need: Request) -> str:
        types = f"{need.a.type} x {need.b.type}"
        if refusal := strategy_refusal(need):
            return refusal
        if need.strategy != "auto" and routes(need._replace(strategy="auto"), self._modes):
            return f'it has no strategy="{need.strategy}" for {types}; "auto" would work'
        for half in HALVES:
            if routes(need._replace(final=half), self._modes):
                return f'it multiplies {types} only with out_dtype="{half}" and no bias'
        a, b = (type_after_compute(form, "float16") for form in (need.a, need.b))
        if routes(Request(a, b, lossy=True), self._modes):
            return f'it cannot multiply {types} without loss; compute="float16" rounds the inputs'
        return f"it cannot multiply {types}"

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and other == self._name)

    def __hash__(self) -> int:
        return hash(self._name)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"<npumat.Device {self._name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        import npumat

        if self._options is None:
            raise TypeError(f"cannot pickle device {self}: it was made from a Backend, not a name")
        options = {name: value for name, value in self._options.items() if name != "runtime"}
        return partial(npumat.device, **options), (self._name,)


def _named_type(name: Any, argument: str) -> OperandType:
    if isinstance(name, str) and name == "int4":
        return OperandType("affine_int4")
    if isinstance(name, str) and name in MX_FORMATS:
        return OperandType(name, 32)
    dtype = as_dtype(name, argument)
    if name is None or not is_numeric(dtype):
        raise TypeError(f"{argument} must be a type of numbers or a quantised format, not {name!r}")
    return OperandType(name_of(dtype))
