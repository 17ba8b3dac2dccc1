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


class HostedRknn(VirtualRknn):
    """Prints its refusals, as the real library does, and keeps front.c's `state` current."""

    def __init__(self, chip: str, faults: Faults, state: Any) -> None:
        super().__init__(chip, faults)
        self._state = state
        self._misuse_counts: Counter[str] = Counter()
        self._last_printed = ""

    def _report_misuse(self, name: str, reason: str) -> None:
        super()._report_misuse(name, reason)
        self._last_printed = reason
        text = f"{name}: {reason}"
        known = text in self._misuse_counts or len(self._misuse_counts) < _REPORTED_KINDS
        self._misuse_counts[text if known else "others"] += 1
        lines = (f"  misuse: {count} x {text}\n" for text, count in self._misuse_counts.items())
        self._state.keep_misuse("".join(lines).encode(errors="replace"))

    def _on_failure(self, name: str, code: int, reason: str) -> None:
        super()._on_failure(name, code, reason)
        if reason is not self._last_printed:
            print(f"npumat: virtual {self.chip}: {self.last_error}", file=sys.stderr)

    def _count_down(self, fault: str) -> bool:
        due = super()._count_down(fault)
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
        runtime = HostedRknn(chip, replace(Faults.from_environment(), version=version), state)
    except Exception as error:  # such as a cffi of the program's own that does not work
        print(f"npumat: virtual {chip}: cannot start in {sys.prefix}: {error}", file=sys.stderr)
        return 0
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(runtime))  # C holds its entry points for good
    for index, name in enumerate(functions):
        state.entries[index] = runtime.ffi.cast("void *", getattr(runtime.lib, name))
    return 1
