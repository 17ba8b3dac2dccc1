"""An open backend: its routes, and which of them have shown that they give right numbers."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from npumat._devices.first_use import check_batch, check_mode, check_writes
from npumat._devices.guard import Guard
from npumat._errors import AbsentError, UnsupportedError
from npumat._ffi.fork import NoFork
from npumat._lowering.routes import Request, Route, refusal, routes
from npumat.backend import Backend, Mode


class Connection(Guard):
    """All that the library itself knows of a `Device`."""

    def __init__(self, backend: Backend, name: str, owner: object) -> None:
        super().__init__(backend, name)
        self.close_with(owner)
        self.modes = tuple(self.call(backend.modes))
        #: The engine's caches: the executables for each signature, and autotune's winners.
        self.plans: dict[Any, Any] = {}
        self.tuned: dict[Any, Any] = {}
        #: And the modelled seconds of products, and what real calls have taken.
        self.estimates: dict[Any, float | None] = {}
        self.timings: dict[Any, tuple[tuple[float, ...], float]] = {}
        self._routes: dict[Request, list[Route]] = {}
        self._refusals: dict[Request, str] = {}
        #: What each first-use check found wrong; "" for nothing.
        self._faults: dict[Mode | str | tuple[Mode], str] = {}

    def routes(self, request: Request) -> list[Route]:
        """The cheapest first; UnsupportedError, with a remedy, if there is none."""
        if request not in self._routes:
            self._routes[request] = routes(request, self.modes)
        if self._routes[request]:
            return self._routes[request]
        if request not in self._refusals:
            self._refusals[request] = refusal(request, self.modes)
        raise UnsupportedError(self._refusals[request])

    def require_route(self, request: Request) -> None:
        """UnsupportedError unless the mode of some route passes its first-use check."""
        faults = []
        for route in self.routes(request):
            faults.append(self.fault_of(route.mode))
            if not faults[-1]:
                return
        raise UnsupportedError("; ".join(faults))

    def has_route(self, request: Request) -> bool:
        try:
            self.require_route(request)
        except UnsupportedError:
            return False
        return True

    def fault_of(self, mode: Mode) -> str:
        return self.check_once(mode, check_mode, mode)

    def require_mode(self, mode: Mode) -> None:
        if fault := self.fault_of(mode):
            raise UnsupportedError(fault)

    def takes_batches(self, mode: Mode) -> bool:
        return not self.check_once((mode,), check_batch, mode)

    def writes_in_place(self) -> bool:
        offered = self.backend.writes_in_place
        return offered and not self.check_once("writing in place", check_writes, self.modes[0])

    def require(self, what: str, check: Callable[[Guard, Any], bool], case: Any) -> None:
        """Refuse an operation that is missing, or that fails its first-use check."""
        if fault := self.check_once(what, check, case):
            raise UnsupportedError(fault)

    def check_once(
        self, key: Mode | str | tuple[Mode], check: Callable[[Guard, Any], bool], case: Any
    ) -> str:
        """What `check(self, case)` finds wrong, or "". A failed C call leaves the question open."""
        if key in self._faults:
            return self._faults[key]
        try:
            with NoFork():  # a first use may import modules, and start a vendor's compiler
                passed = check(self, case)
        except AbsentError as error:
            return self._faults.setdefault(key, str(error))
        except UnsupportedError as error:
            return str(error)
        if passed:
            return self._faults.setdefault(key, "")
        what = f"a batch of {case}" if type(key) is tuple else key
        self._faults[key] = fault = f"{what} gave wrong numbers in its first-use check"
        warnings.warn(
            f"{self.name}: {fault}, so it will not be used; "
            f"`npumat selftest --device {self.name}` tells more",
            RuntimeWarning,
            stacklevel=2,
        )
        return fault
