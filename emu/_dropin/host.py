"""The virtual runtime inside the program that loaded our librknnrt.so."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from emu._faults import Faults
from emu._rknn.library import VirtualRknn

#: Names a file that grows if any process of the run leaks or misuses the library.
MARK_VARIABLE = "NPUMAT_EMULATE_MARK"
_REPORTED_KINDS = 50


class Hosted(VirtualRknn):
    """Prints its refusals, as the real library does, and keeps front.c's `state` current."""

    def __init__(self, chip: str, faults: Faults, state: Any) -> None:
        super().__init__(chip, faults)
        self._state = state
        self._complaints: Counter[str] = Counter()
        self._explained = ""

    def _complain(self, name: str, reason: str) -> None:
        super()._complain(name, reason)
        self._explained = reason
        text = f"{name}: {reason}"
        known = text in self._complaints or len(self._complaints) < _REPORTED_KINDS
        self._complaints[text if known else "others"] += 1
        lines = (f"  misuse: {count} x {text}\n" for text, count in self._complaints.items())
        self._state.keep_misuse("".join(lines).encode(errors="replace"))

    def _failed(self, name: str, code: int, reason: str) -> None:
        super()._failed(name, code, reason)
        if reason is not self._explained:
            print(f"npumat: virtual {self.chip}: {self.last_error}", file=sys.stderr)

    def _due(self, fault: str) -> bool:
        due = super()._due(fault)
        if due and fault == "interrupt":  # a C program needs the real signal
            os.kill(os.getpid(), signal.SIGINT)
            return False
        return due

    def _record(self, name: str, arguments: tuple[Any, ...], result: Any) -> None:
        super()._record(name, arguments, result)
        self._state.contexts, self._state.mems = len(self._contexts), self._mems.counts.total()


def start(state: Any, chip: str, version: str, functions: Sequence[str]) -> int:
    """Fill in the entry points. The version was fixed with the library's list of symbols."""
    try:
        runtime = Hosted(chip, replace(Faults.from_environment(), version=version), state)
    except Exception as error:  # such as a cffi of the program's own that does not work
        print(f"npumat: virtual {chip}: cannot start in {sys.prefix}: {error}", file=sys.stderr)
        return 0
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(runtime))  # C holds its entry points for good
    for index, name in enumerate(functions):
        state.entries[index] = runtime.ffi.cast("void *", getattr(runtime.lib, name))
    return 1
